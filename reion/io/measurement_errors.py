"""Reading a measured value with its errors and limit flags, in the forms in which journals publish them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from hpc.errors import BadInput
from hpc.progress import say
from reion.io.measurements import Table

KINDS = ("measurement", "upper", "lower")
KIND_ALIASES = {
    **dict.fromkeys(("value", "detection", "="), "measurement"),
    **dict.fromkeys(("upper limit", "upper_limit", "<", "<=", "≤", "≲"), "upper"),
    **dict.fromkeys(("lower limit", "lower_limit", ">", ">=", "≥", "≳"), "lower"),
}
LIMIT_SIGNS = "<>≤≥≲≳"
LOG_PREFIXES = ("log", "log_", "log10", "log10_")
ERROR_NAMES = ("sigma", "err", "error")
SIDE_SUFFIXES = {
    "sigma_plus": ("plus", "up", "upp", "upper", "hi", "high"),
    "sigma_minus": ("minus", "down", "low", "lower", "lo"),
}


class MeasuredValues(NamedTuple):
    """Arrays (rows,). `plus` and `minus` are positive, and equal for a limit. Each of `kinds` is one of KINDS."""

    values: np.ndarray
    plus: np.ndarray
    minus: np.ndarray
    kinds: np.ndarray


def build_value_columns(name: str, aliases: Sequence[str] = ()) -> dict[str, tuple[str, ...]]:
    """Return the columns, with their aliases, that `read_measured_values` reads for the value `name`."""
    linear_names = (name.lower(), *aliases)
    value_names = (*linear_names, *map("".join, itertools.product(LOG_PREFIXES, linear_names)))
    error_names = [*ERROR_NAMES, *(f"d{value}" for value in value_names)]
    for value, error in itertools.product(value_names, ERROR_NAMES):
        error_names += [f"{value}_{error}", f"{error}_{value}"]
    columns = {name: value_names, "sigma": tuple(error_names)}
    for side, suffixes in SIDE_SUFFIXES.items():
        columns[side] = tuple(map("_".join, itertools.product(error_names, suffixes)))
    return columns | {
        "kind": (),
        "upper_limit": ("upper_lim", "uplim", "uplims"),
        "lower_limit": ("lower_lim", "lolim", "lolims"),
        "limit_confidence": (),
    }


def read_measured_values(
    table: Table,
    name: str,
    unit: str = "",
    bounds: tuple[float, float] = (-np.inf, np.inf),
    limit_confidence: float | None = None,
) -> MeasuredValues:
    """Return the column `name` in the linear `unit`, with its errors.

    A row with an error on one side only constrains that side only, so it is returned as a limit.

    Args:
        bounds: the physical range of the value.
        limit_confidence: the confidence level of limits that have no error, unless the table has that column.
    """
    values, signs = _read_values(table, name, unit)
    kinds = _read_kinds(table, name, signs)
    _validate_error_columns(table, kinds, np.isin(values, bounds))
    plus, minus = _read_errors(table, name, unit, values, kinds)

    has_no_error = (plus == 0) & (minus == 0)
    if (is_invalid := has_no_error & (kinds == "measurement")).any():
        error_column = next((column for column in ("sigma", *SIDE_SUFFIXES) if column in table), name)
        table.require(~is_invalid, error_column, "a positive number")
    is_one_sided = (kinds == "measurement") & ((plus == 0) | (minus == 0))
    if is_one_sided.any():
        say(f"{table.origin}: {is_one_sided.sum()} row(s) with an error on one side only are used as limits")
    kinds = np.where(is_one_sided, np.where(plus > 0, "upper", "lower"), kinds)

    limit_sigma = np.maximum(plus, minus)
    if has_no_error.any():
        bound = np.where(kinds == "upper", *bounds)
        sigma_count = special.ndtri((1 + _read_confidence(table, name, has_no_error, limit_confidence)) / 2)
        is_inside = (bounds[0] < values) & (values < bounds[1]) & np.isfinite(bound)
        table.require(is_inside | ~has_no_error, name, "given an error, since a confidence level does not define it")
        # A half Gaussian that starts at the bound has the fraction `limit_confidence` of its mass within the limit.
        limit_sigma = np.where(has_no_error, np.abs(values - bound) / sigma_count, limit_sigma)
        values = np.where(has_no_error, bound, values)
    is_limit = kinds != "measurement"
    return MeasuredValues(values, np.where(is_limit, limit_sigma, plus), np.where(is_limit, limit_sigma, minus), kinds)


def _read_values(table: Table, name: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the linear values in `unit`, and the sign that precedes each number, such as "<" in "<0.06", or ""."""
    signs = np.array([cell[:1] if cell[:1] in LIMIT_SIGNS else "" for cell in table.get_cells(name)])
    values = table.get_values(name, ignored_prefixes=LIMIT_SIGNS + "=")
    if table.is_logarithmic(name):
        with np.errstate(over="ignore"):
            values = 10**values
    table.require(np.isfinite(values), name, "a finite number")
    return values * table.compute_linear_factor(name, unit), signs


