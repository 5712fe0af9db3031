"""Tables of band powers, with one row for each bin that was measured."""

from collections.abc import Collection, Mapping

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Dataset
from reion.io.measurements import Table, TableSource
from reion.io.name_mapping import ErrorHint
from reion.simulators.lightcone.band_powers.estimator import UNIT, BandPowers
from reion.simulators.lightcone.geometry import LINE_HZ

COLUMNS = {
    "z": ("redshift",),
    "frequency": ("freq", "nu"),
    "k": (),
    "k_par": ("kpar", "k_parallel"),
    "k_perp": ("kperp", "kper"),
    "power": ("p", "pk", "p(k)", "p_k"),
    "delta2": ("delta_squared", "deltasq", "delta_sq", "delta_2", "delta^2", "dsq", "δ²", "δ2"),
    "noise": (),
    "sigma": ("err", "error"),
}


class BandPowerTable:
    """A table whose rows are sorted into the bins of `estimator`. The other arguments are those of `Table`.

    Attributes:
        is_measured: (bands, ...) whether each bin has a row.
    """

    def __init__(
        self,
        source: TableSource | Dataset,
        key: str,
        estimator: BandPowers,
        mapped: Mapping[str, str] | None = None,
        dropped: Collection[str] = (),
        hint: ErrorHint | None = None,
    ) -> None:
        self.table = table = Table(source, COLUMNS, key, estimator.geometry.cosmology.h, mapped, dropped, hint)
        if other := [name for name in ("k", "k_par", "k_perp") if name in table and name not in estimator.edges]:
            raise BadInput(f"{table.origin} has `{other[0]}`, but the bins are in {' and '.join(estimator.edges)}")
        if "power" in table and "delta2" in table:
            raise BadInput(f"{table.origin} has both `power` and `delta2`; remove one")
        k = {name: self._wavenumbers(name) for name in estimator.edges}
        self.k = np.linalg.norm(list(k.values()), axis=0)
        places = [self._bands(estimator.bins.band_redshifts)]
        for name, edges in estimator.edges.items():
            inside = (edges[0] <= k[name]) & (k[name] < edges[-1])
            table.require(inside, name, f"within the bins, from {edges[0]:.3g} to {edges[-1]:.3g}/Mpc")
            places.append(np.digitize(k[name], edges) - 1)
        self.places, self.is_measured = tuple(places), np.zeros(estimator.bins.shape, bool)
        self.is_measured[self.places] = True
        is_first = np.zeros(len(self.k), bool)
        is_first[np.unique(places, axis=1, return_index=True)[1]] = True
        table.require(is_first, next(iter(k)), "in a bin that no earlier row has")

    def _wavenumbers(self, name: str) -> np.ndarray:
        if not self.table.stated_unit(name):
            raise BadInput(
                f"{self.table.origin} does not state the unit of `{name}`; name it `{name} [1/Mpc]` or `{name} [h/Mpc]`"
            )
        return self.table.numbers(name, "1/Mpc")

    def _bands(self, ends: np.ndarray) -> np.ndarray:
        """Return the band of each row: the one whose middle is nearest, if it holds the row's redshift or frequency."""
        table = self.table
        stated = {"z": table.numbers("z")} if "z" in table else {}
        if "frequency" in table:
            stated["frequency"] = LINE_HZ / (1e6 * table.numbers("frequency", "MHz", positive=True)) - 1
        if not stated:
            if len(ends) > 1:
                raise BadInput(f"{table.origin} needs a column `z` or `frequency`, since there are {len(ends)} bands")
            return np.zeros(len(self.k), int)
        band = np.abs(next(iter(stated.values()))[:, None] - ends.mean(1)).argmin(1)
        listed = ", ".join(f"{low:.2f}-{high:.2f}" for low, high in ends)
        for name, z in stated.items():
            is_central = np.abs(z - ends[band].mean(1)) <= np.diff(ends[band])[:, 0] / 4
            table.require(is_central, name, f"near the middle of one of the bands, at z = {listed}")
        return band

    def __contains__(self, name: str) -> bool:
        return name in self.table

    def in_bins(self, name: str) -> np.ndarray:
        """Return `power`, `noise` or `sigma` (bands, ...) in mK² Mpc³, with 0 in bins that have no row.

        In a table with `delta2`, all three are given as Δ² = k³ P / 2π².
        """
        table, values = self.table, np.zeros(self.is_measured.shape)
        data = "delta2" if "delta2" in table else "power"
        column, like = data if name == "power" else name, data if data in table else ""
        if not table.stated_unit(column, like):
            example = "mK2" if data == "delta2" else f"{UNIT}]` or `{column} [K2 Mpc3 / h3"
            raise BadInput(f"{table.origin} does not state the unit of `{column}`; name it `{column} [{example}]`")
        if data == "delta2":
            table.require(self.k > 0, data, "at a k above 0")
            values[self.places] = table.numbers(column, "mK2", like) * 2 * np.pi**2 / self.k**3
        else:
            values[self.places] = table.numbers(column, UNIT, like)
        if name != "power":
            table.require(values[self.places] >= 0, column, "0 or more")
        return values
