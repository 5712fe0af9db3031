"""The user's own optical-depth skewers, as from a hydrodynamic simulation.

They come in an HDF5 file with the array `tau` (skewers, pixels) and the attributes `pixel_kms` and `redshift`.
"""

import re
from pathlib import Path

import numpy as np

from hpc.errors import BadInput
from reion.cosmology.background import Cosmology
from reion.io.name_mapping import NameMapping
from reion.io.units import parse_unit
from reion.simulators.forest.contents import GOOD, MASK, UNUSED, Contents, MetadataValue
from reion.simulators.forest.formats import open_file
from reion.simulators.forest.trained import REDSHIFT_TOLERANCE

VOCABULARY = {
    "tau": "optical_depth|tau_lya",
    "velocity": "vel|v|velocity_kms|v_hubble",  # of each pixel along a skewer
    "mask": MASK,
    "good": GOOD,
    "redshift": "z",
    UNUSED: "(over)?density|delta|rho|temperature|temp|t|v_?pec|v_?los|peculiar_velocity|n_?hi|x_?hi|flux"
    "|positions?|pos|[xy]|axis|direction|index|id|skewers?|pixels?",
}
PIXEL_TOLERANCE = 0.005
# The part of the file's skewers that each pool uses, as (start, stop) fractions.
POOL_FRACTIONS = {"training": (0.0, 0.6), "calibration": (0.6, 0.8), "test": (0.8, 1.0)}
MIN_SKEWERS_PER_SIGHTLINE = 10


class HydroSkewers:
    """A file of skewers, checked against the survey's cosmology, redshift, number of sightlines and their length."""

    def __init__(
        self,
        path: Path,
        mapping: NameMapping,
        cosmology: Cosmology,
        redshift: float,
        sightlines: int,
        length_kms: float,
    ) -> None:
        table = open_file(path, mapping)
        shapes = {other: array.values.shape for other, array in table.variables.items()}
        # In an array with a value for each skewer, `z` is a position and `velocity` is a peculiar velocity.
        skewer_count = max(shapes.values(), key=np.prod, default=(0,))[0]
        per_skewer = [other for other in ("z", "velocity", "vel", "v") if shapes.get(other, (None,))[0] == skewer_count]
        contents = Contents(table, mapping, VOCABULARY, dict.fromkeys(per_skewer, UNUSED))
        name = contents.require_one("tau")
        self.path, self.tau, dimensions = path, table.get_real_values(name), table.variables[name].dimensions
        if contents.unit_factor(name, "") != 1:
            raise contents.wrong_unit(name, "none")
        first_axis = (*dimensions, "")[0].lower()
        if re.fullmatch(f"pixels?|velocity|{VOCABULARY['velocity']}", first_axis):
            raise BadInput(f"{path}: the axes of `{name}` are {dimensions}, but they must be (skewers, pixels)")
        contents.require_understood([other for other, shape in shapes.items() if shape[0] in self.tau.shape])
        contents.require_nothing_masked("remove those skewers, as any pixel may be drawn for a mock")
        contents.validate_cosmology(cosmology)
        self.pixel_kms = _pixel_kms(contents, self.tau.shape[-1])
        _require_redshift(contents, redshift)
        self._require_size(sightlines, length_kms)

    def _require_size(self, sightlines: int, length_kms: float) -> None:
        """Refuse skewers that are too few or too short for the survey."""
        path = self.path
        if self.tau.ndim != 2 or len(self.tau) < MIN_SKEWERS_PER_SIGHTLINE * sightlines:
            raise BadInput(
                f"{path}: tau has shape {self.tau.shape}; it must be (skewers, pixels), with at least "
                f"{MIN_SKEWERS_PER_SIGHTLINE * sightlines} skewers, so that mocks of {sightlines} sightlines differ"
            )
        if not (self.tau.shape[1] - 1) * self.pixel_kms >= length_kms:
            raise BadInput(
                f"{path} has skewers of {(self.tau.shape[1] - 1) * self.pixel_kms:.0f} km/s, but a sightline needs "
                f"{length_kms:.0f}; lower simulator.survey.redshift_width"
            )

    def optical_depths(self, pool: str, pixel_kms: float) -> np.ndarray:
        """Return one pool's share of the skewers, in the file's order, interpolated to pixels of `pixel_kms`."""
        start, stop = (int(share * len(self.tau)) for share in POOL_FRACTIONS[pool])
        tau = np.asarray(self.tau[start:stop], np.float32)
        bad = np.flatnonzero(~(np.isfinite(tau) & (tau >= 0)).all(1))
        if len(bad):
            raise BadInput(f"{self.path}: skewer {start + bad[0]} has a negative, NaN or infinite optical depth")
        file_velocities = self.pixel_kms * np.arange(tau.shape[1])
        velocities = np.arange(0, file_velocities[-1] + 1e-9, pixel_kms)
        return np.array([np.interp(velocities, file_velocities, skewer) for skewer in tau], np.float32).clip(min=1e-6)


def _require_redshift(contents: Contents, redshift: float) -> None:
    """Refuse a file that gives no redshift, or any that is not the survey's."""
    redshifts = [keyword.number() for keyword in contents.find_keywords("redshift|z")]
    redshifts += [float(np.mean(contents.table.read_floats(name))) for name in contents.find("redshift")]
    if not redshifts:
        raise BadInput(f"{contents.path} needs the number `redshift` as an attribute")
    furthest = redshifts[int(np.argmax(np.abs(np.subtract(redshifts, redshift))))]
    if not abs(furthest - redshift) <= REDSHIFT_TOLERANCE:
        raise BadInput(f"{contents.path} has redshift {furthest:g}, but simulator.survey.redshift is {redshift:g}")


def _pixel_kms(contents: Contents, pixels: int) -> float:
    """Return the file's pixel size in km/s, from the attribute `pixel_kms` or from the velocities of the pixels."""
    entries = contents.find_keywords("pixel_kms")
    for unit in contents.find_keywords("pixel_kms_units?"):
        if parse_unit(unit.text) != "km/s":
            raise BadInput(f"{contents.path}: `pixel_kms` has the unit '{unit.text}'; it must be in km/s")
    for name in contents.find("velocity"):
        velocity = contents.table.read_floats(name) * contents.unit_factor(name, "km/s")
        steps = np.abs(np.diff(velocity))
        if velocity.shape != (pixels,) or not np.allclose(steps, steps.mean(), rtol=PIXEL_TOLERANCE):
            raise BadInput(
                f"{contents.path}: `{name}` has shape {velocity.shape} and steps of {steps.min():.4g} to "
                f"{steps.max():.4g} km/s, but it must give the velocities of tau's {pixels} evenly spaced pixels; "
                f"if it is something else, use {contents.mapping.hint.format_drop(name)}"
            )
        entries.append(MetadataValue(name, f"the step of `{name}`", steps.mean()))
    pixel_kms = contents.consistent_value("pixel size", entries, rtol=PIXEL_TOLERANCE)
    if pixel_kms is None:
        raise BadInput(f"{contents.path} needs the number `pixel_kms` as an attribute, or an array `velocity`")
    return pixel_kms
