"""What all figures share. They are drawn without pyplot, so that a user's own figures are left alone."""

import contextlib

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser

from reion.inference.calibration.scores import QUANTILES
from reion.inference.prior import Prior

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
GUIDE = "#777777"


def panels(count: int, columns: int = 3, size: tuple[float, float] = (3.7, 3.2)) -> tuple[Figure, list[Axes]]:
    """Make a figure with `count` axes, each of `size` inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def plain(text: str) -> str:
    """Keep a user's name from being read as a formula."""
    return text.replace("$", r"\$")


def axis_label(prior: Prior, name: str) -> str:
    """A parameter's LaTeX label if it has one that matplotlib can set, and otherwise its name."""
    if name in prior.labels:
        with contextlib.suppress(ValueError):
            MathTextParser("path").parse(formula := f"${prior.labels[name]}$")
            return formula
    return plain(name)


def named_values(prior: Prior, theta: np.ndarray) -> str:
    """Write the values of the first parameters with their names, for a legend."""
    return plain(", ".join(f"{name} = {prior.text(name, value, 3)}" for name, value in zip(prior.names[:4], theta)))


def draw_bands(axes: Axes, x: np.ndarray, draws: np.ndarray) -> None:
    """Draw the median and the 68% and 95% intervals of draws (n, P) at positions x (P,)."""
    order = np.argsort(x)
    x, (lowest, low, median, high, highest) = x[order], np.quantile(draws[:, order], QUANTILES, axis=0)
    for ends, alpha in (((lowest, highest), 0.2), ((low, high), 0.35)):
        if np.ptp(x):
            axes.fill_between(x, *ends, color=COLOURS[0], alpha=alpha, linewidth=0)
        else:
            axes.vlines(x, *ends, color=COLOURS[0], alpha=alpha, linewidth=14)
    axes.plot(x, median, color=COLOURS[0], marker="" if np.ptp(x) else "_")
