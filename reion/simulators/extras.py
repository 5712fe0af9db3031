"""Telling the derived quantities that a user's simulator returns from its x. Nothing here imports torch or h5py."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import UNIT_KEYS
from reion.io.formats.objects import read_object


def split_extras(result: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """x and the derived quantities, from x alone, a pair (x, {name: value}), or a dict with x among its entries.

    A dict whose entries all have one shape is a table, and all of it is data.

    >>> split_extras({"x": [1.0, 2.0], "tau": 0.05})
    ([1.0, 2.0], {'tau': array(0.05)})
    >>> split_extras({"x": 1.0, "y": 2.0})
    ({'x': 1.0, 'y': 2.0}, {})
    """
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        x, extras = result
    elif isinstance(result, Mapping) and "x" in result:
        others = {name: value for name, value in result.items() if name != "x" and name not in UNIT_KEYS}
        extras = others if any(np.shape(value) != np.shape(result["x"]) for value in others.values()) else {}
        x = {name: value for name, value in result.items() if name not in extras}
        if extras and len(x) == 1:
            x = x["x"]
    else:
        return result, {}
    for name in extras:
        if not isinstance(name, str) or not name.isidentifier() or name == "x":
            raise BadInput(f"a derived quantity is named {name!r}; use letters, digits and _, and any name but x")
    return x, {name: np.array(read_object(value, name).get_real_values("x"), float) for name, value in extras.items()}
