"""Figures of the data, the training and the recovery."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hpc.store import Rows
from reion.inference.calibration.recovery import LOGARITHMIC, fractional_errors
from reion.inference.calibration.scores import Scores
from reion.inference.prior import Prior
from reion.reporting.style import COLOURS, GUIDE, axis_label, colour, named_values, panels, plain

MAX_POINTS = 1000
MAX_CONTOUR_PARAMETERS = 10
MIN_FOR_OWN_SMOOTHING = 100  # GetDist fails to choose a bandwidth for very few points
MAX_VALUES_DRAWN = 2000


def simulations_as_curves(
    simulations: Rows,
    prior: Prior,
    positions: np.ndarray | None = None,
    labels: tuple[str, str] = ("entry", "x"),
    xscale: str = "linear",
) -> Figure:
    """Draw the values of each simulation as a curve, over `positions` or else over their indices."""
    figure, (axes,) = panels(1, size=(8, 3.2))
    for index, (x, theta) in enumerate(zip(simulations["x"], simulations["theta"])):
        values = x.ravel()[:MAX_VALUES_DRAWN]
        along = np.arange(len(values)) if positions is None else positions
        axes.plot(along, values, ".-", color=colour(index), label=named_values(prior, theta))
    axes.set(xlabel=labels[0], ylabel=labels[1], xscale=xscale)
    axes.legend(fontsize=8)
    return figure


def loss_curves(compressor: dict[str, Any] | None, entry: dict[str, Any]) -> Figure | None:
    """Draw the losses of the compressor and of one estimator by epoch; None if neither was trained."""
    groups = {"compressor": [compressor["losses"]] if compressor else [], entry["label"]: entry["losses"]}
    groups = {title: losses for title, losses in groups.items() if losses and losses[0]["training"]}
    if not groups:
        return None
    figure, all_axes = panels(len(groups), size=(5, 3.2))
    for axes, (title, members) in zip(all_axes, groups.items()):
        for index, losses in enumerate(members):
            epochs = np.arange(len(losses["training"])) + 1
            axes.plot(epochs, losses["training"], ":", color=colour(index), label=None if index else "training")
            axes.plot(epochs, losses["validation"], color=colour(index), label=None if index else "validation")
        axes.set(title=plain(title), xlabel="epoch", ylabel="loss")
        axes.legend()
    return figure


def recovery(scores: Scores, compressed: Rows | None, prior: Prior) -> Figure:
    """Draw the posteriors' medians and 68% intervals against the truth, with any estimates of the compressor alone."""
    figure, all_axes = panels(len(prior), size=(4.4, 4))
    truth, quantiles = (
        prior.from_unit(scores.truth[:MAX_POINTS]),
        prior.from_unit(scores.quantiles[:MAX_POINTS]),
    )
    for index, axes in enumerate(all_axes):
        _, low, median, high, _ = quantiles[..., index].T
        if compressed:
            alone = prior.from_flattened(compressed["summaries"][:MAX_POINTS])[:, index]
            axes.plot(truth[:, index], alone, "x", color=COLOURS[2], markersize=3, label="compressor alone")
            axes.legend(fontsize=8)
        axes.vlines(truth[:, index], low, high, color=COLOURS[1], linewidth=0.6, alpha=0.6)
        axes.plot(truth[:, index], median, ".", color=COLOURS[0], markersize=3)
        axes.axline((prior.low[index],) * 2, (prior.high[index],) * 2, color=GUIDE, linewidth=1)
        if prior.distributions[prior.names[index]].log_uniform:
            axes.set(xscale="log", yscale="log")
        axes.set(xlabel=f"true {axis_label(prior, prior.names[index])}", ylabel="posterior median and 68%")
    return figure


