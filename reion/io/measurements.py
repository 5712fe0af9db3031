"""Tables of measurements from a file, the config or memory, with columns identified and units converted."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import MISSING_CELL, Dataset, decode_strings, find_declared_unit
from reion.io.formats.files import read_table
from reion.io.formats.objects import read_object
from reion.io.formats.text_tables import COMMENTS_KEY
from reion.io.measurement_columns import KnownColumns, build_aliases, identify_columns
from reion.io.name_mapping import ErrorHint, NameMapping, build_config_hint
from reion.io.units import UnitConversionError, compute_conversion_factor, convert_values, is_logarithmic

MAX_ROWS = 100_000
BLANK_CELL = re.compile(r"|-+|\.\.\.|…|\\nodata|nan|none|null|n/?a|<na>", re.IGNORECASE)
LOGARITHM_NAME = re.compile(r"(^d?|_)log", re.IGNORECASE)
# The text in brackets, or the rest of a clause after "in", "units of" or a colon. The matches may overlap.
UNIT_IN_PROSE = re.compile(
    r"(?:[\[(:]|\bin\b|\bunits of\b)(?=\s*((?:[^\[\](),;.]|\.(?=\S)|\([^()]*\))+))", re.IGNORECASE
)
MAX_COMMENT_CHARACTERS = 1000
# The keyword `units` describes the measured values. It never applies to these columns,
UNITLESS_COLUMNS = ("z", "M_UV", "row", "weight", "limit_confidence")
# and to these only if it can be converted to the given unit.
AUXILIARY_UNITS = {"k": "1/Mpc", "k_par": "1/Mpc", "k_perp": "1/Mpc", "frequency": "MHz", "variance": "mK4"}

TableSource = str | dict[str, float | str | list[float] | list[str]]


class Table:
    """The columns of one table, by their canonical names. An unknown column is rejected, as it may change the meaning.

    Args:
        source: a path, a Dataset, or a table in memory, in which a single value stands for every row.
        known: the canonical name of each column that may be there, with its aliases in lower case.
        key: the setting or the argument that gave the table, for messages.
        little_h: H₀ / (100 km/s/Mpc) of the model, for units that have h in them.
        mapped, dropped: the user's renamed and dropped columns and units. Each entry has to match one.
        hint: the interface in which users give those. By default it is the config section of `key`, if `mapped` is
            not None.
    """

    def __init__(
        self,
        source: Any,
        known: KnownColumns,
        key: str,
        little_h: float | None = None,
        mapped: Mapping[str, str] | None = None,
        dropped: Collection[str] = (),
        hint: ErrorHint | None = None,
    ) -> None:
        if hint is None and mapped is not None:
            hint = build_config_hint(key.rpartition(".")[0])
        dataset = _read_source(source, key, [*build_aliases(known), *map(str.lower, mapped or ())])
        self.origin, self.little_h = dataset.source_name, little_h
        if hint:
            mapping = NameMapping(mapped, dropped, hint)
            dataset = mapping.map_dataset(dataset)
            mapping.validate_all_matched()
        self._dataset, self._hint = _flatten_columns(dataset, build_aliases(known)), hint
        self._keys = identify_columns(self._dataset, known, [*UNITLESS_COLUMNS, *AUXILIARY_UNITS], hint)
        self._default_unit = find_declared_unit(dataset.attributes)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    @property
    def row_count(self) -> int:
        return self._dataset.row_count

    def _get_key(self, name: str) -> str:
        if name not in self:
            listed = ", ".join(variable.name for variable in self._dataset.variables.values())
            raise BadInput(f"{self.origin} has no column `{name}`; its columns are: {listed}")
        return self._keys[name]

    def _get_column_unit(self, name: str) -> str:
        return self._dataset.get_unit(self._get_key(name), name)

    def _is_convertible(self, unit: str, target: str) -> bool:
        try:
            convert_values(0.0, unit, target, little_h=1.0, ignore_magnitudes=True)
        except UnitConversionError:
            return False
        return True

    def stated_unit(self, name: str, like: str = "") -> str:
        """Return the unit of the column `name`: its own, or the table's keyword `units`, or that of `like`, or ""."""
        if (unit := self._get_column_unit(name)) or name in UNITLESS_COLUMNS:
            return unit
        if name in AUXILIARY_UNITS and not self._is_convertible(self._default_unit, AUXILIARY_UNITS[name]):
            return ""
        # `units = h/Mpc` describes k, and not the errors of a column that has a unit of its own.
        like_unit = self._get_column_unit(like) if like else ""
        is_for_axis = any(self._is_convertible(self._default_unit, unit) for unit in AUXILIARY_UNITS.values())
        return like_unit if like_unit and (is_for_axis or not self._default_unit) else self._default_unit

    def is_logarithmic(self, name: str, like: str = "") -> bool:
        """Return whether the column `name` holds decimal logarithms. Errors follow their value, the column `like`."""
        key, unit = self._get_key(name), self.stated_unit(name, like)
        if is_logarithmic(unit) or any(map(LOGARITHM_NAME.search, (key, self._dataset.variables[key].name))):
            return True
        return bool(like) and self.is_logarithmic(like) and unit == self.stated_unit(like)

    def get_cells(self, name: str) -> list[str]:
        """Return the column `name` as text, with "" for blank cells."""
        cells = self._dataset.read_strings(self._get_key(name))
        return ["" if BLANK_CELL.fullmatch(cell) else cell for cell in cells]

    def get_values(self, name: str, ignored_prefixes: str = "") -> np.ndarray:
        """Return the column `name` with no conversion, and with NaN for blank cells.

        Args:
            ignored_prefixes: characters that may precede a number.
        """
        key, dataset = self._get_key(name), self._dataset
        if not dataset.variables[key].is_numeric:
            cells = np.array([cell.lstrip(ignored_prefixes) or MISSING_CELL for cell in self.get_cells(name)])
            dataset = replace(dataset, variables={key: replace(dataset.variables[key], values=cells)})
        return dataset.read_floats(key)

    def numbers(self, name: str, unit: str = "", like: str = "", positive: bool = False) -> np.ndarray:
        """Return a linear column in `unit`. One that declares no unit has that of the column `like`, or else `unit`."""
        if self.is_logarithmic(name):
            raise BadInput(f"{self.origin}: `{name}` is logarithmic; give linear values in {unit or 'no unit'}")
        values = self.get_values(name)
        is_invalid = ~np.isfinite(values) | (positive & (values <= 0))
        self.require(~is_invalid, name, "a positive number" if positive else "a finite number")
        return values * self.compute_linear_factor(name, unit, like)

    def compute_linear_factor(self, name: str, unit: str, like: str = "") -> float:
        """Return the factor that converts the column `name`, or 10 to the power of a logarithmic one, to `unit`."""
        declared = self.stated_unit(name, like)
        if unit and not declared and name not in AUXILIARY_UNITS:
            self._validate_comments(name, unit)
        return 1.0 if declared.lower() in ("", "dex") else self.factor(name, declared, unit)

    def _validate_comments(self, name: str, assumed_unit: str) -> None:
        """Raise BadInput if a comment in prose gives the column `name` a unit that differs from `assumed_unit`."""
        written_name = self._dataset.variables[self._get_key(name)].name
        comments = decode_strings(self._dataset.attributes.get(COMMENTS_KEY, []))
        for comment in comments:
            if not re.search(rf"\b{re.escape(written_name)}\b", comment, re.IGNORECASE):
                continue
            for unit in UNIT_IN_PROSE.findall(comment[:MAX_COMMENT_CHARACTERS]):
                if self._is_convertible(unit, assumed_unit) and not np.isclose(
                    self.factor(name, unit, assumed_unit), 1
                ):
                    raise BadInput(
                        f"{self.origin}: a comment suggests that `{name}` is in {unit!r}, and not in {assumed_unit}; "
                        f"declare its unit with the line `# {written_name}_unit = UNIT`"
                    )

    def factor(self, name: str, stated: str, wanted: str) -> float:
        """Return the factor that converts linear values from one unit to another. Magnitudes count as pure numbers."""
        try:
            if is_logarithmic(stated):
                return float(convert_values(0.0, stated, wanted, self.little_h, ignore_magnitudes=True))
            return compute_conversion_factor(stated, wanted, self.little_h, ignore_magnitudes=True)
        except UnitConversionError as error:
            is_default = stated == self._default_unit and not self._get_column_unit(name)
            source = f" (from the keyword `units = {stated}`)" if is_default else ""
            advice = f". If it is another spelling, give {self._hint.format_map(stated, 'UNIT')}" if self._hint else ""
            raise BadInput(f"{self.origin}: `{name}` is in {stated!r}{source}, which {error}{advice}") from None

    def words(self, name: str, allowed: Sequence[str], aliases: Mapping[str, str] = {}) -> np.ndarray:
        """Return a column of words. Blank cells, and a column that is absent, have the first of those `allowed`."""
        cells = [cell.lower() for cell in self.get_cells(name)] if name in self else [""] * self.row_count
        words = np.array([aliases.get(cell, cell) or allowed[0] for cell in cells])
        self.require(np.isin(words, allowed), name, f"one of {', '.join(allowed)}")
        return words

    def require(self, is_valid: np.ndarray, name: str, expected: str) -> None:
        """Raise BadInput for the first row that is not valid, quoting its cell in the column `name`."""
        if not is_valid.all():
            row = int(is_valid.argmin())
            cell = self.get_cells(name)[row][:60] or "blank"
            raise BadInput(f"{self.origin}: `{name}` is {cell} in row {row + 1}, but must be {expected}")


