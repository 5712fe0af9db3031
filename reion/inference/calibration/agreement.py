"""Whether two samplers drew from the same posterior."""

import numpy as np

from reion.inference.calibration.scores import QUANTILES
from reion.inference.samplers.base import Draws

MAX_ERRORS = 4.0  # samplers agree if their gap is within this many Monte Carlo errors


def quantile_gap(first: Draws, second: Draws) -> np.ndarray:
    """Return, for each observation, the largest gap between two sets of draws at five quantiles of each parameter.

    The gap is in mass below the quantile, and in units of its Monte Carlo error.
    """
    marks = np.quantile(first.unit, QUANTILES, axis=1)  # (5, B, d)
    mass = (second.unit < marks[:, :, None]).mean(2)
    inverse_size = np.sum([1 / np.clip(each.effective_size, 1, each.unit.shape[1]) for each in (first, second)], 0)
    levels = QUANTILES[:, None, None]
    return (np.abs(mass - levels) / np.sqrt(levels * (1 - levels) * inverse_size[:, None])).max((0, 2))
