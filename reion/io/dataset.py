"""`Variable` and `Dataset`, the form in which every reader returns a file or an object."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.units import parse_unit

UNIT_KEYS = ("units", "unit", "bunit", "x_units", "x_unit")
UNIT_KEYWORD = re.compile(r"bunit|(.+[_ ])?units?", re.IGNORECASE)
DICT_TEXT = re.compile(r"^[\ufeff \t]*\{.*\}", re.MULTILINE | re.DOTALL)  # other lines may surround it
NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
MISSING_CELL = "--"
FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])(?:d|(?=[-+]\d{3}$))", re.MULTILINE)  # 1.5D-01, and 1.5-101
# A comma in a number that also has a decimal point, or a no-break space.
THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(,(?=\d{3}(,\d{3})*\.)|[\u00a0\u202f](?=\d{3}))")
TEXT_LAYOUT = "A text table needs one line of column names first, decimal points, and # before any other line"


@dataclass(frozen=True, eq=False)
class Variable:
    """An array, a column, an attribute or a keyword, with its metadata.

    Attributes:
        name: as in the file, with any HDF5 groups: "group/name".
        values: an array, which may be masked or still on disk. A scalar is an array with no axes.
        unit: as in the file, or "" if it declares none. `reion.io.units` parses it.
        dimensions: the name of each axis, with "" for an unnamed one; or () if none has a name.
        canonical_name: what the name stands for in one kind of observation, or "" if that is not known.
    """

    name: str
    values: Any
    unit: str = ""
    dimensions: tuple[str, ...] = ()
    canonical_name: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def basename(self) -> str:
        """The name without its groups."""
        return self.name.rpartition("/")[2]

    @property
    def group(self) -> str:
        """The path of the group that holds the variable."""
        return self.name.rpartition("/")[0]

    @property
    def is_numeric(self) -> bool:
        """Whether the values are real numbers or booleans."""
        return self.values.dtype.kind in "fiub"

    @property
    def text(self) -> str:
        """The values as text, separated by commas."""
        return ",".join(decode_strings(self.values[()])).strip()

    @property
    def item(self) -> Any:
        """The value as a Python number or text if there is only one, or else as an array."""
        if not self.is_numeric:
            return self.text
        values = np.asarray(self.values[()])
        return values.item() if values.size == 1 else values


@dataclass(eq=False)
class Dataset:
    """The variables and attributes of a file, of one FITS extension, or of an object in memory.

    Attributes:
        source_name: the path, or the name of the argument, for messages.
        variables: by name. A table's keys are in lower case and have no unit.
        attributes: global attributes or keywords, with a nested dict for each HDF5 group. Those of a table or of a
            FITS extension have lower-case keys.
        coordinates: variables that label the axes of the others.
        is_table: the variables are the columns of one table.
        is_named: false if the columns have only numbers for names.
        is_text: the source is a text file, where an index or a line of names may have been read as values.
        index: a pandas index that has no name.
        labels: a name for each entry along the last axis of x, and `label_units` a unit for each.
    """

    source_name: str
    variables: dict[str, Variable]
    attributes: dict[str, Any] = field(default_factory=dict)
    coordinates: dict[str, Variable] = field(default_factory=dict)
    is_table: bool = False
    is_named: bool = True
    is_text: bool = False
    index: Variable | None = None
    labels: list[str] = field(default_factory=list)
    label_units: list[str] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        """The length of a table's columns."""
        return next((len(variable.values) for variable in self.variables.values()), 0)

    def get_variable(self, name: str) -> Variable:
        """Return the variable `name`, or raise BadInput with the names that exist."""
        if name not in self.variables:
            kind, names = "column" if self.is_table else "array", ", ".join(self.variables) or "none"
            raise BadInput(f"{self.source_name} has no {kind} `{name}`; it has: {names}{self._get_layout_hint()}")
        return self.variables[name]

    def get_unit(self, name: str, *aliases: str) -> str:
        """Return the unit of `name`: its own, or that of a keyword `NAME_unit`. Raise BadInput if those differ.

        `aliases` are other values of NAME. A keyword `units` is not considered; see `apply_default_unit`.
        """
        variable = self.get_variable(name)
        stems = "|".join(re.escape(stem) for stem in (name, variable.name, *aliases) if stem)
        keys = [key for key in self.attributes if re.fullmatch(f"({stems})[_ ]units?", key, re.IGNORECASE)]
        declared = [variable.unit, *(find_declared_unit({"units": self.attributes[key]}) for key in keys)]
        unit, *others = dict.fromkeys(filter(None, declared)) or [""]
        for other in others:
            if parse_unit(other) != parse_unit(unit):
                raise BadInput(f"{self.source_name} gives `{name}` two units: {unit} and {other}")
        return unit

    def apply_default_unit(self) -> Dataset:
        """Return a copy in which each variable has its unit from `get_unit`, or else that of the keyword `units`."""
        default_unit = find_declared_unit(self.attributes)
        units = {name: self.get_unit(name) or default_unit for name in self.variables}
        return replace(self, variables={name: replace(self.variables[name], unit=units[name]) for name in units})

    def get_real_values(self, name: str) -> Any:
        """Return the values of `name` without reading them, or raise BadInput unless they are real numbers."""
        variable = self.get_variable(name)
        if variable.is_numeric:
            return variable.values
        if self.is_text:
            return self.read_floats(name)
        raise BadInput(
            f"{self.source_name}: `{name}` has type {variable.values.dtype}; it is not an array of real numbers"
        )

    def read_floats(self, name: str) -> np.ndarray:
        """Return the values of `name` as floats, with NaN for empty or masked cells. Numbers in text are parsed."""
        variable = self.get_variable(name)
        values = np.asanyarray(variable.values)
        if variable.is_numeric:
            return np.where(np.ma.getmaskarray(values), np.nan, np.asarray(values, float))
        try:
            if values.dtype.kind == "O":  # FITS arrays of variable length
                return np.array(list(values), float)
            return _parse_numbers(self.read_strings(name))
        except (ValueError, TypeError) as error:
            raise BadInput(
                f"{self.source_name}: column `{name}` must hold real numbers ({error}){self._get_layout_hint()}"
            ) from None

    def read_vector(self, name: str) -> np.ndarray:
        """Return `name` as a 1-D array of floats, whether it has a row for each value or one row with all of them."""
        values = self.read_floats(name)
        if values.ndim > 1 and values.size != max(values.shape):
            raise BadInput(
                f"{self.source_name}: column `{name}` has shape {values.shape}; it must hold one list of values"
            )
        return values.ravel()

    def read_strings(self, name: str) -> list[str]:
        """Return the cells of `name` as strings, with `MISSING_CELL` for empty or masked ones."""
        values = np.asanyarray(self.get_variable(name).values)
        cells = np.char.strip(np.asarray(values).astype(str))
        return np.where(np.ma.getmaskarray(values) | (cells == ""), MISSING_CELL, cells).tolist()

    def _get_layout_hint(self) -> str:
        return f". {TEXT_LAYOUT}" if self.is_text else ""


