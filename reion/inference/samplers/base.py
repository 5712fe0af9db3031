"""The base class of all samplers, from which a plug-in derives too, and what a sampler takes and gives.

Samplers work in the unit cube of the prior's quantiles. The prior is uniform there, so they need not know it.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from scipy.special import logsumexp, softmax
from torch import Tensor

from hpc.settings import Settings

IMPOSSIBLE = -1e30  # stands for −∞, so that differences stay finite
SKETCH_POINTS = 4096


@dataclass(frozen=True)
class LogDensity:
    """The unnormalised log posteriors of a batch of observations, on the unit cube.

    Call it with numpy arrays. A sampler that needs gradients uses `function` itself.

    Attributes:
        function: takes tensors of points (M, d) and of the observation that each belongs to (M,), and gives (M,).
        count: the number of observations, B.
        dimensions: the number of parameters, d.
        points_at_once: the most points that are passed to `function` in one call.
        draw: if the density can be sampled directly, `draw(observations, n, rng)` gives independent draws (B, n, d),
            with NaN for those that have to be left out, and the log of each density's integral (B,).
        is_cut_off: the density drops to nothing at an edge inside the cube.
        untempered, power: if the density is another one raised to a power, that one and the power.
        only_points_wanted: the caller will not read `Draws.log_density`, so a sampler may leave it NaN.

    >>> peaks = torch.tensor([0.25, 0.75])
    >>> density = LogDensity(lambda unit, which: -(unit[:, 0] - peaks[which]).abs(), count=2, dimensions=1)
    >>> density(np.array([[0.5], [1.0]]), which=1).tolist()
    [-0.25, -0.25]
    """

    function: Callable[[Tensor, Tensor], Tensor]
    count: int
    dimensions: int
    points_at_once: int = 2**12
    draw: Callable[[np.ndarray, int, np.random.Generator], tuple[np.ndarray, np.ndarray]] | None = None
    is_cut_off: bool = False
    untempered: LogDensity | None = None
    power: float = 1.0
    only_points_wanted: bool = False

    @torch.inference_mode()
    def __call__(self, unit: np.ndarray, which: np.ndarray | int) -> np.ndarray:
        """Evaluate at points (..., d), for observations `which` that broadcast to (...). NaN gives IMPOSSIBLE."""
        shape = unit.shape[:-1]
        if not unit.size:
            return np.empty(shape)
        points = torch.tensor(unit.reshape(-1, self.dimensions)).split(self.points_at_once)
        owners = torch.tensor(np.broadcast_to(which, shape).ravel()).split(self.points_at_once)
        values = torch.cat([self.function(*piece) for piece in zip(points, owners)]).double()
        return values.nan_to_num_(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE).cpu().numpy().reshape(shape)

    def of_all(self, unit: np.ndarray) -> np.ndarray:
        """Evaluate each observation's density at its own points (B, n, d), giving (B, n)."""
        return self(unit, np.arange(self.count)[:, None])

    def select(self, observations: np.ndarray) -> LogDensity:
        """Return the densities of the observations with these indices."""
        chosen, draw = torch.tensor(observations), self.draw
        return replace(
            self,
            function=lambda unit, which: self.function(unit, chosen[which]),
            count=len(chosen),
            draw=None if draw is None else lambda which, count, rng: draw(observations[which], count, rng),
            untempered=self.untempered.select(observations) if self.untempered else None,
        )

    def tempered(self, power: float) -> LogDensity:
        """Raise the densities to a power; one below 1 widens them."""
        if power == 1:
            return self
        return replace(
            self,
            function=lambda unit, which: power * self.function(unit, which),
            draw=None,
            untempered=self,
            power=power,
        )


