"""The report as one self-contained page."""

import base64
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from reion.inference.calibration.checks import CHECKS, FALSE_ALARMS
from reion.inference.prior import Prior
from reion.reporting.goodness_of_fit import build_fit_table, describe_misfits
from reion.reporting.text import CaptionedFigures, TextTable, as_file_name, interval

# The title of each check, and what it asks.
CHECK_TEXTS = {
    "sbc": (
        "SBC ranks (χ² per degree of freedom)",
        "Simulation-based calibration: is the true value equally likely to fall anywhere among the posterior's draws?",
    ),
    "empirical_percentage": (
        "Empirical percentage (distance from the diagonal)",
        "Does each parameter's interval of any credibility hold the truth that often?",
    ),
    "intervals": (
        "68% and 95% intervals (largest miss)",
        "Do the error bars that are usually quoted hold the truth as often as they say?",
    ),
    "highest_density": (
        "Highest-density regions (distance from the diagonal)",
        "Do the joint contours of all parameters hold the truth as often as they say?",
    ),
    "tarp": (
        "TARP (distance from the diagonal)",
        "Tests of accuracy with random points: do balls around random points cover? This also sees a shift.",
    ),
    "regions": (
        "Coverage by region (largest miss)",
        "Do the contours cover in each third of each parameter's prior, and not only on average?",
    ),
    "sharpness": (
        "Information gain (nats)",
        "Does the posterior say more than the prior, which would pass every other check?",
    ),
}


@dataclass
class Content:
    """All that a report shows."""

    settings: dict[str, Any]  # the whole config
    prior: Prior
    metrics: dict[str, Any]
    template: str = "report.html"
    notes: list[str] = field(default_factory=list)
    compressor: str = "a network"  # in words that the number of its weights can follow
    figures: dict[str, list[CaptionedFigures]] = field(default_factory=dict)  # by section of the page
    campaign: TextTable | None = None
    forecast: TextTable | None = None
    tables: list[TextTable] = field(default_factory=list)  # of quantities beside the parameters
    other_methods: dict[str, Any] = field(default_factory=dict)  # their results on each mock, by their names
    mock_notes: list[tuple[str, list[str]]] = field(default_factory=list)  # each with the problems that it found

    def add(self, section: str, name: str, caption: str, *figures: Figure | None) -> None:
        if drawn := [figure for figure in figures if figure is not None]:
            self.figures.setdefault(section, []).append(CaptionedFigures(name, caption, drawn))

    def named_figures(self) -> dict[str, Figure]:
        """Each figure under a name that suits a file. Those that share a caption are numbered."""
        return {
            as_file_name(f"{name}-{number}" if len(figures) > 1 else name): figure
            for groups in self.figures.values()
            for name, _, figures in groups
            for number, figure in enumerate(figures, 1)
        }


def _data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, bbox_inches="tight")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def render(content: Content) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template(content.template).render(
        content=content,
        config=content.settings,
        prior=content.prior,
        settings=json.dumps(content.settings, indent=2),
        metrics=content.metrics,
        misfit_text=describe_misfits(content.metrics.get("fit", [])),
        fit_table=build_fit_table(content.metrics.get("fit", [])),
        checks=CHECK_TEXTS,
        threshold=FALSE_ALARMS / len(CHECKS),
        interval=interval,
        data_url=_data_url,
    )
