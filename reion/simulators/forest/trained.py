"""The survey that a model was trained for, and how far an observed survey may differ from it."""

from collections.abc import Sequence

import numpy as np

from hpc.errors import BadInput
from hpc.store import Rows
from reion.simulators.forest.spectra import RESOLUTION_TOLERANCE
from reion.simulators.forest.survey import Survey

REDSHIFT_TOLERANCE = 0.02
PATH_TOLERANCE, SIGHTLINES_TOLERANCE, NOISE_TOLERANCE = 0.05, 0.1, 0.25
MAX_RESOLUTION_FACTOR = 1.3  # by which one spectrum may lie outside the resolutions that were trained for
RETRAIN_ADVICE = "train for this survey by naming its catalogue in simulator.quasars"


def effective_resolution(resolution: np.ndarray, noise: np.ndarray) -> float:
    """Return the R whose squared line width is the mean over all usable pixels. To first order, only it affects ξ."""
    return float(np.average(resolution**-2.0, weights=(noise > 0).sum(1)) ** -0.5)


def rms_noise(noise: np.ndarray) -> float:
    """Return the rms noise of the usable pixels."""
    return float(np.sqrt(np.mean(noise[noise > 0] ** 2)))


def require_close(what: str, observed: float, trained: float, tolerance: float) -> None:
    """Refuse an observed value that differs from the trained one by more than a relative tolerance."""
    if not abs(observed / trained - 1) <= tolerance:
        raise BadInput(f"{what} is {observed:.4g}, but the model was trained for {trained:.4g}; {RETRAIN_ADVICE}")


class TrainedSurvey:
    """The sightlines that a model's mocks had, with checks that an observation's are close enough to them.

    `axes` holds the arrays that are stored with the model, such as the noise of each pixel.
    """

    def __init__(self, survey: Survey, axes: Rows) -> None:
        self.survey, self.noise = survey, axes["noise"]
        # Models made with the first edition of the defaults store neither of these.
        self.resolutions = axes.get("resolution", np.full(len(self.noise), survey.resolution))
        self.mean_flux_prior = axes.get("mean_flux_prior")
        self.resolution = effective_resolution(self.resolutions, self.noise)
        self.path_length = survey.path_length(self.noise)

    def require_redshift(self, redshift: float, origin: str) -> None:
        """Refuse a measurement at another redshift. `origin` names it in the message."""
        if not abs(redshift - self.survey.redshift) <= REDSHIFT_TOLERANCE:
            raise BadInput(
                f"{origin} has redshift {redshift:g}, but the model was trained for {self.survey.redshift:g}"
            )

    def _resolution_error(self, resolution: float, origin: str) -> BadInput:
        """Build the error for a resolution unlike those that the model was trained for."""
        low, high = self.resolutions.min(), self.resolutions.max()
        trained = f"the model was trained for R = {low:.0f}"
        if low < high:
            trained += f" to {high:.0f}, and {self.resolution:.0f} on average"
        elif low == self.survey.resolution:
            trained = f"simulator.survey.resolution is {low:g}"
        return BadInput(f"{origin} has resolution R = {resolution:.0f}, but {trained}; {RETRAIN_ADVICE}")

    def require_resolution(self, resolution: float, origin: str) -> None:
        """Refuse a survey whose effective resolution differs from the model's."""
        if not abs(resolution / self.resolution - 1) <= RESOLUTION_TOLERANCE:
            raise self._resolution_error(resolution, origin)

    def require_sightlines(self, noise: np.ndarray, resolution: np.ndarray, names: Sequence[str], origin: str) -> None:
        """Refuse sightlines that differ from the model's in resolution, path length, number or noise.

        `noise` is (sightlines, pixels), and `resolution` and `names` have an entry for each sightline.
        """
        low, high = self.resolutions.min(), self.resolutions.max()
        for name, its_resolution in zip(names, resolution):
            if not low / MAX_RESOLUTION_FACTOR <= its_resolution <= high * MAX_RESOLUTION_FACTOR:
                raise self._resolution_error(its_resolution, name)
        self.require_resolution(effective_resolution(resolution, noise), f"on average, {origin}")
        path_length = self.survey.path_length(noise)
        require_close(f"in {origin}, the usable path length Δz", path_length, self.path_length, PATH_TOLERANCE)
        require_close(f"in {origin}, the number of sightlines", len(noise), len(self.noise), SIGHTLINES_TOLERANCE)
        require_close(
            f"in {origin}, the rms noise in a pixel", rms_noise(noise), rms_noise(self.noise), NOISE_TOLERANCE
        )
