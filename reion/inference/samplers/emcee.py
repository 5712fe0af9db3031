"""Sampler `emcee`: the stretch move, at the settings of Zhao et al. (2022) by default."""

import itertools
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from reion.inference.samplers.base import Draws, LogDensity, Sampler
from reion.inference.samplers.chains import Convergence, effective_size, split_r_hat, starting_points, summarise

# A walker is short beside its autocorrelation time, which alone puts R̂ near 1.02.
MAX_R_HAT = 1.05
MIN_EFFECTIVE_SIZE = 400
STRAGGLER_GAP = 20.0  # in log density, below the median walker


class Emcee(Sampler):
    """The affine-invariant ensemble sampler, run for one observation at a time.

    Attributes:
        walkers: the size of the ensemble, which is raised to 2d + 2 for d parameters if need be.
        steps: the length of each walker's chain, burn-in included.
        burn_in: the number of steps that are discarded.
        extensions: how many times a run that has not converged is doubled.
    """

    walkers: int = Field(100, ge=4, le=10_000)
    steps: int = Field(3000, ge=20, le=10**6)
    burn_in: int = Field(500, ge=2)
    extensions: int = Field(3, ge=0, le=8)

    @model_validator(mode="after")
    def _keeps_some_steps(self) -> Self:
        if self.burn_in > self.steps - 10:
            raise ValueError(f"burn_in = {self.burn_in} must be at most steps − 10 = {self.steps - 10}")
        return self

    def sample(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        results = []
        for one in (density.select(np.array([index])) for index in range(density.count)):
            chains, discard, convergence = self.walk(one, rng)
            results.append(summarise(one, chains[discard:], draws, convergence, rng))
        return Draws.joined(results)

    def walk(self, density: LogDensity, rng: np.random.Generator) -> tuple[np.ndarray, int, Convergence]:
        """Run the walkers for one observation; return their chains (steps, walkers, d), burn-in and convergence."""
        import emcee

        def log_probability(unit: np.ndarray) -> np.ndarray:
            inside = ((unit >= 0) & (unit <= 1)).all(1)
            return np.where(inside, density(unit.clip(0, 1), 0), -np.inf)

        walkers = max(self.walkers, 2 * density.dimensions + 2)
        sampler = emcee.EnsembleSampler(walkers, density.dimensions, log_probability, vectorize=True)
        sampler.random_state = np.random.RandomState(rng.integers(2**32)).get_state()
        state = sampler.run_mcmc(starting_points(density, walkers, rng), self.burn_in // 2)

        # The stretch move cannot free a walker from a negligible local peak.
        gap = np.median(state.log_prob) - state.log_prob
        stragglers = gap > STRAGGLER_GAP + density.dimensions
        donors = rng.choice(np.flatnonzero(~stragglers), stragglers.sum(), replace=False)
        state.coords[stragglers], state.log_prob[stragglers] = state.coords[donors], state.log_prob[donors]

        more, discard = self.steps - self.burn_in // 2, self.burn_in
        for extension in itertools.count():
            state = sampler.run_mcmc(state, more, skip_initial_state_check=True)
            chains = sampler.get_chain(discard=discard)
            r_hat, size = split_r_hat(chains), effective_size(chains)
            converged = r_hat < MAX_R_HAT and size >= MIN_EFFECTIVE_SIZE
            if converged or extension == self.extensions:
                break
            more, discard = sampler.iteration, max(2 * discard, sampler.iteration // 2)
        return sampler.get_chain(), discard, Convergence(converged, r_hat, size)
