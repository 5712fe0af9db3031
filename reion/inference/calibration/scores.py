"""Where the true parameters lie in each posterior: the few numbers from which all checks are computed."""

from typing import NamedTuple

import numpy as np

from reion.inference.calibration.correction import Correction, Frames
from reion.inference.samplers.base import Draws, LogDensity

QUANTILES = np.array([0.025, 0.16, 0.5, 0.84, 0.975])
SAME_DENSITY = 1e-4  # float32 rounding of a log density
LOWEST_LOG_SCORE = -1e4


class Scores(NamedTuple):
    """The scores of N simulations. For exact posteriors, `rank`, `hpd` and `tarp` are uniform on [0, 1].

    All are in the unit cube. So the density that `hpd` ranks by is the posterior divided by the prior.
    """

    truth: np.ndarray  # (N, d), in the unit cube
    quantiles: np.ndarray  # (N, 5, d), at the levels QUANTILES
    rank: np.ndarray  # (N, d): the posterior mass below the truth
    hpd: np.ndarray  # (N,): the mass at higher density than the truth
    tarp: np.ndarray  # (N,): the mass nearer than the truth to a random point
    log_score: np.ndarray  # (N,): log q(θ_true | x) − log prior
    converged: np.ndarray  # (N,)

    @property
    def median(self) -> np.ndarray:
        """The posterior medians (N, d)."""
        return self.quantiles[:, 2]

    @classmethod
    def joined(cls, parts: list[Scores]) -> Scores:
        """Put the scores of several batches one after another."""
        return cls(*(np.concatenate(fields) for fields in zip(*parts)))


def _mass(differences: np.ndarray, rng: np.random.Generator, tie: float = 0.0) -> np.ndarray:
    """Return the share of draws (axis 1) whose difference is negative.

    Ties and the last step are drawn at random, so that the share is exactly uniform for any number of draws.
    """
    below, tied = (differences < -tie).sum(1), (np.abs(differences) <= tie).sum(1)
    return (below + rng.random(below.shape) * (tied + 1)) / (differences.shape[1] + 1)


def tarp_mass(unit: np.ndarray, truth: np.ndarray, references: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the TARP statistic (Lemos et al. 2023) of draws (N, n, d), given truths and reference points (N, d)."""
    reach = np.square(truth - references).sum(1)
    return _mass(np.square(unit - references[:, None]).sum(2) - reach[:, None], rng)


def score(
    draws: Draws, density: LogDensity, truth: np.ndarray, correction: Correction, rng: np.random.Generator
) -> Scores:
    """Score corrected posteriors against the truths (N, d), from draws of `density` at the correction's power."""
    frames, target = Frames.of(draws.unit), truth[:, None]
    unit, origin = correction.move(draws.unit, frames), correction.move_back(target, frames)
    at_draws = draws.log_density + correction.log_jacobian(draws.unit, unit)
    at_truth = density.tempered(correction.power).of_all(origin) + correction.log_jacobian(origin, target)
    return Scores(
        truth=truth,
        quantiles=np.quantile(unit, QUANTILES, axis=1).swapaxes(0, 1),
        rank=_mass(unit - target, rng),
        hpd=_mass(at_truth - at_draws, rng, SAME_DENSITY),
        tarp=tarp_mass(unit, truth, rng.random(truth.shape), rng),
        log_score=np.maximum(at_truth[:, 0] - draws.log_norm, LOWEST_LOG_SCORE),
        converged=draws.converged.astype(bool),
    )
