"""Comparing the cosmology that a file declares with a model's."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Variable
from reion.io.name_mapping import COMMAND_LINE_HINT, ErrorHint
from reion.io.units import split_quantity

# Each canonical name, and its other names. Case and punctuation are ignored.
COSMOLOGY_ALIASES = {
    "cosmology": "cosmo",
    "omega_m": "OMm Om Om0 omega_m0 omega_matter omega_matter0 omega_0",
    "omega_b": "OMb Ob Ob0 omega_b0 omega_baryon omega_baryon0",
    "omega_c": "omega_cdm omega_dm Odm0",
    "omega_lambda": "omega_l OMl Ode0 omega_de",
    "omega_m_h2": "ommh2 omh2",
    "omega_b_h2": "ombh2 obh2",
    "omega_c_h2": "omch2",
    "h": "hlittle little_h h100 H0 hubble hubble_param hubble_constant",
    "n_s": "POWER_INDEX",
    "sigma_8": "sig8",
    "A_s": "",
}
MAX_LITTLE_H = 10  # a larger value is H₀ in km/s/Mpc
PHYSICAL_DENSITY_TOLERANCE = 3e-3  # relative; Ω h² has the rounding errors of both factors
NAMED_NUMBER = re.compile(r"(\w+)['\"]?\s*[=:]\s*(?:<Quantity )?(\d*\.?\d+(?:e[-+]?\d+)?)")


class Difference(NamedTuple):
    """One way in which a file differs from what a model was trained on."""

    name: str  # of the array or keyword
    text: str  # the rest of a sentence that starts with the name, and gives both values


def normalise_name(name: str) -> str:
    """Return `name` in lower case and without punctuation."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


_CANONICAL_NAMES = {
    normalise_name(alias): name for name, aliases in COSMOLOGY_ALIASES.items() for alias in (name, *aliases.split())
}


def find_cosmology_name(name: str) -> str:
    """Return the key of `COSMOLOGY_ALIASES` that `name` stands for, or "".

    >>> find_cosmology_name("HubbleParam"), find_cosmology_name("cosmology.Om0"), find_cosmology_name("seed")
    ('h', 'omega_m', '')
    """
    return _CANONICAL_NAMES.get(normalise_name(re.sub(r"(?i)^cosmo(logy)?[._ ]", "", name)), "")


def find_cosmology_differences(
    source_name: str,
    variables: Iterable[Variable],
    cosmology: Mapping[str, float],
    tolerance: float,
    hint: ErrorHint = COMMAND_LINE_HINT,
) -> Iterator[Difference]:
    """Yield each cosmological parameter among `variables` that differs from the model's.

    Args:
        variables: those whose `canonical_name` is a key of `COSMOLOGY_ALIASES` are compared.
        cosmology: the model's omega_m, omega_b, h, n_s and sigma_8. It is flat.
        tolerance: the largest relative difference that is accepted.
    """
    expected = dict(cosmology)
    expected |= {"omega_c": expected["omega_m"] - expected["omega_b"], "omega_lambda": 1 - expected["omega_m"]}
    expected |= {f"{name}_h2": expected[name] * expected["h"] ** 2 for name in ("omega_m", "omega_b", "omega_c")}
    parameters: list[Variable] = []
    for variable in variables:
        is_combined = variable.canonical_name == "cosmology"
        parameters += _expand_cosmology(source_name, variable, hint) if is_combined else [variable]
    has_sigma_8 = any(variable.canonical_name == "sigma_8" for variable in parameters)
    for variable in parameters:
        name = variable.canonical_name
        if name == "A_s" and not has_sigma_8:
            text = f"is {variable.text} with no σ₈, but the model has sigma_8 = {expected['sigma_8']:g}"
            yield Difference(variable.name, text)
        if name not in expected:
            continue
        values = _read_numbers(source_name, variable, hint)
        if name == "h":
            values = np.where(values > MAX_LITTLE_H, values / 100, values)
        # CLASS writes omega_b for Ω_b h².
        physical_density = expected.get(f"{name.removesuffix('_h2')}_h2", np.nan)
        matches = np.isclose(values, physical_density, PHYSICAL_DENSITY_TOLERANCE, 0)
        matches |= np.isclose(values, expected[name], tolerance, 0)
        if not matches.all():
            text = f"gives {name} = {values[~matches][0]:.5g}, but the model has {expected[name]:.5g}"
            yield Difference(variable.name, text)


def _read_numbers(source_name: str, variable: Variable, hint: ErrorHint) -> np.ndarray:
    """Return a parameter's values without any unit in their text. H₀ cannot be confused with h, so none is needed."""
    if variable.is_numeric:
        return np.ravel(variable.item).astype(float)
    if not (quantity := split_quantity(variable.text)):
        raise BadInput(
            f"`{variable.name}` in {source_name} is {variable.text[:40]!r}, which is not a number. If it is not "
            f"{variable.canonical_name}, leave it out with {hint.format_drop(variable.name)}"
        )
    return np.array([quantity[0]])


def _expand_cosmology(source_name: str, variable: Variable, hint: ErrorHint) -> list[Variable]:
    """Return the parameters in a text such as "Om0=0.3, h=0.7", or those of a cosmology that astropy knows by name."""
    values = {name: float(number) for name, number in NAMED_NUMBER.findall(variable.text)}
    if not values:
        from astropy import cosmology

        names = {name.lower(): name for name in cosmology.available}
        if name := names.get(re.sub(r"20(?=\d\d)", "", normalise_name(variable.text))):
            named = getattr(cosmology, name)
            values = {"h": named.h, "Om0": named.Om0, "Ob0": named.Ob0}
            values |= {"sigma8": named.meta["sigma8"], "n_s": named.meta["n"]}
    if not values:
        raise BadInput(
            f"`{variable.name}` in {source_name} is {variable.text[:60]!r}, which is not a known cosmology. State "
            f"omega_m, omega_b and h, or leave it out with {hint.format_drop(variable.name)}"
        )
    return [
        Variable(variable.name, np.asarray(value), canonical_name=find_cosmology_name(name))
        for name, value in values.items()
    ]
