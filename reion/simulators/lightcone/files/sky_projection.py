"""Where on the sky the pixels of a FITS image lie."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from reion.io.dataset import Variable
from reion.io.units import parse_unit
from reion.simulators.lightcone.files.names import parse_name
from reion.simulators.lightcone.files.variables import create_variable


def convert_sky_to_degrees(header: Any, units: list[str]) -> None:
    """Rewrite the celestial axes of a header, and their `units`, in the degrees that wcslib expects."""
    for axis, text in enumerate(units, 1):
        is_celestial = parse_name(str(header.get(f"CTYPE{axis}", "")).split("-")[0])[0] in ("longitude", "latitude")
        unit = parse_unit(text or "deg")
        if is_celestial and unit.is_equivalent("deg"):
            step_keys = list(header[f"CD{axis}_?"]) or [f"CDELT{axis}"]
            for key in step_keys:
                header[key] = header.get(key, 1) * unit.to("deg")
            header[f"CRVAL{axis}"] = header.get(f"CRVAL{axis}", 0) * unit.to("deg")
            units[axis - 1] = "deg"


def field_centres(wcs: Any, pixel_axes: np.ndarray, lengths: list[int]) -> Iterator[Variable]:
    """Yield the pixels on which a field may be centred, the reference pixel and the middle, each with its pixel steps.

    `pixel_axes` are the two on the sky in numpy's order, and `lengths` are theirs.
    """
    for name, pixel in (("pointing", wcs.wcs.crpix[pixel_axes] - 1), ("middle", np.array(lengths) // 2)):
        yield create_variable(name, pixel, "field_centre")
        yield create_variable(f"pixel steps at the {name}", _pixel_steps(wcs, pixel_axes, pixel), "pixel_steps")


def _pixel_steps(wcs: Any, pixel_axes: np.ndarray, pixel: np.ndarray) -> np.ndarray:
    """Return how far east and north (2, 2), in radians, one pixel reaches along each axis.

    That is CDELT only at the reference point, which can lie far outside a cutout or a plate carrée image.
    """
    from astropy.coordinates import angular_separation, position_angle

    pixels = np.tile(wcs.wcs.crpix - 1, (3, 1))
    pixels[:, pixel_axes] = pixel + np.array([[0, 0], [1, 0], [0, 1]])
    start, *neighbours = np.radians(wcs.wcs_pix2world(pixels, 0)[:, [wcs.wcs.lng, wcs.wcs.lat]])
    length = angular_separation(*start, *np.transpose(neighbours))
    angle = position_angle(*start, *np.transpose(neighbours)).radian
    return np.stack([length * np.sin(angle), length * np.cos(angle)], 1)
