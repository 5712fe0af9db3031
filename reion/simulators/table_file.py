"""Reading a user's file of simulations, in any of its layouts, as parameters, data x and groups."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.column_splitting import split_by_fields
from reion.io.dataset import Dataset, Variable, decode_strings
from reion.io.formats.columns import parse_labels
from reion.io.generic_reader import is_own_set, read_file
from reion.io.matching import PARAMETER_ARRAY_NAME, is_mask_name, match, require_unmarked
from reion.io.name_mapping import CONFIG_HINT, NameMapping
from reion.io.row_format import DataFormat
from reion.simulators.reading import own_set

SPLITS = ("_train", "_val", "_test")
MAX_BYTES_IN_MEMORY = 2**28
IDENTIFIER = re.compile(r"(.*_)?(id|index|idx|seed|run|sim|simulation|row|level_0)")


class TableFile:
    """A file of simulations that were made elsewhere.

    It holds either a column for each parameter and each value of x, or the arrays `theta` and `x`. The arrays may come
    in `_train`, `_val` and `_test` parts, and each part may have a `group`, which marks simulations that share a
    realisation. Opening the file finds the number of simulations and their groups; `read` finds their values.

    Args:
        mapped, dropped: the settings `simulator.map` and `simulator.drop`.
        parameters: the names in the prior, in its order.
    """

    def __init__(
        self, path: Path, mapped: Mapping[str, str], dropped: Sequence[str], parameters: Sequence[str] = ()
    ) -> None:
        self.path, self.parameters = path, list(parameters)
        self.mapping = mapping = NameMapping(mapped, dropped, CONFIG_HINT)
        expected_names = {name.lower() for name in (*parameters, *mapped, "group")}
        self.data = data = mapping.map_dataset(read_file(path, expected_names, mapping)).apply_default_unit()
        if parameters:
            # These may be in `theta_names`, which `read` checks against the prior.
            mapping.unmatched -= {name for name in mapped if mapped[name] in parameters}
            mapping.validate_all_matched()
        self.suffixes = [suffix for suffix in SPLITS if f"theta{suffix}" in data.variables] or [""]
        if "theta" in data.variables and self.suffixes != [""]:
            raise BadInput(f"{path} has both `theta` and `theta{self.suffixes[0]}`; keep one layout")
        self.has_columns = data.is_table and "theta" not in data.variables
        packings = (getattr(array.values, "packing", {}) for array in data.variables.values())
        self.is_packed = any(packing.keys() & {"scale_factor", "add_offset"} for packing in packings)
        counts = [self._count(suffix) for suffix in self.suffixes]
        self.starts = np.cumsum([0, *counts])
        self.for_test = np.repeat([suffix == "_test" for suffix in self.suffixes], counts)
        self.groups = np.arange(sum(counts))
        if any(f"group{suffix}" in data.variables for suffix in self.suffixes):
            labels = np.concatenate([np.ravel(self._array(f"group{suffix}").values) for suffix in self.suffixes])
            if len(labels) != sum(counts):
                raise BadInput(f"{path}: `group` has {len(labels)} entries for {sum(counts)} rows")
            if self.has_columns and labels.dtype.kind == "f":  # stored sets number the groups in text order
                labels = labels.astype(str if (labels % 1).any() else int).astype(str)
            self.groups = np.unique(labels, return_inverse=True)[1]

    def _array(self, name: str) -> Variable:
        """Return an array with the simulations along its first axis, moved there if named dimensions say so."""
        array = self.data.get_variable(name)
        thetas = self.data.variables.get("theta" + name.removeprefix("theta").removeprefix("x"), array)
        xs = self.data.variables.get("x" + name.removeprefix("theta").removeprefix("x"), array)
        shared = [axis for axis in array.dimensions if axis and axis in thetas.dimensions and axis in xs.dimensions]
        if len(shared) != 1 or shared[0] == array.dimensions[0]:
            return array
        dimensions = (*shared, *(axis for axis in array.dimensions if axis != shared[0]))
        values = np.moveaxis(np.asarray(array.values), array.dimensions.index(shared[0]), 0)
        return replace(array, values=values, dimensions=dimensions)

    def _count(self, suffix: str) -> int:
        """Return the number of simulations in one part of the file."""
        if self.has_columns:
            return len(np.atleast_1d(next(iter(self.data.variables.values())).values))
        theta, x = (self._array(name + suffix).values for name in ("theta", "x"))
        if theta.ndim not in (1, 2) or not x.ndim or len(theta) != len(x) or not x.size:
            raise BadInput(
                f"{self.path}: theta{suffix} has shape {theta.shape} and x{suffix} has {x.shape}; "
                "they must be (N, d) and (N, ...)"
            )
        return len(x)

    def read(self, strict: bool) -> None:
        """Set `theta` (N, d), in the order of the parameters, and the `format` and the `parts` of x.

        Without `strict`, the columns and arrays that the first release did not check go unchecked, so that its runs
        still open.
        """
        if self.has_columns:
            names = [name if name in self.data.variables else name.lower() for name in self.parameters]
            names = [name if name in self.data.variables else parse_labels([name])[0].key for name in names]
            self.theta = np.column_stack([self.data.get_real_values(name) for name in names]).astype(float)
            rest = {name: array for name, array in self.data.variables.items() if name not in (*names, "group")}
            parts = [self._x_columns(rest, strict)]
        else:
            thetas = [self._theta(suffix) for suffix in self.suffixes]
            self.theta = np.concatenate(thetas)
            parts = [self._x_array(suffix, strict) for suffix in self.suffixes]
        self.format = DataFormat.of(parts[0], stacked=True)
        self.parts: list[Any] = [match(part, self.format, CONFIG_HINT) for part in parts]

    def _theta(self, suffix: str) -> np.ndarray:
        """Return one part's parameters (N, d), with the columns in the prior's order."""
        array, attributes = self._array(f"theta{suffix}"), self.data.attributes
        if names := list(array.values.dtype.names or ()):
            theta = np.column_stack([array.values[name] for name in names])
        else:
            self.data.get_real_values(f"theta{suffix}")
            theta = np.asarray(array.values, float).reshape(len(array.values), -1)
            listed = self.data.variables["theta_names"].values if "theta_names" in self.data.variables else None
            for given in (listed, attributes.get("theta_names"), attributes.get("".join(array.dimensions[1:]))):
                if given is not None and not names and np.asarray(given).dtype.kind in "SUO":
                    names = decode_strings(given)
            if is_own_set(self.data):
                names = json.loads(attributes["parameters"])
        if theta.shape[1] != len(self.parameters):
            raise BadInput(f"{self.path}: theta has {theta.shape[1]} column(s), but the prior has {self.parameters}")
        mapping = self.mapping.bind(names)
        names = [mapping.get_target(name) or name for name in names] or self.parameters
        if sorted(names) != sorted(self.parameters):
            raise BadInput(f"{self.path}: theta_names is {names}, but the prior has {self.parameters}")
        return theta[:, [names.index(name) for name in self.parameters]].astype(float)

    def _x_columns(self, columns: dict[str, Variable], strict: bool) -> Dataset:
        """Return the columns that make up x, in a file that is a table."""
        if not strict and self.data.index is not None:
            columns = {"unnamed: 0": self.data.index} | columns
        if strict:
            columns = {name: array for name, array in columns.items() if self._is_data_column(name, array)}
        if not columns:
            raise BadInput(f"{self.path} has no columns for x, only {', '.join(self.data.variables)}")
        holds_whole_rows = len(columns) == 1 and next(iter(columns.values())).values.ndim > 1
        return Dataset(str(self.path), columns, is_table=not holds_whole_rows, is_named=self.data.is_named)

    def _is_data_column(self, name: str, array: Variable) -> bool:
        """Return False for a mask that hides nothing. Refuse text, masks that hide values, and row numbers."""
        if name in (target.lower() for target in self.mapping.targets.values() if target):
            return True
        try:
            self.data.get_real_values(name)
        except BadInput as error:
            raise BadInput(f"{error}. If it is not data, give {CONFIG_HINT.format_drop(name)}") from None
        if is_mask_name(name):
            require_unmarked(str(self.path), name, array, CONFIG_HINT)
            return False
        if _identifies_rows(name, array.values):
            raise BadInput(
                f"{self.path}: column `{name}` numbers the rows, and as part of x it would give away their order. "
                f"Leave it out with {CONFIG_HINT.format_drop(name)}. "
                f"If it is data, give {CONFIG_HINT.format_map(name, name)}"
            )
        return True

    def _x_array(self, suffix: str, strict: bool) -> Dataset:
        """Return one part's x with its coordinates, in a file of arrays. A large x stays on disk."""
        x = self._array(f"x{suffix}")
        if x.values.nbytes < MAX_BYTES_IN_MEMORY:
            x = replace(x, values=np.asarray(x.values[:]))
        part = replace(self.data, variables={"x": x}, coordinates={}, is_table=False)
        if is_own_set(self.data):
            return own_set(replace(part, variables=self.data.variables | {"x": x}))
        arrays_to_check = self.data.coordinates | self.data.variables if strict else {}
        for name, array in arrays_to_check.items():
            stem = re.sub(f"({'|'.join(SPLITS)})$", "", name)
            shape, is_numeric = array.values.shape, array.values.dtype.kind in "fiub"
            if stem == "x" or PARAMETER_ARRAY_NAME.fullmatch(name) or (name != stem and name != stem + suffix):
                continue
            if is_mask_name(stem):
                require_unmarked(str(self.path), stem, array, CONFIG_HINT, name)
            elif shape == x.values.shape and len(shape) > 1:
                raise BadInput(
                    f"{self.path} has `{name}`, with a value for each of x{suffix}'s, and nothing says what it means. "
                    f"If x alone is the data, give {CONFIG_HINT.format_drop(name)}"
                )
            elif is_numeric and shape and shape[0] != len(x.values) and set(shape) <= set(x.values.shape[1:]):
                part.coordinates[name] = array  # such as wavenumbers, which an observation must share
        return split_by_fields(part, "x") if x.values.dtype.names else part

    def x(self, row: int) -> np.ndarray:
        """Return the data of one simulation, by its row in the file."""
        part = np.searchsorted(self.starts, row, "right") - 1
        return np.atleast_1d(self.parts[part][row - self.starts[part]])


def _identifies_rows(name: str, values: np.ndarray) -> bool:
    """Return whether a column holds distinct integers that are consecutive or are named like an identifier."""
    if values.ndim > 1 or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    return bool(IDENTIFIER.fullmatch(name)) or np.ptp(values) == len(values) - 1
