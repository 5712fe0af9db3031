"""The part of the prior in which a learned estimator's next round is simulated (Deistler et al. 2022).

The simulations follow the prior within the region, so every estimator learns the right posterior there, with no
correction. Each round's region lies within the one before, and so all earlier simulations inside it still count.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import gammaln, logsumexp, softmax

from hpc.errors import JobError
from reion.inference.mixtures import Mixture
from reion.inference.samplers.base import IMPOSSIBLE, LogDensity

DRAWS = 10_000  # of the posterior, around which a region is drawn
STRAY_SHARE = 3e-4  # of those; a flow scatters a few over the whole prior
MARGIN = 1.2  # by which each ellipsoid is then enlarged
ELLIPSOID_COUNTS, DRAWS_FOR_SHAPES = [1, 2, 4, 8, 16, 32], 5000
TRIES_AT_ONCE, MAX_TRIES = 100_000, 10**8
OVERSAMPLING = 5  # of a posterior near the edge, most draws may fall outside


class Ellipsoids(NamedTuple):
    """A union of K ellipsoids, each the image centre + factor @ ball of the unit ball."""

    centres: np.ndarray  # (K, d)
    factors: np.ndarray  # (K, d, d)

    @classmethod
    def around(cls, draws: np.ndarray, rng: np.random.Generator) -> Ellipsoids:
        """Enclose draws (n, d) with a margin, by cutting the components of a Gaussian mixture at one density."""
        mixture = Mixture.fit(draws[:DRAWS_FOR_SHAPES], ELLIPSOID_COUNTS, rng)
        heights = mixture.log_heights
        level = np.quantile((heights[:, None] - mixture.radii(draws) ** 2 / 2).max(0), STRAY_SHARE)
        kept = heights > level
        reach = MARGIN * np.sqrt(2 * (heights[kept] - level))
        return cls(mixture.centres[kept], reach[:, None, None] * mixture.factors[kept])

    def radii(self, points: np.ndarray) -> np.ndarray:
        """Return how far out (K, M) some points (M, d) lie; 1 is on an ellipsoid's surface."""
        return self._by_volume().radii(points)

    def _by_volume(self) -> Mixture:
        return Mixture(softmax(self.log_volumes()), self.centres, self.factors)

    def log_volumes(self) -> np.ndarray:
        d = self.centres.shape[1]
        return np.linalg.slogdet(self.factors)[1] + d / 2 * np.log(np.pi) - gammaln(d / 2 + 1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw up to `count` uniform points of the union."""
        d = self.centres.shape[1]
        ball = rng.standard_normal((count, d))
        ball *= rng.random((count, 1)) ** (1 / d) / np.linalg.norm(ball, axis=1, keepdims=True)
        points = self._by_volume().place(ball, rng)
        return points[rng.random(count) * (self.radii(points) <= 1).sum(0) < 1]


@dataclasses.dataclass(frozen=True)
class Region:
    """The points of the unit cube that lie in each of some unions of ellipsoids.

    >>> rng = np.random.default_rng(0)
    >>> region = Region(2).narrowed(Ellipsoids.around(rng.normal(0.5, 0.01, (DRAWS, 2)), rng))
    >>> region.contains(np.array([[0.53, 0.5], [0.6, 0.5]])).tolist()
    [True, False]
    """

    dimensions: int
    unions: tuple[Ellipsoids, ...] = ()

    def narrowed(self, union: Ellipsoids) -> Region:
        return Region(self.dimensions, (*self.unions, union))

    def contains(self, unit: np.ndarray, radius: float = 1.0) -> np.ndarray:
        """Say which points (M, d) lie inside; with a `radius` below 1, inside ellipsoids that are so much smaller."""
        inside = np.asarray(((unit >= 0) & (unit <= 1)).all(1))
        for union in self.unions:
            inside &= union.radii(unit).min(0) <= radius
        return inside

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners (d,) of a box around the region."""
        low, high = np.zeros(self.dimensions), np.ones(self.dimensions)
        for centres, factors in self.unions:
            reach = np.linalg.norm(factors, axis=-1)
            low, high = np.maximum(low, (centres - reach).min(0)), np.minimum(high, (centres + reach).max(0))
        return low, high

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw uniform points (count, d), by rejection from the box or the smallest union, whichever is smaller."""
        (low, high), found = self.bounds(), list[np.ndarray]()
        smallest = min(self.unions, key=lambda union: logsumexp(union.log_volumes()), default=None)
        if smallest and logsumexp(smallest.log_volumes()) > np.log(high - low).sum():
            smallest = None
        for _ in range(MAX_TRIES // TRIES_AT_ONCE):
            tried = smallest.draw(TRIES_AT_ONCE, rng) if smallest else rng.uniform(low, high, (TRIES_AT_ONCE, len(low)))
            found.append(tried[self.contains(tried)])
            if sum(map(len, found)) >= count:
                return np.concatenate(found)[:count]
        raise JobError("the posterior's region is too thin to draw from; fix or marginalise some of the parameters")

    def to_box(self, unit: np.ndarray) -> np.ndarray:
        """Return points in coordinates that run from 0 to 1 across `bounds`, in which an estimator is fitted."""
        low, high = self.bounds()
        return (unit - low) / (high - low)

    def from_box(self, points: np.ndarray) -> np.ndarray:
        low, high = self.bounds()
        return low + points * (high - low)

    def restricted(self, density: LogDensity) -> LogDensity:
        """Cut off a density in the box's coordinates at the region's edge, beyond which it has had no simulations."""

        def is_outside(points: np.ndarray) -> np.ndarray:
            return ~self.contains(self.from_box(points.reshape(-1, self.dimensions))).reshape(points.shape[:-1])

        def function(points: torch.Tensor, which: torch.Tensor) -> torch.Tensor:
            values = density.function(points, which)
            outside = torch.tensor(is_outside(points.detach().cpu().numpy()), device=values.device)
            return values.masked_fill(outside, IMPOSSIBLE)

        def draw(observations: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
            assert density.draw is not None
            points, log_integral = density.draw(observations, OVERSAMPLING * count, rng)
            points[outside := is_outside(points)] = np.nan
            inside_first = np.argsort(outside, axis=1, kind="stable")[:, :count, None]
            share_inside = (1 - outside.mean(1)).clip(min=1 / outside.shape[1])
            return np.take_along_axis(points, inside_first, 1), log_integral + np.log(share_inside)

        return dataclasses.replace(density, function=function, draw=draw if density.draw else None, is_cut_off=True)
