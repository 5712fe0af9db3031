"""Observers' cubes, which are even in angle and frequency, as lightcones for a model with a telescope."""

import dataclasses
import functools
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.cosmology.fields import frequencies
from reion.io.dataset import Variable
from reion.io.units import is_logarithmic, parse_unit
from reion.simulators.lightcone.files.channels import channel_images
from reion.simulators.lightcone.files.coverage import COVERAGE_NAMES, check_coverage
from reion.simulators.lightcone.files.cubes import axes_of, unit_in_mk, unpacked
from reion.simulators.lightcone.files.grid import find_redshift_lists, line_of_sight_values, model_span
from reion.simulators.lightcone.files.regridding import MARGIN, line_of_sight_weights, sky_transform
from reion.simulators.lightcone.files.sky_beams import Beams, millikelvins_per_jansky, read_beams
from reion.simulators.lightcone.files.variables import select_variables
from reion.simulators.lightcone.geometry import LINE_HZ, Geometry
from reion.simulators.lightcone.telescope import Telescope

SPARE_SLICES = 12  # beyond each end of the lightcone, within which channels still help the fit
MIN_TRANSFER = 0.02  # a beam that leaves less of a wave cannot be divided out
MIN_BEAM_PIXELS = 1e-3  # CASA and fitscube give a blank channel a tiny beam
MAX_SHARE_OF_ZEROS = 0.01
MAX_SKEW_DEGREES = 2.0
TOLERANCE = 0.01  # of a field's or a channel's width


def is_observers_cube(cube: Variable, variables: list[Variable], geometry: Geometry) -> bool:
    """Say whether this is an image on the celestial sphere that cannot be on the model's grid already."""
    lengths = [length for length in cube.values.shape if length > 1]
    on_the_grid = sorted(lengths[-3:]) == sorted(geometry.shape) and not _flux_unit(cube.unit)
    return bool(select_variables(variables, "pixel_steps")) and not on_the_grid


def _flux_unit(text: str) -> tuple[float, str] | None:
    """Return a unit's size in Jy and what it is per, "beam", "pixel" or "sr"; or None if it is no such unit."""
    unit = parse_unit(text)
    for per in ("beam", "pixel", "sr"):
        if unit.is_equivalent(f"Jy/{per}") and not is_logarithmic(text):
            return unit.to(f"Jy/{per}"), per
    return None


