"""Sampler `nuts`: Pyro's No-U-Turn sampler, at the settings of González-Hernández et al. (2025) by default."""

import numpy as np
import torch
from pydantic import Field
from scipy.special import logit
from torch import Tensor
from torch.nn.functional import logsigmoid

from reion.inference.samplers.base import Draws, LogDensity, Sampler
from reion.inference.samplers.chains import Convergence, effective_size, split_r_hat, starting_points, summarise

MAX_R_HAT = 1.02
MIN_EFFECTIVE_SIZE = 400
MAX_DIVERGENT = 0.01
# After it has tuned the mass matrix, Pyro tunes the step size anew, starting from ten times its value. In a shorter
# burn-in only the last tenth is left for that, and the step size stays so large that nearly every proposal is rejected.
MIN_BURN_IN_FOR_MASS_MATRIX = 150


class Nuts(Sampler):
    """Hamiltonian Monte Carlo on the logit of the unit cube, for densities that have gradients.

    Attributes:
        chains: the number of independent chains.
        steps: the number of draws that each chain keeps.
        burn_in: the number of steps before those, which tune the step size and, from 150 on, the mass matrix.
        extensions: how many times a run that has not converged is redone, twice as long each time.
    """

    chains: int = Field(4, ge=2, le=64)
    steps: int = Field(1000, ge=20, le=10**6)
    burn_in: int = Field(1000, ge=10, le=10**6)
    extensions: int = Field(2, ge=0, le=8)

    def sample(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(rng.integers(2**32)))
            parts = [self._sample_one(density.select(np.array([i])), draws, rng) for i in range(density.count)]
        return Draws.joined(parts)

    def _sample_one(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        for extension in range(self.extensions + 1):
            runs = [self._chain(density, start, extension) for start in starting_points(density, self.chains, rng)]
            chains = np.stack([chain for chain, _ in runs], 1)
            divergent = np.mean([fraction for _, fraction in runs])
            r_hat, size = split_r_hat(chains), effective_size(chains)
            converged = bool(r_hat < MAX_R_HAT and size >= MIN_EFFECTIVE_SIZE and divergent <= MAX_DIVERGENT)
            if converged:
                break
        return summarise(density, chains, draws, Convergence(converged, r_hat, size), rng)

    def _chain(self, density: LogDensity, start: np.ndarray, extension: int) -> tuple[np.ndarray, float]:
        """Run one chain, and return its draws (steps, d) and the fraction of them that diverged."""
        from pyro.infer import MCMC, NUTS

        def potential(position: dict[str, Tensor]) -> Tensor:
            free = position["free"]
            log_density = density.function(free.sigmoid()[None], torch.zeros(1, dtype=torch.long))[0].cpu()
            return -log_density - (logsigmoid(free) + logsigmoid(-free)).sum()

        steps = self.steps * 2**extension
        # Smaller steps on a second try cure most divergences.
        kernel = NUTS(
            potential_fn=potential,
            adapt_mass_matrix=self.burn_in >= MIN_BURN_IN_FOR_MASS_MATRIX,
            full_mass=True,
            target_accept_prob=0.95 if extension else 0.8,
        )
        initial = {"free": torch.tensor(logit(start))}
        mcmc = MCMC(kernel, steps, self.burn_in, initial_params=initial, disable_progbar=True)
        mcmc.run()
        divergences = mcmc.diagnostics()["divergences"]["chain 0"]
        return mcmc.get_samples()["free"].sigmoid().numpy(), len(divergences) / steps
