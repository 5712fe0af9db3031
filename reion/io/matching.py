"""Matching a user's labelled arrays to the format of a model's data.

Columns are matched by name, dimensions are put in order and units are converted. Whatever cannot be matched is refused
with the cause.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.column_splitting import split_by_fields, split_by_labels, transpose_named_rows
from reion.io.dataset import Dataset, Variable
from reion.io.formats.columns import are_numbered
from reion.io.formats.text_tables import starts_with_index, without_pandas_name
from reion.io.name_mapping import ErrorHint
from reion.io.observations import as_stack, wrong_shape
from reion.io.row_format import DataFormat, is_real_dimension_name
from reion.io.units import parse_unit

# The names of masks that are 0 for good values, of masks and weights that are 1 for them, and of arrays that
# hold parameters and not data.
BAD_MASK_NAME = re.compile(r"(.*[_/])?(mask|masked|flags?|flagged|bad|quality|qual|dq|failed|missing|status)")
GOOD_MASK_NAME = re.compile(r"(.*[_/])?(good|gpm|valid|ok|usable|converged|success|weights?)")
PARAMETER_ARRAY_NAME = re.compile(r"(.*/)?(true_)?(theta|truth|param(eter)?s|group)(_.*)?")
COORDINATE_TOLERANCE = 0.02  # of the smallest step


class ConvertedStack:
    """A stack whose units are converted as it is sliced, so that it can stay in its file."""

    def __init__(self, stack: Any, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        self.stack, self.convert, self.shape = stack, convert, stack.shape

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.convert(np.asarray(self.stack[rows], float))


def match(data: Dataset, model: DataFormat, hint: ErrorHint) -> Any:
    """Return the observations in `data` as a stack (N, *model.shape), in the model's order and units."""
    data = _split_if_labelled(data, model)
    if data.is_table and data.variables and model.names and not data.variables.keys() & set(model.names):
        data = transpose_named_rows(data, model.names)
    names = dict.fromkeys(model.names)
    if data.index is not None and "unnamed: 0" in names:  # a model of the first release may have learned from it
        data = replace(data, variables=data.variables | {"unnamed: 0": data.index})
    known = names.keys() & data.variables.keys() if data.is_named else set()
    if known and (len(known) == len(names) or (data.is_table and known != {"x"})):
        _check_other_arrays(data, model, hint, used=known, ignore_unknown=True)
        return _match_by_name(data, model, hint)
    # The model's names are of no use, so the data are either all the columns in order, or one main array.
    main = _main_name(data)
    columns = {name: array for name, array in data.variables.items() if not is_mask_name(name)}
    if data.is_table and len(data.variables) > 1 and (main not in columns or len(columns) == model.shape[-1]):
        return _match_by_position(data, model, hint)
    x = data.get_real_values(main)
    _check_other_arrays(data, model, hint, used={main}, ignore_unknown=False)
    x = _in_model_order(data, data.variables[main], model, hint)
    if data.is_text and not data.is_named and data.index is None:
        x = without_pandas_name(data.source_name, x, model.shape)
    if model.shape[-1] == 1 and len(model.shape) > 1 and x.shape == model.shape[:-1]:
        x = np.asarray(x)[..., None]
    return _in_model_units(
        data, as_stack(x, model.shape, data.source_name), {main: data.variables[main].unit}, model, hint
    )


def is_mask_name(name: str) -> bool:
    """Return whether a name is that of a mask, a quality flag or weights."""
    return bool(BAD_MASK_NAME.fullmatch(name) or GOOD_MASK_NAME.fullmatch(name))