def _read_kinds(table: Table, name: str, signs: np.ndarray) -> np.ndarray:
    """Return one of KINDS for each row, from the column `kind`, the boolean limit columns and the values' `signs`."""
    kinds = table.words("kind", KINDS, KIND_ALIASES)
    is_limit = {}
    for kind in ("upper", "lower"):
        is_limit[kind] = (kinds == kind) | np.array([KIND_ALIASES.get(sign) == kind for sign in signs])
        if (column := f"{kind}_limit") in table:
            flags = np.nan_to_num(table.get_values(column))
            table.require(np.isin(flags, (0, 1)), column, "a flag: true, false, 1, 0 or blank")
            is_limit[kind] |= flags == 1
    table.require(~(is_limit["upper"] & is_limit["lower"]), name, "an upper limit or a lower limit, not both")
    return np.select([is_limit["upper"], is_limit["lower"]], ["upper", "lower"], "measurement")


def _validate_error_columns(table: Table, kinds: np.ndarray, is_at_bound: np.ndarray) -> None:
    """Raise BadInput if an error column is redundant, or if a measurement needs one that is absent."""
    side_count = sum(side in table for side in SIDE_SUFFIXES)
    if "sigma" in table:
        is_valid = side_count == 0
    else:
        is_valid = side_count == 2 or ((kinds != "measurement") | is_at_bound).all()
    if not is_valid:
        raise BadInput(f"{table.origin} needs either a column `sigma`, or both `sigma_plus` and `sigma_minus`")


def _read_errors(
    table: Table, name: str, unit: str, values: np.ndarray, kinds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the upper and the lower errors of `values` in `unit`.

    An error is 0 where it is blank, infinite or absent, and on the allowed side of a limit.
    """
    errors = []
    for side, direction, ignored_kind in (("sigma_plus", 1, "lower"), ("sigma_minus", -1, "upper")):
        column = "sigma" if "sigma" in table else side
        if column not in table:
            errors.append(np.zeros(len(values)))
            continue
        error = table.get_values(column)
        error = np.where(np.isfinite(error) & (kinds != ignored_kind), error, 0)
        if column == "sigma_minus" and (error <= 0).all():
            error = np.abs(error)  # printed with its sign, as in 0.53 +0.18 −0.47
        table.require(error >= 0, column, "a positive number, 0 or blank")
        if table.is_logarithmic(column, like=name):
            with np.errstate(over="ignore", invalid="ignore"):
                error = np.abs(values * (10 ** (direction * error) - 1))
            table.require(np.isfinite(error), column, "an error in dex")
            errors.append(error)
        else:
            errors.append(error * table.compute_linear_factor(column, unit, like=name))
    return errors[0], errors[1]


def _read_confidence(table: Table, name: str, is_needed: np.ndarray, default: float | None) -> np.ndarray:
    """Return the confidence level of each row, from the column `limit_confidence` or else `default`."""
    confidence = np.full(len(is_needed), np.nan if default is None else default)
    if "limit_confidence" in table:
        declared = table.get_values("limit_confidence") * table.compute_linear_factor("limit_confidence", "")
        table.require(~((declared <= 0.5) | (declared >= 1)), "limit_confidence", "a fraction above 0.5 and below 1")
        confidence = np.where(np.isnan(declared), confidence, declared)
    if (is_missing := is_needed & np.isnan(confidence)).any():
        raise BadInput(
            f"{table.origin}: `{name}` in row {is_missing.argmax() + 1} is a limit with no error on its excluded side. "
            "Give that error, or the limit's confidence level (such as 0.68 or 0.95) in the setting or the column "
            "`limit_confidence`"
        )
    return confidence
