"""A likelihood of simulated values, together with the Gaussian errors with which emulators predict those values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.inference.prior import Prior
from reion.inference.rounds.error_covariance import estimate_error_factor

MAX_VALUE_COUNT = 2000  # their covariance and the likelihood's Hessian are dense matrices
PROBE_COUNT = 16
POSITIVE_MARGIN = 1e-3  # of the smallest simulated value: the lower bound of a value that is never negative


class EmulatorTest(NamedTuple):
    """What the simulations say about n emulated values."""

    theta: np.ndarray  # (N, d) the parameters of simulations that the emulators had not seen
    predictions: np.ndarray  # (N, n)
    residuals: np.ndarray  # (N, n) simulated minus predicted
    extremes: np.ndarray  # (2, n) the smallest and largest values of all simulations

    @classmethod
    def concatenate(cls, tests: list[EmulatorTest]) -> EmulatorTest:
        """Join the values of several terms, which were tested on the same simulations."""
        _, *value_fields = zip(*tests)
        return cls(tests[0].theta, *map(np.hstack, value_fields))


@dataclass(frozen=True)
class ErrorModel:
    """ln L of points (M, n + d), which hold the values and then the parameters, and the errors of those points.

    The true point is the predicted one plus `factor` @ ε in its `columns`, with ε ~ N(0, 1).

    Attributes:
        columns: the indices (k,) of the values on which ln L depends, and of all parameters.
        factor: (k, r), with rows of zeros for the parameters.
        bounds: (2, n + d). Points are clipped to them, so that no fraction leaves [0, 1] and no power turns negative.
    """

    function: Callable[[np.ndarray], np.ndarray]
    columns: np.ndarray
    factor: np.ndarray
    bounds: np.ndarray

    @classmethod
    def fit(cls, function: Callable[[np.ndarray], np.ndarray], test: EmulatorTest, prior: Prior) -> ErrorModel:
        """Estimate the errors of those values on which `function` depends."""
        smallest, largest = test.extremes
        lower = np.where(smallest >= 0, POSITIVE_MARGIN * smallest, -np.inf)
        upper = np.where((smallest >= 0) & (largest <= 1), 1, np.inf)
        bounds = np.hstack([[lower, upper], [prior.low, prior.high]])

        probes = np.hstack([test.predictions + test.residuals, test.theta])[:PROBE_COUNT]
        value_columns = _find_used_columns(function, probes, test.extremes)
        if len(value_columns) > MAX_VALUE_COUNT:
            raise BadInput(
                f"the likelihoods depend on {len(value_columns):,} simulated values; allowed: up to {MAX_VALUE_COUNT:,}"
            )
        columns = np.concatenate([value_columns, len(smallest) + np.arange(len(prior))])
        noisy_rows = np.flatnonzero(np.square(test.residuals[:, value_columns]).sum(0) > 0)
        if not len(noisy_rows):
            return cls(function, columns, np.zeros((len(columns), 0)), bounds)
        noisy_columns = value_columns[noisy_rows]
        noisy_factor = estimate_error_factor(
            test.residuals[:, noisy_columns], test.predictions[:, noisy_columns], len(prior)
        )
        factor = np.zeros((len(columns), noisy_factor.shape[1]))
        factor[noisy_rows] = noisy_factor
        return cls(function, columns, factor, bounds)

    @property
    def rank(self) -> int:
        return self.factor.shape[1]

    def add_offsets(self, points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return points (..., n + d) plus offsets (..., k) in `columns`, within `bounds`. The two broadcast."""
        if len(self.columns) == points.shape[-1]:
            shifted = points + offsets
        else:
            batch_shape = np.broadcast_shapes(points.shape[:-1], offsets.shape[:-1])
            shifted = np.broadcast_to(points, (*batch_shape, points.shape[-1])).copy()
            shifted[..., self.columns] += offsets
        return shifted.clip(*self.bounds, out=shifted)

    def evaluate(self, points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return ln L (...) at the points that `add_offsets` gives."""
        shifted = self.add_offsets(points, offsets)
        return self.function(shifted.reshape(-1, shifted.shape[-1])).reshape(shifted.shape[:-1])

    @np.errstate(invalid="ignore")  # the caller checks for differences of −∞
    def differentiate(self, point: np.ndarray, offset: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient (k,) and the Hessian (k, k) of ln L at `point` plus `offset`, by central differences."""
        shifts = np.diag(steps)
        centre = self.evaluate(point, offset[None])
        forward, backward = self.evaluate(point, offset + shifts), self.evaluate(point, offset - shifts)
        second_differences = forward + backward - 2 * centre
        hessian = np.diag(second_differences)
        for row in range(1, len(steps)):
            diagonal_shifts = shifts[row] + shifts[:row]
            diagonal_sum = self.evaluate(point, offset + diagonal_shifts) + self.evaluate(
                point, offset - diagonal_shifts
            )
            mixed = diagonal_sum - 2 * centre - second_differences[row] - second_differences[:row]
            hessian[row, :row] = hessian[:row, row] = mixed / 2
        return (forward - backward) / (2 * steps), hessian / np.outer(steps, steps)


def _find_used_columns(
    function: Callable[[np.ndarray], np.ndarray], probes: np.ndarray, extremes: np.ndarray
) -> np.ndarray:
    """Return the indices of the values that change ln L at any probe when they are set to their extremes."""
    probes = np.tile(probes, (2, 1))
    baseline, used_columns = function(probes), []
    for column, column_extremes in enumerate(extremes.T):
        modified = probes.copy()
        modified[:, column] = np.repeat(column_extremes, len(probes) // 2)
        # An impossible probe hides every dependence.
        if (function(modified) != baseline).any() or not np.isfinite(baseline).any():
            used_columns.append(column)
    return np.array(used_columns, int)
