"""The `[telescope]` section: an interferometer, and the response that it has on a lightcone's grid.

SKA-Low's layouts are tools21cm's (Giri, Mellema & Jensen 2020), which also ships the observatory's table of its
sensitivity (SKA-TEL-SKO-0000818, revision 2). HERA's layout and sensitivity are 21cmSense's (Murray et al. 2024).
"""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from scipy import constants, ndimage

from hpc.errors import BadInput
from hpc.settings import Added, Changed, Settings
from reion.cosmology.fields import frequencies
from reion.simulators.lightcone.field_of_view import BEAM_EFFICIENCY, area_factor
from reion.simulators.lightcone.geometry import LINE_HZ, Geometry
from reion.simulators.lightcone.response import Response

MIN_BEAMS = 6  # across the field
MIN_BASELINES = 0.01  # in a uv cell, on average over a night; as in tools21cm
MIN_SHARE_OF_NEIGHBOURS = 0.05  # of their mean count; a taper would spread an emptier cell's noise over them
STEPS_PER_TRACK = 36
JANSKY = 1e-26

HERA_LATITUDE, HERA_DISH_M, HERA_SPACING_M = -30.72, 14.0, 14.6
SKA_STATION_M, APERTURE_EFFICIENCY = 35.0, 0.7
HERA_CORE_M, HERA_LONGEST_M, SKA_CENTRE_M, SKA_LONGEST_M = 300.0, 880.0, 2000.0, 74_000.0


