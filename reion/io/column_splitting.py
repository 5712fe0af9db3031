"""Turning an array whose entries have names, as fields, labels or rows, into a table with a column for each name."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Dataset, Variable
from reion.io.formats.columns import are_numbered, attach_labels, parse_labels
from reion.io.formats.objects import read_array, read_object


def transpose_named_rows(table: Dataset, names: Collection[str]) -> Dataset:
    """Transpose a table whose index or first column holds any of the `names`. Any other table is returned as it is."""
    columns = dict(table.variables)
    labels = (table.index or columns.pop(next(iter(columns)))).values
    if labels.dtype.kind not in "SU" or labels.ndim != 1:
        return table
    # Columns with names of their own may be a value and its error, and not several observations.
    holds_observations = len(columns) == 1 or are_numbered(columns)
    if not holds_observations or not any(label.key in names for label in parse_labels(labels)):
        return table
    x = Variable("x", np.stack([table.get_real_values(name) for name in columns]), next(iter(columns.values())).unit)
    transposed = attach_labels(replace(table, variables={"x": x}, index=None), labels)
    return split_by_labels(transposed, "x") if transposed.labels else table


def split_by_fields(dataset: Dataset, name: str) -> Dataset:
    """Return a table with a column for each field of the structured array `name`."""
    array = dataset.variables[name]
    columns = read_object(array.values[()], dataset.source_name).variables
    return _replace_by_columns(dataset, name, columns)


def split_by_labels(dataset: Dataset, name: str) -> Dataset:
    """Return a table with a column for each label along the last axis of the array `name`."""
    array, labels = dataset.variables[name], dataset.labels
    values = np.asarray(array.values)
    if values.shape[-1:] != (len(labels),):
        raise BadInput(f"{dataset.source_name} has {len(labels)} names for `{name}`, whose shape is {values.shape}")
    columns = {
        label: Variable(label, read_array(values[..., index]).values, unit, array.dimensions[:-1])
        for index, (label, unit) in enumerate(zip(labels, dataset.label_units))
    }
    return _replace_by_columns(dataset, name, columns)


def _replace_by_columns(dataset: Dataset, name: str, columns: dict[str, Variable]) -> Dataset:
    """Return a table of `columns`, which inherit the unit of the array `name`. Other arrays become coordinates."""
    others = dict(dataset.variables)
    default_unit = others.pop(name).unit
    return replace(
        dataset,
        variables={key: replace(column, unit=column.unit or default_unit) for key, column in columns.items()},
        coordinates=dataset.coordinates | others,
        is_table=True,
        is_named=not are_numbered(columns),
        labels=[],
    )
