"""A forecast: a campaign's errors for several integration times and wedges, as a table and a figure."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from reion.inference.prior import Prior
from reion.reporting.text import TextTable
from reion.simulators.lightcone.telescope import Telescope

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REDSHIFTS_IN_TABLE = 4
NOTE = (
    "σ is half the 68% interval, as a mean over the test set; for x_HI, over the lightcones in which it lies between "
    "0.1 and 0.9 at that redshift."
)


class Outlook(NamedTuple):
    """One way of observing, and the metrics of the model that was trained for it."""

    telescope: Telescope
    metrics: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.telescope.hours:g} h, {self.wedge}"

    @property
    def wedge(self) -> str:
        degrees, buffer = self.telescope.wedge_degrees, self.telescope.wedge_buffer
        words = {0: "no wedge", 90: "horizon wedge"}.get(degrees, f"{degrees:g}° wedge")  # type: ignore[call-overload]
        return f"{words} + {buffer:g}/Mpc" if buffer else words

    def sigma(self, parameter: str) -> float:
        return self.metrics["test"]["sharpness"]["widths"]["68"][parameter] / 2

    @property
    def history_sigma(self) -> np.ndarray:
        """σ of x_HI at each redshift; NaN where too few lightcones are being reionized."""
        return np.array(self.metrics["history"]["x_hi_sigma"], float)


def forecast_table(outlooks: list[Outlook], field: str) -> TextTable:
    """`field` is a sentence on the size of the simulated field."""
    names, z = outlooks[0].metrics["parameters"], outlooks[0].metrics["history"]["redshifts"]
    shown = ((np.arange(REDSHIFTS_IN_TABLE) + 0.5) / REDSHIFTS_IN_TABLE * len(z)).astype(int)
    rows = [
        [
            each.label,
            *(f"{each.sigma(name):.3g}" for name in names),
            *(f"{sigma:.3f}" if np.isfinite(sigma) else "" for sigma in each.history_sigma[shown]),
            each.metrics["verdict"],
        ]
        for each in outlooks
    ]
    header = ["observation", *(f"σ of {name}" for name in names), *(f"σ of x_HI({z[n]:.1f})" for n in shown), "verdict"]
    return TextTable(header, rows, "The forecast", f"{NOTE} {field}")


def forecast_figure(outlooks: list[Outlook], prior: Prior) -> Figure:
    """Draw each parameter's σ against hours for each wedge, and σ of x_HI against redshift."""
    from reion.reporting.style import axis_label, colour, panels

    figure, (*of_parameters, of_history) = panels(len(prior) + 1, columns=3, size=(3.6, 3.0))
    wedges = list(dict.fromkeys(each.wedge for each in outlooks))
    hours = sorted({each.telescope.hours for each in outlooks}, reverse=True)
    for axes, name in zip(of_parameters, prior.names):
        for number, wedge in enumerate(wedges):
            points = sorted((each.telescope.hours, each.sigma(name)) for each in outlooks if each.wedge == wedge)
            axes.plot(*zip(*points), "o-", color=colour(number), label=wedge)
        axes.set(xlabel="hours", xscale="log", ylabel=f"σ of {axis_label(prior, name)}", ylim=(0, None))
    for each in outlooks:
        style = ("-", "--", ":", "-.")[hours.index(each.telescope.hours) % 4]
        z = each.metrics["history"]["redshifts"]
        of_history.plot(z, each.history_sigma, style, color=colour(wedges.index(each.wedge)), label=each.label)
    of_history.set(xlabel="$z$", ylabel=r"$\sigma$ of $x_\mathrm{HI}$", ylim=(0, None))
    for axes in (of_parameters[0], of_history):
        axes.legend(fontsize="small")
    return figure
