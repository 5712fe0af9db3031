"""The [rounds] table, and the rule by which rounds stop."""

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from hpc.settings import Settings

LEVELS = (0.16, 0.5, 0.84)


class Rounds(Settings):
    """How many simulations each round has, and when to stop.

    Attributes:
        observation: the file with the one observation that a learned estimator is to be refined for.
        simulations: in each round.
        max_rounds: after so many, the result is marked as not converged.
        tolerance: rounds stop when one moves no 16%, 50% or 84% point of a parameter by more, in units of its σ.
    """

    observation: str | None = None
    simulations: int = Field(200, ge=20, le=10**6)
    max_rounds: int = Field(8, ge=2, le=100)
    tolerance: float = Field(0.15, gt=0, le=10)


def largest_shift(before: np.ndarray, after: np.ndarray) -> float:
    """Compare two posteriors by their quantiles (3, d) at LEVELS, in units of half the later 68% interval.

    >>> largest_shift(np.array([[-1.0], [0], [1]]), np.array([[-2.0], [0], [2]]))
    0.5
    """
    return float(_shifts(before, after).max())


def _shifts(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.abs(after - before) / ((after[-1] - after[0]) / 2)


def shift_of_draws(before: np.ndarray, draws: np.ndarray) -> float:
    """Compare earlier quantiles (3, d) with a posterior's draws (n, d), in units of σ.

    A quantile between two modes jumps from one to the other by chance. So it is also measured by the share of the
    draws below it, which gives the same for a Gaussian, and the smaller measure counts.

    >>> modes = np.random.default_rng(0).normal([-1, 1], 0.01, (5000, 2)).reshape(-1, 1)
    >>> shift_of_draws(np.array([[-1.005], [0.9], [1.005]]), modes) < 0.05
    True
    """
    by_distance = _shifts(before, np.quantile(draws, LEVELS, axis=0))
    by_share = np.abs(ndtri((draws[:, None] < before).mean(0)) - ndtri(LEVELS)[:, None])
    return float(np.minimum(by_distance, by_share).max())
