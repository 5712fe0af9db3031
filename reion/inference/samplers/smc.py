"""Sampler `smc`: tempered sequential Monte Carlo, batched over observations, for any number of parameters.

Each observation has two independent populations. They start as the prior and are cooled to the
posterior, and they must agree in the end.
"""

import numpy as np
from pydantic import Field
from scipy.special import softmax

from reion.inference.mixtures import Mixture
from reion.inference.samplers.base import Draws, LogDensity, Sampler
from reion.inference.samplers.chains import Convergence, split_r_hat, summarise
from reion.inference.whitening import Whitening

POPULATIONS = 2
KEPT_FRACTION = 0.5  # the effective sample size that each cooling step leaves
MAX_COOLING_STEPS = 200
MAX_R_HAT = 1.01
MAX_CORRELATION = 0.15  # correlation of the final particles with those last resampled
# A population that is slow to mix, as along a curved ridge, gets a mixture of Gaussians to propose from.
MOVES_BEFORE_MIXTURE = 10
MAX_COMPONENTS, PARTICLES_PER_COMPONENT_AND_PARAMETER, MIXTURE_WIDENING = 12, 10, 1.1


class Smc(Sampler):
    """Sequential Monte Carlo, which moves particles from the prior to the posterior through tempered densities.

    Attributes:
        particles: the least number of particles for each observation, in both populations together.
        most_moves: the most Metropolis moves at the final temperature.
    """

    particles: int = Field(1000, ge=200, le=10**6)
    most_moves: int = Field(400, ge=10, le=10**5)

    batch = 8

    def sample(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        size = -(-max(self.particles, draws, 100 * density.dimensions) // (2 * POPULATIONS)) * 2
        populations = _Populations(density, size, rng)
        for _ in range(MAX_COOLING_STEPS):
            warm = np.flatnonzero(populations.power < 1)
            if not len(warm):
                break
            populations.cool(warm)
            populations.mix(warm, 0.5, self.most_moves // 8)

        shape = (density.count, POPULATIONS, size, density.dimensions)
        unsettled, correlation, r_hat = np.arange(density.count), np.ones(density.count), np.ones(density.count)
        start = populations.unit.copy()
        for moves in range(0, self.most_moves, 5):
            active = (unsettled[:, None] * POPULATIONS + np.arange(POPULATIONS)).ravel()
            if moves in (2 * MOVES_BEFORE_MIXTURE, 10 * MOVES_BEFORE_MIXTURE):
                populations.fit_mixtures(active)
            for _ in range(5):
                populations.move(active)
            correlation[unsettled] = (
                _correlation(start[active], populations.unit[active]).reshape(-1, POPULATIONS).mean(1)
            )
            r_hat[unsettled] = [split_r_hat(both.swapaxes(0, 1)) for both in populations.unit.reshape(shape)[unsettled]]
            unsettled = np.flatnonzero((correlation > MAX_CORRELATION) | (r_hat > MAX_R_HAT))
            if not len(unsettled):
                break

        cold = (populations.power == 1).reshape(-1, POPULATIONS).all(1)
        parts = []
        for i, both in enumerate(populations.unit.reshape(shape)):
            convergence = Convergence(
                bool(cold[i] and i not in unsettled), r_hat[i], POPULATIONS * size * (1 - correlation[i])
            )
            parts.append(summarise(density.select(np.array([i])), both.swapaxes(0, 1), draws, convergence, rng))
        return Draws.joined(parts)


def resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` indices by their normalised weights, with as few repeats as those allow, in random order."""
    marks = (np.arange(count) + rng.random()) / count
    return rng.permutation(np.searchsorted(weights.cumsum(), marks).clip(max=len(weights) - 1))


class _Populations:
    """P populations of n particles (P, n, d), each at its own power of its observation's density."""

    def __init__(self, density: LogDensity, size: int, rng: np.random.Generator) -> None:
        self.density, self.rng = density, rng
        self.owner = np.repeat(np.arange(density.count), POPULATIONS)
        self.unit = rng.random((len(self.owner), size, density.dimensions))
        self.values = density(self.unit, self.owner[:, None])
        self.power = np.zeros(len(self.owner))
        self.mixtures: dict[int, Mixture] = {}

    def cool(self, active: np.ndarray) -> None:
        """Raise the power as far as KEPT_FRACTION allows, and resample."""
        values, left = self.values[active], 1 - self.power[active]
        size = values.shape[1]
        low, high = np.full(len(active), -30.0), np.zeros(len(active))  # ln of the step's share of what is left

        def enough(log_share: np.ndarray) -> np.ndarray:
            weights = softmax(values * (left * np.exp(log_share))[:, None], 1)
            return 1 / np.square(weights).sum(1) >= KEPT_FRACTION * size

        for _ in range(14):
            middle = (low + high) / 2
            good = enough(middle)
            low, high = np.where(good, middle, low), np.where(good, high, middle)
        last = enough(np.zeros(len(active)))
        step = np.where(last, left, left * np.exp(low))
        self.power[active] = np.where(last, 1, self.power[active] + step)
        for index, weights in zip(active, softmax(values * step[:, None], 1)):
            chosen = resample(weights, size, self.rng)
            self.unit[index], self.values[index] = self.unit[index, chosen], self.values[index, chosen]

    def mix(self, active: np.ndarray, target: float, most_moves: int) -> None:
        """Move the particles until their correlation with where they started has fallen to `target`."""
        start = self.unit.copy()
        self.fit_mixtures(np.intersect1d(active, list(self.mixtures)).astype(int))
        for moves in range(most_moves):
            if moves == MOVES_BEFORE_MIXTURE:
                self.fit_mixtures(active)
            self.move(active)
            active = active[_correlation(start[active], self.unit[active]) > target]
            if not len(active):
                break

    def fit_mixtures(self, active: np.ndarray) -> None:
        """Fit each population's proposal to its twin. One fitted to its own particles would narrow the posterior."""
        _, size, d = self.unit.shape
        count = int(np.clip(size // (PARTICLES_PER_COMPONENT_AND_PARAMETER * d), 1, MAX_COMPONENTS))
        for index in active.tolist():
            mixture = Mixture.fit(self.unit[index ^ 1], [count], self.rng)
            self.mixtures[index] = mixture._replace(factors=MIXTURE_WIDENING * mixture.factors)

    def move(self, active: np.ndarray) -> None:
        """Take one Metropolis step for every particle. Each half of a population is steered by the other."""
        half = self.unit.shape[1] // 2
        for moving, guiding in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
            unit, values = self.unit[active, moving], self.values[active, moving]
            proposed, log_ratio = self._propose(unit, self.unit[active, guiding])
            for own, index in enumerate(active.tolist()):
                if mixture := self.mixtures.get(index):
                    chosen = np.flatnonzero(self.rng.random(half) < 2 / 3)
                    fresh = mixture.place(self.rng.standard_normal((len(chosen), unit.shape[-1])), self.rng)
                    proposed[own, chosen] = fresh
                    log_ratio[own, chosen] = mixture.log_density(unit[own, chosen]) - mixture.log_density(fresh)
            inside = ((proposed >= 0) & (proposed <= 1)).all(-1)
            trial = values.copy()
            trial[inside] = self.density(proposed[inside], self.owner[active][np.nonzero(inside)[0]])
            gain = self.power[active, None] * (trial - values) + log_ratio
            accepted = inside & (gain > -self.rng.standard_exponential(gain.shape))
            self.unit[active, moving] = np.where(accepted[..., None], proposed, unit)
            self.values[active, moving] = np.where(accepted, trial, values)

    def _propose(self, unit: np.ndarray, guides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return proposals, and log q(old) / q(new) for each.

        Half are fresh draws from a Gaussian fitted to the guides. The others step by the difference of
        two guides (ter Braak 2006): in full, which hops between modes, or scaled down.
        """
        rng, (count, size, d) = self.rng, unit.shape
        gaussian = Whitening.fit(guides, ridge=1e-15)
        noise = rng.standard_normal(unit.shape)
        fresh_ratio = (np.square(noise) - np.square(gaussian.whiten(unit))).sum(-1) / 2

        first, second = (guides[np.arange(count)[:, None], rng.integers(size, size=unit.shape[:2])] for _ in range(2))
        choice = rng.random(unit.shape[:2])
        scale = np.where(choice > 0.85, 1, 2.38 / np.sqrt(2 * d) * 10 ** -rng.exponential(0.4, choice.shape))
        jitter = noise @ gaussian.factor.mT
        stepped = unit + scale[..., None] * (first - second) + 1e-6 * jitter
        return np.where(choice[..., None] < 0.5, gaussian.mean + jitter, stepped), np.where(
            choice < 0.5, fresh_ratio, 0
        )


def _correlation(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the largest correlation of any parameter between two states (P, n, d) of each population."""
    before, after = (unit - unit.mean(1, keepdims=True) for unit in (before, after))
    scale = np.sqrt(np.square(before).sum(1) * np.square(after).sum(1))
    return np.where(scale > 0, (before * after).sum(1) / np.maximum(scale, 1e-300), 1).max(1)
