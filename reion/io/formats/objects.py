"""Reading the containers of numpy, astropy, pandas, xarray and torch, without importing any of those but numpy."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import UNIT_KEYS, UNIT_KEYWORD, Dataset, Variable, find_declared_unit
from reion.io.formats.columns import are_numbered, attach_coordinates, attach_labels, parse_labels, select_column_unit
from reion.io.formats.packing import unpack_variable


def read_object(value: Any, source_name: str, apply_default_unit: bool = True) -> Dataset:
    """Read an array, a table, a row of a table, a mapping of columns, or a list of any of these.

    A single array is named `x`, and masked numbers become NaN. Of the object's metadata, the attributes hold only
    the keywords that declare units. With `apply_default_unit`, `units` applies to each variable that has no unit.
    """
    dataset = _read_container(value, source_name)
    for key, text in get_metadata(value).items():
        if isinstance(text, str) and UNIT_KEYWORD.fullmatch(str(key)):
            dataset.attributes[str(key).lower()] = text
    return dataset.apply_default_unit() if apply_default_unit else dataset


def get_metadata(value: Any) -> dict[Any, Any]:
    """Return astropy's `meta`, or the `attrs` of pandas, xarray and h5py. In pandas, `meta` may be a column."""
    candidates = getattr(value, "meta", None), getattr(value, "attrs", None)
    return {key: entry for each in candidates if isinstance(each, Mapping) for key, entry in each.items()}


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """Test for a class of another library without importing it. If it is not imported, no such object can exist."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def _read_container(value: Any, source_name: str) -> Dataset:
    if _is_instance(value, "xarray", "DataArray", "Dataset"):
        return _read_xarray(value, source_name)
    if _is_instance(value, "pandas", "Series", "DataFrame"):
        return _read_pandas(value, source_name)
    if _is_instance(value, "astropy.table", "Row"):
        cells = [read_array(value.table[name][value.index : value.index + 1]) for name in value.colnames]
        return _join_columns(source_name, value.colnames, [replace(cell, values=cell.values[0]) for cell in cells])
    if _is_instance(value, "astropy.table", "Table"):
        return _join_columns(source_name, value.colnames, map(read_array, value.itercols()))
    if _is_instance(value, "astropy.nddata", "NDData"):
        masked = np.ma.masked_array(value.data, value.mask if value.mask is not None else False)
        return Dataset(source_name, {"x": replace(read_array(masked), unit=str(value.unit or ""))})
    if hasattr(value, "_asdict") and all(np.ndim(item) == 0 for item in value):
        value = value._asdict()
    if isinstance(value, Mapping):
        return _read_mapping(value, source_name)
    if fields := getattr(getattr(value, "dtype", None), "names", None):
        return _join_columns(source_name, fields, (read_array(value[name]) for name in fields))
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float | np.number) for item in value):
        return _stack_datasets([read_object(item, source_name) for item in value], source_name)
    return Dataset(source_name, {"x": read_array(value)})


def extract_array(value: Any, name: str = "x") -> tuple[Variable, Any]:
    """Return an array of any library as a variable of numpy values, and its mask or None. Nothing is decoded."""
    dimensions: tuple[str, ...] = ()
    attributes = get_metadata(value)
    unit = find_declared_unit(attributes)
    if isinstance(attributes.get("units"), Mapping):  # a DataFrame's, by column
        unit = str(attributes["units"].get(getattr(value, "name", None), ""))
    if _is_instance(value, "xarray", "DataArray", "Variable"):
        dimensions, value = tuple(map(str, value.dims)), value.data
    if _is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).numpy()
    if _is_instance(value, "pandas", "Series", "Index"):
        value = value.to_numpy(float, na_value=np.nan) if value.dtype.kind in "fiub" else value.to_numpy()
    unit = str(getattr(value, "unit", None) or getattr(value, "units", None) or unit)  # pint and unyt say `units`
    mask = getattr(value, "mask", None)
    values = np.asarray(getattr(value, "unmasked", getattr(value, "magnitude", value)))
    if values.dtype.kind == "O" and all(isinstance(item, int | float | np.number) for item in values.flat):
        values = np.array(values.tolist())  # such as a row of a table that has text too
    return Variable(name, values, unit, dimensions, attributes=attributes), None if callable(mask) else mask


def read_array(value: Any) -> Variable:
    """Return an array of any library under its own name or `x`: unpacked, with NaN or "" where it is masked."""
    if isinstance(value, list | tuple) and value and not all(isinstance(item, int | float | str) for item in value):
        stack = _stack_datasets([Dataset("x", {"x": read_array(item)}) for item in value], "x")
        return next(iter(stack.variables.values()))
    variable, mask = extract_array(value)
    values = np.asarray(unpack_variable(variable).values)
    if values.dtype.kind in "fiubSU" and np.any(mask):
        values = np.where(mask, np.nan if variable.is_numeric else np.zeros((), values.dtype), values)
    name = value.name if isinstance(getattr(value, "name", None), str) else "x"
    return Variable(name, values, variable.unit, tuple(axis.lower() for axis in variable.dimensions))


def _join_columns(source_name: str, labels: Iterable[Any], columns: Iterable[Variable]) -> Dataset:
    """Build a table from `columns`. If their `labels` repeat, they are numbered instead."""
    parsed_labels = parse_labels(labels)
    if len({label.key for label in parsed_labels}) < len(parsed_labels):
        parsed_labels = [label._replace(key=str(index)) for index, label in enumerate(parsed_labels)]
    variables = {
        label.key: replace(column, name=label.name, unit=select_column_unit(source_name, label, column.unit))
        for label, column in zip(parsed_labels, columns)
    }
    return Dataset(source_name, variables, is_table=True, is_named=not are_numbered(variables))


def _read_mapping(value: Mapping[Any, Any], source_name: str) -> Dataset:
    """Read a mapping of columns. Entries such as `units` and `k_unit` become attributes."""
    columns, attributes = {}, {}
    for key, item in value.items():
        if key in UNIT_KEYS or (isinstance(item, str) and UNIT_KEYWORD.fullmatch(str(key))):
            attributes[key.lower()] = find_declared_unit({"units": item})
        else:
            columns[key] = read_array(item)
    table = _join_columns(source_name, columns, columns.values())
    return replace(table, is_table=len(columns) > 1, attributes=attributes)


def _read_pandas(value: Any, source_name: str) -> Dataset:
    """Read a Series or a DataFrame. An index of floats becomes a coordinate, and one of text gives labels."""
    index = value.index
    if value.ndim == 2:
        dataset = _join_columns(source_name, value.columns, (read_array(column) for _, column in value.items()))
    else:
        dataset = Dataset(source_name, {"x": read_array(value)})
    if index.dtype.kind == "f":
        name = str(index.name or "index")
        dataset.coordinates[name.lower()] = replace(read_array(index), name=name)
    elif index.dtype.kind not in "iuM" and value.ndim == 1:
        return attach_labels(dataset, index)
    elif index.dtype.kind not in "iuM":
        dataset.index = Variable("", np.array([str(label) for label in index]))
    return dataset


def _read_xarray(value: Any, source_name: str) -> Dataset:
    """Read a DataArray or a Dataset, with its coordinates."""
    if _is_instance(value, "xarray", "DataArray"):
        dataset = Dataset(source_name, {"x": read_array(value)})
    else:
        dataset = _join_columns(source_name, value.data_vars, map(read_array, value.data_vars.values()))
        dataset.is_table = len(dataset.variables) > 1
    coordinates = {str(name).lower(): replace(read_array(axis), name=str(name)) for name, axis in value.coords.items()}
    return attach_coordinates(dataset, coordinates)


def _stack_datasets(items: list[Dataset], source_name: str) -> Dataset:
    """Stack `items` along a new first axis. Single numbers with different units become the columns of a table."""
    first = items[0]
    if any(item.variables.keys() != first.variables.keys() or item.labels != first.labels for item in items):
        raise BadInput(f"{source_name} is a list whose items differ in their names, or in the order of those")
    stack = replace(first, variables={})
    for key, variable in first.variables.items():
        rows = [item.variables[key] for item in items]
        if len({(row.values.shape, row.dimensions) for row in rows}) > 1:
            raise BadInput(f"{source_name} is a list whose items differ in shape or in their dimensions")
        if len(units := {row.unit for row in rows}) > 1:
            if variable.values.ndim or first.is_table:
                raise BadInput(f"{source_name} is a list whose items differ in their units: {sorted(units)}")
            return _join_columns(source_name, range(len(rows)), rows)
        dimensions = ("", *variable.dimensions) if variable.dimensions else ()
        stack.variables[key] = replace(variable, values=np.stack([row.values for row in rows]), dimensions=dimensions)
    return stack
