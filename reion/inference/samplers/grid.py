"""Sampler `grid`: adaptive quadrature, batched over observations, for up to three parameters."""

import numpy as np
from pydantic import Field
from scipy.special import logsumexp

from reion.inference.samplers.base import IMPOSSIBLE, Draws, LogDensity, Sampler
from reion.inference.samplers.mesh import Mesh
from reion.inference.samplers.smc import Smc

FIRST_BLOCKS_PER_SIDE = {1: 243, 2: 11, 3: 6}
ROUNDS = 3


class Grid(Sampler):
    """Draws from a piecewise approximation that is within `tolerance`, in total variation, of the posterior.

    That is checked twice: by the mesh's own error estimate, and against the true density at the draws.
    A posterior that needs more than `most_points`, such as a thin sheet in 3D, is handed to `smc`.
    """

    tolerance: float = Field(0.02, ge=1e-4, le=0.2)
    most_points: int = Field(500_000, ge=10_000, le=10**8)

    batch = 16

    def sample(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        if density.is_cut_off:  # the mesh would spend all its points on the edge
            return Smc(sampler="smc").sample(density, draws, rng)
        return self._integrate(density, draws, rng).with_unconverged_redone(Smc(sampler="smc"), density, rng)

    def _integrate(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        mesh = Mesh(density, FIRST_BLOCKS_PER_SIDE[density.dimensions])
        tolerance = np.full(density.count, self.tolerance)
        unit, values = np.empty((density.count, draws, density.dimensions)), np.empty((density.count, draws))
        log_norm, distance = np.empty(density.count), np.empty(density.count)
        unfinished = np.arange(density.count)
        for _ in range(ROUNDS):
            within = mesh.refine(tolerance, self.most_points)
            drawn, mesh_values = (array[unfinished] for array in mesh.draw(draws, rng))
            unit[unfinished], values[unfinished] = drawn, density(drawn, unfinished[:, None])
            log_weights = values[unfinished] - mesh_values
            log_norm[unfinished] = logsumexp(log_weights, 1) - np.log(draws)
            distance[unfinished] = np.abs(np.expm1(log_weights - log_norm[unfinished, None])).mean(1) / 2
            good = (distance <= self.tolerance) & (values > IMPOSSIBLE / 2).all(1)
            unfinished = np.flatnonzero(within & ~good)
            if not len(unfinished):
                break
            tolerance[unfinished] /= 4
        ones = np.ones(density.count)
        return Draws(unit, values, log_norm, within & good, ones, draws * ones)
