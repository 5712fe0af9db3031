"""The few linear combinations of the data that the parameters move, and the parameters that fit them best.

The data are described as y = m(θ) + noise, with m a Legendre series and the noise's covariance C the same everywhere.
If that is so, the components of C^(−½) y along the principal directions of C^(−½) m(θ) keep all the information. Unlike
the score at one fiducial point (MOPED), they do so over the whole prior.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from reion.inference.estimators.coordinates import Coordinates
from reion.inference.estimators.reduction.polynomials import basis, least_squares, significant_terms

MAX_DIRECTIONS = 128
MIN_NOISE = 1e-5  # of a column's spread; float32 networks resolve no less
MIN_VARIANCE = 1e-4  # of a combination of columns, against their own noise
STARTING_POINTS = 4096
NEWTON_STEPS = 8
DIFFERENCE_STEP = 1e-6
PRIOR_PRECISION = 4.0  # keeps a parameter that the data leave free near the prior
OBSERVATIONS_AT_ONCE = 512


class BestFit(NamedTuple):
    """The Laplace approximation of N posteriors in the prior's unit cube, without the cube's edges."""

    centre: np.ndarray  # (N, d)
    covariance: np.ndarray  # (N, d, d)
    chi_squared: np.ndarray  # (N,)


class Projection(NamedTuple):
    """A linear map from p values to K components, with the series that predicts the components from θ."""

    terms: np.ndarray  # (M, d)
    mean: np.ndarray  # (p,)
    matrix: np.ndarray  # (p, K), to components whose noise is standard
    series: np.ndarray  # (M, K), the coefficients of those components' mean

    def __call__(self, data: np.ndarray) -> np.ndarray:
        return (data - self.mean) @ self.matrix

    def expected(self, unit: np.ndarray) -> np.ndarray:
        """Predict the mean components (N, K) at points (N, d) of the cube."""
        return basis(unit, self.terms) @ self.series

    def best_fit(self, components: np.ndarray, coordinates: Coordinates) -> BestFit:
        """Minimise χ² for the components (N, K) of N observations, from the nearest of many draws from the prior."""
        starts = coordinates.from_unit(np.random.default_rng(0).random((STARTING_POINTS, self.terms.shape[1])))
        expected = self.expected(starts)
        half_sizes = np.square(expected).sum(1) / 2
        blocks = np.array_split(components, -(-len(components) // OBSERVATIONS_AT_ONCE))
        fits = [self._descend(block, starts[(half_sizes - block @ expected.T).argmin(1)]) for block in blocks]
        return BestFit(*map(np.concatenate, zip(*fits)))

    def _descend(self, components: np.ndarray, unit: np.ndarray) -> BestFit:
        """Take Gauss-Newton steps inside the cube. One that does not help is cut to a quarter and tried again."""
        axes, expected = np.eye(unit.shape[1]), self.expected(unit)
        step, covariance = np.empty_like(unit), np.empty((*unit.shape, len(axes)))
        share, moved = np.ones((len(unit), 1)), np.arange(len(unit))

        def cost(indices: np.ndarray, point: np.ndarray, mean: np.ndarray) -> np.ndarray:
            return np.square(components[indices] - mean).sum(1) + PRIOR_PRECISION * np.square(point - 0.5).sum(1)

        def linearise(indices: np.ndarray) -> None:
            shifted = np.stack([self.expected(unit[indices] + DIFFERENCE_STEP * axis) for axis in axes], 1)
            slopes = (shifted - expected[indices, None]) / DIFFERENCE_STEP
            covariance[indices] = np.linalg.inv(slopes @ slopes.mT + PRIOR_PRECISION * axes)
            pull = np.einsum("ndk,nk->nd", slopes, (components - expected)[indices]) + PRIOR_PRECISION * (
                0.5 - unit[indices]
            )
            step[indices] = np.einsum("nde,ne->nd", covariance[indices], pull)
            drop[indices] = (step[indices] * pull).sum(1)

        drop = np.empty(len(unit))  # in χ², if the next step went as the slopes say
        linearise(moved)
        for _ in range(NEWTON_STEPS):
            indices = np.flatnonzero(drop > 0.1)
            trial = (unit[indices] + share[indices] * step[indices]).clip(0, 1)
            mean = self.expected(trial)
            better = cost(indices, trial, mean) < cost(indices, unit[indices], expected[indices])
            moved = indices[better]
            unit[moved], expected[moved] = trial[better], mean[better]
            share[moved], share[indices[~better]] = 1, share[indices[~better]] / 4
            linearise(moved)
        # The last step may leave the cube: a posterior that the prior cuts off has its centre outside.
        return BestFit(unit + share * step, covariance, np.square(components - expected).sum(1))


class Fold(NamedTuple):
    """Some simulations, and a projection that was fitted without them."""

    indices: np.ndarray
    projection: Projection


def fit_projection(
    unit: np.ndarray, data: np.ndarray, folds: list[np.ndarray], max_terms: int, uniform: bool
) -> tuple[Projection, list[Fold]]:
    """Fit a projection to all simulations, points (N, d) and data (N, p), and again without each fold of them.

    A simulation looks less noisy under a projection that it has helped to fit. So a network has to learn from the
    folds, or it would be overconfident. They also give the noise along each eigenvector of the sample covariance, whose
    own eigenvalues are too far apart (Abadir, Distaso & Žikeš 2014).
    """
    terms = significant_terms(unit, data, max_terms, uniform)
    design, floor = basis(unit, terms), MIN_NOISE * data.std(0) + (np.ptp(data, axis=0) == 0)
    fits, variances = [], np.zeros(data.shape[1])
    for left_out in [np.empty(0, int), *folds]:
        kept = np.delete(np.arange(len(data)), left_out)
        series = least_squares(design[kept], data[kept])
        residuals = data - design @ series
        noise = np.maximum(residuals[kept].std(0), floor)
        residuals /= noise
        seen = residuals[kept]
        axes = np.linalg.eigh(seen.T @ seen)[1]
        variances += np.square(residuals[left_out] @ axes).sum(0) / len(data)
        fits.append((series, axes / noise[:, None]))
    scales = isotonic_regression(variances).x.clip(min=MIN_VARIANCE) ** -0.5

    # Only at uniform points are the terms orthonormal, with mean 0. Otherwise these stand in for them.
    centre = design.mean(0)
    to_orthonormal = None if uniform else np.linalg.qr(design[:, 1:] - centre[1:], "r") / len(design) ** 0.5
    projections: list[Projection] = []
    for series, axes in fits:
        variation = series[1:] if to_orthonormal is None else to_orthonormal @ series[1:]
        _, strengths, directions = np.linalg.svd(variation @ axes * scales, full_matrices=False)
        # The errors of the coefficients alone give singular values of up to this size.
        chance = ((len(terms) - 1) ** 0.5 + data.shape[1] ** 0.5) / len(data) ** 0.5
        count = len(projections[0].series.T) if projections else max(unit.shape[1], (strengths > 1.2 * chance).sum())
        matrix = axes * scales @ directions[: min(count, MAX_DIRECTIONS)].T
        mean = series[0] if uniform else centre @ series
        projections.append(Projection(terms, mean, matrix, np.vstack([series[0] - mean, series[1:]]) @ matrix))
    return projections[0], [Fold(indices, projection) for indices, projection in zip(folds, projections[1:])]


def aligned(fold: Projection, whole: Projection, data: np.ndarray, unit: np.ndarray | None = None) -> np.ndarray:
    """Return the components of data under a fold's projection, in the axes and from the origin of the whole one.

    The two are matched over the whole cube, or at the points `unit` (N, d) of a prior that is not uniform.
    """
    means = (fold.series, whole.series) if unit is None else (fold.expected(unit), whole.expected(unit))
    return fold(data) @ np.linalg.lstsq(*means)[0]