@dataclasses.dataclass
class ObserversCube:
    """One cube, which is regridded a channel at a time when it is indexed, giving (1, n, n, slices) in mK."""

    source_name: str
    geometry: Geometry
    values: Any
    planes: dict[int, int]  # as in `Cubes`
    axes: list[int]  # the two on the sky, in the file's order, and the line of sight
    pixel_steps: np.ndarray  # (2, 2) how far east and north, in radians, a pixel reaches along each of those two
    centre: np.ndarray  # (2,) the pixel at the middle of the model's field
    redshifts: np.ndarray  # (channels,)
    millikelvins: np.ndarray  # (channels,) the file's unit
    beams: Beams | None
    noise_free: bool

    def __post_init__(self) -> None:
        geometry = self.geometry
        self.distances = geometry.cosmology.distance(self.redshifts)
        self.depths = (self.distances - geometry.cosmology.distance(geometry.z_min)) / geometry.cell_mpc
        self.used = np.flatnonzero((self.depths > -SPARE_SLICES) & (self.depths < geometry.shape[-1] + SPARE_SLICES))
        self.is_in_band = (self.depths >= 0) & (self.depths <= geometry.shape[-1] - 1)
        self.pixel_angles = np.linalg.norm(self.pixel_steps, axis=1)
        self.pixels = np.array([self.values.shape[axis] for axis in self.axes[:2]])
        self.has_beam = np.ones(len(self.depths), bool)
        if self.beams:
            self.has_beam = self.beams.minor > MIN_BEAM_PIXELS * self.pixel_angles.min()
            self.has_beam &= np.isfinite(np.sum(self.beams, 0))
        self.used = self._trim_margins(np.flatnonzero(~self.has_beam))

    def _trim_margins(self, blank_channels: np.ndarray) -> np.ndarray:
        """Return the channels of `used` that lie between the nearest `blank_channels` on either side of the band."""
        blank_depths, depths = self.depths[blank_channels], self.depths[self.used]
        near_limit = blank_depths[blank_depths < 0].max(initial=-np.inf)
        far_limit = blank_depths[blank_depths > self.geometry.shape[-1] - 1].min(initial=np.inf)
        return self.used[(near_limit < depths) & (depths < far_limit)]

    def restrict_flags_to_band(self, variables: list[Variable]) -> list[Variable]:
        """Cut the masks, flags and weights to the model's band. If they mark any channel, use no channel outside it."""
        band = np.flatnonzero(self.is_in_band)
        channel_axes = {self.depths.shape: 0, self.values.shape: self.axes[2]}

        def cut_channels(variable: Variable) -> Variable:
            axis = channel_axes.get(variable.values.shape)
            if (
                axis is None
                or variable.canonical_name not in COVERAGE_NAMES
                or not isinstance(variable.values, np.ndarray)
            ):
                return variable
            index = (slice(None),) * axis + (slice(band[0], band[-1] + 1),)
            return dataclasses.replace(variable, values=variable.values[index])

        if not any(check_coverage(self.source_name, variables)):
            return variables
        self.used = band
        return list(map(cut_channels, variables))

    @property
    def nearest(self) -> int:
        """The channel, of those that are used, in which the model's field covers most pixels."""
        return self.used[self.depths[self.used].argmin()]

    def __len__(self) -> int:
        return 1

    def _sides(self, channel: int) -> np.ndarray:
        """The width (2,) of the model's field in one channel, in pixels."""
        return self.geometry.box_mpc / self.distances[channel] / self.pixel_angles

    def _transfer(self, channel: int, cells: int) -> np.ndarray:
        """The beam's factor (cells, cells) on each mode of a field that is so many cells wide."""
        k = 2 * np.pi * frequencies(cells) / cells * self.distances[channel] / self.geometry.cell_mpc
        first, second = self.pixel_steps / self.pixel_angles[:, None]
        east, north = k[:, None] * first[:, None, None] + k * second[:, None, None]
        return self.beams.transfer(channel, east, north) if self.beams else np.ones_like(east)

    def problems(self, telescope: Telescope) -> list[str]:
        """List what the cube lacks of the model's band, field and resolution."""
        geometry, depths, z = self.geometry, np.sort(self.depths), self.redshifts
        reach = depths[[0, -1]] + np.gradient(depths)[[0, -1]] * [-0.5, 0.5]  # the outer edges of the channels
        if self.is_in_band.sum() < 2 or reach[0] > TOLERANCE or reach[1] < geometry.shape[-1] - 1 - TOLERANCE:
            band = LINE_HZ / 1e6 / (1 + np.array([z.max(), z.min(), *geometry.slice_redshifts[[-1, 0]]]))
            return [
                f"it spans {band[0]:.1f} to {band[1]:.1f} MHz, but {model_span(geometry)} in redshift, which is "
                f"{band[2]:.1f} to {band[3]:.1f} MHz"
            ]
        found, within = [], self.used[np.abs(self.depths[self.used] - geometry.shape[-1] / 2) <= geometry.shape[-1] / 2]
        if (gap := np.diff(depths)[(depths[1:] > 0) & (depths[:-1] < geometry.shape[-1] - 1)].max()) > 1 + TOLERANCE:
            found.append(
                f"its channels are up to {gap * geometry.cell_mpc:.3g} Mpc apart, and the model's slices "
                f"{geometry.cell_mpc:.3g} Mpc"
            )
        if not len(within):
            return found
        nearest, farthest = within[self.depths[within].argmin()], within[self.depths[within].argmax()]
        if (self._sides(nearest) > (1 + TOLERANCE) * self.pixels).any():
            found.append(
                f"it is {np.degrees(self.pixels * self.pixel_angles).min():.3g}° across, and the model's field "
                f"{np.degrees(geometry.box_mpc / self.distances[nearest]):.3g}°"
            )
        if (self._sides(farthest) < (1 - TOLERANCE) * geometry.cells).any():
            found.append(
                f"its pixels are up to {self.pixel_angles.max() * self.distances[farthest]:.3g} Mpc wide, and the "
                f"model's cells {geometry.cell_mpc:.3g} Mpc"
            )
        if self.beams:
            boxes = (self.depths[within] // geometry.cells).astype(int).clip(0, geometry.boxes - 1)
            found += self._beam_problems(self.beams, within, telescope.finest_modes(geometry)[boxes])
        return found

    def _beam_problems(self, beams: Beams, channels: np.ndarray, finest_modes: np.ndarray) -> list[str]:
        if len(blank := self.used[~self.has_beam[self.used]]):
            return [f"{len(blank)} of its channels have no beam, the first being number {blank[0]}"]
        across = np.hypot(*np.ix_(*[frequencies(self.geometry.cells)] * 2))
        for channel, finest in zip(channels, finest_modes):
            if (left := self._transfer(channel, len(across))[across <= finest].min()) < MIN_TRANSFER:
                return [
                    f"its beam of {60 * np.degrees(beams.major[channel]):.3g} arcmin in channel {channel} leaves "
                    f"{left:.1g} of the finest waves that the model reads; lower telescope.max_baseline_m"
                ]
        return []

    def stated_lines(self, variables: list[Variable]) -> list[Variable]:
        """Return the rest frequencies that name a line. One within the band does not: it is CASA's default."""
        return [
            variable
            for variable in select_variables(variables, "rest_frequency")
            if not self.redshifts.min()
            <= line_of_sight_values(self.source_name, variable, self.geometry)[1]
            <= self.redshifts.max()
        ]

    def _sky_transforms(self, channel: int) -> list[tuple[slice, np.ndarray]]:
        cells = self.geometry.cells
        pixels_per_cell = (self._sides(channel) / cells).round(6)  # so that equal axes share a cached transform
        return [sky_transform(*along, cells) for along in zip(self.pixels, self.centre, pixels_per_cell)]

    def _is_blank(self, image: np.ndarray, channel: int) -> bool:
        """Return whether an image outside the model's band has gaps, and raise BadInput if one inside it has.

        Imagers mark gaps with NaN or with zeros, which noise otherwise rules out.
        """
        if not np.isfinite(image).all():
            gaps, advice = "blank or infinite pixels", ""
        elif not self.noise_free and np.mean(image == 0) > MAX_SHARE_OF_ZEROS:
            gaps, advice = "pixels that are exactly zero", ". If this is a simulation without noise, use --add-noise"
        else:
            return not self.is_in_band[channel] and not image.any()
        if not self.is_in_band[channel]:
            return True
        raise BadInput(
            f"{self.source_name} has {gaps} in or near the model's field in channel {channel}, at "
            f"{LINE_HZ / 1e6 / (1 + self.redshifts[channel]):.2f} MHz; the model takes whole cubes{advice}"
        )

    def _resample_image(self, channel: int, image: np.ndarray, corner: list[int]) -> np.ndarray | None:
        """Return a channel's field (n, n) in mK without the beam, or None if blank. `image` starts at `corner`."""
        (rows, first), (columns, second) = self._sky_transforms(channel)
        image = image[tuple(slice(part.start - at, part.stop - at) for part, at in zip((rows, columns), corner))]
        if self._is_blank(image, channel):
            return None
        transfer = self._transfer(channel, len(first))
        modes = first @ image @ second.T * (transfer / transfer.clip(min=MIN_TRANSFER) ** 2)  # weaker ones fade out
        field = np.fft.ifft2(modes, norm="forward").real[MARGIN:-MARGIN, MARGIN:-MARGIN]
        return (field * self.millikelvins[channel]).astype(np.float32)

    def __getitem__(self, index: int | slice) -> np.ndarray:
        return self._lightcone[None][index]

    @functools.cached_property
    def _lightcone(self) -> np.ndarray:
        widest = [pixels for pixels, _ in self._sky_transforms(self.nearest)]
        window, corner = [*widest, slice(self.used[0], self.used[-1] + 1)], [pixels.start for pixels in widest]
        images = enumerate(channel_images(self.values, self.planes, self.axes, window), self.used[0])
        fields = {
            channel: field
            for channel, image in images
            if channel in self.used and (field := self._resample_image(channel, image, corner)) is not None
        }
        channels = self._trim_margins(np.setdiff1d(self.used, list(fields)))
        weights = line_of_sight_weights(self.depths[channels], self.geometry.shape[-1])
        return np.stack([fields[channel] for channel in channels], -1) @ weights.T.astype(np.float32)


def _choose_centre(variables: list[Variable], pixels: np.ndarray, field_angle: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel on which to centre a field that is so many radians wide, and the pixel steps there."""
    (pointing, middle), (steps_at_pointing, steps_at_middle) = (
        [variable.values for variable in select_variables(variables, canonical_name)[:2]]
        for canonical_name in ("field_centre", "pixel_steps")
    )
    reach = field_angle / 2 / np.linalg.norm(steps_at_pointing, axis=1)
    if ((reach <= pointing + 1) & (pointing + reach <= pixels + 1)).all():
        return pointing, steps_at_pointing
    return middle, steps_at_middle


def _require_square_grid(source_name: str, variables: list[Variable], pixel_steps: np.ndarray) -> None:
    """Refuse pixels whose axes are not at right angles on the sky, or whose size changes with frequency."""
    first, second = pixel_steps / np.linalg.norm(pixel_steps, axis=1, keepdims=True)
    if not (skew := np.degrees(np.arcsin(abs(first @ second)))) <= MAX_SKEW_DEGREES:
        raise BadInput(
            f"{source_name} has pixels that are skewed by {skew:.1f}° on the sky at the field's centre; "
            "reproject it about that point"
        )
    for variable in variables:
        if variable.basename == "CELLSCAL" and variable.text.upper() != "CONSTANT":
            raise BadInput(
                f"{source_name} has CELLSCAL = {variable.text}, so its pixels shrink with frequency; "
                "regrid it to one size"
            )


def open_observers_cube(
    source_name: str,
    cube: Variable,
    variables: list[Variable],
    geometry: Geometry,
    telescope: Telescope,
    noise_free: bool,
) -> ObserversCube:
    """Check that a cube holds all that the model reads."""
    if sum(length > 1 for length in cube.values.shape) < 3:
        raise BadInput(f"{source_name} is the image of one channel; stack all the channels into one cube")
    if not cube.unit and not select_variables(variables, "units"):
        raise BadInput(f"{source_name} has no BUNIT, so it may be in K or in Jy/beam; add that keyword")
    planes, axes = axes_of(source_name, cube, variables, geometry.shape)
    if len(axes) > 3:
        raise BadInput(f"{source_name} has shape {cube.values.shape}; give cubes that need regridding one to a file")
    channels = cube.values.shape[axes[-1]]
    redshift_lists = find_redshift_lists(source_name, variables, channels, geometry)
    z = next(iter(redshift_lists.values()), None)
    if z is None or not (np.isfinite(z) & (z > -1)).all():
        raise BadInput(f"{source_name} has to be regridded, but it does not state the frequency of each channel")
    if not all((np.abs(other - z) <= np.abs(np.gradient(z)) / 2).all() for other in redshift_lists.values()):
        raise BadInput(f"{source_name} contradicts itself: {' and '.join(redshift_lists)} give other channels")

    axes = [*sorted(axes[:2]), axes[2]]
    pixels = np.array([cube.values.shape[axis] for axis in axes[:2]])
    centre, steps = _choose_centre(variables, pixels, geometry.box_mpc / geometry.cosmology.distance(geometry.z_min))
    _require_square_grid(source_name, variables, steps)
    beams = read_beams(source_name, variables, channels, max(planes.values(), default=0))
    if flux := _flux_unit(cube.unit):
        if flux[1] == "beam" and beams is None:
            raise BadInput(f"{source_name} is in {cube.unit}, but states no beam: neither BMAJ nor a table BEAMS")
        areas = {"beam": beams.solid_angles() if beams else np.nan, "pixel": abs(np.linalg.det(steps)), "sr": 1.0}
        with np.errstate(divide="ignore"):
            millikelvins = flux[0] * millikelvins_per_jansky(LINE_HZ / (1 + z), areas[flux[1]])
    else:
        millikelvins = np.full(channels, unit_in_mk(source_name, cube, variables))
    values = unpacked(source_name, cube, variables)
    opened = ObserversCube(
        source_name, geometry, values, planes, axes, steps, centre, z.clip(min=1e-3), millikelvins, beams, noise_free
    )
    if problems := opened.problems(telescope):
        raise BadInput(
            f"{source_name} cannot be regridded for this model:{''.join(f'\n  {text}' for text in problems)}\n"
            "Image it again, or train a model with its band, field and resolution"
        )
    return opened
