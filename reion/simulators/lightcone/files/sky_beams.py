"""The Gaussian beam of each channel of an observer's cube."""

from typing import NamedTuple

import numpy as np
from scipy import constants

from hpc.errors import BadInput
from reion.io.dataset import Variable
from reion.simulators.lightcone.files.fits_beams import COMMENTARY_KEYS
from reion.simulators.lightcone.files.variables import create_unit_error, read_quantity, select_variables
from reion.simulators.lightcone.telescope import JANSKY

SIGMA_PER_FWHM = (8 * np.log(2)) ** -0.5
BEAM_NAMES = ("beam", "beam_minor", "beam_angle")
BEAM_TOLERANCE = 0.01  # as a fraction of the major axis


class Beams(NamedTuple):
    """For each channel: the FWHM along both axes, and the major axis's angle east of north; all in radians."""

    major: np.ndarray
    minor: np.ndarray
    angle: np.ndarray

    def solid_angles(self) -> np.ndarray:
        return 2 * np.pi * SIGMA_PER_FWHM**2 * self.major * self.minor

    def is_close(self, other: Beams) -> bool:
        """Return whether the ellipses agree in each channel that has both. A circle has no position angle."""
        elongation, other_elongation = ((beam.major - beam.minor) * np.exp(2j * beam.angle) for beam in (self, other))
        errors = np.abs([self.major - other.major, self.minor - other.minor, elongation - other_elongation])
        return not (errors > BEAM_TOLERANCE * self.major).any()

    def transfer(self, channel: int, east: np.ndarray, north: np.ndarray) -> np.ndarray:
        """Return the factor by which a beam scales waves with these wavenumbers, in 1/radian."""
        sine, cosine = np.sin(self.angle[channel]), np.cos(self.angle[channel])
        along, across = east * sine + north * cosine, east * cosine - north * sine
        widths = np.hypot(along * self.major[channel], across * self.minor[channel])
        return np.exp(-0.5 * (SIGMA_PER_FWHM * widths) ** 2)


def millikelvins_per_jansky(hertz: np.ndarray, solid_angle: np.ndarray | float) -> np.ndarray:
    """Return the Rayleigh-Jeans temperature λ² S / (2 k Ω) of 1 Jy in a solid angle."""
    return 1e3 * JANSKY * (constants.c / hertz) ** 2 / (2 * constants.k * solid_angle)


def select_beams(source_name: str, variables: list[Variable]) -> list[Variable]:
    """Return `variables` without superseded beams, and raise BadInput if the beam that remains cannot be read.

    Beams for each channel supersede a single beam, which supersedes one in the FITS history.
    """

    def get_precedence(variable: Variable) -> int:
        return 0 if variable.group.endswith(COMMENTARY_KEYS) else 1 if variable.values.size == 1 else 2

    widths = [variable for variable in select_variables(variables, "beam") if np.any(variable.item != 0)]
    precedence = max(map(get_precedence, widths), default=0)
    selected = [
        variable
        for variable in variables
        if variable.canonical_name not in (*BEAM_NAMES, "ambiguous_beam") or get_precedence(variable) >= precedence
    ]
    for variable in select_variables(selected, "ambiguous_beam", "missing_beams"):
        raise BadInput(
            f"`{variable.name}` in {source_name} {variable.text} or, if the entry is wrong, use --drop {variable.name}"
        )
    return selected


def read_beams(source_name: str, variables: list[Variable], channel_count: int, plane: int) -> Beams | None:
    """Return the beams of one `plane` of polarisation, or None if there are none. All declarations have to agree."""
    beams = {
        width.name: _read_beam_group(source_name, width, variables, channel_count, plane)
        for width in select_variables(variables, "beam")
        if np.any(width.item != 0)
    }
    first_name = next(iter(beams), "")
    for name, other in beams.items():
        if not other.is_close(beams[first_name]):
            raise BadInput(
                f"{source_name} contradicts itself: `{first_name}` and `{name}` give different beams. "
                "Leave out the wrong one with --drop NAME"
            )
    return beams.get(first_name)


def _read_beam_group(
    source_name: str, width: Variable, variables: list[Variable], channel_count: int, plane: int
) -> Beams:
    """Return the beams whose major axis is `width`, with the other parameters from the same group."""
    group = {variable.canonical_name: variable for variable in variables if variable.group == width.group}
    major = _convert_to_radians(source_name, width)
    minor = _convert_to_radians(source_name, group["beam_minor"]) if "beam_minor" in group else major
    angle = _convert_to_radians(source_name, group["beam_angle"]) if "beam_angle" in group else np.zeros_like(major)
    if not width.values.ndim:
        return Beams(*(np.broadcast_to(values, channel_count) for values in (major, minor, angle)))
    rows = np.arange(len(major))
    if "beam_plane" in group and len(planes := np.unique(group["beam_plane"].values)) > 1:
        rows = np.flatnonzero(group["beam_plane"].values == planes[plane])
    if "beam_channel" in group:
        rows = rows[np.argsort(group["beam_channel"].values[rows], kind="stable")]
    if len(rows) != channel_count:
        raise BadInput(
            f"{source_name} has {len(rows)} beams in `{width.group or width.name}`, for {channel_count} channels"
        )
    return Beams(major[rows], minor[rows], angle[rows])


def _convert_to_radians(source_name: str, variable: Variable) -> np.ndarray:
    """Return an angle as a one-dimensional array. The default unit is degrees."""
    angle = read_quantity(source_name, variable, 1.0)
    if angle.unit.is_unity():
        return np.radians(np.atleast_1d(angle.value))
    if not angle.unit.is_equivalent("rad"):
        raise create_unit_error(source_name, variable.name, str(angle.unit), "an angle")
    return np.atleast_1d(angle.to_value("rad"))
