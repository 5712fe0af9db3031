"""Figures of the diagnostics. `diagnoses` maps a label, such as "raw", to the result of `diagnose`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reion.inference.calibration.checks import INTERVALS, LEVELS, REGIONS
from reion.inference.calibration.scores import Scores
from reion.inference.prior import Prior
from reion.reporting.style import COLOURS, GUIDE, axis_label, colour, panels, plain

Diagnoses = dict[str, dict[str, Any]]

MAX_ESTIMATORS_DRAWN = 24
MAX_RANK_PANELS = 4


def _coverage_axes(axes: Axes, title: str, simulations: int) -> None:
    chance = 2 * np.sqrt(LEVELS * (1 - LEVELS) / simulations)
    axes.fill_between(LEVELS, LEVELS - chance, LEVELS + chance, color=GUIDE, alpha=0.25, linewidth=0)
    axes.set(title=title, xlabel="credibility", ylabel="coverage", xlim=(0, 1), ylim=(0, 1))


def _draw_tarp(axes: Axes, diagnoses: Diagnoses) -> None:
    _coverage_axes(axes, "TARP", next(iter(diagnoses.values()))["rows"])
    for index, (label, diagnosis) in enumerate(diagnoses.items()):
        axes.fill_between(LEVELS, *diagnosis["tarp"]["band"], color=colour(index), alpha=0.3, linewidth=0)
        axes.plot(LEVELS, diagnosis["tarp"]["curve"], color=colour(index), label=label)


def _draw_ranks(axes: Axes, name: str, diagnoses: Diagnoses) -> None:
    axes.axhspan(*next(iter(diagnoses.values()))["sbc"]["band"], color=GUIDE, alpha=0.25, linewidth=0)
    for index, (label, diagnosis) in enumerate(diagnoses.items()):
        counts = diagnosis["sbc"]["counts"][name]
        axes.stairs(counts, np.linspace(0, 1, len(counts) + 1), color=colour(index), linewidth=1.5, label=label)
    axes.set(xlabel=f"rank of the true {plain(name)}", ylabel="observations", xlim=(0, 1))


def coverage_curves(diagnoses: Diagnoses) -> Figure:
    """Draw coverage against credibility for TARP, the highest-density regions and each parameter's intervals."""
    figure, (tarp, joint, marginal) = panels(3, size=(3.8, 3.7))
    _draw_tarp(tarp, diagnoses)
    for axes, title in ((joint, "highest-density regions"), (marginal, "empirical percentage")):
        _coverage_axes(axes, title, next(iter(diagnoses.values()))["rows"])
    for index, (label, diagnosis) in enumerate(diagnoses.items()):
        joint.plot(LEVELS, diagnosis["highest_density"]["curve"], color=colour(index))
        line = "-" if index == len(diagnoses) - 1 else ":"
        for place, (name, curve) in enumerate(diagnosis["empirical_percentage"]["curves"].items()):
            marginal.plot(LEVELS, curve, line, color=colour(place + 2), label=plain(f"{name}, {label}"))
    tarp.legend(fontsize=8)
    marginal.legend(fontsize=8)
    return figure


def rank_histograms(diagnoses: Diagnoses) -> Figure:
    """Draw the ranks of the true values among the draws, which are uniform for an exact posterior."""
    names = list(next(iter(diagnoses.values()))["sbc"]["counts"])
    figure, all_axes = panels(len(names))
    for axes, name in zip(all_axes, names):
        _draw_ranks(axes, name, diagnoses)
    all_axes[0].legend(fontsize=8)
    return figure


