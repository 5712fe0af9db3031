"""Checks that no cell of a lightcone is masked or weighted, and that no array which might say so is overlooked."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpc.store import BLOCK_BYTES
from reion.io.cosmology_check import Difference
from reion.io.dataset import Variable
from reion.simulators.lightcone.files.variables import create_variable_error, select_variables

COVERAGE_NAMES = ("mask", "flag", "valid", "weight")
WEIGHT_TOLERANCE = 1e-3
FLAG_NAME = re.compile("flag|mask|bad|rfi|missing|quality|status", re.IGNORECASE)


def require_understood(
    source_name: str, variables: list[Variable], shape: tuple[int, ...], count: int, stack_dim: str
) -> None:
    """Refuse an array of unknown meaning that has a value for each slice or pixel, or that is named like a flag.

    An array with a value for each of the stack's `count` lightcones is only a label, and passes. `stack_dim` is the
    name of the stack's axis, if it has one.
    """
    side, _, slices = shape
    for variable in select_variables(variables, "", "row"):
        values = variable.values
        lengths = [length for length in values.shape if length != 1]
        is_along_stack = count not in shape or (stack_dim and stack_dim in variable.dimensions)
        if count > 1 and lengths[:1] == [count] and is_along_stack:
            lengths = lengths[1:]
        if variable.dimensions == (variable.basename,) and np.array_equal(values, np.arange(values.size)):
            continue  # a coordinate that is only an index
        if {slices, slices + 1} & set(lengths):
            reason = f"has shape {values.shape}, so it says something of each slice"
        elif lengths.count(side) >= 2 or lengths in ([side], [side**2]):
            reason = f"has shape {values.shape}, so it says something of each pixel"
        elif values.ndim and FLAG_NAME.search(variable.basename) and (values.size == 1 or np.unique(values).size > 1):
            reason = "seems to mark some of the data"  # such as a list of bad channels
        else:
            continue
        raise create_variable_error(source_name, variable, reason)


def check_coverage(source_name: str, variables: list[Variable]) -> Iterator[Difference]:
    """Yield a difference for each mask, flag or weight that singles out any cell, and if the file is unfinished."""
    for variable in select_variables(variables, *COVERAGE_NAMES):
        if not variable.is_numeric:
            if variable.values.size > 1:
                raise create_variable_error(source_name, variable, "does not hold numbers")
            continue  # such as the name of a weighting
        name, kind, size = variable.name, variable.canonical_name, variable.values.size
        nonzero, minimum, maximum = _count_and_range(variable.values)
        if kind == "weight" or (kind == "mask" and nonzero == size):
            if size and not (minimum > 0 and maximum <= minimum * (1 + WEIGHT_TOLERANCE)):
                yield Difference(name, f"runs from {minimum:.4g} to {maximum:.4g}, but the model weights cells alike")
        # True may mean either "hide" or "keep" in a mask, so one that is the same everywhere is taken to hide nothing.
        elif marked := {"flag": nonzero, "valid": size - nonzero, "mask": min(nonzero, size - nonzero)}[kind]:
            yield Difference(name, f"marks {marked} of its {size} values, but the model takes whole lightcones")
    for variable in select_variables(variables, "complete"):
        if variable.text.lower() in ("false", "no", "0"):
            yield Difference(variable.name, f"is {variable.text}: the lightcone is unfinished")


def _count_and_range(values: Any) -> tuple[int, float, float]:
    """Return the number of non-zero values, the minimum and the maximum, of an array that may not fit in memory."""
    if not values.size:
        return 0, np.nan, np.nan
    step = max(1, BLOCK_BYTES * len(values) // (8 * values.size)) if values.ndim else 1
    blocks = (values[start : start + step] for start in range(0, len(values), step)) if values.ndim else [values[()]]
    counts, minimum, maximum = np.array([(np.count_nonzero(b), np.min(b), np.max(b)) for b in blocks], float).T
    return int(counts.sum()), minimum.min(), maximum.max()
