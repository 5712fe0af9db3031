"""The reionization history x_HI(z) that parameters imply, by kernel ridge regression on the simulations.

A slice's neutral fraction scatters widely, but a whole box's hardly does. So the regression is on the means of
groups of slices, each a box or about 100 Mpc long, and a quadratic spline through those gives any redshift.

A lightcone's own history differs from the regression, by the regression's error and by cosmic variance. So each draw of
the parameters also gets the residual of a simulation near it, which the regression that it is measured from had not
seen.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from reion.inference.calibration.checks import INTERVALS, TOLERATED_MISS

REDSHIFTS = 33
MAX_CENTRES, MAX_SIMULATIONS = 300, 5000
LENGTHS = (0.08, 0.12, 0.2, 0.35, 0.6, 1.0, 2.0)  # of the kernel, in the prior's unit cube
RIDGES = (1e-6, 1e-3, 0.1)
FOLDS = 5
NEIGHBOURS, TIMING_WEIGHT = 48, 8.0
WIDENINGS = 1.1 ** np.arange(40)
MIN_MIDPOINTS = 10
UNDER_WAY, MIN_UNDER_WAY = (0.1, 0.9), 5  # the range of x_HI in which its errors are averaged, and over how many


class History(NamedTuple):
    """A fitted regression of x_HI at K redshifts on the parameters, with the residuals of its simulations."""

    redshifts: np.ndarray  # (K,)
    centres: np.ndarray  # (m, d)
    weights: np.ndarray  # (m + 1, K)
    length: np.ndarray  # ()
    scatter: np.ndarray  # (): the rms miss of a held-out group of slices, its cosmic variance included
    points: np.ndarray  # (n, d), of simulations
    residuals: np.ndarray  # (n, K), of their own histories

    @classmethod
    def fit(
        cls, unit: np.ndarray, x_hi: np.ndarray, groups: np.ndarray, redshifts: np.ndarray, slice_groups: int
    ) -> History:
        """Fit to simulations' points (N, d) of the unit cube and their slices' neutral fractions (N, slices)."""
        unit, own = unit[:MAX_SIMULATIONS], own_histories(x_hi[:MAX_SIMULATIONS], redshifts, slice_groups)
        fold = np.unique(groups[:MAX_SIMULATIONS], return_inverse=True)[1] % FOLDS
        centres = unit[:MAX_CENTRES]

        def residuals(length: float, ridge: float) -> np.ndarray:
            kernels, misses = _kernels(unit, centres, length), own.copy()
            for left_out in (fold == number for number in range(FOLDS)):
                misses[left_out] -= (kernels[left_out] @ _solve(kernels[~left_out], own[~left_out], ridge)).clip(0, 1)
            return misses

        scatter, length, ridge = min((_rms(residuals(a, b)), a, b) for a in LENGTHS for b in RIDGES)
        weights = _solve(_kernels(unit, centres, length), own, ridge)
        wanted, misses = np.linspace(redshifts[0], redshifts[-1], REDSHIFTS), residuals(length, ridge)
        return cls(wanted, centres, weights, np.array(length), np.array(scatter), unit, misses.astype(np.float32))

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> History:
        """A model that stores only its `scatter` gets Gaussian residuals of that size."""
        normal = np.random.default_rng(0).standard_normal((len(arrays["centres"]), 1))
        residuals = arrays["scatter"] * normal * np.ones(len(arrays["redshifts"]))
        return cls(**{"points": arrays["centres"], "residuals": residuals} | arrays)

    def __call__(self, unit: np.ndarray) -> np.ndarray:
        """Return the regression's x_HI at `redshifts`, (n, K), for points (n, d)."""
        return (_kernels(unit, self.centres, float(self.length)) @ self.weights).clip(0, 1)

    def _parts(self, unit: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The regression and a residual, both (..., K), for points (..., d)."""
        points, count = unit.reshape(-1, unit.shape[-1]), min(NEIGHBOURS, len(self.points))
        regression = self(points)
        nearest = KDTree(_places(self.points, self(self.points))).query(_places(points, regression), count)[1]
        picks = nearest[np.arange(len(points)), rng.integers(count, size=len(points))]
        return regression.reshape(*unit.shape[:-1], -1), self.residuals[picks].reshape(*unit.shape[:-1], -1)

    def draw(self, unit: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a history (..., K) that a lightcone might have, for each of some points (..., d)."""
        return np.add(*self._parts(unit, rng)).clip(0, 1)

    def midpoints(self, x_hi: np.ndarray) -> np.ndarray:
        """Find where histories (..., K) first pass 1/2; −∞ or ∞ if that is below or above the lightcone."""
        neutral = x_hi >= 0.5
        after = neutral.argmax(-1).clip(min=1)
        low, high = (np.take_along_axis(x_hi, index[..., None], -1)[..., 0] for index in (after - 1, after))
        step = self.redshifts[1] - self.redshifts[0]
        between = self.redshifts[after] - step * (high - 0.5) / np.maximum(high - low, 1e-12)
        return np.where(neutral[..., 0], -np.inf, np.where(neutral.any(-1), between, np.inf))

    def coverage(self, draws: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
        """Count how often the intervals of histories (N, n, K), and of their midpoints, hold the true ones (N, K).

        Midpoints count where their median lies inside the lightcone. `x_hi_sigma` is the mean of half the 68% interval.
        """
        midpoints, true_midpoints = self.midpoints(draws), self.midpoints(truth)
        seen = np.isfinite(np.quantile(midpoints, 0.5, axis=1, method="nearest"))
        of_x_hi, covers = _coverage(draws, truth)
        result = {"redshifts": self.redshifts.tolist(), "rows": len(truth), "x_hi": of_x_hi, "midpoint": None}
        if seen.sum() >= MIN_MIDPOINTS:
            result["midpoint"], covers_midpoints = _coverage(midpoints[seen], true_midpoints[seen])
            covers &= covers_midpoints
        low, high = np.quantile(draws, [0.16, 0.84], axis=1)
        under_way = (UNDER_WAY[0] < truth) & (truth < UNDER_WAY[1])
        result["x_hi_sigma"] = [
            float(width[own].mean() / 2) if own.sum() >= MIN_UNDER_WAY else None
            for width, own in zip((high - low).T, under_way.T)
        ]
        return result | {"midpoint_rows": int(seen.sum()), "covers": covers}

    def widened(self, unit: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> History:
        """Scale up the residuals until posteriors' draws (N, n, d) just cover the true histories (N, K)."""
        regression, residuals = self._parts(unit, rng)
        for factor in WIDENINGS:
            if self.coverage((regression + factor * residuals).clip(0, 1), truth)["covers"]:
                break
        return self._replace(residuals=(factor * self.residuals).astype(np.float32))


def own_histories(x_hi: np.ndarray, redshifts: np.ndarray, slice_groups: int) -> np.ndarray:
    """Return lightcones' smooth histories (N, K), from the neutral fractions (N, slices) at the slices' redshifts."""
    slice_groups = max(2, slice_groups)
    means, knots = (
        np.stack([part.mean(-1) for part in np.array_split(values, slice_groups, -1)], -1)
        for values in (x_hi.astype(float), redshifts)
    )
    spline = make_interp_spline(knots, means, min(2, slice_groups - 1), axis=1)
    return spline(np.linspace(redshifts[0], redshifts[-1], REDSHIFTS)).clip(0, 1)


def _places(unit: np.ndarray, histories: np.ndarray) -> np.ndarray:
    """Coordinates in which neighbours are alike above all in their timing, which sets where a history scatters."""
    return np.column_stack([unit, TIMING_WEIGHT * histories.mean(1)])


def _coverage(draws: np.ndarray, truth: np.ndarray) -> tuple[dict[str, Any], bool]:
    """Return how often the intervals of draws (N, n, ...) hold the truth, and whether that is often enough."""
    ordered, shares, covers = np.sort(draws, 1), {}, True
    for label, level in INTERVALS.items():
        outside = round((1 - level) / 2 * (draws.shape[1] + 1)) - 1
        share = ((ordered[:, outside] <= truth) & (truth <= ordered[:, -1 - outside])).mean(0)
        chance = (level * (1 - level) / len(truth)) ** 0.5
        shares[label] = share.tolist()
        covers &= bool(level - share.mean() <= max(TOLERATED_MISS, 2 * chance))
        covers &= bool(level - share.min() <= max(TOLERATED_MISS, 3 * chance))
    return shares, covers


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _kernels(unit: np.ndarray, centres: np.ndarray, length: float) -> np.ndarray:
    bumps = np.exp(cdist(unit, centres, "sqeuclidean") / (-2 * length**2))
    return np.column_stack([bumps, np.ones(len(unit))])


def _solve(kernels: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray:
    return np.linalg.solve(kernels.T @ kernels + ridge * np.eye(kernels.shape[1]), kernels.T @ targets)
