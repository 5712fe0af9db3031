"""UV luminosity functions of galaxies, with Gaussian errors in φ. The model is a closed form."""

from typing import TYPE_CHECKING

import numpy as np

from hpc.errors import BadInput
from reion.inference.rounds.terms import ClosedFormTerm
from reion.io.measurement_errors import build_value_columns, read_measured_values
from reion.io.measurements import Table, TableSource
from reion.likelihoods.base import PUBLISHED, GaussianErrors, GaussianMeasurements, GaussianTerm, Predictor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = {
    "z": ("redshift",),
    "M_UV": ("muv", "m_1500", "m1500", "magnitude", "mag", "m", "uvmag"),
    **build_value_columns("phi"),
}
REDSHIFT_RANGE, MAGNITUDE_RANGE = (0.0, 35.0), (-30.0, 0.0)


class LuminosityFunction(GaussianMeasurements):
    """Galaxies brighter than the magnitude `brightest` are left out, because the model has no dust."""

    brightest: float = -20.0

    def term(self, key: str, source: TableSource | None, predictor: Predictor) -> _Term:
        if "log10_uvlf" not in predictor.closed_forms:
            raise BadInput(f'{key} needs the torch engine with simulator.template = "simple" or "Park19"')
        table = self.read_table(key, source or PUBLISHED / "luminosity_function.csv", COLUMNS, predictor.little_h)
        return _Term(table, self, predictor)


class _Term(GaussianTerm, ClosedFormTerm):
    title = "luminosity functions"

    def __init__(self, table: Table, settings: LuminosityFunction, predictor: Predictor) -> None:
        z, magnitudes = table.numbers("z"), table.numbers("M_UV")
        for name, values, (low, high) in (("z", z, REDSHIFT_RANGE), ("M_UV", magnitudes, MAGNITUDE_RANGE)):
            table.require((low < values) & (values < high), name, f"between {low:g} and {high:g}")
        data = GaussianErrors(read_measured_values(table, "phi", "1/Mpc3", (0, np.inf), settings.limit_confidence))
        table.require(data.values >= 0, "phi", "a density of 0 or more, and not its logarithm")
        used = magnitudes >= settings.brightest
        if not used.any():
            raise BadInput(
                f"{table.origin} has no galaxies fainter than brightest = {settings.brightest:g}; lower that setting"
            )
        self.redshifts, self.magnitudes, self.data = z[used], magnitudes[used], data.select_rows(used)
        self.excluded_redshifts, self.excluded_magnitudes = z[~used], magnitudes[~used]
        self.excluded_data, self.excluded_row_count = data.select_rows(~used), int((~used).sum())
        self.log10_uvlf = predictor.closed_forms["log10_uvlf"]

    def contents(self) -> list[np.ndarray]:
        return [self.redshifts, self.magnitudes, *self.data.contents()]

    def predict(self, theta: np.ndarray) -> np.ndarray:
        return 10 ** self.log10_uvlf(theta, self.redshifts, self.magnitudes)

    def figure(self, values: np.ndarray) -> Figure:
        from reion.reporting.style import GUIDE, draw_bands, panels

        redshifts = np.union1d(self.redshifts, self.excluded_redshifts)
        figure, all_axes = panels(len(redshifts), columns=4, size=(3.0, 2.8))
        for axes, z in zip(all_axes, redshifts):
            if len(rows := np.flatnonzero(self.redshifts == z)):
                draw_bands(axes, self.magnitudes[rows], values[:, rows])
                self.data.draw(axes, self.magnitudes[rows], rows)
            if len(rows := np.flatnonzero(self.excluded_redshifts == z)):
                style = {"markerfacecolor": "white", "label": "cut, not fitted"}
                self.excluded_data.draw(axes, self.excluded_magnitudes[rows], rows, GUIDE, **style)
                axes.legend(fontsize="small")
            axes.set(xlabel=r"$M_\mathrm{UV}$", ylabel=r"$\phi$ [1/Mpc³/mag]", yscale="log", title=f"z = {z:g}")
            axes.locator_params("x", nbins=4)
        return figure
