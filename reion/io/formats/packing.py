"""Decoding arrays that are stored with a scale factor, an offset or fill values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from reion.io.dataset import Variable

PACKING_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class Unpacked:
    """Wraps an array and decodes each slice by netCDF's conventions, as floats with NaN for missing values."""

    def __init__(self, stored: Any, attributes: Mapping[str, Any]) -> None:
        self.stored = stored
        self.packing = {key: np.squeeze(attributes[key])[()] for key in PACKING_KEYS if key in attributes}
        self.shape, self.ndim, self.size = stored.shape, stored.ndim, stored.size
        self.dtype = self._unpack(np.zeros((), stored.dtype)).dtype
        self.nbytes = self.size * self.dtype.itemsize

    def _unpack(self, values: np.ndarray) -> np.ndarray:
        import xarray

        packed = xarray.Dataset({"values": ([f"axis{axis}" for axis in range(values.ndim)], values, self.packing)})
        return xarray.decode_cf(packed, concat_characters=False)["values"].to_numpy()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._unpack(np.asarray(self.stored[index]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)


def unpack_variable(variable: Variable) -> Variable:
    """Return `variable` with lazily decoded values and without its packing attributes, so they cannot apply twice."""
    attributes = variable.attributes
    # xarray gives every array of floats the fill value NaN, which needs no decoding.
    is_packed = any(str(np.squeeze(attributes[key])) != "nan" for key in PACKING_KEYS if key in attributes)
    if not is_packed or variable.values.dtype.kind not in "fiu":
        return variable
    other_attributes = {key: value for key, value in attributes.items() if key not in PACKING_KEYS}
    return replace(variable, values=Unpacked(variable.values, attributes), attributes=other_attributes)