def has_columns(x: Any) -> bool:
    """Return whether `x` is a dict, a DataFrame or an astropy table, other than one that holds an array `x`."""
    return hasattr(x, "keys") and "x" not in list(x.keys())


def _read_source(source: Any, key: str, expected_names: Collection[str]) -> Dataset:
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str):
        return read_table(Path(source), expected_names)
    return read_object(source, key, apply_default_unit=False)


def _flatten_columns(dataset: Dataset, expected_names: Collection[str]) -> Dataset:
    """Return a copy of `dataset` whose variables are 1-D and of one length.

    Scalars are repeated, a row of vectors becomes columns, and coordinates with one of the `expected_names` become
    columns too.
    """
    coordinates = {key: axis for key, axis in dataset.coordinates.items() if key in expected_names}
    variables = {}
    for key, variable in (coordinates | dataset.variables).items():
        values = np.asanyarray(variable.values[()])
        if values.ndim > 1 and values.size != max(values.shape):
            raise BadInput(f"{dataset.source_name}: column `{key}` has shape {values.shape}; it must be 1-D")
        variables[key] = replace(variable, values=values.ravel() if values.ndim else values)
    lengths = {variable.values.size for variable in variables.values() if variable.values.ndim} or {1}
    if len(lengths) > 1 or not variables or lengths == {0}:
        raise BadInput(f"{dataset.source_name} must have columns of one length, and at least one row")
    if (row_count := max(lengths)) > MAX_ROWS:
        raise BadInput(f"{dataset.source_name} has {row_count:,} rows; allowed: up to {MAX_ROWS:,}")
    for key, variable in variables.items():
        if not variable.values.ndim:
            variables[key] = replace(variable, values=np.repeat(variable.values, row_count))
    return replace(dataset, variables=variables, coordinates={})
