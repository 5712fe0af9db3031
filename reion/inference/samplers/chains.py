"""What the Markov chain samplers share: a start, convergence measures, and the normalisation."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from reion.inference.samplers.base import IMPOSSIBLE, Draws, LogDensity
from reion.inference.whitening import Whitening, triangular_whitener

PRIOR_DRAWS_FOR_START = 4096
KERNELS = 128
IMPORTANCE_DRAWS = 2048
STUCK_R_HAT = 1e6  # stands for the infinite or undefined R̂ of chains that never moved


class Convergence(NamedTuple):
    """How well the chains of one observation have mixed, in the parameter that has mixed worst."""

    converged: bool
    r_hat: float
    effective_size: float


def starting_points(density: LogDensity, count: int, rng: np.random.Generator) -> np.ndarray:
    """Pick `count` distinct draws from the prior, favouring those where one observation's density is high."""
    points = rng.random((max(PRIOR_DRAWS_FOR_START, 4 * count), density.dimensions))
    return points[np.argsort(density(points, 0) + rng.gumbel(size=len(points)))[-count:]]


def split_r_hat(chains: np.ndarray) -> float:
    """Return the largest split R̂ of chains (steps, chains, d), of the values and of their distance from the median."""
    from arviz_stats.base import array_stats

    both = np.concatenate([chains, np.abs(chains - np.median(chains, (0, 1)))], -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = array_stats.rhat(both, chain_axis=1, draw_axis=0, method="split")
    return float(np.fmin(r_hat, STUCK_R_HAT).max())


def effective_size(chains: np.ndarray) -> float:
    """Return how many independent draws chains (steps, chains, d) are worth for the worst parameter's mean."""
    from arviz_stats.base import array_stats

    sizes = array_stats.ess(chains, chain_axis=1, draw_axis=0, method="mean")
    return float(np.where(np.ptp(chains, axis=(0, 1)) > 0, np.nan_to_num(sizes), 0).min())


def log_norm(density: LogDensity, draws: np.ndarray, rng: np.random.Generator) -> float:
    """Estimate log ∫ density, by importance sampling from Gaussian kernels on its draws (n, d).

    Half the kernels have the shape of all draws, and half the shape of their own neighbours, which
    follows modes and curved ridges.
    """
    count, d = draws.shape
    # The floor is for chains that are stuck at a few points.
    overall = np.atleast_2d(np.cov(draws.T)) + (1e-20 + 1e-12 * draws.var(0).sum()) * np.eye(d)
    centres = draws[rng.choice(count, KERNELS)]
    whitened = triangular_whitener(overall) @ (draws[:1000] - centres[:, None]).mT
    nearest = np.argsort(np.square(whitened).sum(1))[:, : max(50, 10 * d)]
    offsets = draws[nearest] - centres[:, None]
    local = offsets.mT @ offsets / nearest.shape[1] + 1e-6 * overall
    factors = np.linalg.cholesky(np.where((np.arange(KERNELS) % 2 == 0)[:, None, None], local, overall / 2))

    noise = rng.standard_normal((KERNELS, d, IMPORTANCE_DRAWS // KERNELS))
    kernels = Whitening(centres[:, None], factors)
    points = kernels.colour(noise.mT).reshape(-1, d)
    proposal = logsumexp(kernels.log_density(points), 0) - np.log(KERNELS)
    inside = ((points >= 0) & (points <= 1)).all(1)
    return float(logsumexp(density(points[inside], 0) - proposal[inside]) - np.log(len(points)))


def summarise(
    density: LogDensity,
    points: np.ndarray,
    count: int,
    convergence: Convergence,
    rng: np.random.Generator,
) -> Draws:
    """Thin one observation's chains (steps, chains, d) evenly to `count` draws, and integrate its density."""
    flat = points.transpose(1, 0, 2).reshape(-1, density.dimensions)
    unit = rng.permutation(flat[np.linspace(0, len(flat) - 1, count).astype(int)])
    values = density(unit, 0)
    converged = convergence.converged and bool((values > IMPOSSIBLE / 2).all())
    return Draws(
        unit=unit[None],
        log_density=values[None],
        log_norm=np.array([log_norm(density, unit, rng)]),
        converged=np.array([converged]),
        r_hat=np.array([convergence.r_hat]),
        effective_size=np.array([convergence.effective_size]),
    )