def _parse_numbers(cells: list[str]) -> np.ndarray:
    """Parse numbers that astropy has left as text: booleans, Fortran's exponents, separators and decimal commas."""
    text = FORTRAN_EXPONENT.sub("e", "\n".join(cells).lower())
    text = THOUSANDS_SEPARATOR.sub("", text)
    # 1,234 may have a thousands separator, unless another cell of the column shows that it has not.
    if "." not in text and re.search(r",(?!\d{3}\b)|^[-+]?(0|\d{4,}),", text, re.MULTILINE):
        text = text.replace(",", ".")
    words = {"true": "1", "false": "0", MISSING_CELL: "nan"}
    return np.array([words.get(cell, cell) for cell in text.split("\n")], float)


def decode_strings(value: Any) -> list[str]:
    """Return the entries of an attribute or an array as strings, whether they are stored as text or as bytes."""
    return [item.decode() if isinstance(item, bytes) else str(item) for item in np.ravel(value)]


def find_declared_unit(attributes: Mapping[Any, Any]) -> str:
    """Return the single unit that `attributes` declare under one of `UNIT_KEYS`, or ""."""
    for key, value in attributes.items():
        if str(key).lower() in UNIT_KEYS and not isinstance(value, Mapping) and np.size(value) == 1:
            return decode_strings(np.asarray(value, object))[0].strip()
    return ""


def flatten_attributes(attributes: Mapping[Any, Any], group: str = "") -> Iterator[Variable]:
    """Yield each attribute as a variable named "group/key". Dicts, records and the text of a dict become groups."""
    for key, value in attributes.items():
        name = f"{group}/{key}".lstrip("/")
        if isinstance(value, Mapping):
            yield from flatten_attributes(value, name)
        elif hasattr(value, "unit") and hasattr(value, "value"):
            yield Variable(name, np.asarray(value.value), str(value.unit))
        elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
            yield Variable(name, np.asarray(str(value)))  # it may be ragged
        elif value is not None:
            yield from expand_variable(Variable(name, np.asarray(value)))


def expand_variable(variable: Variable) -> Iterator[Variable]:
    """Yield `variable` or, if it is a record or the text of a dict, the variables inside it."""
    values = variable.values
    if values.dtype.names:
        yield from flatten_attributes({name: values[name] for name in values.dtype.names}, variable.name)
    elif values.size == 1 and values.dtype.kind in "OSU" and (entries := _parse_dict(np.ravel(values[()])[0])):
        yield from flatten_attributes(entries, variable.name)
    else:
        yield variable


def _parse_dict(text: Any) -> dict[str, Any]:
    """Parse the JSON or the printed Python dict in `text`, both of which YAML reads. Other values give {}."""
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    if not isinstance(text, str) or not (match := DICT_TEXT.search(text)):
        return {}
    import yaml

    # YAML rejects tabs and control characters, and would keep numpy's `np.float64(0.7)` as text.
    plain_text = NUMPY_SCALAR.sub(r"\1", "".join(char if char.isprintable() else " " for char in match[0]))
    try:
        return dict(yaml.safe_load(plain_text))
    except yaml.YAMLError:
        return {}
