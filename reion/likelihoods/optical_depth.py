"""The Thomson optical depth of the CMB."""

from typing import TYPE_CHECKING

import numpy as np

from hpc.store import Rows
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

COLUMNS = build_value_columns("tau", ("tau_e",))


class OpticalDepth(GaussianMeasurements):
    """Each row of a table is an independent measurement of τ."""

    def term(self, key: str, source: TableSource | None, predictor: Predictor) -> _Term:
        require_quantity(key, predictor, "tau", (), "the torch engine with a simulator.template")
        return _Term(self.read_table(key, source or PUBLISHED / "tau.csv", COLUMNS), self.limit_confidence)


class _Term(GaussianTerm, SimulatedTerm):
    title, quantity = "the CMB's optical depth", "τ"

    def __init__(self, table: Table, limit_confidence: float | None) -> None:
        self.data = GaussianErrors(read_measured_values(table, "tau", "", (0, 1), limit_confidence))
        table.require((self.data.values >= 0) & (self.data.values < 1), "tau", "between 0 and 1")

    def contents(self) -> list[np.ndarray]:
        return self.data.contents()

    def observe(self, quantities: Rows) -> np.ndarray:
        return quantities["tau"].reshape(-1, 1)

    def figure(self, values: np.ndarray) -> Figure:
        from reion.reporting.style import COLOURS, panels

        figure, (axes,) = panels(1)
        reach = 4 * max(self.data.plus.max(), self.data.minus.max())
        tau = np.linspace(self.data.values.min() - reach, self.data.values.max() + reach, 200)
        likelihood = np.exp(self.data.log_likelihood(tau[:, None]))
        axes.hist(values[:, 0], 25, density=True, color=COLOURS[0], alpha=0.6, label="posterior")
        axes.plot(tau, likelihood / np.trapezoid(likelihood, tau), color="black", label="data")
        axes.set(xlabel="τ", yticks=[])
        axes.legend()
        return figure
