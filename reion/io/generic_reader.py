"""Finding x, its labels and its coordinates in a file of any format, for users' own simulators and tables."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import UNIT_KEYS, UNIT_KEYWORD, Dataset, Variable, decode_strings, find_declared_unit
from reion.io.formats.columns import attach_coordinates, attach_labels
from reion.io.formats.files import is_fits, is_table, read_arrays, read_table, require_file, select_table
from reion.io.formats.fits import get_extension_name, read_fits
from reion.io.formats.objects import read_object
from reion.io.name_mapping import NameMapping
from reion.io.observations import require_finished

LABEL_KEYS = ("x_names", "columns", "names")
MAIN_IMAGES = ("x", "primary", "sci", "data", "image")


def read_file(path: Path, expected_names: Collection[str], mapping: NameMapping) -> Dataset:
    """Read a file of any supported format. The caller then applies `mapping` and the default unit.

    Args:
        expected_names: lower-case column names, which help to find the right table and header.
        mapping: the arrays, images and tables that it drops are not chosen as x.
    """
    if is_fits(path):
        return _read_fits(path, expected_names, mapping)
    if is_table(path):
        return _convert_columns(read_table(path, expected_names))
    return _read_arrays(path, mapping)


def is_own_set(dataset: Dataset) -> bool:
    """Return whether the file is a set of simulations that reion wrote."""
    return "json_attributes" in dataset.attributes and "x" in dataset.variables


def _convert_columns(table: Dataset) -> Dataset:
    """Convert a table's columns to floats, or else to strings, and its index to a coordinate or to labels."""
    for name, column in table.variables.items():
        try:
            values = table.read_floats(name)
        except BadInput:
            values = np.array(table.read_strings(name))
        table.variables[name] = replace(column, values=values)
    if table.index is None:
        return table
    index = np.asarray(table.index.values)
    table.index = Variable("index", index)
    if index.dtype.kind == "f":
        table.coordinates["index"] = table.index
    return attach_labels(table, index) if len(table.variables) == 1 and index.dtype.kind in "SU" else table


def _read_fits(path: Path, expected_names: Collection[str], mapping: NameMapping) -> Dataset:
    """Return the main image as x or, if there is none, one table with the images as its coordinates."""
    require_file(path)
    hdus = read_fits(path, memory_map=True)
    images, tables = _collect_images(hdus), [hdu for hdu in hdus if hdu.is_table]
    main_name = next((name for name in MAIN_IMAGES if name in images and not mapping.is_dropped(name)), None)
    if main_name or not tables:
        table_names = dict.fromkeys(map(get_extension_name, tables))
        variables = {"x" if name == main_name else name: image for name, image in images.items()}
        return Dataset(str(path), variables, table_names)
    first = select_table(tables, expected_names)
    tables.sort(key=lambda table: table is not first)
    by_name = {get_extension_name(table) or f"table{index + 1}": table for index, table in enumerate(tables)}
    candidates = {name: table for name, table in by_name.items() if not mapping.is_dropped(name)} or by_name
    table = select_table(list(candidates.values()), expected_names)
    if expected_names and table.variables.keys().isdisjoint(expected_names):
        table = max(candidates.values(), key=lambda candidate: candidate.row_count)
    duplicates = [name for name, other in candidates.items() if list(other.variables) == list(table.variables)]
    if len(duplicates) > 1:
        raise BadInput(f"{path} has tables with the same columns: {', '.join(duplicates)}; drop all but one")
    return _convert_columns(replace(table, coordinates=images, attributes=dict.fromkeys(by_name) | table.attributes))


def _collect_images(hdus: list[Dataset]) -> dict[str, Variable]:
    """Return the images by HDU name, without leading axes of length one."""
    images: dict[str, Variable] = {}
    for index, hdu in enumerate(hdus):
        for name, image in () if hdu.is_table else hdu.variables.items():
            values = image.values
            while values.ndim > 2 and len(values) == 1:
                values = values[0]
            unit = image.unit or find_declared_unit(hdus[0].attributes)
            images[name if name and name not in images else f"image{index}"] = Variable(image.name, values, unit)
    return images


