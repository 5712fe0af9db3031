"""How a clean lightcone is observed: with small errors, and through a telescope or with its slice means removed."""

from typing import Self

import torch
from torch import Tensor

from hpc.store import Rows
from hpc.streams import Key
from hpc.weights import flatten_state, under_prefix
from reion.inference.calibration.reasons import DataCheck
from reion.inference.compressors.base import Compressor
from reion.simulators.lightcone.cell_error import draw_coefficients
from reion.simulators.lightcone.data_check import LightconeCheck, QuantileCheck
from reion.simulators.lightcone.errors import Errors
from reion.simulators.lightcone.field_of_view import edge_taper, primary_beam
from reion.simulators.lightcone.geometry import Geometry
from reion.simulators.lightcone.response import Response
from reion.simulators.lightcone.telescope import Telescope
from reion.simulators.observing import ObservationModel, fresh_keys


class LightconeObservation(ObservationModel):
    """The small errors are given to a run's own simulations, and never to an observation."""

    instrument: Telescope | None
    errors: Errors | None

    def __init__(self, geometry: Geometry, telescope: Telescope | None, errors: Errors, compressor: Compressor) -> None:
        self.geometry, self.instrument, self.compressor = geometry, telescope, compressor
        self.errors = errors if errors.are_on else None
        self.response: Response | None = None
        self.beam: Tensor | None = None
        self.taper: Tensor | None = None

    @property
    def draws(self) -> int:
        return self.instrument.draws if self.instrument else super().draws

    def to(self, device: torch.device) -> Self:
        if telescope := self.instrument:
            self.response = (self.response or telescope.response(self.geometry)).to(device)
            if telescope.primary_beam:
                self.beam = torch.from_numpy(primary_beam(self.geometry, telescope.dish_m)).to(device)
            if telescope.taper:
                self.taper = torch.from_numpy(edge_taper(self.geometry.cells, telescope.taper)).to(device)
        return self

    def measured(
        self, x: Tensor, keys: list[Key] | None = None, fresh_noise: bool = False, cell_error: Tensor | None = None
    ) -> Tensor:
        if self.response is None:  # an interferometer does not measure a slice's mean
            return x if self.compressor.keep_slice_means else x - x.mean((1, 2), keepdim=True)
        image = self.observed_image(x.float(), keys, fresh_noise, cell_error).to(x.dtype)
        return image if self.taper is None else image * self.taper

    def observed_image(
        self, x: Tensor, keys: list[Key] | None = None, fresh_noise: bool = False, cell_error: Tensor | None = None
    ) -> Tensor:
        """Return the filtered image. A sky that is to get noise is clean, so it first gets the primary beam."""
        assert self.response is not None
        if not (keys or fresh_noise):
            return self.response(x)
        if self.beam is not None:
            x = (x - x.mean((1, 2), keepdim=True)).mul_(self.beam)
        normal = self.response.fresh_noise(len(x)) if fresh_noise else self.response.fixed_noise(keys or [])
        return self.response(x, normal, cell_error)

    def simulated(self, x: Tensor, keys: list[Key] | None = None, fresh_noise: bool = False) -> Tensor:
        if not (keys or fresh_noise):
            return self.measured(x)
        cell_error = None
        if self.instrument and self.instrument.cell_error:
            own_keys = fresh_keys(len(x)) if fresh_noise else keys or []
            cell_error = draw_coefficients(self.instrument.cell_error, own_keys, self.geometry.boxes)
        if self.errors is None:
            return self.measured(x, keys, fresh_noise, cell_error)
        noisy, gains = self.errors.fresh(x) if fresh_noise else self.errors.fixed(x, keys or [])
        return self.measured(noisy, keys, fresh_noise, cell_error).mul_(gains)  # the noise is miscalibrated too

    def for_training(self, x: Tensor, keys: list[Key], draw: int) -> Tensor:
        """Without a telescope, all draws but the first have harsh errors."""
        if self.instrument:
            return super().for_training(x, keys, draw)
        assert self.errors is not None
        spoilt, gains = (self.errors.harsh if draw else self.errors.fixed)(x, [(*key, draw) for key in keys])
        return self.measured(spoilt).mul_(gains)

    def data_check(self, shape: tuple[int, ...], axes: Rows) -> DataCheck:
        """A check that reads exact minima would take the small errors for faults."""
        return (self.compressor.data_check or (QuantileCheck if self.errors else LightconeCheck))(shape)

    def assumptions(self) -> list[str]:
        errors = "no errors of gain and no added white noise"
        if self.errors:
            errors = f"a {100 * self.errors.gain_rms:g}% gain error and noise of up to {self.errors.max_noise_mk:g} mK"
        if self.instrument is None:
            return [
                f"No telescope is assumed. The lightcones have {errors}, "
                "so the error bars are far smaller than any telescope would give."
            ]
        telescope = self.instrument
        if telescope.cell_error:
            errors += ", and an unknown excess of power near the size of a cell"
        return [
            f"The telescope is {telescope.array}, with baselines up to {telescope.longest_m:g} m, for "
            f"{telescope.hours:g} hours, with the sensitivity of {telescope.sensitivity}. The foreground wedge is cut "
            f"out to {telescope.wedge_degrees:g}°, plus {telescope.wedge_buffer:g}/Mpc. The lightcones have {errors}.",
            telescope.describe_field(self.geometry),
        ]

    def state_dict(self) -> dict[str, Tensor]:
        if self.response is None:
            return {}
        return flatten_state({"telescope": {"noise": self.response.noise, "kept": self.response.kept}})

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        if self.instrument:
            self.response = Response(**under_prefix("telescope", tensors))
