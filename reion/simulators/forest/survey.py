"""The settings of a survey of quasar spectra: its redshift window, its pixels and the bins of its autocorrelation."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from hpc.errors import BadInput
from hpc.settings import Settings
from reion.simulators.forest.autocorrelation import Autocorrelation
from reion.simulators.forest.instrument import LIGHT_KMS, RESOLUTION_RANGE

LYMAN_ALPHA = 1215.67  # Å
LINEAR_BINS_END_KMS = 280.0
LOG_BINS, LOG_BIN_DEX = 14, 0.074


class Survey(Settings):
    """A survey of identical sightlines, by default like XQR-30. `Forest.quasars` replaces them by the user's own."""

    redshift: float = Field(5.5, ge=2, le=7)
    redshift_width: float = Field(0.1, gt=0, le=0.4)
    sightlines: int = Field(64, ge=1, le=2000)
    resolution: float = Field(8800.0, ge=RESOLUTION_RANGE[0], le=RESOLUTION_RANGE[1])
    pixel_kms: float = Field(10.0, ge=1, le=200)
    signal_to_noise: float = Field(36.0, gt=0, le=1e9)  # of the continuum, per 10 km/s
    continuum_error: float = Field(0.0, ge=0, le=0.5)
    bin_edges_kms: list[float] = Field([], max_length=500)
    rest_range: list[float] = Field([1026.0, 1185.0], min_length=2, max_length=2)  # Å

    @model_validator(mode="after")
    def _every_bin_has_a_lag(self) -> Self:
        edges, longest = self.edges, (self.pixels - 1) * self.pixel_kms
        if (
            len(edges) < 2
            or edges[0] < 0
            or (np.diff(np.minimum(edges, longest) * (1 + 1e-9) // self.pixel_kms) < 1).any()
        ):
            raise ValueError(
                f"bin_edges_kms = {edges.round(1).tolist()} must rise from 0 or more, with a lag in every bin; "
                f"lags are multiples of pixel_kms = {self.pixel_kms:g} up to {longest:g}"
            )
        if not 900 < self.rest_range[0] < self.rest_range[1] <= LYMAN_ALPHA:
            raise ValueError(f"rest_range = {self.rest_range} must be [low, high] between 900 and {LYMAN_ALPHA} Å")
        return self

    @property
    def edges(self) -> np.ndarray:
        """The bin edges in km/s: by default one resolution element apart to about 280 km/s, then logarithmic."""
        if self.bin_edges_kms:
            return np.array(self.bin_edges_kms)
        width = max(LIGHT_KMS / self.resolution, self.pixel_kms)
        linear = width * np.arange(max(1, LINEAR_BINS_END_KMS // width) + 1)
        logarithmic = linear[-1] * 10 ** (LOG_BIN_DEX * np.arange(1, LOG_BINS + 1))
        edges = np.concatenate([linear, logarithmic])
        return edges[np.unique(np.minimum(edges // self.pixel_kms, self.pixels - 1), return_index=True)[1]]

    @property
    def window(self) -> np.ndarray:
        """The first and last observed wavelength, in Å."""
        return LYMAN_ALPHA * (1 + self.redshift + self.redshift_width * np.array([-0.5, 0.5]))

    @property
    def pixels(self) -> int:
        """The number of pixels in a sightline."""
        return int(LIGHT_KMS * np.log(self.window[1] / self.window[0]) / self.pixel_kms)

    def path_length(self, noise: np.ndarray) -> float:
        """Return the total Δz of the usable pixels, given the noise (sightlines, pixels)."""
        return float((noise > 0).sum() / self.pixels * self.redshift_width)

    def uniform_noise(self) -> np.ndarray:
        """Return the noise (sightlines, pixels) of a survey without a catalogue."""
        return np.full((self.sightlines, self.pixels), np.sqrt(10 / self.pixel_kms) / self.signal_to_noise)

    def autocorrelation(self, noise: np.ndarray) -> Autocorrelation:
        """Return the estimator of ξ for sightlines with this noise. Every bin must hold a pair of usable pixels."""
        measure = Autocorrelation(noise > 0, self.pixel_kms, self.edges)
        if not measure.pairs.all():
            low, high = self.edges[measure.pairs.argmin() :][:2]
            raise BadInput(
                f"no two usable pixels of these spectra are {low:.0f}-{high:.0f} km/s apart; "
                "end simulator.survey.bin_edges_kms sooner"
            )
        return measure
