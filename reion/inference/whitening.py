"""Whitening: the linear maps that give correlated variables the identity as their covariance."""

import math
from typing import NamedTuple

import numpy as np


def triangular_whitener(covariance: np.ndarray) -> np.ndarray:
    """Return L⁻¹ for covariances Σ = L Lᵀ (..., d, d), where L is lower triangular.

    The i-th component of L⁻¹ (x − μ) is the deviation of x_i, in σ, given the variables before it.

    >>> triangular_whitener(np.array([[4.0, 2.0], [2.0, 2.0]])).tolist()
    [[0.5, 0.0], [-0.5, 1.0]]
    """
    return np.linalg.inv(np.linalg.cholesky(covariance))


def symmetric_whitener(covariance: np.ndarray, min_variance: float = 0.0) -> np.ndarray:
    """Return Σ^(−½) for a covariance Σ (d, d), whose eigenvalues are first raised to `min_variance`.

    Of all whitenings, this one (ZCA) stays closest to the variables themselves.
    """
    variances, axes = np.linalg.eigh(covariance)
    return axes / np.sqrt(variances.clip(min=min_variance)) @ axes.T


class Whitening(NamedTuple):
    """A stack of Gaussians, as maps between their points (..., n, d) and standard normal ones."""

    mean: np.ndarray  # (..., 1, d)
    factor: np.ndarray  # (..., d, d): the lower triangular L, where L Lᵀ is the covariance

    @classmethod
    def fit(cls, points: np.ndarray, ridge: float) -> Whitening:
        """Match the mean and covariance of each cloud of points (..., n, d). `ridge` is added to the variances."""
        mean = points.mean(-2, keepdims=True)
        covariance = (points - mean).mT @ (points - mean) / points.shape[-2]
        return cls(mean, np.linalg.cholesky(covariance + ridge * np.eye(points.shape[-1])))

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Return L⁻¹ (x − μ) for each point."""
        return (points - self.mean) @ np.linalg.inv(self.factor).mT

    def colour(self, whitened: np.ndarray) -> np.ndarray:
        """Undo `whiten`, which turns standard normal noise into draws from the Gaussians."""
        return self.mean + whitened @ self.factor.mT

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the Gaussians' normalised log densities (..., n)."""
        log_volume = np.log(np.diagonal(self.factor, axis1=-2, axis2=-1) * math.sqrt(2 * math.pi)).sum(-1)
        return -np.square(self.whiten(points)).sum(-1) / 2 - log_volume[..., None]
