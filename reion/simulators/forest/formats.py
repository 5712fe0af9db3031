"""Opening any file or in-memory object with forest data as one dataset of columns and keywords."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reion.io.dataset import UNIT_KEYS, Dataset, Variable
from reion.io.formats.columns import build_table
from reion.io.formats.files import holds_arrays, is_fits, read_arrays, read_table, require_file
from reion.io.formats.objects import get_metadata, read_object
from reion.io.name_mapping import NameMapping
from reion.io.observations import require_finished
from reion.simulators.forest.fits_layouts import merge_hdus
from reion.simulators.forest.spectrum_names import USUAL_NAMES


def open_file(path: Path, mapping: NameMapping) -> Dataset:
    """Open a FITS file, a text table or a file of named arrays, whose attributes become keywords."""
    require_file(path)
    if is_fits(path):
        return merge_hdus(path, mapping)
    if not holds_arrays(path):
        return read_table(path, USUAL_NAMES)
    file = read_arrays(path, mapping)
    require_finished(file)
    if len(file.variables) == 1 and (records := next(iter(file.variables.values()))).values.dtype.names:
        columns = read_object(records.values[()], str(path)).variables
        return _build_dataset(str(path), columns, {**records.attributes, **file.attributes})
    keywords: dict[str, Any] = {}
    for array in file.variables.values():
        keywords |= {key: value for key, value in array.attributes.items() if key.lower() not in UNIT_KEYS}
    # Simulations keep their parameters in groups such as Header.
    groups = [value for value in file.attributes.values() if isinstance(value, Mapping)]
    for attributes in (*groups, file.attributes):
        keywords |= {key: value for key, value in attributes.items() if not isinstance(value, Mapping)}
    return _build_dataset(str(path), file.variables, keywords)


def in_memory(x: Any) -> Dataset:
    """Wrap a ξ that is held in a dict of arrays, or in an object of astropy, pandas or xarray."""
    dataset = read_object(x, "x", apply_default_unit=False)
    arrays = dataset.coordinates | dataset.variables
    if dataset.is_table and not dataset.is_named:
        arrays = {"x": Variable("x", np.stack([column.values for column in dataset.variables.values()], -1))}
    if "index" in dataset.coordinates and "velocity" not in arrays and len(dataset.variables) == 1:
        arrays["velocity"] = arrays.pop("index")
    if name := getattr(getattr(x, "index", None), "name", None):  # a named pandas index, even of integers
        arrays[str(name).lower()] = Variable(str(name), np.asarray(x.index))
    return _build_dataset("x", arrays, get_metadata(x) | dataset.attributes)


def _build_dataset(source_name: str, arrays: Mapping[str, Variable], attributes: Mapping[str, Any]) -> Dataset:
    """Return `arrays` under the keys that columns have. An array with a single value becomes a keyword."""
    keywords, columns = dict(attributes), {}
    for name, array in arrays.items():
        if array.values.shape in ((), (1,)) and name not in ("x", "xi"):
            key = name.rpartition("/")[2]
            keywords[key] = np.asarray(array.values).item()
            if array.unit:
                keywords[f"{key}_unit"] = array.unit
        else:
            columns[name] = array if array.values.shape else replace(array, values=np.reshape(array.values, 1))
    return replace(build_table(source_name, list(columns), list(columns.values()), keywords), is_table=False)
