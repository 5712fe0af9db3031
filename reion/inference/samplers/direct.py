"""Sampler `direct`: independent draws from an estimator that can make them itself, as a posterior's own flow can."""

import numpy as np
from scipy.special import logsumexp, softmax

from reion.inference.samplers.base import Draws, LogDensity, Sampler
from reion.inference.samplers.grid import FIRST_BLOCKS_PER_SIDE, Grid
from reion.inference.samplers.smc import Smc, resample

OVERSAMPLING = 1.25  # some fall outside the prior
# At a power of 1/2 or less, the weights of a Gaussian's draws have no variance, and their effective size misleads.
MIN_POWER_TO_REWEIGHT = 0.7
CANDIDATES_PER_DRAW = 4
MIN_EFFECTIVE_SIZE_PER_DRAW = 1.5


class Direct(Sampler):
    """A density that has no `draw` goes to `grid`, or above 3 parameters to `smc`.

    There, one that is only mildly tempered is first tried by weighting the untempered draws, which is much faster.
    """

    batch = 16

    def sample(self, density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
        fits_a_grid, untempered = density.dimensions in FIRST_BLOCKS_PER_SIDE, density.untempered
        fallback = Grid(sampler="grid") if fits_a_grid else Smc(sampler="smc")
        if density.draw is not None:
            result = _independent_draws(density, draws, rng)
        elif not fits_a_grid and untempered and untempered.draw and density.power >= MIN_POWER_TO_REWEIGHT:
            candidates = _independent_draws(untempered, CANDIDATES_PER_DRAW * draws, rng)
            result = _reweighted(candidates, density.power, draws, rng)
        else:
            return fallback.sample(density, draws, rng)
        return result.with_unconverged_redone(fallback, density, rng)


def _independent_draws(density: LogDensity, draws: int, rng: np.random.Generator) -> Draws:
    """An observation with too few of its draws inside the prior is marked as not converged."""
    assert density.draw is not None
    unit, log_norm = density.draw(np.arange(density.count), int(OVERSAMPLING * draws), rng)
    inside = np.isfinite(unit).all(2)
    first_inside = np.argsort(~inside, axis=1, kind="stable")[:, :draws]
    unit = np.nan_to_num(np.take_along_axis(unit, first_inside[..., None], 1), nan=0.5)
    enough, ones = inside.sum(1) >= draws, np.ones(density.count)
    values = np.full(unit.shape[:2], np.nan) if density.only_points_wanted else density.of_all(unit)
    return Draws(unit, values, log_norm, enough, ones, draws * ones)


def _reweighted(candidates: Draws, power: float, draws: int, rng: np.random.Generator) -> Draws:
    """Turn draws from densities q into fewer from q^power, by resampling them with the weights q^(power − 1)."""
    log_weights = (power - 1) * candidates.log_density
    weights = softmax(log_weights, 1)
    effective_size = 1 / np.square(weights).sum(1)
    chosen = np.array([resample(own, draws, rng) for own in weights])
    return Draws(
        np.take_along_axis(candidates.unit, chosen[..., None], 1),
        power * np.take_along_axis(candidates.log_density, chosen, 1),
        candidates.log_norm + logsumexp(log_weights, 1) - np.log(weights.shape[1]),
        candidates.converged & (effective_size >= MIN_EFFECTIVE_SIZE_PER_DRAW * draws),
        candidates.r_hat,
        effective_size,
    )
