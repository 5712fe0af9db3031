"""A correction that turns a posterior with the wrong coverage into another normalised density on the prior's unit cube.

The raw density q is first raised to a power, which widens or narrows every mode where it stands. Then each draw u is
moved. With z = Φ⁻¹(u), and m and L Lᵀ the mean and covariance of z in that posterior,

    z′ = m + L (A L⁻¹ (z − m) + b).

So b removes a bias and A corrects the widths, both in units of each posterior's own spread. The move is one to one on
the cube, and its Jacobian gives the new density exactly.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from reion.inference.samplers.base import Draws
from reion.inference.whitening import Whitening

EDGE = 1e-9  # keeps Φ⁻¹ finite on the faces of the cube
OUTLIERS = 0.01  # the share of the simulations that the robust fit leaves out
POWER_RANGE = (0.01, 100.0)


def _normal(unit: np.ndarray) -> np.ndarray:
    return ndtri(np.clip(unit.astype(float), EDGE, 1 - EDGE))


class Frames(NamedTuple):
    """The centre and the spread in z of each of B posteriors, which are the origin and the units of its move."""

    mean: np.ndarray  # m, (B, 1, d)
    factor: np.ndarray  # L, (B, d, d)

    @classmethod
    def of(cls, unit: np.ndarray) -> Frames:
        """Measure the frames from posterior draws (B, n, d)."""
        return cls(*Whitening.fit(_normal(unit), ridge=1e-16))

    def whiten(self, unit: np.ndarray) -> np.ndarray:
        """Express points (B, n, d) of the cube as L⁻¹ (z − m), in which each posterior has unit covariance."""
        return Whitening(*self).whiten(_normal(unit))

    def colour(self, whitened: np.ndarray) -> np.ndarray:
        """Turn whitened points (B, n, d) back into points of the cube."""
        return ndtr(Whitening(*self).colour(whitened))


class Correction(NamedTuple):
    """The power and the move that are applied to every posterior of a model. The default changes nothing."""

    power: float = 1.0
    shift: list[float] | None = None  # b, (d,)
    scale: list[list[float]] | None = None  # A, (d, d)

    @property
    def changes(self) -> bool:
        """Whether the corrected posterior differs from the raw one."""
        return self != Correction()

    def widened(self, factor: float, dimensions: int) -> Correction:
        """Return this correction with every posterior made `factor` times as wide, about its centre."""
        scale = factor * np.array(self.scale or np.eye(dimensions))
        return Correction(self.power, self.shift or [0.0] * dimensions, scale.tolist())

    def move(self, unit: np.ndarray, frames: Frames) -> np.ndarray:
        """Turn draws (B, n, d) of the tempered posteriors into draws of the corrected ones."""
        if self.scale is None:
            return unit
        return frames.colour(frames.whiten(unit) @ np.array(self.scale).T + self.shift)

    def move_back(self, unit: np.ndarray, frames: Frames) -> np.ndarray:
        """Find the points (B, n, d) that `move` takes to these."""
        if self.scale is None:
            return unit
        matrix, offset = self.backward_map(frames)
        return ndtr(_normal(unit) @ matrix.mT + offset[:, None])

    def backward_map(self, frames: Frames) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrices M (B, d, d) and offsets c (B, d) that undo a move: z = M z′ + c."""
        unscaled = frames.factor @ np.linalg.inv(np.array(self.scale))
        matrix = unscaled @ np.linalg.inv(frames.factor)
        return matrix, (frames.mean - frames.mean @ matrix.mT)[:, 0] - unscaled @ np.array(self.shift)

    def log_jacobian(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return the term (B, n) that turns the log density at `before` into the corrected one at `after`."""
        if self.scale is None:
            return np.zeros(before.shape[:-1])
        stretch = np.linalg.slogdet(self.scale)[1]
        return (np.square(_normal(after)) - np.square(_normal(before))).sum(-1) / 2 - stretch


def fitted_moves(power: float, draws: Draws, truth: np.ndarray) -> list[Correction]:
    """Fit two corrections under which the whitened true parameters (B, d) look like the whitened draws.

    The first matches their mean and covariance. The second ignores the farthest truths, keeps only as much of the mean
    and the shape as exceeds chance, and matches the median distance. `draws` are from the posteriors at this `power`.
    """
    frames = Frames.of(draws.unit)
    residuals = frames.whiten(truth[:, None])[:, 0]
    plain = Correction(power, residuals.mean(0).tolist(), _factor(np.atleast_2d(np.cov(residuals.T))).tolist())

    distance = np.linalg.norm(residuals - np.median(residuals, 0), axis=1)
    kept = residuals[distance <= np.quantile(distance, 1 - OUTLIERS)]
    shift, scale = _mean_beyond_chance(kept), _shape_beyond_chance(kept)
    radius = np.linalg.norm((residuals - shift) @ np.linalg.inv(scale).T, axis=1)
    scale *= np.median(radius) / np.median(np.linalg.norm(frames.whiten(draws.unit), axis=2))
    return [plain, Correction(power, shift.tolist(), scale.tolist())]


def _factor(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(covariance + 1e-12 * np.eye(len(covariance)))


def _mean_beyond_chance(samples: np.ndarray) -> np.ndarray:
    """Return the mean of samples (B, k), shrunk towards zero by the share of its square that is noise (James-Stein).

    A move has d (d + 3) / 2 numbers. With many parameters, their noise would otherwise be a miscalibration of its own.
    """
    mean = samples.mean(0)
    square, noise = np.square(mean).sum(), samples.var(0).sum() / len(samples)
    return mean * (1 - noise / square if square > noise else 0)


def _shape_beyond_chance(residuals: np.ndarray) -> np.ndarray:
    """Return a factor (d, d) of the covariance of residuals (B, d), shrunk towards a sphere, at an arbitrary scale."""
    spread = residuals.std(0) + 1e-6
    standard = (residuals - residuals.mean(0)) / spread
    pairs = np.tril_indices(len(spread), -1)
    correlation = np.eye(len(spread))
    correlation[pairs] = correlation.T[pairs] = _mean_beyond_chance(standard[:, pairs[0]] * standard[:, pairs[1]])
    log_spreads = np.log(spread) + (np.square(standard) - 1) / 2  # each simulation's term, to first order
    relative = _mean_beyond_chance(log_spreads - log_spreads.mean(1, keepdims=True))
    return np.exp(relative)[:, None] * _factor(correlation)


def fitted_power(draws: Draws, at_truth: np.ndarray) -> float:
    """Fit the power under which the truth lies as far below the peak of the density as a draw does, in the median.

    That is exact for Gaussian modes. `at_truth` (B,) is the unnormalised log density at the true parameters.
    """
    peak = draws.log_density.max(1)
    of_draws, of_truth = np.median(peak[:, None] - draws.log_density), np.median(peak - at_truth)
    return float(f"{np.clip(of_draws / max(of_truth, 1e-9), *POWER_RANGE):.3g}")