def require_unmarked(origin: str, name: str, array: Variable, hint: ErrorHint, key: str = "") -> None:
    """Refuse a mask or weights that single out any value, since a model has to use all values equally.

    `key` is the name to drop, if it differs from `name`, as `mask_train` does from `mask`.
    """
    values = np.asarray(array.values)
    neutral = 0 if BAD_MASK_NAME.fullmatch(name) else 1
    if name == "status" and len(np.unique(values)) == 1:  # any code may mean success
        return
    if values.dtype.kind not in "fiub" or (values != neutral).any():
        raise BadInput(
            f"{origin}: `{name}` is not {neutral} for {np.sum(values != neutral)} of its {values.size} value(s), so it "
            "seems to mask, flag or weight them, which this model cannot do. Correct or remove those values or, if "
            f"all are to be used as they are, give {hint.format_drop(key or name)}"
        )


def _main_name(data: Dataset) -> str:
    """Return the name of the array that holds the data: the only candidate, or else `x`."""
    if len(data.variables) == 1:
        return next(iter(data.variables))
    others = [name for name in data.variables if not is_mask_name(name)]
    return others[0] if len(others) == 1 and not PARAMETER_ARRAY_NAME.fullmatch(others[0]) else "x"


def _split_if_labelled(data: Dataset, model: DataFormat) -> Dataset:
    """Turn a structured array, or one with labels along its last axis, into a table of columns."""
    main = _main_name(data)
    if main not in data.variables:
        return data
    if data.variables[main].values.dtype.names:
        return split_by_fields(data, main)
    # If the model takes a single value, labels that it does not know name the observations.
    if data.labels and (model.shape != (1,) or set(model.names) & set(data.labels)):
        return split_by_labels(data, main)
    return data


def _match_by_name(data: Dataset, model: DataFormat, hint: ErrorHint) -> Any:
    """Assemble the stack from the columns that have the model's names."""
    parts, units = [], {}
    for name in dict.fromkeys(model.names):
        if name not in data.variables:
            raise BadInput(
                f"{data.source_name} has no column `{name}`, which the model needs; it has: "
                f"{', '.join(data.variables)}. If it has another name there, give {hint.format_map('NAME', name)}"
            )
        data.get_real_values(name)  # raises unless it holds real numbers
        values, width = np.asarray(_in_model_order(data, data.variables[name], model, hint)), model.names.count(name)
        expected_shape = model.shape[:-1] if width == 1 else (width,)
        values = values[..., 0] if values.shape[1:] == (*expected_shape, 1) else values
        if width > 1 and width in (values.size, np.prod(values.shape[1:])):
            values = values.reshape(-1, width)
        if expected_shape not in (values.shape, values.shape[1:]):
            raise wrong_shape(f"`{name}` in {data.source_name}", values.shape, expected_shape)
        parts.append(values.reshape(-1, *model.shape[:-1], width))
        units[name] = data.variables[name].unit
    if len({len(part) for part in parts}) > 1:
        raise BadInput(f"{data.source_name}: its columns differ in length: {dict(zip(units, map(len, parts)))}")
    stack = as_stack(np.concatenate(parts, -1), model.shape, data.source_name)
    return _in_model_units(data, stack, units, model, hint)


