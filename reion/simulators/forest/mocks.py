"""Mock surveys of the flux's autocorrelation."""

import numpy as np
from scipy.special import ndtri

from reion.simulators.forest.instrument import Spectrograph
from reion.simulators.forest.survey import Survey
from reion.simulators.forest.transmission import ONE_NODE, Pool, Transmission

NORMAL_QUANTILES = ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)


class MockSurvey(Transmission):
    """Draws mock measurements of ξ. `noise` is the standard deviation (sightlines, pixels), 0 in unusable pixels."""

    def __init__(self, survey: Survey, noise: np.ndarray, spectrograph: Spectrograph, pool: Pool) -> None:
        super().__init__(pool, spectrograph.fine_pixels)
        self.noise, self.continuum_error = noise.astype(np.float32), survey.continuum_error
        self.spectrograph, self.measure = spectrograph, survey.autocorrelation(noise)

    def flux(
        self, mfp: float, mean_flux: float, rng: np.random.Generator, thermal: np.ndarray = ONE_NODE
    ) -> np.ndarray:
        """Draw the recorded flux (sightlines, pixels) of one mock survey, with its noise and continuum errors."""
        count = len(self.noise)
        flux = self.spectrograph(self.transmitted(count, mfp, mean_flux, rng, thermal))
        flux = flux + self.noise * _standard_normal(rng, self.noise.shape)
        if self.continuum_error:
            flux *= 1 + self.continuum_error * rng.standard_normal((count, 1), np.float32)
        return flux

    def mock(
        self, mfp: float, mean_flux: float, rng: np.random.Generator, thermal: np.ndarray = ONE_NODE
    ) -> np.ndarray:
        """Draw one mock survey, and return its ξ in each bin."""
        return self.measure(self.flux(mfp, mean_flux, rng, thermal))


def _standard_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw Gaussian noise by picking among 65,536 quantiles. numpy's own method would be the slowest step of a mock."""
    count = shape[0] * shape[1]
    picks = rng.bit_generator.random_raw(count // 4 + 1).view(np.uint16)[:count]
    return NORMAL_QUANTILES.take(picks, mode="wrap").reshape(shape)
