"""Converting a spectrum's wavelengths to Å in vacuum, and its flux, error and continuum to one common unit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.simulators.forest.contents import Contents

WAVELENGTH_TOLERANCE, ERROR_TOLERANCE = 1e-5, 0.01
# The power of the standard deviation that each kind of column holds.
ERROR_POWERS = {"error": 1, "variance": 2, "ivar": -2}
MEDIUM_IS_AIR = {"air": True, "vac": False, "vacuum": False}


def vacuum_wavelength(air: np.ndarray) -> np.ndarray:
    """Convert wavelengths in standard air to vacuum, both in Å, by VALD's inverse of the formula of Morton (2000).

    >>> vacuum_wavelength(np.array([6562.801])).round(2)
    array([6564.61])
    """
    s2 = (1e4 / air) ** 2
    return air * (1 + 8.336624212e-5 + 2.408926870e-2 / (130.1065925 - s2) + 1.599740895e-4 / (38.92568793 - s2))


def _is_in_air(contents: Contents) -> bool:
    """Return whether the file's keywords say that its wavelengths are in air."""
    entries = [keyword._replace(value=int(not keyword.boolean())) for keyword in contents.find_keywords("vacuum")]
    entries += [keyword._replace(value=int(keyword.boolean())) for keyword in contents.find_keywords("air")]
    # There is no standard keyword: AIRORVAC, airvac, medium and others are in use.
    named = [
        keyword
        for _, keyword in contents.keywords
        if isinstance(keyword.value, str) and keyword.text.lower() in MEDIUM_IS_AIR
    ]
    entries += [keyword._replace(value=int(MEDIUM_IS_AIR[keyword.text.lower()])) for keyword in named]
    return bool(contents.consistent_value("medium (1 for air, 0 for vacuum)", entries))


def _is_spectral_unit(unit: Any) -> bool:
    """Return whether `unit` is that of a wavelength or a frequency. As the file's default, it is then the axis's."""
    return unit is not None and (unit.is_equivalent("Angstrom") or unit.is_equivalent("Hz"))


def wavelengths(contents: Contents) -> np.ndarray:
    """Return the wavelengths in Å in vacuum. That is what they are taken to be, unless the file says otherwise."""
    from astropy import units

    found, is_in_air = {}, _is_in_air(contents)
    for name in contents.require("wavelength", "loglam", "wavelength_air"):
        values, unit, meaning = contents.table.read_vector(name), contents.unit(name), contents.meanings[name]
        if unit is None and meaning != "loglam" and _is_spectral_unit(contents.get_default_unit()):
            unit = contents.get_default_unit()
        if meaning == "loglam":
            values, unit = 10**values, getattr(unit, "physical_unit", unit)
        if unit is not None and unit != "":
            try:
                values = units.Quantity(values, unit, subok=True).to_value("Angstrom", units.spectral())
            except ValueError, TypeError:
                raise contents.wrong_unit(name, "that of a wavelength or a frequency") from None
        in_air = meaning == "wavelength_air" or (is_in_air and "vac" not in name)
        found[name] = vacuum_wavelength(values) if in_air else values
    return _consistent_column(contents, "wavelength", found, WAVELENGTH_TOLERANCE)


def _consistent_column(contents: Contents, what: str, columns: dict[str, np.ndarray], rtol: float) -> np.ndarray:
    """Return the first of several columns that must agree. It is NaN wherever another is not positive."""
    (first, values), *others = columns.items()
    for name, other in others:
        known = np.isfinite(other) & (other > 0)
        differ = np.flatnonzero(known & np.isfinite(values) & (values > 0) & ~np.isclose(other, values, rtol, 0))
        if len(differ):
            raise BadInput(
                f"{contents.path}: the {what} of pixel {differ[0]} is {values[differ[0]]:.7g} by `{first}`, but "
                f"{other[differ[0]]:.7g} by `{name}`; leave one out, as with {contents.mapping.hint.format_drop(name)}"
            )
        values = np.where(known, values, np.nan)
    return values


class Fluxes(NamedTuple):
    """A spectrum's flux, its standard deviation and its continuum, all in one unit."""

    flux: np.ndarray
    error: np.ndarray
    continuum: np.ndarray


def fluxes(contents: Contents, wavelength: np.ndarray) -> Fluxes:
    """Return the flux, its standard deviation and the continuum in one unit. A column with no unit has the others'."""
    from astropy import units

    flux = contents.require_one("flux")
    continuum = contents.require_one("continuum") if contents.find("continuum") else None
    errors = contents.require("error", "variance", "ivar", "uncertainty")
    flux_units = [contents.unit(name) for name in (flux, continuum) if name]
    # SDSS declares the unit of its flux only as the file's. It matters only if another column has its own.
    default_unit = contents.get_default_unit()
    others = [continuum] if isinstance(default_unit, units.UnrecognizedUnit) else [continuum, *errors]
    has_other_units = any(contents.unit(name) is not None for name in others if name)
    if flux_units[0] is None and has_other_units and not _is_spectral_unit(default_unit):
        flux_units[0] = default_unit
    common = next((unit for unit in flux_units if unit is not None), None)
    if isinstance(common, units.UnrecognizedUnit | units.FunctionUnitBase) or common in (units.mag, units.dex):
        cancels = isinstance(common, units.UnrecognizedUnit) and flux_units == [common, common]
        if not cancels:
            raise contents.wrong_unit(flux if flux_units[0] is not None else str(continuum), "that of a linear flux")

    def in_common_unit(name: str, powers: Sequence[int]) -> np.ndarray:
        """Convert a column that holds one of these powers of a flux into a flux in the common unit."""
        values, unit = contents.table.read_vector(name), contents.unit(name)
        if unit is None or common is None or (unit == common and 1 in powers):
            return values ** (1 / powers[0])
        density = units.spectral_density(wavelength * units.Angstrom)
        for power in powers:
            if root := _root(unit, power, common, density):
                return root.to(common, values ** (1 / power), density)
        raise contents.wrong_unit(name, f"one like '{common}'" + ("" if 1 in powers else f" to the power {powers[0]}"))

    sigmas = {}
    for name in errors:
        meaning = str(contents.meanings[name])
        sigmas[name] = in_common_unit(name, [ERROR_POWERS[meaning]] if meaning in ERROR_POWERS else [1, 2, -2])
    continuum_flux = in_common_unit(continuum, [1]) if continuum else np.ones_like(wavelength)
    error = _consistent_column(contents, "error", sigmas, ERROR_TOLERANCE)
    return Fluxes(contents.table.read_vector(flux), error, continuum_flux)


def _root(unit: Any, power: int, wanted: Any, equivalencies: Any) -> Any:
    """Return the `power`-th root of a unit if that can be converted to `wanted`, or else None."""
    try:
        root = unit ** (1 / power)
        return root if root.is_equivalent(wanted, equivalencies) else None
    except ValueError, TypeError:
        return None