def _match_by_position(data: Dataset, model: DataFormat, hint: ErrorHint) -> Any:
    """Assemble the stack from columns in their order, when either they or the model's have no names."""
    names = list(data.variables)
    if len(names) != model.shape[-1]:
        names = [name for name in names if not is_mask_name(name)]
    if data.is_named and model.names:
        return _match_by_name(data, model, hint)  # this raises an error that names the missing column
    if data.is_named and sorted(names) == sorted(map(str, range(len(names)))) and not are_numbered(names):
        raise BadInput(
            f"{data.source_name} has its numbered columns in the order {', '.join(names)}; sort or rename them"
        )
    _check_other_arrays(data, model, hint, {name for name in names if not is_mask_name(name)}, ignore_unknown=False)
    columns = [np.asarray(data.get_real_values(name)) for name in names]
    if len({column.shape for column in columns}) > 1:
        raise BadInput(f"{data.source_name}: its columns differ in shape: {dict(zip(names, map(np.shape, columns)))}")
    x = np.stack(columns, -1)
    if data.is_text and not data.is_named and data.index is None and starts_with_index(x):
        shapes_without_index = (x.shape[1] - 1,), x[:, 1:].shape, x[:, 1:].squeeze().shape
        if x.shape[1] != model.shape[-1] and model.shape in shapes_without_index:
            rest = {name: data.variables[name] for name in names[1:]}
            return match(replace(data, variables=rest, index=data.variables[names[0]]), model, hint)
        if x.shape == (2, 2) and model.shape == (2,) and x[:, 0].tolist() == [0, 1]:
            raise BadInput(f"{data.source_name}: its first column may be pandas's index or values; name the columns")
    if data.is_named and model.shape not in (x.shape, x.shape[1:]) and x.shape[:-1] == model.shape:
        raise BadInput(
            f"{data.source_name} has the columns {', '.join(names)}; say which is the observation with "
            f"{hint.format_map('NAME', 'x')}, and leave the others out with {hint.format_drop('NAME')}"
        )
    units = {name: data.variables[name].unit for name in names}
    return _in_model_units(data, as_stack(x, model.shape, data.source_name), units, model, hint)


def _in_model_order(data: Dataset, array: Variable, model: DataFormat, hint: ErrorHint) -> Any:
    """Return the values with their named dimensions in the model's order, after the axis of observations."""
    given, wanted = array.dimensions, model.dimensions
    if not wanted or given[-len(wanted) :] == wanted:
        return array.values
    if set(wanted) <= set(given):
        order = [axis for axis, name in enumerate(given) if name not in wanted] + [given.index(name) for name in wanted]
        return np.transpose(array.values, order)
    if len(wanted) > 1 and any(map(is_real_dimension_name, given[-len(wanted) :])):
        raise BadInput(
            f"{data.source_name} has the dimensions {given}, but the model has {wanted}; "
            f"say which is which with {hint.format_map('NAME', wanted[0])}"
        )
    return array.values