class Telescope(Settings):
    """The [telescope] table, which names the array, the time on the field and the foreground wedge to cut out."""

    array: Literal["ska-aa4", "ska-aastar", "hera"] = "ska-aa4"
    hours: float = Field(1000.0, gt=0, le=10**6)
    sensitivity: Annotated[
        Literal["observatory", "21cmsense", "tools21cm"],
        Added(edition=2, before="tools21cm"),
        Changed(edition=3, before="21cmsense"),
    ] = "observatory"
    max_baseline_m: float | None = Field(None, gt=0)
    wedge_degrees: float = Field(90.0, ge=0, le=90)
    wedge_buffer: float = Field(0.0, ge=0)  # in 1/Mpc
    primary_beam: Annotated[bool, Added(edition=2, before=False)] = True
    taper: Annotated[float, Added(edition=2, before=0.0), Field(ge=0, le=1)] = 0.2  # of each side of the field
    cell_error: Annotated[float, Added(edition=2, before=0.0), Field(ge=0, le=10)] = 1.2  # its largest a
    draws: Annotated[int, Added(edition=2, before=0), Field(ge=0, le=100)] = 4  # of the noise, for cached statistics

    @property
    def dish_m(self) -> float:
        return HERA_DISH_M if self.array == "hera" else SKA_STATION_M

    @property
    def longest_m(self) -> float:
        usual, longest = (HERA_CORE_M, HERA_LONGEST_M) if self.array == "hera" else (SKA_CENTRE_M, SKA_LONGEST_M)
        return min(self.max_baseline_m or usual, longest)

    def check(self, geometry: Geometry) -> None:
        """Raise ValueError, starting with a key, if this telescope would see next to nothing of the lightcone."""
        z = geometry.slice_redshifts[-1]
        beams = self.longest_m * _cells_per_metre(geometry, z)
        if beams < MIN_BEAMS:
            raise ValueError(
                f'telescope.array = "{self.array}", with baselines up to {self.longest_m:g} m, has only {beams:.1f} '
                f"beams across simulator.box_mpc = {geometry.box_mpc:g} at z = {z:.1f}; it needs {MIN_BEAMS}, "
                f"which is about {geometry.box_mpc * MIN_BEAMS / beams:.0f} Mpc at that redshift"
            )
        if not self._outside_wedge(geometry, np.ones((1, 1)))[-1].any():
            raise ValueError(
                f"telescope.wedge_degrees = {self.wedge_degrees:g} with wedge_buffer = {self.wedge_buffer:g} removes "
                f"every mode of {geometry.cells} cells at z = {z:.1f}; use more cells or a smaller wedge"
            )

    def _outside_wedge(self, geometry: Geometry, across: np.ndarray) -> np.ndarray:
        """(boxes, *across.shape, n): whether k∥ ≥ buffer + k⊥ sin θ D H / c (1 + z), with k⊥ in fundamental modes."""
        z, cosmology = geometry.redshifts(np.array([0.5]))[..., None, None], geometry.cosmology
        slope = np.sin(np.radians(self.wedge_degrees)) * cosmology.distance(z) / cosmology.distance_per_z(z) / (1 + z)
        buffer = self.wedge_buffer * geometry.box_mpc / (2 * np.pi)
        return np.abs(frequencies(geometry.cells)) >= buffer + slope * across[..., None]

    def finest_modes(self, geometry: Geometry) -> np.ndarray:
        """Return the highest k⊥ (boxes,) that is kept in each box, in units of the fundamental mode."""
        across = np.arange((geometry.cells + 1) // 2)
        outside_wedge = self._outside_wedge(geometry, across[None]).any(-1)[:, 0]
        longest = self.longest_m * _cells_per_metre(geometry, geometry.redshifts(np.array([0.5])))
        return (across * (outside_wedge & (across <= longest))).max(1)

    def describe_field(self, geometry: Geometry) -> str:
        """Say how the simulated field compares with the telescope's own."""
        factor = area_factor(geometry, self.dish_m)
        if factor <= 1:
            return "The simulated field covers the primary beam out to its half power."
        return (
            f"The simulated field is smaller than the telescope's: the primary beam has {factor:.1f} times its area "
            f"within half power, so the errors may be up to {factor**0.5:.1f} times too large."
        )

    def response(self, geometry: Geometry) -> Response:
        """A uv cell with M baselines, mirrored ones included, has noise λ² SEFD / (2 k Ω √(M Δν t)).

        Ω is the field's solid angle. M is counted at the middle of each box, and the rest at each slice.
        """
        try:
            tracks, sefd = self._tracks_and_sefd(LINE_HZ / (1 + geometry.slice_redshifts))
        except ImportError as error:
            raise BadInput(
                f'[telescope] needs {error.name}; run `make env`, or `pip install ".[telescope]"` in a clone'
            ) from None
        scales = _cells_per_metre(geometry, geometry.redshifts(np.array([0.5]))[:, 0])
        reach = min(int(self.longest_m * scales.max()), (geometry.cells - 1) // 2)
        counts = np.stack([_gridded(tracks * scale, reach) for scale in scales])
        if self.taper:
            counts *= counts >= MIN_SHARE_OF_NEIGHBOURS * ndimage.uniform_filter(counts, (1, 3, 3))
        counts = counts[:, reach:]
        across = np.hypot(*np.ogrid[: reach + 1, -reach : reach + 1])
        sampled = (counts >= MIN_BASELINES) & (across > 0) & (across <= self.longest_m * scales[:, None, None])
        kept = sampled[..., None] & self._outside_wedge(geometry, across)

        z, cosmology = geometry.slice_redshifts, geometry.cosmology
        channel_hz = LINE_HZ * geometry.cell_mpc / cosmology.distance_per_z(z) / (1 + z) ** 2
        kelvin_per_jansky = JANSKY / (2 * constants.k * _cells_per_metre(geometry, z) ** 2)
        one_baseline = 1e3 * kelvin_per_jansky * sefd / np.sqrt(channel_hz * 3600 * self.hours)
        noise = (sampled / np.sqrt(counts.clip(MIN_BASELINES))).repeat(geometry.cells, 0) * one_baseline[:, None, None]
        # Rings that lie wholly in the wedge would only cost time.
        last = min(reach, int(across[kept.any((0, 3))].max(initial=0)))
        inner = np.s_[: last + 1, reach - last : reach + last + 1]
        arrays = np.moveaxis(noise, 0, 2)[inner], np.moveaxis(kept, 0, 2)[inner]
        return Response(*(torch.tensor(values, dtype=torch.float32) for values in arrays))

    def _tracks_and_sefd(self, hertz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each baseline's (u, v) in metres at each step of a night, (steps, baselines, 2), and the SEFD in Jy."""
        import tools21cm

        if self.array == "hera":
            from astropy import units
            from py21cmsense.antpos import hera

            ground = hera(11, HERA_SPACING_M * units.m, split_core=True, outriggers=True).to_value("m")
            positions = tools21cm.enu_to_ecef(ground, HERA_LATITUDE, 0.0, 0.0)
            hours, declination = 0.6, HERA_LATITUDE  # it cannot steer, and a field drifts through its beam
        else:
            layout = tools21cm.get_SKA_Low_layout(self.array.removeprefix("ska-"), unit="xyz", verbose=False)
            positions, hours, declination = layout.to_value("m"), 6.0, -30.0
        first, second = np.triu_indices(len(positions), 1)
        baselines = positions[first] - positions[second]
        baselines = baselines[np.linalg.norm(baselines, axis=1) < 2 * self.longest_m]  # projection shortens them
        steps, seconds = np.arange(STEPS_PER_TRACK) + 0.5, 3600 * hours / STEPS_PER_TRACK
        tracks = tools21cm.earth_rotation_effect(baselines, steps, seconds, hours, declination)
        return tracks[..., :2].astype(np.float32), self._sefd(hertz / 1e6)

    def _sefd(self, megahertz: np.ndarray) -> np.ndarray:
        """Return a station's SEFD in Jy, in Stokes I. Only `sensitivity = "tools21cm"` has one polarisation."""
        from tools21cm import get_SEFD

        is_hera = self.array == "hera"
        dish = {"D_station": self.dish_m, "ep_aperture": APERTURE_EFFICIENCY}
        if self.sensitivity == "tools21cm":
            return get_SEFD(megahertz, **dish) if is_hera else get_SEFD(megahertz)
        if self.sensitivity == "observatory" and not is_hera:
            return get_SEFD(megahertz, sefd_data="SKA1-LOW") / np.sqrt(2)  # the table has 2 k T / A of one polarisation
        if self.primary_beam:  # the efficiency stood in for the beam's losses, which are then simulated
            dish["ep_aperture"] = BEAM_EFFICIENCY
        receiver_and_sky_kelvin = 100 + 260 * (megahertz / 150) ** -2.6
        return get_SEFD(megahertz, T_sys=receiver_and_sky_kelvin, **dish) / np.sqrt(2)


def _cells_per_metre(geometry: Geometry, z: Any) -> Any:
    """Count the uv cells in a metre of baseline, which is the field's angle over the wavelength."""
    return geometry.box_mpc / geometry.cosmology.distance(z) * LINE_HZ / (constants.c * (1 + z))


def _gridded(tracks: np.ndarray, reach: int) -> np.ndarray:
    """Return the mean count of baselines and their mirrors in the cells |u|, |v| ≤ reach."""
    side = 2 * reach + 3  # with a rim for all that lies beyond
    u, v = (np.rint(tracks).clip(-reach - 1, reach + 1).astype(np.int32) + reach + 1).reshape(-1, 2).T
    counts = np.bincount(u * side + v, minlength=side**2).reshape(side, side)[1:-1, 1:-1] / len(tracks)
    return counts + counts[::-1, ::-1]
