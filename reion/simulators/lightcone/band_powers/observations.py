"""Turning a user's band powers, as a table of rows or as an array of P or of Δ², into the model's array of P."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from hpc.store import Rows
from reion.io.dataset import Dataset, Variable, find_declared_unit
from reion.io.matching import is_mask_name
from reion.io.measurement_columns import build_aliases
from reion.io.name_mapping import ErrorHint
from reion.io.observations import Observations, ReadOptions, wrong_shape
from reion.io.units import UnitConversionError, compute_conversion_factor
from reion.simulators.lightcone.band_powers.estimator import UNIT, BandPowers
from reion.simulators.lightcone.band_powers.survey import SurveyNoise
from reion.simulators.lightcone.band_powers.tables import COLUMNS, BandPowerTable
from reion.simulators.reading import read_files, read_observation

ALIASES = build_aliases(COLUMNS)
NOISE_TOLERANCE = 0.1  # by which an observation's noise and errors may differ from those trained for
# Names that suggest Δ², Δ, a logarithm or an error, and not P.
AMBIGUOUS_NAME = re.compile(r"delta|δ|dsq|dimensionless|(^|_)(log|var|limit|noise|sigma|err)")


def read_band_power_files(
    paths: list[Path], options: ReadOptions, estimator: BandPowers, axes: Rows, simulator: dict[str, Any]
) -> list[Observations]:
    """Return the stacks of P (N, bands, ...) in `paths`, for a model with these `axes` and `simulator` settings."""
    options.require_no_spectrum_options("band power")
    convert = functools.partial(_convert_dataset, estimator=estimator, axes=axes)
    return read_files(paths, options, estimator.format, simulator, ALIASES, convert)


def read_band_power_object(x: Any, options: ReadOptions, estimator: BandPowers, axes: Rows) -> np.ndarray:
    """Return the stack of P (N, bands, ...) in the Python object `x`, for a model with these `axes`."""
    options.require_no_spectrum_options("band power")
    convert = functools.partial(_convert_dataset, estimator=estimator, axes=axes)
    return read_observation(x, options, estimator.format, convert)


def _convert_dataset(dataset: Dataset, hint: ErrorHint, estimator: BandPowers, axes: Rows) -> Dataset:
    """Return `dataset` with its band powers as the array `x` of P. `axes` are those of the model."""
    if _has_row_for_each_bin(dataset):
        table = BandPowerTable(dataset, dataset.source_name, estimator, hint=hint)
        _validate_survey(table, SurveyNoise.from_axes(axes))
        return Dataset(dataset.source_name, {"x": Variable("x", table.in_bins("power"), UNIT)})
    if (key := _find_data_key(dataset)) is None:
        return dataset
    data = dataset.variables[key]
    name = (data if key == "x" else replace(data, name=key)).basename.lower()
    if ALIASES.get(name) == "delta2":
        data = _convert_delta2(dataset, key, estimator)
    elif ALIASES.get(name, "power") != "power" or AMBIGUOUS_NAME.search(name):
        raise BadInput(
            f"{dataset.source_name}: the name `{name}` does not say whether the array holds P or Δ²; "
            f"give {hint.format_map(key, 'power')} or {hint.format_map(key, 'delta2')}"
        )
    else:
        data = replace(data, unit=dataset.get_unit(key))
    others = {other: variable for other, variable in dataset.variables.items() if other != key}
    return replace(dataset, variables={"x": data, **others}, is_table=False)


def _has_row_for_each_bin(dataset: Dataset) -> bool:
    """Return whether the variables are columns. An array of band powers has at least the axes (band, k)."""
    shapes = {variable.values.shape for variable in dataset.variables.values()}
    if dataset.variables.keys() <= {"x"}:
        return False
    has_wavenumbers = any(ALIASES.get(key, "").startswith("k") for key in dataset.variables)
    return max(map(len, shapes)) <= 1 or (has_wavenumbers and len(shapes) == 1)


def _find_data_key(dataset: Dataset) -> str | None:
    """Return the key of the array of band powers: `x`, the one named as P or Δ², or the only one with several axes."""
    if "x" in dataset.variables:
        return "x"
    arrays = [key for key, variable in dataset.variables.items() if variable.values.ndim > 1]
    named = [key for key in arrays if ALIASES.get(key.rpartition("/")[2]) in ("power", "delta2")]
    if len(named) > 1:
        raise BadInput(f"{dataset.source_name} has both `{named[0]}` and `{named[1]}`; drop one")
    candidates = named or [key for key in arrays if not is_mask_name(key)]
    return candidates[0] if len(candidates) == 1 else None


def _convert_delta2(dataset: Dataset, key: str, estimator: BandPowers) -> Variable:
    """Return P = 2π² Δ² / k³ for the array `key`, with k at the centres of the bins. Δ² is in mK² by default."""
    delta2, k = dataset.variables[key], estimator.bin_wavenumbers
    unit = dataset.get_unit(key) or find_declared_unit(dataset.attributes) or "mK2"
    try:
        factor = compute_conversion_factor(unit, "mK2")
    except UnitConversionError as error:
        raise BadInput(f"{dataset.source_name}: `{delta2.name}` is in {unit!r}, which {error}") from None
    values, dimensions = dataset.read_floats(key), delta2.dimensions
    last_axes = list(range(-k.ndim, 0))
    has_named_axes = set(dimensions) >= set(estimator.edges)
    k_axes = [dimensions.index(name) for name in estimator.edges] if has_named_axes else last_axes
    values = np.moveaxis(values, k_axes, last_axes)
    if values.shape[-k.ndim :] != k.shape:
        raise wrong_shape(dataset.source_name, delta2.values.shape, estimator.bins.shape)
    return replace(delta2, values=np.moveaxis(factor * 2 * np.pi**2 * values / k**3, last_axes, k_axes), unit=UNIT)


def _validate_survey(table: BandPowerTable, noise: SurveyNoise) -> None:
    """Raise BadInput unless `table` has the bins and the `noise` that the model was trained for."""
    origin, advice = table.table.origin, "train one with survey.table set to this table"
    if missing := int((noise.is_measured & ~table.is_measured).sum()):
        raise BadInput(f"{origin} lacks {missing} of the model's bins; {advice}")
    for name, trained in (("noise", noise.mean), ("sigma", noise.sigma)):
        declared = table.in_bins(name) * noise.is_measured if name in table else trained
        excess = np.abs(declared - trained) - NOISE_TOLERANCE * trained
        if excess.max() > 0:
            worst = np.unravel_index(excess.argmax(), excess.shape)
            raise BadInput(
                f"{origin} has `{name}` = {declared[worst]:.3g} {UNIT} in a bin where the model has "
                f"{trained[worst]:.3g}; {advice}"
            )