def _in_model_units(data: Dataset, stack: Any, units: Mapping[str, str], model: DataFormat, hint: ErrorHint) -> Any:
    """Convert a stack to the model's units. `units` has one entry for the whole stack, or one for each column."""
    if not any(units.values()):
        return stack
    count = model.shape[-1]
    names = list(model.names) if units.keys() == set(model.names) else list(units) * (count // len(units))
    wanted = model.units or ("",)
    if len(wanted) == 1:
        wanted *= count
    columns_by_converter: dict[Callable, list[int]] = {}
    for column, (name, target) in enumerate(zip(names, wanted, strict=True)):
        if convert := _converter(data.source_name, name, units[name], target, model.little_h, hint):
            columns_by_converter.setdefault(convert, []).append(column)

    def convert_all(values: np.ndarray) -> np.ndarray:
        values = values.copy()
        for convert, columns in columns_by_converter.items():
            values[..., columns] = convert(values[..., columns])
        return values

    return ConvertedStack(stack, convert_all) if columns_by_converter else stack


def _converter(
    origin: str, name: str, unit: str, target: str, little_h: float | None, hint: ErrorHint
) -> Callable | None:
    """Return a function from `unit` to the model's `target`, or None if none is needed. No unit means the model's."""
    # The first release kept a header's units in lower case.
    if not unit or target in (unit, unit.lower()):
        return None
    # Only reion's own simulators have a value of h, and in their field MK is mK.
    source_unit, target_unit = (parse_unit(text, little_h, strict=little_h is None) for text in (unit, target))
    if source_unit == target_unit:
        return None
    if unit.lower() == target.lower():
        raise BadInput(
            f"{origin}: `{name}` is in {unit!r} and the model's in {target!r}, which differ only in case. "
            f"If they are the same, give {hint.format_map(unit, target)}; if not, convert the values"
        )
    if not target:
        raise BadInput(
            f"{origin}: `{name}` is in {unit!r}, but the model's simulations state no unit for it. "
            f"If they are in the same unit, give {hint.format_drop(unit)}"
        )
    usual_unit = parse_unit(unit, little_h)
    if unit.isupper() and usual_unit != source_unit and usual_unit.is_equivalent(source_unit):
        hints = [hint.format_map(unit, str(reading)) for reading in (usual_unit, source_unit.decompose())]
        raise BadInput(
            f"{origin}: `{name}` is in {unit!r}, which may be {usual_unit} in capitals; give {' or '.join(hints)}"
        )
    try:
        return _conversion(source_unit, target_unit)
    except ValueError, TypeError:
        raise BadInput(
            f"{origin}: `{name}` is in {unit!r}, which does not convert to the model's {target!r}. "
            f"If it is another spelling of a unit, give {hint.format_map(unit, 'UNIT')}"
        ) from None


@functools.cache
def _conversion(unit: Any, target: Any) -> Callable:
    """Return the conversion between two units. It is tried once, so that incompatible units raise here."""
    convert = functools.partial(unit.to, target)
    convert(1.0)
    return convert


def _check_other_arrays(
    data: Dataset, model: DataFormat, hint: ErrorHint, used: set[str], ignore_unknown: bool
) -> None:
    """Check the arrays beside x: coordinates must be the model's, and masks must leave nothing out.

    Unless `ignore_unknown` is set, any other array with a value for each entry of x is refused.
    """
    x = data.variables[next(iter(used))] if used else Variable("x", np.empty(0))
    stacked = x.dimensions[:1] if x.values.ndim > len(model.shape) and any(x.dimensions[:1]) else None
    for name, array in (data.coordinates | data.variables).items():
        shape = array.values.shape
        if name in used and array is data.variables[name]:
            continue
        if name in model.coordinates:
            _require_same_coordinate(data.source_name, name, array, model, hint)
        elif is_mask_name(name):
            require_unmarked(data.source_name, name, array, hint)
        elif ignore_unknown or PARAMETER_ARRAY_NAME.fullmatch(name) or array.dimensions == stacked:
            continue
        elif (shape and shape[-1] > 1 and shape[-1] in model.shape) or (shape and shape == x.values.shape):
            if len(shape) == 1 and np.array_equal(array.values, np.arange(shape[0])):
                continue  # it is only an index
            meaning = f", or {hint.format_map(name, next(iter(model.coordinates)))}" if model.coordinates else ""
            raise BadInput(
                f"{data.source_name} has `{name}`, of shape {shape}, with a value for each entry of x, and the model "
                f"does not know what it means. If x is like the simulations, give {hint.format_drop(name)}{meaning}"
            )


def _require_same_coordinate(origin: str, name: str, array: Variable, model: DataFormat, hint: ErrorHint) -> None:
    """Refuse a coordinate, such as the wavenumbers, whose values differ from the model's.

    If the model's has no unit, equal values are accepted in any unit.
    """
    wanted, unit = np.array(model.coordinates[name][0]), model.coordinates[name][1]
    given = np.asarray(array.values)
    if given.dtype.kind not in "fiub" or given.shape[-wanted.ndim :] != wanted.shape:
        raise BadInput(
            f"{origin}: `{name}` is {given.dtype} of shape {given.shape}, but the model's has {wanted.shape}"
        )
    if unit and (convert := _converter(origin, name, array.unit, unit, model.little_h, hint)):
        given = convert(given)
    steps = np.diff(np.unique(wanted))
    tolerance = COORDINATE_TOLERANCE * (steps.min() if len(steps) else np.abs(wanted).max())
    differs = ~np.isclose(given, wanted, rtol=0, atol=tolerance, equal_nan=True)
    if differs.any():
        index = tuple(np.argwhere(differs)[0].tolist())
        raise BadInput(
            f"{origin} has {name} = {given[index]:.12g} at index {index}, but the model has "
            f"{wanted[index[-wanted.ndim :]]:.12g} {unit}".rstrip()
        )