def _read_arrays(path: Path, mapping: NameMapping) -> Dataset:
    """Read an .npy, .npz, HDF5 or netCDF file, with the units, labels and coordinates that it declares."""
    file = read_arrays(path, mapping)
    require_finished(file)
    if len(file.variables) == 1 and (records := next(iter(file.variables.values()))).values.dtype.names:
        return _read_records(file, records)
    # In an .npz file, what would be attributes are arrays of text.
    for name, variable in list(file.variables.items()):
        if (name in LABEL_KEYS or UNIT_KEYWORD.fullmatch(name)) and variable.values.dtype.kind in "SUO":
            file.attributes[name] = file.variables.pop(name).values[()]
    declared = {key: value for key, value in file.attributes.items() if not mapping.is_dropped(key)}
    variables = _normalise_variables(replace(file, attributes=declared))
    coordinates = {name: variables.pop(name) for name, array in list(variables.items()) if array.dimensions == (name,)}
    main_name = next((name for name in ("x", "x_train") if name in variables), next(iter(variables), ""))
    # The file's unit is already on the variables that it applies to, so it must not be a default for the others.
    attributes = {key: "" if key.lower() in UNIT_KEYS else value for key, value in file.attributes.items()}
    attributes |= {name: axis.values for name, axis in coordinates.items()}
    dataset = attach_coordinates(Dataset(str(path), variables, attributes), coordinates, main_name)
    if not main_name or is_own_set(dataset):
        return dataset
    x = variables[main_name]
    return _attach_declared_labels(dataset, {**file.attributes, **x.attributes}, x.values.shape, mapping)


def _read_records(file: Dataset, records: Variable) -> Dataset:
    """Return a structured array as a table. Its attribute `units` has one unit, or one for each field."""
    table = read_object(records.values[()], file.source_name)
    units = decode_strings(records.attributes.get("units", file.attributes.get("units", [])))
    if len(units) == 1:
        units *= len(table.variables)
    for (name, column), unit in zip(table.variables.items(), units):
        table.variables[name] = replace(column, unit=unit)
    return table


def _normalise_variables(file: Dataset) -> dict[str, Variable]:
    """Return the variables with lower-case keys and dimensions, and with the file's unit on those that may be x."""
    variables: dict[str, Variable] = {}
    for name, variable in file.variables.items():
        may_be_x = name.lower().partition("_")[0] == "x" or "x" not in file.variables
        unit = file.get_unit(name) or (find_declared_unit(file.attributes) if may_be_x else "")
        collides = name.lower() in variables or (name != name.lower() and name.lower() in file.variables)
        dimensions = tuple(axis.lower() for axis in variable.dimensions)
        variables[name if collides else name.lower()] = replace(variable, unit=unit, dimensions=dimensions)
    return variables


def _attach_declared_labels(
    dataset: Dataset, metadata: dict[str, Any], shape: tuple[int, ...], mapping: NameMapping
) -> Dataset:
    """Attach the names and units that `metadata` lists for the last axis of x, whose shape is `shape`."""
    last_axis = shape[-1:]
    units = next((decode_strings(metadata[key]) for key in UNIT_KEYS if np.size(metadata.get(key, "")) > 1), [])
    label_keys = [key for key in LABEL_KEYS if last_axis and np.shape(metadata.get(key, "")) == last_axis]
    labels = decode_strings(metadata[label_keys[0]]) if label_keys else []
    if "x_names" in metadata and not labels:
        raise BadInput(f"{dataset.source_name} has {np.size(metadata['x_names'])} x_names, but x has shape {shape}")
    if (len(units),) != last_axis:
        if units and not any(map(mapping.is_dropped, UNIT_KEYS)):
            raise BadInput(f"{dataset.source_name} has {len(units)} units, but x has shape {shape}")
        units = []
    labels = labels or dataset.labels or [str(index) for index in range(len(units))]
    return attach_labels(dataset, labels, units) if labels else dataset
