"""Reading HDF5 and netCDF 4 files. Their arrays stay on disk until they are sliced."""

from typing import Any

import h5py
import numpy as np

from reion.io.dataset import Dataset, Variable, find_declared_unit
from reion.io.formats.packing import unpack_variable

BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
INTERNAL_ATTRIBUTES = ("DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "_Netcdf4Coordinates", "_Netcdf4Dimid")


def read_hdf5_group(group: h5py.Group, source_name: str) -> Dataset:
    """Return the arrays of `group` and of its subgroups, as "subgroup/name", with nested dicts of attributes."""
    return Dataset(source_name, *_read_group(group, ""))


def _read_group(group: h5py.Group, prefix: str) -> tuple[dict[str, Variable], dict[str, Any]]:
    variables: dict[str, Variable] = {}
    attributes = _read_attributes(group)
    for name, item in group.items():
        if isinstance(item, h5py.Group):
            inner_variables, attributes[name] = _read_group(item, f"{prefix}{name}/")
            variables |= inner_variables
        elif isinstance(item, h5py.Dataset) and item.shape is not None and not _is_bare_dimension(item):
            variables[prefix + name] = _read_variable(prefix + name, item)
    return variables, attributes


def _read_variable(name: str, array: h5py.Dataset) -> Variable:
    """Return an array with the name of each axis: its netCDF dimension, its HDF5 label, or ""."""
    if array.is_scale and array.ndim == 1:
        dimensions: tuple[str, ...] = (array.name.rpartition("/")[2],)
    else:
        dimensions = tuple(axis.label or (axis[0].name.rpartition("/")[2] if len(axis) else "") for axis in array.dims)
    attributes = _read_attributes(array)
    return unpack_variable(Variable(name, array, find_declared_unit(attributes), dimensions, attributes=attributes))


def _read_attributes(item: h5py.Group | h5py.Dataset) -> dict[str, Any]:
    attributes = {key: item.attrs[key] for key in item.attrs if key not in INTERNAL_ATTRIBUTES}
    return {key: value for key, value in attributes.items() if not isinstance(value, h5py.Empty)}


def _is_bare_dimension(array: h5py.Dataset) -> bool:
    return BARE_DIMENSION in np.asarray(array.attrs.get("NAME", b"")).tobytes()
