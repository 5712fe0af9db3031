"""The spectral axis of a FITS image: its standard form for wcslib, and the frequency of each channel."""

import re
from typing import Any

import numpy as np
from scipy import constants

from hpc.errors import BadInput
from reion.io.units import parse_unit
from reion.simulators.lightcone.files.variables import create_unit_error, infer_frequency_unit
from reion.simulators.lightcone.geometry import LINE_HZ

# The spectral types of the FITS standard, and their default units.
SPECTRAL_UNITS = {"FREQ": "Hz", "WAVE": "m", "AWAV": "m", "WAVN": "1/m", "ENER": "J", "ZOPT": "1", "BETA": "1"}
SPECTRAL_UNITS |= dict.fromkeys(("VRAD", "VOPT", "VELO"), "m/s")
DOPPLER_CONVENTIONS = {"VRAD": "radio", "VOPT": "optical", "ZOPT": "optical", "VELO": "relativistic"}
DOPPLER_CONVENTIONS["BETA"] = "relativistic"
ALGORITHM_CODE = re.compile("[FWAV]2[FWAV]|LOG|TAB")  # any other suffix of CTYPE is a reference frame, as in AIPS
RADIO_VELREF = 256  # AIPS adds this to VELREF for radio velocities


def standardise_spectral_axes(source_name: str, header: Any, units: list[str]) -> None:
    """Rewrite the spectral axes of `header`, whose CUNITn are `units`, with the standard's types and spelling of units.

    wcslib needs the unit and the rest frequency to evaluate a non-linear axis such as VOPT-F2W.
    """
    rest_hz = _get_rest_frequency(header)
    for axis, unit_text in enumerate(units, 1):
        axis_type, _, suffix = str(header.get(f"CTYPE{axis}", "")).strip().upper().partition("-")
        algorithm = suffix if ALGORITHM_CODE.fullmatch(suffix) else ""
        is_aips_velocity = axis_type == "VELO" and not algorithm and bool(suffix or "VELREF" in header)
        has_no_convention = is_aips_velocity or axis_type in ("VEL", "VELOCITY")
        if axis_type == "FELO":
            axis_type, algorithm = "VOPT", "F2W"
        elif has_no_convention:
            axis_type = "VELO"
        if axis_type not in SPECTRAL_UNITS:
            continue
        default_unit = SPECTRAL_UNITS[axis_type]
        unit = parse_unit(unit_text or default_unit)
        if not unit.is_equivalent(default_unit):
            raise create_unit_error(source_name, f"CUNIT{axis}", unit_text, f"convertible to {default_unit}")
        if has_no_convention:
            speed = unit.to("m/s", header.get(f"CRVAL{axis}", 0))
            axis_type = _infer_velocity_type(source_name, header, axis, speed, rest_hz)
        header[f"CTYPE{axis}"] = f"{axis_type}-{algorithm}".rstrip("-")
        header[f"CUNIT{axis}"] = unit.to_string("fits")
    for key in ("RESTFREQ", "RESTWAV", "VELREF"):
        header.remove(key, ignore_missing=True, remove_all=True)
    header["RESTFRQ"] = rest_hz


def _get_rest_frequency(header: Any) -> float:
    """Return the rest frequency in Hz, which is by default the 21-cm line's."""
    if value := header.get("RESTFRQ") or header.get("RESTFREQ"):
        return infer_frequency_unit(float(value)).to("Hz", float(value))
    return constants.c / header["RESTWAV"] if header.get("RESTWAV") else LINE_HZ


def _infer_velocity_type(source_name: str, header: Any, axis: int, speed: float, rest_hz: float) -> str:
    """Return "VRAD" or "VOPT" for an axis whose CTYPE gives no convention, and whose CRVAL is `speed` in m/s."""
    if header.get("VELREF"):
        return "VRAD" if header["VELREF"] >= RADIO_VELREF else "VOPT"
    if np.isclose(rest_hz, LINE_HZ, rtol=1e-3):  # beyond z = 1 an optical velocity exceeds c; a radio one never does
        return "VOPT" if speed > constants.c else "VRAD"
    raise BadInput(
        f"{source_name} has CTYPE{axis} = {header[f'CTYPE{axis}']!r} and no VELREF, so its velocities may be radio or "
        f"optical; set CTYPE{axis} to VRAD, VOPT or VOPT-F2W"
    )


def convert_to_hertz(wcs: Any, world_axis: int, values: np.ndarray) -> np.ndarray:
    """Return the frequencies of the world coordinates `values` on a standardised spectral axis."""
    from astropy import units

    axis_type, coordinates = wcs.wcs.ctype[world_axis][:4], values * wcs.wcs.cunit[world_axis]
    if axis_type not in DOPPLER_CONVENTIONS:
        return coordinates.to_value("Hz", units.spectral())
    if SPECTRAL_UNITS[axis_type] == "1":
        coordinates = values * constants.c * units.m / units.s
    doppler = getattr(units, f"doppler_{DOPPLER_CONVENTIONS[axis_type]}")
    return coordinates.to_value("Hz", doppler(wcs.wcs.restfrq * units.Hz))