class Draws(NamedTuple):
    """What a sampler gives: n equally weighted draws from each of B posteriors, and how far they can be trusted.

    Attributes:
        unit: (B, n, d) points of the unit cube.
        log_density: (B, n) the unnormalised log density at each draw.
        log_norm: (B,) the log of the density's integral over the cube.
        converged: (B,) whether the sampler met its own criteria.
        r_hat: (B,) the largest R̂ of any parameter; 1 for independent draws.
        effective_size: (B,) the smallest effective sample size of any parameter, before thinning.
    """

    unit: np.ndarray
    log_density: np.ndarray
    log_norm: np.ndarray
    converged: np.ndarray
    r_hat: np.ndarray
    effective_size: np.ndarray

    @classmethod
    def joined(cls, parts: list[Draws]) -> Draws:
        """Put the draws of several batches of observations one after another."""
        return cls(*(np.concatenate(fields) for fields in zip(*parts)))

    def with_unconverged_redone(self, sampler: Sampler, density: LogDensity, rng: np.random.Generator) -> Draws:
        """Let another sampler redo, in place, the observations that have not converged."""
        left = np.flatnonzero(~self.converged)
        if len(left):
            for field, redone in zip(self, sampler.sample(density.select(left), self.unit.shape[1], rng)):
                field[left] = redone
        return self


class Sampler(Settings):
    """A way of drawing from posteriors. Each field of a subclass is a setting in the [posterior] table.

    Attributes:
        sampler: the name by which the config chooses this sampler.
        draws: the number of draws for each observation, unless the caller asks for another.
        batch: how many observations are worth passing to `sample` at once.

    Only `sample` has to be written. This one resamples draws from the prior:

    >>> class Importance(Sampler):
    ...     def sample(self, density, draws, rng):
    ...         points = rng.random((density.count, 20 * draws, density.dimensions))
    ...         values = density.of_all(points)
    ...         weights = softmax(values, 1)
    ...         unit = np.array([rng.choice(own, draws, p=chances) for own, chances in zip(points, weights)])
    ...         log_norm, size = logsumexp(values, 1) - np.log(20 * draws), 1 / np.square(weights).sum(1)
    ...         return Draws(unit, density.of_all(unit), log_norm, size > draws, np.ones(density.count), size)
    >>> ramp = LogDensity(lambda unit, which: unit[:, 0].log(), count=1, dimensions=1)
    >>> result = Importance(sampler="importance").sample(ramp, 1000, np.random.default_rng(0))
    >>> result.unit.shape, np.exp(result.log_norm).round(1).tolist()
    ((1, 1000, 1), [0.5])
    """

    sampler: str
    draws: int = Field(4000, ge=100, le=10**6)

    batch: ClassVar[int] = 1

    @abstractmethod
    def sample(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        """Make `draws` draws from each observation's density, with all random numbers from `rng`.

        The draws have to lie inside the unit cube. A sampler bounds its own work, and marks a posterior that it could
        not finish as not `converged`.
        """

    def sample_unless(self, hopeless: np.ndarray, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        """Sample as usual, but give the `hopeless` observations (B,) only a rough sketch, marked as not converged.

        An observation that is far from all simulations has a meaningless posterior, which can be very slow to sample.
        """
        wanted, others = np.flatnonzero(~hopeless), np.flatnonzero(hopeless)
        if not len(others):
            return self.sample(density, draws, rng)
        parts = [self.sample(density.select(wanted), draws, rng)] if len(wanted) else []
        joined = Draws.joined([*parts, _sketch(density.select(others), draws, rng)])
        return Draws(*(field[np.argsort(np.concatenate([wanted, others]))] for field in joined))


def _sketch(density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
    """Resample draws from the prior by their density, and spread them over the space between them."""
    points = rng.random((density.count, SKETCH_POINTS, density.dimensions))
    values = density.of_all(points)
    weights = softmax(values, 1)
    picks = np.array([own[rng.choice(SKETCH_POINTS, draws, p=chances)] for own, chances in zip(points, weights)])
    unit = (picks + rng.uniform(-0.5, 0.5, picks.shape) * SKETCH_POINTS ** (-1 / density.dimensions)).clip(0, 1)
    log_norm, failed = logsumexp(values, 1) - np.log(SKETCH_POINTS), np.zeros(density.count, bool)
    return Draws(unit, density.of_all(unit), log_norm, failed, np.ones(density.count), 1 / np.square(weights).sum(1))
