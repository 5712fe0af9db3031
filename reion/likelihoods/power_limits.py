"""Upper limits on the 21-cm power spectrum.

A measured Δ² = d, with variance σ², is the signal plus a positive systematic of unknown size. With the model m taken
through the window functions, and its own error of a fraction f (HERA Collaboration 2022),

    ln L = Σ ln Φ((d − m) / √(σ² + f² m²)).
"""

from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from pydantic import Field

from hpc.errors import BadInput
from hpc.store import Rows
from reion.cosmology.grids import linear_weights
from reion.inference.rounds.terms import SimulatedTerm
from reion.io.measurements import Table, TableSource
from reion.likelihoods.base import PUBLISHED, Measurements, Predictor, require_quantity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = {
    "z": ("redshift",),
    "k": (),
    "delta2": ("delta_squared", "deltasq"),
    "sigma": ("err", "error"),
    "variance": ("var",),
    "limit": ("upper_limit",),
}
WINDOW_COLUMNS = {"row": (), "k": (), "weight": ()}
MIN_POWER = 1e-2  # mK²; no telescope tells less from none
WINDOW_SUMS = 0.5, 1.05
MAX_REACH = 0.5  # of a box length: how far beyond the centre of the first or the last box a band may lie
MAX_BAND_COUNT, MAX_ROW_COUNT = 100, 20_000  # the windows are a dense array of rows × bands × k
FAR_TAIL = -12.0  # where erfc nears underflow in float32


class PowerLimits(Measurements):
    """Limits on Δ²(k) in bands of redshift.

    Attributes:
        windows: for the user's table, the weights with which each of its rows averages Δ² over k.
        k_unit: of a table that does not state it.
        model_error: f.
    """

    windows: TableSource | None = None
    k_unit: Literal["1/Mpc", "h/Mpc"] | None = None
    model_error: float = Field(0.2, ge=0, le=10)

    def term(self, key: str, source: TableSource | None, predictor: Predictor) -> _Term:
        advice = "the torch engine with a simulator.template and simulator.power_bands"
        require_quantity(key, predictor, "power", ("power_redshifts", "power_k"), advice)
        if self.windows and isinstance(self.table, list):
            raise BadInput(f"{key}.windows numbers the rows of one table, but {key}.table is a list; merge the tables")
        windows = self.windows
        if source is None:
            if windows:
                raise BadInput(f"{key}.windows needs a table of your own; HERA's limits come with theirs")
            windows = str(PUBLISHED / "power_windows.csv")
        table = self.read_table(key, source or PUBLISHED / "power_limits.csv", COLUMNS, predictor.little_h)
        k = self._wavenumbers(table, key, self.k_unit)
        rows, window_k, weights = np.arange(len(k)), k, np.ones(len(k))
        if windows:
            of_windows = Table(windows, WINDOW_COLUMNS, f"{key}.windows", predictor.little_h)
            window_k = self._wavenumbers(of_windows, key, self.k_unit)
            rows, weights = _window_weights(of_windows, window_k, k)
        return _Term(table, k, (rows, window_k, weights), self.model_error, predictor.axes)

    @staticmethod
    def _wavenumbers(table: Table, key: str, setting: str | None) -> np.ndarray:
        """Return k in 1/Mpc. Its unit has to be stated, by the table or by the setting."""
        k, stated = table.numbers("k", "1/Mpc", positive=True), table.stated_unit("k")
        if not stated and not setting:
            raise BadInput(
                f"{table.origin} does not say whether k is in 1/Mpc or h/Mpc; "
                f"name the column `k [1/Mpc]` or `k [h/Mpc]`, or set {key}.k_unit"
            )
        factor = table.factor("k", setting or stated, "1/Mpc")
        if stated and not np.isclose(factor, table.factor("k", stated, "1/Mpc")):
            raise BadInput(f'{key}.k_unit = "{setting}", but {table.origin} has k in {stated}')
        return k if stated else k * factor


