"""Turning labelled columns into a table."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import TEXT_LAYOUT, Dataset, Variable
from reion.io.units import is_unit, parse_unit, split_unit

PANDAS_INDEX = re.compile(r"|unnamed: 0(\.\d+)?")  # as to_csv writes it, and as read_csv then names it


class Label(NamedTuple):
    """A column's label, such as "T [mK]": its key in a table ("t"), its name as written ("T") and its unit ("mK")."""

    key: str
    name: str
    unit: str


def parse_labels(labels: Iterable[Any]) -> list[Label]:
    """Split labels into names and units. Labels whose keys would collide stay whole.

    Keys are in lower case, except that `E_name` keeps its capital beside `e_name`: VizieR's upper and lower errors.
    """
    texts = [label.decode() if isinstance(label, bytes) else str(label) for label in labels]
    parts = [split_unit(text) for text in texts]
    names = {name for name, _ in parts}
    upper_errors = {name for name in names if name.startswith("E_") and f"e{name[1:]}" in names}
    keys = [name.capitalize() if name in upper_errors else name.lower() for name, _ in parts]
    key_counts = collections.Counter(keys)
    return [
        Label(key, name, unit or "") if key_counts[key] == 1 else Label(text, text, "")
        for text, key, (name, unit) in zip(texts, keys, parts)
    ]


def select_column_unit(source_name: str, label: Label, column_unit: str) -> str:
    """Return `column_unit`, or else the unit in `label`. Raise BadInput if both are units, and differ."""
    if column_unit and label.unit and is_unit(label.unit) and parse_unit(label.unit) != parse_unit(column_unit):
        raise BadInput(f"{source_name} gives `{label.name}` two units: {label.unit} and {column_unit}")
    return column_unit or label.unit


def are_numbered(names: Iterable[str]) -> bool:
    """Return whether the names are 0, 1, 2, ..., which pandas gives to columns that have none."""
    return all(name == str(index) for index, name in enumerate(names))


def build_table(
    source_name: str,
    labels: Sequence[str] | None,
    columns: Sequence[Any],
    keywords: Mapping[Any, Any],
    is_text: bool = False,
) -> Dataset:
    """Return a table of arrays or variables. Without `labels`, they are named col1, col2, ...

    An unnamed first column is pandas's index, and is not among the variables.
    """
    default_labels = [f"col{index + 1}" for index in range(len(columns))]
    attributes = {str(key).lower(): value for key, value in keywords.items()}
    table = Dataset(source_name, {}, attributes, is_table=True, is_text=is_text)
    for index, (label, column) in enumerate(zip(parse_labels(labels or default_labels), columns)):
        key = label.key if label.key.startswith("E_") else label.key.strip().lower()
        variable = column if isinstance(column, Variable) else Variable("", column)
        unit = select_column_unit(source_name, label, str(getattr(column, "unit", None) or ""))
        variable = replace(variable, name=label.name, unit=unit)
        if PANDAS_INDEX.fullmatch(key) and (key or not table.variables):
            table.index = table.index or variable
        elif not key and not np.ma.getmaskarray(variable.values).all():
            hint = f". {TEXT_LAYOUT}" if is_text else ""
            raise BadInput(f"{source_name}: column {index + 1} has values but no name{hint}")
        elif key in table.variables:
            listed = ", ".join(labels or ())
            raise BadInput(f"{source_name} has columns that differ only in case, or not at all: {listed}")
        elif key:
            table.variables[key] = variable
    table.is_named = list(labels or default_labels) != default_labels and not are_numbered(table.variables)
    return table


def attach_labels(dataset: Dataset, labels: Iterable[Any], units: Iterable[str] = ()) -> Dataset:
    """Return a copy with `labels`, and perhaps `units`, along the last axis of x. Labels that repeat are ignored."""
    parsed_labels = parse_labels(labels)
    keys = [label.key for label in parsed_labels]
    if len(set(keys)) < len(keys):
        return dataset
    return replace(dataset, labels=keys, label_units=list(units) or [label.unit for label in parsed_labels])


def attach_coordinates(dataset: Dataset, coordinates: Mapping[str, Variable], main_name: str = "x") -> Dataset:
    """Add the numeric `coordinates` to `dataset`. One of text along the last axis of `main_name` gives its labels."""
    variables = dataset.variables
    x = next(iter(variables.values())) if len(variables) == 1 else variables.get(main_name)
    for name, axis in coordinates.items():
        if axis.is_numeric:
            dataset.coordinates[name] = axis
        elif x and not dataset.is_table and axis.dimensions and axis.dimensions == x.dimensions[-1:]:
            dataset = attach_labels(dataset, np.asarray(axis.values))
    return dataset
