"""Simulator kind `table`: existing simulations, dealt out into the sets."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from hpc.errors import BadInput
from hpc.files import digest
from hpc.ranks import world
from hpc.settings import FIRST_EDITION, Added
from hpc.store import Rows
from hpc.streams import stream
from reion.inference.prior import Prior
from reion.io.generic_reader import read_file
from reion.io.name_mapping import NameMapping
from reion.simulators.base import Simulator
from reion.simulators.builder import SetBuilder, Setup, as_stored, column_for, derived_columns
from reion.simulators.table_file import SPLITS, TableFile

MAX_HELD_OUT_BY_DEFAULT = 1000
EDGE_TOLERANCE = 1e-6  # float32 rounding of a value on the prior's edge
MAX_EDGE_SHIFT = 1e-3  # of a parameter's range, where that is narrow beside its offset
MAX_UNCOVERED = 0.1  # of the prior's mass, at either end of a parameter


class Table(Simulator):
    """The settings of a file of simulations that the user has already made."""

    path: str
    map: Annotated[dict[str, str], Added(edition=2, before={})] = {}  # from a name or unit in the file to its meaning
    drop: Annotated[list[str], Added(edition=2, before=[])] = []
    derived: Annotated[list[str], Added(edition=2, before=[])] = []  # columns or arrays that hold derived quantities

    path_settings = ("path",)
    takes_any_parameters = False

    def _file(self, parameters: list[str]) -> TableFile:
        """The table without its derived quantities."""
        path, left_out = Path(self.path), list(self.drop)
        if self.derived:
            names = {f"{name}{suffix}".lower() for name in self.derived for suffix in ("", *SPLITS)}
            variables = read_file(path, names, NameMapping(dropped=self.drop)).variables
            left_out += [name for name in variables if name.lower() in names]
        return TableFile(path, self.map, left_out, parameters)

    def _derived(self, file: TableFile) -> Rows:
        """Each derived quantity (N, ...), in the order of the table's rows."""
        if not self.derived:
            return {}
        data = read_file(file.path, {name.lower() for name in self.derived}, NameMapping(dropped=self.drop))
        quantities = {}
        for name in self.derived:
            keys = [name + suffix for suffix in file.suffixes]
            parts = [
                np.atleast_1d(data.get_real_values(key if key in data.variables else key.lower())[()]) for key in keys
            ]
            quantities[name] = np.concatenate(parts).astype(float)
            if len(quantities[name]) != len(file.theta):
                raise BadInput(f"{file.path}: {name} has {len(quantities[name])} entries for {len(file.theta)} rows")
        return quantities

    def default_sets(self, given: dict[str, Any], compressor_trains: bool) -> dict[str, int]:
        """A tenth each is held out, and the training sets share the rest."""
        try:
            file = self._file([])
        except BadInput as error:
            raise BadInput(f"estimator depends on the size of simulator.path, but {error}") from None
        given = {name: size for name, size in given.items() if isinstance(size, int)}
        held_out = min(MAX_HELD_OUT_BY_DEFAULT, len(file.groups) // 10)
        sizes = {"calibration": held_out, "test": int(file.for_test.sum()) or held_out} | given
        # A set that ends inside a group wastes the rest of that group.
        waste = (2 + compressor_trains) * (int(np.bincount(file.groups).max()) - 1)
        rest = len(file.groups) - (int(file.for_test.sum()) or sizes["test"]) - sizes["calibration"] - waste
        sizes.setdefault("compressor", max(0, rest - given.get("estimator", rest // 2)) * compressor_trains)
        return {"estimator": max(0, rest - sizes["compressor"])} | sizes

    def open(self, setup: Setup, folder: Path) -> SetBuilder:
        file = self._file(setup.prior.names)
        file.read(strict=setup.edition > FIRST_EDITION)
        return _TableBuilder(self, setup, file, self._derived(file))


def _within_prior(file: TableFile, prior: Prior) -> np.ndarray:
    """The table's theta, which has to lie within the prior and to fill it."""
    for name, values, unit, low, high in zip(
        prior.names, file.theta.T, prior.to_unit(file.theta).T, prior.low, prior.high
    ):
        slack = min(EDGE_TOLERANCE * max(abs(low), abs(high)), MAX_EDGE_SHIFT * (high - low))
        # A prior over many decades has a lower edge that may be smaller than the rounding at its upper one.
        slack_below = min(slack, EDGE_TOLERANCE * low) if prior.distributions[name].log_uniform else slack
        outside = np.flatnonzero(~((values >= low - slack_below) & (values <= high + slack)))
        stated = f"prior.{name} = [{low:.15g}, {high:.15g}]"
        if len(outside):
            raise BadInput(
                f"{file.path}: {name} lies outside {stated} in {len(outside)} row(s), "
                f"first row {outside[0]} with {values[outside[0]]:.15g}"
            )
        if max(unit.min(), 1 - unit.max()) > MAX_UNCOVERED + 10 / len(values):
            raise BadInput(
                f"{file.path}: {name} only spans [{values.min():.15g}, {values.max():.15g}] of {stated}, "
                "so the posterior would be a guess elsewhere; narrow the prior"
            )
    return np.clip(file.theta, prior.low, prior.high)


class _TableBuilder(SetBuilder):
    def __init__(self, settings: Table, setup: Setup, file: TableFile, derived: Rows) -> None:
        super().__init__(settings, setup)
        if setup.design.grid:
            raise BadInput(f"design.grid = {setup.design.grid} cannot apply to a table, whose rows are given")
        self.file, self.theta = file, _within_prior(file, self.prior)
        self.columns = {"x": column_for(np.stack([file.x(0), file.x(len(self.theta) - 1)]))}
        self.derived = derived
        self.columns |= derived_columns({name: values[0] for name, values in derived.items()})
        self.axes = file.format.to_axes()
        self.digest = world().on_root(lambda: digest(file.path))
        self.origins = self._deal()

    def _deal(self) -> dict[str, np.ndarray]:
        """Each set's rows in the file, shuffled, as tables are often sorted. No group is in two sets."""
        file, origins = self.file, {}
        places = stream(self.setup.seed, "table").permutation(file.groups.max() + 1)[file.groups]
        left = np.argsort(places, kind="stable")
        for name in ("test", "calibration", "compressor", "estimator"):
            wanted = self.setup.sizes[name]
            pool = left[file.for_test[left] == (name == "test" and file.for_test.any())]
            origins[name] = pool[:wanted]
            left = left[~np.isin(file.groups[left], file.groups[origins[name]])]
            if len(pool) < wanted:
                raise BadInput(
                    f"sets.{name} = {wanted}, but {file.path} has only {len(pool)} of its {len(file.theta)} "
                    "rows left for it; sets share neither rows nor groups"
                )
        return origins

    def identity(self, name: str) -> dict[str, Any]:
        first_row = self.origins[name][:1].tolist()
        identity = super().identity(name) | {"table contents": self.digest, "first table row": first_row}
        if self.file.is_packed:
            identity["unpacked"] = True  # the first release stored the packed numbers, which must not be mixed in
        return identity

    def design(self, name: str, blocks: list[int]) -> Rows:
        origins = self.origins[name]
        return {"theta": self.theta[origins], "group": self.file.groups[origins]}

    def simulate(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterable[Rows | str]:
        for row in self.origins[name][rows]:
            yield as_stored(self.file.x(row), {key: values[row] for key, values in self.derived.items()}, self.columns)
