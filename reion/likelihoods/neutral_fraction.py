"""Measurements of the mean neutral fraction, and limits on it, such as those from dark pixels in quasars' spectra."""

from typing import TYPE_CHECKING

import numpy as np

from hpc.errors import BadInput
from hpc.store import Rows
from reion.cosmology.grids import linear_weights
from reion.inference.rounds.terms import SimulatedTerm
from reion.io.measurement_errors import build_value_columns, read_measured_values
from reion.io.measurements import Table, TableSource
from reion.likelihoods.base import (
    PUBLISHED,
    GaussianErrors,
    GaussianMeasurements,
    GaussianTerm,
    Predictor,
    require_quantity,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = {"z": ("redshift",), **build_value_columns("x_HI", ("xhi", "neutral_fraction"))}
MAX_ROW_COUNT = 1000  # each row is an output of the emulator


class NeutralFraction(GaussianMeasurements):
    """The model is the box's mean x_HI, linear in z between its nodes."""

    def term(self, key: str, source: TableSource | None, predictor: Predictor) -> _Term:
        advice = "the torch engine with a simulator.template"
        require_quantity(key, predictor, "neutral_fraction", ("history_redshifts",), advice)
        table = self.read_table(key, source or PUBLISHED / "neutral_fraction.csv", COLUMNS)
        return _Term(table, predictor.axes["history_redshifts"], self.limit_confidence)


class _Term(GaussianTerm, SimulatedTerm):
    title, quantity = "the neutral fraction", "x_HI"

    def __init__(self, table: Table, nodes: np.ndarray, limit_confidence: float | None) -> None:
        self.redshifts = table.numbers("z")
        if len(self.redshifts) > MAX_ROW_COUNT:
            raise BadInput(f"{table.origin} has {len(self.redshifts):,} rows; allowed: up to {MAX_ROW_COUNT:,}")
        self.data = GaussianErrors(read_measured_values(table, "x_HI", "", (0, 1), limit_confidence))
        table.require((self.data.values >= 0) & (self.data.values <= 1), "x_HI", "between 0 and 1")
        table.require(
            (nodes.min() <= self.redshifts) & (self.redshifts <= nodes.max()),
            "z",
            f"from {nodes.min():.2f} to {nodes.max():.2f}, as simulated; a lower simulator.z_min extends that",
        )
        self.weights = linear_weights(-self.redshifts, -nodes)

    def contents(self) -> list[np.ndarray]:
        return [self.redshifts, *self.data.contents()]

    def observe(self, quantities: Rows) -> np.ndarray:
        return quantities["neutral_fraction"] @ self.weights.T

    def figure(self, values: np.ndarray) -> Figure:
        from reion.reporting.style import draw_bands, panels

        figure, (axes,) = panels(1)
        draw_bands(axes, self.redshifts, values)
        self.data.draw(axes, self.redshifts)
        axes.set(xlabel="z", ylabel=r"$x_\mathrm{HI}$")
        return figure
