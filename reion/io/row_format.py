"""The format of one simulation's data x: its shape, names, units, dimensions and coordinates."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.io.column_splitting import split_by_labels
from reion.io.dataset import Dataset, Variable
from reion.io.formats.columns import are_numbered, parse_labels

AXES = ("x_names", "x_labels")  # the arrays in which sets and models store a format


def is_real_dimension_name(name: str) -> bool:
    """Return whether a dimension has a name of the user's, and not one that xarray or netCDF made up."""
    return bool(name) and not name.startswith(("dim_", "phony_dim"))


class DataFormat(NamedTuple):
    """The format of x in a model's simulations. It is saved with the model, and observations are checked against it."""

    shape: tuple[int, ...]
    names: tuple[str, ...] = ()  # one for each entry along the last axis; a column of arrays repeats its name
    units: tuple[str, ...] = ()  # one for all of x, or one for each entry along the last axis
    dimensions: tuple[str, ...] = ()
    coordinates: Mapping[str, tuple[Any, str]] = {}  # each with its values, as a list, and its unit
    little_h: float | None = None  # H₀ / (100 km/s/Mpc), for units with h in them; it is not stored

    def to_axes(self) -> dict[str, np.ndarray]:
        """Encode the format as arrays of bytes, to be stored with a set or a model."""
        labels = {"units": self.units, "dimensions": self.dimensions, "coordinates": self.coordinates}
        texts = "\n".join(self.names), json.dumps(labels) if any(labels.values()) else ""
        return {name: np.frombuffer(text.encode(), np.uint8) for name, text in zip(AXES, texts) if text}

    @classmethod
    def from_axes(cls, shape: tuple[int, ...], axes: Mapping[str, Any]) -> DataFormat:
        """Decode what `to_axes` stored."""
        names, text = (np.asarray(axes[name]).tobytes().decode() if name in axes else "" for name in AXES)
        if text:
            labels = json.loads(text)
            coordinates = {name: (values, unit) for name, (values, unit) in labels["coordinates"].items()}
            return cls(
                shape, tuple(names.splitlines()), tuple(labels["units"]), tuple(labels["dimensions"]), coordinates
            )
        parsed_labels = parse_labels(names.splitlines())  # the first release left units in the names
        units = tuple(label.unit for label in parsed_labels)
        return cls(shape, tuple(label.key for label in parsed_labels), units if any(units) else ())

    def label(self, data: Dataset) -> Dataset:
        """Attach this format's names, units and coordinates to `data`, whose `x` is a bare stack in this format."""
        x = replace(data.variables["x"], dimensions=("", *self.dimensions) if self.dimensions else ())
        coordinates = {
            name: Variable(name, np.array(values), unit) for name, (values, unit) in self.coordinates.items()
        }
        if not self.names and len(self.units) < 2:
            return replace(data, variables={"x": replace(x, unit="".join(self.units))}, coordinates=coordinates)
        values, columns = np.asarray(x.values), {}
        names = np.array(self.names or [str(position) for position in range(self.shape[-1])])
        for name in dict.fromkeys(names.tolist()):
            positions = np.flatnonzero(names == name)
            unit = self.units[positions[0]] if self.units else ""
            column = values[..., positions if len(positions) > 1 else positions[0]]
            columns[name] = Variable(name, column, unit, x.dimensions)
        return replace(data, variables=columns, coordinates=coordinates, is_table=True, is_named=bool(self.names))

    @classmethod
    def of(cls, data: Dataset, stacked: bool = False) -> DataFormat:
        """Work out the format of one simulation or, with `stacked`, of a stack of them.

        Columns of one shape lie side by side along a last axis. Others are flattened and joined end to end.
        """
        if data.labels:
            data = split_by_labels(data, next(iter(data.variables)))
        if not data.variables:
            raise BadInput(f"{data.source_name} holds no values")
        first = next(iter(data.variables.values()))
        first_axis = 1 if stacked else 0
        shapes = [data.get_real_values(name).shape[first_axis:] for name in data.variables]
        dimensions = first.dimensions[first_axis:]
        names, units = list(data.variables), [array.unit for array in data.variables.values()]
        if not data.is_table:
            shape, names = shapes[0] or (1,), []
        elif len(set(shapes)) == 1:
            shape = (*shapes[0], len(names))
        else:
            widths = [int(np.prod(each)) for each in shapes]
            names, units = np.repeat(names, widths).tolist(), np.repeat(units, widths).tolist()
            shape, dimensions = (sum(widths),), ()
        coordinates = {
            name: (np.asarray(axis.values, float).tolist(), axis.unit)
            for name, axis in data.coordinates.items()
            if axis.values.ndim and not (stacked and axis.dimensions and first.dimensions[0] in axis.dimensions)
        }
        return cls(
            shape,
            tuple(names) if data.is_named and not are_numbered(names) else (),
            tuple(units) if any(units) else (),
            dimensions if all(map(is_real_dimension_name, dimensions)) else (),
            coordinates,
        )
