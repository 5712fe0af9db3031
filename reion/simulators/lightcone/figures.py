"""Pictures of lightcones."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpc.store import Rows
from reion.cosmology.background import CMB_KELVIN
from reion.inference.prior import Prior
from reion.reporting.style import COLOURS, GUIDE, colour, draw_bands, named_values, panels, plain

HIGHEST_SHOWN = 20.0  # a redshift


def lightcone_strips(simulations: Rows, redshifts: np.ndarray, box_mpc: float, prior: Prior) -> Figure:
    """Draw one cut along each lightcone, with its slice means removed, above their histories x_HI(z)."""
    count = len(simulations["x"])
    figure = Figure((11, 1.35 * count + 1.8), layout="constrained")
    *strips, history = figure.subplots(count + 1, sharex=True)
    for index, axes in enumerate(strips):
        x, theta, x_hi = (simulations[name][index] for name in ("x", "theta", "x_hi"))
        cut = x[0] - x.mean((0, 1), dtype=np.float32)
        sky = (np.arange(len(cut)) + 0.5) * box_mpc / len(cut)
        image = axes.pcolormesh(redshifts, sky, cut, cmap="RdBu_r", vmin=-25, vmax=25)
        axes.set_ylabel("Mpc")
        axes.set_title(named_values(prior, theta), fontsize=9, color=colour(index))
        history.plot(redshifts, x_hi, color=colour(index))
    history.set(xlabel="redshift", ylabel="neutral fraction", ylim=(-0.03, 1.03))
    figure.colorbar(image, ax=strips, label="δT − slice mean (mK)", pad=0.01)
    return figure


def _strip(axes: Axes, cut: np.ndarray, title: str, **colours: Any) -> None:
    axes.imshow(cut, aspect="auto", **colours)
    axes.set_title(title, fontsize=9)
    axes.set(xticks=[], yticks=[])


def _observation(axes: Axes, x: np.ndarray) -> None:
    cut = x[len(x) // 2]
    reach = float(np.abs(cut).max()) or 1.0
    _strip(axes, cut, f"what the network is given (±{reach:.3g} mK)", cmap="RdBu_r", vmin=-reach, vmax=reach)


def kernels_and_responses(x: np.ndarray, kernels: np.ndarray, responses: np.ndarray) -> Figure:
    """Draw kernels (K, k, k, k) plane by plane, beside their responses, as in Figure 7 of Zhao et al. (2022)."""
    figure = Figure((11, 1.3 * (len(kernels) + 1)), layout="constrained")
    top, *rows = figure.subplots(len(kernels) + 1, 2, width_ratios=[1, 4])
    top[0].set_axis_off()
    _observation(top[1], x)
    for (left, right), kernel, response in zip(rows, kernels, responses):
        reach = np.abs(kernel).max()
        left.imshow(np.hstack(list(kernel)), cmap="RdBu_r", vmin=-reach, vmax=reach)
        left.set(xticks=np.arange(1, len(kernel)) * len(kernel) - 0.5, xticklabels=[], yticks=[])
        left.grid(color="black")
        _strip(right, response[len(response) // 2], "", cmap="viridis")
    return figure


def saliency_maps(x: np.ndarray, gradients: np.ndarray, prior: Prior) -> Figure:
    """Draw ln |∂ summary / ∂x| from gradients (d, n, n, slices), as in Figure 8 of Zhao et al. (2022)."""
    figure = Figure((11, 1.3 * (len(gradients) + 1)), layout="constrained")
    top, *rows = figure.subplots(len(gradients) + 1)
    _observation(top, x)
    for axes, gradient, name in zip(rows, gradients, prior.names):
        size = np.log(np.abs(gradient[len(x) // 2]) + 1e-30)
        _strip(axes, size, plain(name), cmap="magma", vmin=np.quantile(size, 0.2), vmax=np.quantile(size, 0.999))
    return figure


def histories(draws: Rows, z: np.ndarray) -> Figure | None:
    """Draw whichever of x_HI(z), T_S(z) and τ are among a posterior's draws (n, ...)."""
    labels = {"neutral_fraction": r"$x_\mathrm{HI}$", "spin_temperature": r"$T_S$ [K]", "tau": "τ"}
    if not (names := [name for name in labels if name in draws]):
        return None
    figure, all_axes = panels(len(names))
    shown = z <= HIGHEST_SHOWN
    for axes, name in zip(all_axes, names):
        if name == "tau":
            axes.hist(draws[name], 30, density=True, color=COLOURS[0], alpha=0.6)
            axes.set(xlabel=labels[name], yticks=[])
            continue
        draw_bands(axes, z[shown], draws[name][:, shown])
        axes.set(xlabel="z", ylabel=labels[name])
        if name == "spin_temperature":
            axes.semilogy(z[shown], CMB_KELVIN * (1 + z[shown]), color=GUIDE, linestyle="--", label="CMB")
            axes.legend()
    return figure