def _window_weights(table: Table, window_k: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the limit that each weight belongs to, and the weights."""
    numbers, weights = table.numbers("row"), table.numbers("weight")
    table.require(np.isin(numbers, 1 + np.arange(len(k))), "row", f"the number of a limit, from 1 to {len(k)}")
    rows = numbers.astype(int) - 1
    sums = np.bincount(rows, weights, len(k))
    for row, total in enumerate(sums):
        if not WINDOW_SUMS[0] <= total <= WINDOW_SUMS[1]:
            raise BadInput(f"{table.origin}: the weights of row {row + 1} sum to {total:.3g}, and not to about 1")
        if not 0.99 * window_k[rows == row].min() <= k[row] <= 1.01 * window_k[rows == row].max():
            raise BadInput(f"{table.origin}: the window of row {row + 1} does not hold that limit's k; check its unit")
    return rows, weights


def _power_and_error(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return d and σ in mK², from any two of d, σ (or σ²) and the 2σ limit d + 2σ."""
    errors, values = (
        [name for name in names if name in table] for names in (("sigma", "variance"), ("delta2", "limit"))
    )
    if len(errors) > 1 or not values or len(errors) + len(values) < 2:
        raise BadInput(f"{table.origin} needs two of these columns: `delta2`; `sigma` or `variance`; the 2σ `limit`")
    given = {name: table.numbers(name, "mK2", like=values[0]) for name in values}
    if errors == ["variance"]:
        scale = table.factor(values[0], table.stated_unit(values[0]) or "mK2", "mK2")
        sigma = np.sqrt(table.numbers("variance", "mK4", positive=True)) * (
            1 if table.stated_unit("variance") else scale
        )
    elif errors:
        sigma = table.numbers("sigma", "mK2", like=values[0], positive=True)
    else:
        sigma = (given["limit"] - given["delta2"].clip(min=0)) / 2
        table.require(sigma > 0, "limit", "above `delta2`")
    power = (given["delta2"] if "delta2" in given else given["limit"] - 2 * sigma).clip(min=0)
    if "limit" in given:
        table.require(np.isclose(given["limit"], power + 2 * sigma, rtol=0.05), "limit", "max(delta2, 0) + 2 sigma")
    return power, sigma


class _Term(SimulatedTerm):
    """It observes log₁₀ Δ² in each band of redshift, at the simulator's own k. Beyond those, Δ² is taken to be flat."""

    title, quantity = "limits on the 21-cm power", "log₁₀ Δ²"

    def __init__(
        self, table: Table, k: np.ndarray, windows: tuple[np.ndarray, ...], model_error: float, axes: Rows
    ) -> None:
        self.k, self.model_error, self.model_k = k, model_error, axes["power_k"]
        self.power, self.sigma = _power_and_error(table)
        z, centres = table.numbers("z"), axes["power_redshifts"]
        reach = MAX_REACH * np.diff(centres)[[0, -1]] if len(centres) > 1 else np.full(2, 0.1)
        low, high = centres[0] - reach[0], centres[-1] + reach[1]
        advice = "change simulator.z_min or simulator.boxes"
        table.require((low <= z) & (z <= high), "z", f"within the lightcone, from {low:.2f} to {high:.2f}; {advice}")
        table.require(k >= self.model_k[0], "k", f"at least {self.model_k[0]:.3g}/Mpc; a larger box has lower ones")
        self.redshifts, self.band = np.unique(z, return_inverse=True)
        if len(self.redshifts) > MAX_BAND_COUNT or len(k) > MAX_ROW_COUNT:
            raise BadInput(
                f"{table.origin} has {len(k):,} limits at {len(self.redshifts):,} distinct redshifts; allowed: up to "
                f"{MAX_ROW_COUNT:,} limits at {MAX_BAND_COUNT} redshifts. Give the limits of one band the same `z`"
            )
        self.to_bands = linear_weights(self.redshifts, centres)
        rows, window_k, weights = windows
        by_band = np.zeros((len(k), len(self.redshifts), len(self.model_k)))
        np.add.at(
            by_band, (rows, self.band[rows]), weights[:, None] * linear_weights(np.log(window_k), np.log(self.model_k))
        )
        self.windows = by_band.reshape(len(k), -1)

    def contents(self) -> list[np.ndarray]:
        return [self.redshifts, self.windows, self.power, self.sigma, np.array(self.model_error)]

    def observe(self, quantities: Rows) -> np.ndarray:
        return np.log10(self.to_bands @ quantities["power"] + MIN_POWER).reshape(len(quantities["power"]), -1)

    def log_likelihood(self, values: np.ndarray, theta: np.ndarray) -> np.ndarray:
        # In torch's float32, this is several times as fast as scipy's log_ndtr.
        spectra, windows, power, sigma = (
            torch.tensor(array, dtype=torch.float32) for array in (10**values, self.windows.T, self.power, self.sigma)
        )
        model = spectra @ windows
        gap = (power - model).mul_(torch.addcmul(sigma**2, model, model, value=self.model_error**2).rsqrt_())
        beyond = gap.clamp(max=FAR_TAIL).square_().sub_(FAR_TAIL**2).sum(-1) / 2
        return (gap.clamp_(FAR_TAIL, 6).mul_(-(0.5**0.5)).erfc_().div_(2).log_().sum(-1) - beyond).double().numpy()

    def compute_deviations(self, values: np.ndarray) -> np.ndarray:
        model = 10**values @ self.windows.T
        deviations = (model - self.power).clip(min=0) / np.hypot(self.sigma, self.model_error * model)
        # Negative power was set to zero, so that any model violates it. It counts once the model exceeds the noise.
        return np.where((self.power == 0) & (model < self.sigma), 0, deviations)

    def figure(self, values: np.ndarray) -> Figure:
        from reion.reporting.style import draw_bands, panels

        figure, all_axes = panels(len(self.redshifts))
        for band, (axes, spectra) in enumerate(zip(all_axes, np.split(10**values, len(self.redshifts), 1))):
            rows = self.band == band
            draw_bands(axes, self.model_k, spectra)
            axes.plot(self.k[rows], (self.power + 2 * self.sigma)[rows], "v", color="black", markersize=4)
            axes.set(xlabel="k [1/Mpc]", ylabel="Δ² [mK²]", xscale="log", yscale="log")
            axes.set_title(f"z = {self.redshifts[band]:.3g}, with 2σ limits")
        return figure
