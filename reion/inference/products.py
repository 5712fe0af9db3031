"""Products of terms: a posterior is the prior, once, times learned posteriors and explicit likelihoods.

In the prior's unit cube the prior's density is 1, so each learned posterior is also its observation's likelihood, and

    p(θ, q | x₁ … x_B, y) ∝ Π_i p(θ | x_i) · p(q | θ, x) · L(y | θ, q)

for independent observations x_i, derived quantities q, and other measurements y with the explicit likelihood L.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from scipy.special import logsumexp, ndtr
from torch import Tensor

from hpc.errors import BadInput
from reion.inference.calibration.correction import EDGE, Correction, Frames
from reion.inference.samplers.base import IMPOSSIBLE, Draws, LogDensity, Sampler
from reion.inference.samplers.direct import Direct
from reion.inference.samplers.grid import FIRST_BLOCKS_PER_SIDE, Grid
from reion.inference.samplers.nuts import Nuts
from reion.inference.samplers.smc import Smc

DRAWS_OF_EACH_OBSERVATION = 4000
PROBES = 2**13  # of the prior, and as many of the learned posteriors
NOISE_REACH = 6.0  # in σ
MAX_MISSED_MASS = 0.05
PARTICLES_OF_SECOND_TRY = 16_000
POINTS_AT_ONCE = 2**12

Quantities = dict[str, np.ndarray]
LogLikelihood = Callable[[np.ndarray, Quantities], np.ndarray]
Derived = Callable[[np.ndarray, np.ndarray], Quantities]


class JointDraws(NamedTuple):
    """n draws of one posterior, and whether to believe them."""

    unit: np.ndarray  # (n, d)
    derived: Quantities  # (n, ...) for each name; each draw belongs to the same draw of `unit`
    log_density: np.ndarray  # (n,) on the unit cube, up to a constant; with that of `derived` if the likelihood uses it
    converged: bool
    r_hat: float
    effective_size: float
    # Roughly the chance that some learned posterior has the result as far out in its tail. Where this is tiny, the
    # terms disagree, and the result rests on a tail that few simulations have trained.
    tail_probability: float = 1.0


def corrected_density(density: LogDensity, correction: Correction, draws: Draws) -> LogDensity:
    """The normalised log density, on the unit cube, of each observation's posterior after the correction.

    `density` is the raw one, and `draws` are from `density.tempered(correction.power)`. The result is −∞ outside the
    cube, and has gradients if `density` has.
    """
    return _corrected(density, correction, draws, jacobian_power=1.0)


def _corrected(density: LogDensity, correction: Correction, draws: Draws, jacobian_power: float) -> LogDensity:
    tempered, log_norm = density.tempered(correction.power), torch.tensor(draws.log_norm)
    if correction.scale is not None:
        matrix, offset = map(torch.tensor, correction.backward_map(Frames.of(draws.unit)))
        log_stretch = float(np.linalg.slogdet(correction.scale)[1])

    def log_density(unit: Tensor, which: Tensor) -> Tensor:
        origin, log_jacobian = unit.clamp(0, 1), torch.zeros(())
        if correction.scale is not None:
            after = torch.special.ndtri(unit.double().clamp(EDGE, 1 - EDGE))
            before = (matrix[which] @ after[..., None])[..., 0] + offset[which]
            origin = torch.special.ndtr(before)
            log_jacobian = (after.square() - before.square()).sum(1) / 2 - log_stretch
        values = tempered.function(origin, which).cpu().double() + jacobian_power * log_jacobian - log_norm[which]
        return values.where(((unit >= 0) & (unit <= 1)).all(1), -torch.inf)

    return LogDensity(log_density, density.count, density.dimensions, density.points_at_once)


def _product(terms: LogDensity) -> LogDensity:
    """The product of all observations' densities, as the density of a single one."""

    def log_density(unit: Tensor, which: Tensor) -> Tensor:
        batches = torch.arange(terms.count).split(max(1, terms.points_at_once // len(unit)))
        each = (terms.function(unit.repeat(len(some), 1), some.repeat_interleave(len(unit))) for some in batches)
        return torch.stack([values.view(-1, len(unit)).sum(0) for values in each]).sum(0)

    return LogDensity(log_density, 1, terms.dimensions, POINTS_AT_ONCE)


@dataclass(frozen=True)
class _Target:
    """What is sampled: the parameters, and then `noise_axes` coordinates for the noise of the derived quantities.

    Those coordinates are Gaussian, because samplers find the tails of a Gaussian more easily than a cube's corners.
    """

    learned: LogDensity
    log_likelihood: LogLikelihood | None
    derived: Derived | None
    derived_dimensions: int
    noise_axes: int = 0

    def split(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameters (M, d) of these points, and their standard normal noise, which is 0 if it is not sampled."""
        unit, noise = np.split(points, [self.learned.dimensions], 1)
        if not self.noise_axes:
            return unit, np.zeros((len(unit), self.derived_dimensions))
        return unit, NOISE_REACH * (2 * noise - 1)

    def quantities(self, unit: np.ndarray, noise: np.ndarray) -> Quantities:
        return self.derived(unit, ndtr(noise)) if self.derived else {}

    def explicit(self, unit: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The user's log likelihood (M,), after a check that it is one."""
        if self.log_likelihood is None:
            return np.zeros(len(unit))
        values = np.asarray(self.log_likelihood(unit.copy(), self.quantities(unit, noise)), float)
        if values.shape != (len(unit),):
            raise BadInput(
                f"the log likelihood must give one value for each point, but gave shape {values.shape} "
                f"for {len(unit)} points"
            )
        bad = np.flatnonzero(np.isnan(values) | (values == np.inf))[:1]
        if len(bad):
            quantities = self.quantities(unit[bad], noise[bad])
            named = "".join(f", {name} = {array[0].tolist()}" for name, array in quantities.items())
            raise BadInput(
                f"the log likelihood is {values[bad[0]]} where the parameters are at the quantiles "
                f"{unit[bad[0]].round(6).tolist()} of their priors{named}; return -inf where a point is impossible"
            )
        return values

    def depends_on_noise(self, unit: np.ndarray, noise: np.ndarray) -> bool:
        return bool(noise.size) and not np.array_equal(self.explicit(unit, noise), self.explicit(unit, 0 * noise))

    def log_noise_density(self, noise: np.ndarray) -> np.ndarray:
        return self.noise_axes * np.log(2 * NOISE_REACH / np.sqrt(2 * np.pi)) - np.square(noise).sum(1) / 2

    @property
    def density(self) -> LogDensity:
        if self.log_likelihood is None:
            return self.learned

        def log_density(points: Tensor, which: Tensor) -> Tensor:
            unit, noise = self.split(points.detach().numpy())
            values = self.learned(unit, 0) + self.explicit(unit, noise) + self.log_noise_density(noise)
            return torch.tensor(values.clip(min=IMPOSSIBLE))

        return LogDensity(log_density, 1, self.learned.dimensions + self.noise_axes, POINTS_AT_ONCE)


class _Probes(NamedTuple):
    """Points from the prior and from the learned posteriors, found without the sampler and so a check of it."""

    unit: np.ndarray  # (M, d)
    noise: np.ndarray  # (M, m), standard normal
    log_proposal: np.ndarray  # (M,): the density from which `unit` was drawn

    @classmethod
    def draw(cls, tempered: LogDensity, own: Draws, noise_dimensions: int, rng: np.random.Generator) -> _Probes:
        # One observation is enough to find the region, and keeps the proposal cheap.
        picked = own.unit[0, rng.integers(own.unit.shape[1], size=PROBES)]
        unit = np.concatenate([rng.random(picked.shape), picked])
        log_proposal = np.logaddexp(0, tempered(unit, 0) - own.log_norm[0]) - np.log(2)
        return cls(unit, rng.standard_normal((len(unit), noise_dimensions)), log_proposal)

    def show_a_missed_peak(self, target: _Target, result: Draws) -> bool:
        """Whether the probes find, by importance sampling, real mass at a higher density than any draw has."""
        noise = self.noise if target.noise_axes else 0 * self.noise
        values = target.learned(self.unit, 0) + target.explicit(self.unit, noise)
        higher = values + target.log_noise_density(noise) > result.log_density.max()
        log_mass = logsumexp(np.where(higher, values - self.log_proposal, IMPOSSIBLE)) - np.log(len(values))
        return bool(log_mass > result.log_norm[0] + np.log(MAX_MISSED_MASS))


def _sample(target: _Target, probes: _Probes, sampler: Sampler, draws: int, rng: np.random.Generator) -> Draws:
    """Draws by the user's sampler if it suits the target, and by a larger `smc` if the first try fails."""
    density = target.density
    lacks_gradients = isinstance(sampler, Nuts) and target.log_likelihood is not None
    if lacks_gradients or (isinstance(sampler, Grid) and density.dimensions not in FIRST_BLOCKS_PER_SIDE):
        sampler = Direct(sampler="direct")  # which hands such a density to `grid` or `smc`
    for attempt in (sampler, Smc(sampler="smc", particles=PARTICLES_OF_SECOND_TRY)):
        result = attempt.sample(density, draws, rng)
        if result.converged[0] and not probes.show_a_missed_peak(target, result):
            return result
    return result._replace(converged=np.zeros(1, bool))


def joint_posterior(
    density: LogDensity,
    correction: Correction,
    sampler: Sampler,
    draws: int,
    rng: np.random.Generator,
    log_likelihood: LogLikelihood | None = None,
    derived: Derived | None = None,
    derived_dimensions: int = 0,
) -> JointDraws:
    """Sample the one posterior of several independent observations and an explicit likelihood.

    An error that the learned log densities share is multiplied by the number of observations, and `converged` cannot
    show that. Errors of 0.1 are harmless for one observation, but distort the product of more than about ten.

    Args:
        density: the raw learned posteriors of the observations.
        correction: the calibration's correction, which is applied to each of them.
        sampler: it is replaced by `grid` or `smc` if it needs gradients that the likelihood lacks, if it cannot take
            so many dimensions, or if it does not converge.
        draws: how many draws to return.
        rng: the source of all random choices.
        log_likelihood: takes points (M, d) of the unit cube and their derived quantities, and gives (M,), possibly −∞.
        derived: takes points (M, d) and uniform noise (M, derived_dimensions), and gives the derived quantities.
        derived_dimensions: how many noise values `derived` takes for each point.
    """
    tempered = density.tempered(correction.power)
    own = _draws_of_each(tempered, rng)
    # A correction moves the prior along with the likelihood, and its Jacobian is that moved prior. Taken once for
    # each observation, it would pile the product up at the edges of any parameter that the data leave free.
    terms = _corrected(density, correction, own, jacobian_power=1 / density.count)
    target = _Target(_product(terms), log_likelihood, derived, derived_dimensions)
    with_noise = replace(target, noise_axes=derived_dimensions)

    probes = _Probes.draw(tempered, own, derived_dimensions, rng)
    if (target.explicit(probes.unit, probes.noise) <= IMPOSSIBLE).all():
        raise BadInput(
            f"the log likelihood is -inf at all {len(probes.unit):,} points that were tried, half of them from the "
            "prior and half from the learned posterior; check its units, or soften a cut that is too narrow to be found"
        )
    needs_noise = target.depends_on_noise(probes.unit, probes.noise)
    if not needs_noise:
        result = _sample(target, probes, sampler, draws, rng)
        unit, noise = result.unit[0], rng.standard_normal((draws, derived_dimensions))
        needs_noise = target.depends_on_noise(unit, noise)  # it may do so only where no probe has been
    if needs_noise:
        result = _sample(with_noise, probes, sampler, draws, rng)
        unit, noise = with_noise.split(result.unit[0])

    # Without a move, the draws of each observation serve only the checks.
    frames_converged = correction.scale is None or own.converged.all()
    return JointDraws(
        unit=unit,
        derived=target.quantities(unit, noise),
        log_density=result.log_density[0],
        converged=bool(result.converged[0] and frames_converged),
        r_hat=float(result.r_hat[0]),
        effective_size=float(result.effective_size[0]),
        tail_probability=_tail_probability(tempered, correction, own, unit),
    )


def _draws_of_each(density: LogDensity, rng: np.random.Generator) -> Draws:
    """Draws of each observation's own posterior, by the quickest sampler that can make them."""
    sampler = Direct(sampler="direct")
    batches = np.array_split(np.arange(density.count), -(-density.count // sampler.batch))
    return Draws.joined([sampler.sample(density.select(some), DRAWS_OF_EACH_OBSERVATION, rng) for some in batches])


def _tail_probability(tempered: LogDensity, correction: Correction, own: Draws, unit: np.ndarray) -> float:
    """How rarely the worst of the observations' posteriors, if Gaussian, would fall as far below its peak at `unit`."""
    points = np.tile(unit[:200], (tempered.count, 1, 1))
    at_result = np.median(tempered.of_all(correction.move_back(points, Frames.of(own.unit))), 1)
    drop = (own.log_density.max(1) - at_result).max()
    return float(min(1, tempered.count * stats.chi2.sf(2 * drop, tempered.dimensions)))