def _triangle(
    samples: dict[str, np.ndarray], labels: list[str], marks: Iterable[float], ranges: Any = None, filled: bool = True
) -> Figure:
    import getdist
    from getdist import MCSamples, plots
    from matplotlib import pyplot

    names = [f"p{index}" for index in range(min(len(labels), MAX_CONTOUR_PARAMETERS))]
    options: dict[str, Any] = {"names": names, "ranges": dict(zip(names, ranges or ()))}
    if min(map(len, samples.values())) < MIN_FOR_OWN_SMOOTHING:
        options["settings"] = {"smooth_scale_1D": 0.5, "smooth_scale_2D": 0.5}
    getdist.chains.print_load_details = False
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)  # GetDist remarks on every smoothing choice
    try:
        chains = [
            MCSamples(samples=values[:, : len(names)], label=label, **options) for label, values in samples.items()
        ]
        plotter = plots.get_subplot_plotter(width_inch=2 + 1.3 * len(names) if len(names) > 1 else 3.5)
        plotter.triangle_plot(
            chains,
            filled=filled,
            contour_colors=[colour(index) for index in range(len(chains))],
            markers=dict(zip(names, marks)),
            legend_labels=list(map(plain, samples)) if len(samples) > 1 else [],
            legend_loc="upper right",
        )
    finally:
        logging.disable(previous)
    # Set here, because GetDist would read a name as LaTeX.
    for index, label in enumerate(labels[: len(names)]):
        plotter.subplots[-1, index].set_xlabel(label)
        if index:
            plotter.subplots[index, 0].set_ylabel(label)
    pyplot.close(plotter.fig)
    return plotter.fig


def contours(
    samples: dict[str, np.ndarray], truth: np.ndarray | None, prior: Prior, filled: bool = True, title: str = ""
) -> Figure:
    """Draw the 68% and 95% contours of labelled draws (n, d), with the truth dashed."""
    # GetDist's densities and tick labels lose the digits that follow a large offset.
    offsets = prior.offsets
    labels = [
        axis_label(prior, name) + (f" {'−' if offset > 0 else '+'} {abs(offset):.16g}" if offset else "")
        for name, offset in zip(prior.names, offsets)
    ]
    logarithmic = np.array([bool(prior.distributions[name].log_uniform) for name in prior.names]) & (offsets == 0)
    labels = [f"log₁₀ {label}" if is_log else label for label, is_log in zip(labels, logarithmic)]

    def drawn(theta: np.ndarray) -> np.ndarray:
        return np.log10(theta, out=theta - offsets, where=logarithmic)

    ranges = list(zip(drawn(prior.low), drawn(prior.high)))
    marks = () if truth is None else drawn(truth)
    figure = _triangle({label: drawn(values) for label, values in samples.items()}, labels, marks, ranges, filled)
    figure.suptitle(plain(title), y=1.04)
    return figure


def traces(steps: np.ndarray, walkers: np.ndarray, burn_in: int, title: str, prior: Prior) -> Figure:
    """Draw the paths of walkers (steps, count, d), as in Figure 19 of Zhao et al. (2022)."""
    figure, all_axes = panels(len(prior), size=(5, 2.4))
    for axes, paths, name in zip(all_axes, walkers.transpose(2, 0, 1), prior.names):
        axes.plot(steps + 1, paths, color=COLOURS[0], linewidth=0.4, alpha=0.4)
        axes.axvline(burn_in, color=GUIDE, linestyle="--")
        axes.set(xlabel="step", ylabel=axis_label(prior, name), xscale="log", title=plain(title))
    return figure


def fractional_error_contours(scores: Scores, compressed: Rows | None, prior: Prior) -> Figure:
    """Draw the central 96% of the fractional errors, as in Figures 5 and 10 of Zhao et al. (2022)."""
    truth = prior.from_unit(scores.truth)
    estimates = {"compressor": prior.from_flattened(compressed["summaries"])} if compressed else {}
    samples = {}
    for label, estimate in (estimates | {"posterior median": prior.from_unit(scores.median)}).items():
        errors = fractional_errors(estimate, truth, prior.names)
        low, high = np.quantile(errors, [0.02, 0.98], axis=0, method="nearest")
        samples[label] = errors[((errors >= low) & (errors <= high))[:, :MAX_CONTOUR_PARAMETERS].all(1)]
    labels = [plain(f"ε({name.removeprefix(LOGARITHMIC)})") for name in prior.names]
    return _triangle(samples, labels, np.zeros(len(prior)))
