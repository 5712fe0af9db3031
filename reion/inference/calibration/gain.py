"""Whether the values of an observation are all too high or too low by one small factor, the gain.

A gain moves the statistics in one known direction. The distance from the nearest simulations spreads such a shift over
all m statistics, whereas a fit along that direction detects a far smaller one.
"""

import numpy as np

NEIGHBOUR_COUNT = 150  # enough for the covariance of some dozens of statistics
SHRINKAGE = 1e-3
GAIN_TOLERANCE = 0.002  # in ln g; added to the fit's error, so that the rounding of another code is not flagged


def estimate_log_gain(point: np.ndarray, direction: np.ndarray, neighbours: np.ndarray) -> tuple[float, float]:
    """Fit point = mean + ln g × direction by generalised least squares, and return ln g and its standard error.

    With the neighbours' covariance C and r = point − mean, ln g = dᵀC⁻¹r / dᵀC⁻¹d. Its variance 1 / dᵀC⁻¹d is scaled by
    the reduced χ² of the fit, because the statistics have heavy tails.

    Args:
        point: (m,) the statistics of the observation.
        direction: (m,) their derivative with respect to ln g.
        neighbours: (k, m) the statistics of the nearest simulations.
    """
    mean, size = neighbours.mean(0), len(point)
    covariance = (neighbours - mean).T @ (neighbours - mean) / len(neighbours)
    covariance += (SHRINKAGE * covariance.diagonal().mean() + 1e-12) * np.eye(size)
    vectors = np.stack([direction, point - mean])
    (information, projection), (_, chi_squared) = vectors @ np.linalg.solve(covariance, vectors.T)
    if not information > 0:  # a blank observation has no scale
        return 0.0, np.inf
    log_gain = projection / information
    reduced_chi_squared = max(chi_squared - log_gain * projection, 0) / (size - 1)
    return log_gain, np.sqrt(reduced_chi_squared / information + GAIN_TOLERANCE**2)