def ranks_and_tarp(diagnoses: Diagnoses) -> Figure:
    """Draw ranks and TARP for each estimator, as in Figures 3 and 5-7 of González-Hernández et al. (2025)."""
    names = list(next(iter(diagnoses.values()))["sbc"]["counts"])[:MAX_RANK_PANELS]
    shown = list(diagnoses.items())[:MAX_ESTIMATORS_DRAWN]
    figure = Figure((3.5 * (len(names) + 1), 2.8 * len(shown)), layout="constrained")
    for row, (label, diagnosis) in zip(figure.subfigures(len(shown), squeeze=False)[:, 0], shown):
        *rank_axes, tarp = row.subplots(1, len(names) + 1)
        for axes, name in zip(rank_axes, names):
            _draw_ranks(axes, name, {label: diagnosis})
        _draw_tarp(tarp, {label: diagnosis})
        row.suptitle(f"{plain(label)}: {diagnosis['verdict']}", x=0.01, horizontalalignment="left", fontweight="bold")
    return figure


def coverage_by_region(diagnoses: Diagnoses, prior: Prior) -> Figure:
    """Draw how often the 68% region holds the truth, in each third of each parameter's prior."""
    figure, all_axes = panels(len(prior))
    level = INTERVALS["68"]
    for axis, (axes, name) in enumerate(zip(all_axes, prior.names)):
        axes.axhline(level, color=GUIDE)
        for index, (label, diagnosis) in enumerate(diagnoses.items()):
            table = diagnosis["regions"]["by_parameter"][name]
            quantiles = (np.arange(REGIONS) + 0.5 + 0.06 * index) / REGIONS
            middles = prior.from_unit(np.tile(quantiles[:, None], len(prior)))[:, axis]
            error = np.sqrt(level * (1 - level) / np.maximum(table["rows"], 1))
            axes.errorbar(middles, np.array(table["coverage"], float), error, fmt="o", color=colour(index), label=label)
        axes.set(
            xlabel=f"median {axis_label(prior, name)}",
            ylabel="coverage of 68% region",
            xscale="log" if prior.distributions[name].log_uniform else "linear",
            xlim=prior.ranges[name],
            ylim=(0, 1),
        )
    all_axes[0].legend(fontsize=8)
    return figure


def sharpness(scores: Scores, prior: Prior) -> Figure:
    """Draw the information gained on each observation, and the widths of the 68% intervals."""
    figure, (gain, *others) = panels(1 + len(prior))
    gain.hist(np.maximum(scores.log_score, -10), 30, color=COLOURS[0])
    gain.axvline(0, color=GUIDE)
    gain.set(xlabel="log q(θ true | x) − log prior", ylabel="observations")
    widths = prior.from_unit(scores.quantiles[:, 3]) - prior.from_unit(scores.quantiles[:, 1])
    for axes, name, median, width in zip(others, prior.names, prior.from_unit(scores.median).T, widths.T):
        axes.semilogy(median, width, ".", color=COLOURS[0], markersize=3)
        axes.set(xlabel=f"median {axis_label(prior, name)}", ylabel="width of 68% interval")
    return figure


def predictive_bands(observed: np.ndarray, replicated: np.ndarray, deviations: np.ndarray, title: str) -> Figure:
    """Observed statistics (m,) over the bands of their replications (n, m), and below them their deviations (m,)."""
    figure = Figure((8, 5), layout="constrained")
    values, residuals = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    edges = np.arange(len(observed) + 1) - 0.5
    for sigmas, (label, level) in enumerate(INTERVALS.items(), 1):
        low, high = np.quantile(replicated, [(1 - level) / 2, (1 + level) / 2], axis=0)
        values.stairs(high, edges, baseline=low, fill=True, color=COLOURS[0], alpha=0.4 / sigmas, label=f"{label}%")
        residuals.axhspan(-sigmas, sigmas, color=COLOURS[0], alpha=0.4 / sigmas, linewidth=0)
    values.plot(observed, ".", color="black", label="observed")
    values.set(ylabel="value", title=f"Simulations from the posterior: {title}")
    values.legend(fontsize=8)
    residuals.plot(deviations, ".", color="black")
    residuals.set(xlabel="statistic", ylabel="deviation (σ)")
    return figure
