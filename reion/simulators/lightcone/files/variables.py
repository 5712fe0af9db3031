"""Listing a file's arrays and attributes as one flat list of variables, and reading physical quantities from them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import UNIT_KEYS, Dataset, Variable, expand_variable, flatten_attributes
from reion.io.units import is_unit, parse_unit, split_quantity


def create_variable(name: str, value: Any, canonical_name: str = "", unit: str = "") -> Variable:
    """Return a variable for a `value` that is in memory."""
    return Variable(name, np.asarray(value), unit, canonical_name=canonical_name)


def expand_array(variable: Variable) -> Iterator[Variable]:
    """Yield an array and, if it could be the brightness temperature, its attributes other than its own unit."""
    yield from expand_variable(variable)
    if variable.values.ndim >= 3:
        for attribute in flatten_attributes(variable.attributes, variable.name):
            if attribute.basename.lower() not in UNIT_KEYS or attribute.text != variable.unit:
                yield attribute


def list_dataset_variables(dataset: Dataset) -> list[Variable]:
    """List the global attributes of `dataset`, and each of its arrays with its own."""
    variables = list(flatten_attributes(dataset.attributes))
    for array in dataset.variables.values():
        variables += expand_array(array)
    return variables


def select_variables(variables: list[Variable], *canonical_names: str) -> list[Variable]:
    """Return the `variables` that have any of the `canonical_names`."""
    return [variable for variable in variables if variable.canonical_name in canonical_names]


def read_quantity(source_name: str, variable: Variable, little_h: float | None = None) -> Any:
    """Return `variable` as a Quantity, which is dimensionless if it has no unit. It may be text such as "1.5 Mpc"."""
    values, unit = variable.item, variable.unit
    if isinstance(values, str):
        if not (number_and_unit := split_quantity(values)):
            raise create_variable_error(source_name, variable, f"is {values[:40]!r}, which is not a number")
        values, unit = number_and_unit[0], number_and_unit[1] or unit
    if not is_unit(unit):
        raise create_unit_error(source_name, variable.name, unit, "in a unit that astropy knows")
    return np.squeeze(np.asarray(values, float)) * parse_unit(unit, little_h)


def infer_frequency_unit(values: Any) -> Any:
    """Return the unit of frequencies that have none. Hz, MHz and GHz cannot be confused for the 21-cm line."""
    maximum = np.max(values)
    return parse_unit("GHz" if maximum < 2 else "MHz" if maximum < 2000 else "Hz")


def create_unit_error(source_name: str, name: str, unit: str, expected: str) -> BadInput:
    """Return the error for a `unit` that is not of the `expected` kind."""
    return BadInput(
        f"`{name}` in {source_name} is in {unit!r}, but it must be {expected}. "
        f"If the unit is only spelled another way, use --map '{unit}=UNIT'"
    )


def create_variable_error(source_name: str, variable: Variable, reason: str) -> BadInput:
    """Return the error for a `variable` that cannot be interpreted, with advice to map or drop it."""
    name = variable.name
    return BadInput(
        f"`{name}` in {source_name} {reason}. Say what it is with --map {name}=MEANING (such as redshift, frequency, "
        f"distance, sky, mask, valid or weight), or leave it out with --drop {name}"
    )
