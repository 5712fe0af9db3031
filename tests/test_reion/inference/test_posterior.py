import numpy as np
import pytest
import torch
from scipy import stats

from reion.inference.calibration.agreement import MAX_ERRORS, quantile_gap
from reion.inference.samplers.base import LogDensity
from reion.inference.samplers.emcee import Emcee
from reion.inference.samplers.grid import Grid
from reion.inference.samplers.nuts import Nuts
from reion.inference.samplers.smc import Smc

GRID, SMC = Grid(sampler="grid"), Smc(sampler="smc")
EMCEE = Emcee(sampler="emcee", walkers=40, steps=1500, burn_in=400)
NUTS = Nuts(sampler="nuts", chains=2, steps=600, burn_in=150)


def tilted(*widths):
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(len(widths),) * 2))[0]
    return axes @ np.diag(np.square(widths)) @ axes.T


# Mixtures of Gaussians: (share, mean, covariance) of each.
SHAPES = {
    "needle in 1D": [(1, [0.3721], tilted(1e-4))],
    "narrow": [(1, [0.3721, 0.6177], tilted(3e-4, 3e-4))],
    "ridge": [(1, [0.5, 0.5], tilted(0.3, 5e-4))],
    "modes": [
        (0.6, [0.2, 0.3], tilted(1e-3, 1e-3)),
        (0.3, [0.7, 0.71], tilted(0.02, 0.01)),
        (0.1, [0.25, 0.9], tilted(1e-3, 2e-3)),
    ],
    "close modes": [(0.5, [0.41, 0.42], tilted(1e-3, 1e-3)), (0.5, [0.43, 0.44], tilted(1e-3, 1e-3))],
    "edge": [(1, [-0.002, 0.999], tilted(2e-3, 2e-3))],
    "round": [(1, [0.2, 0.6], tilted(0.1, 0.07))],
    "narrow in 3D": [(1, [0.3, 0.4, 0.77], tilted(1e-3, 1e-3, 2e-3))],
    "thread in 3D": [(1, [0.5] * 3, tilted(0.3, 2e-3, 2e-3))],
    "sheet in 3D": [(1, [0.5] * 3, tilted(0.3, 0.3, 1e-3))],
    "six": [(1, [0.5] * 6, tilted(0.3, 0.1, 0.03, 0.01, 0.003, 0.001))],
    "two modes in six": [(0.7, [0.3] * 6, tilted(*[0.03] * 6)), (0.3, [0.7] * 6, tilted(*[0.03] * 6))],
}


def mixture(name):
    """Its log density, exact draws inside the cube, and the log of its mass there."""
    shares, means, covariances = (torch.tensor(np.array(part, float)) for part in zip(*SHAPES[name]))
    normal, rng = torch.distributions.MultivariateNormal(means, covariances), np.random.default_rng(0)
    density = LogDensity(lambda u, _: (normal.log_prob(u[:, None]) + shares.log()).logsumexp(1), 1, means.shape[1])
    exact = np.concatenate([rng.multivariate_normal(m, c, int(share * 400_000)) for share, m, c in SHAPES[name]])
    inside = ((exact >= 0) & (exact <= 1)).all(1)
    return density, exact[inside], np.log(inside.mean())


CASES = [
    *((GRID, name) for name in SHAPES if "six" not in name),
    *((SMC, name) for name in ("narrow", "ridge", "close modes", "edge", "six", "two modes in six")),
    *((EMCEE, name) for name in ("ridge", "edge")),
    (NUTS, "round"),
]


@pytest.mark.parametrize(("sampler", "name"), CASES, ids=lambda value: getattr(value, "sampler", value))
def test_draws_and_norm_match_the_closed_form(sampler, name):
    density, exact, log_mass = mixture(name)
    draws = sampler.sample(density, 2000, np.random.default_rng(1))
    assert draws.converged.all()
    assert ((draws.unit >= 0) & (draws.unit <= 1)).all()
    assert draws.log_norm[0] == pytest.approx(log_mass, abs=0.03 if sampler is GRID and "sheet" not in name else 0.15)
    # The log density itself is a third view, which sees across a ridge.
    limit = 2.2 / min(2000, draws.effective_size[0]) ** 0.5
    for ours, theirs in [*zip(draws.unit[0].T, exact.T), (draws.log_density[0], density(exact[::20], 0))]:
        assert stats.ks_2samp(ours, theirs).statistic < limit


@pytest.mark.parametrize("sampler", [GRID, SMC], ids=["grid", "smc"])
def test_each_observation_of_a_batch_gets_its_own_posterior_or_the_prior(sampler):
    centres = torch.tensor([[0.2, 0.7], [0.9, 0.4], [0.5, 0.5]])
    precision = torch.tensor([1e6, 1e3, 0.0])
    density = LogDensity(lambda u, which: 1e3 - precision[which] * (u - centres[which]).square().sum(1) / 2, 3, 2)
    draws = sampler.sample(density, 2000, np.random.default_rng(0))
    np.testing.assert_allclose(draws.unit.mean(1), centres, atol=0.025)
    np.testing.assert_allclose(draws.unit.std(1)[:, 1], [1e-3, 1e-3**0.5, 12**-0.5], rtol=0.08)


def test_grid_takes_jumps_and_impossible_regions():
    def log_density(unit, _):
        return torch.where(unit[:, 1] > 0.6123, torch.nan, torch.where(unit[:, 0] < 0.1371, 2.0, 0.0))

    draws = GRID.sample(LogDensity(log_density, 1, 2), 4000, np.random.default_rng(0))
    left = 0.1371 * np.e**2
    assert draws.converged.all()
    assert draws.unit[..., 1].max() <= 0.6123
    assert draws.log_norm[0] == pytest.approx(np.log(0.6123 * (left + 0.8629)), abs=0.02)
    assert (draws.unit[..., 0] < 0.1371).mean() == pytest.approx(left / (left + 0.8629), abs=0.03)


def test_grid_agrees_with_a_long_chain_on_a_curved_ridge():
    density = LogDensity(lambda u, _: -((u[:, 1] - 0.2 - 2 * (u[:, 0] - 0.45) ** 2) / 0.1).square() - u[:, 0], 1, 2)
    rng = np.random.default_rng(0)
    chain = Emcee(sampler="emcee", steps=4000).sample(density, 4000, rng)
    grid = GRID.sample(density, 4000, rng)
    assert chain.converged.all()
    assert quantile_gap(grid, chain) < MAX_ERRORS < quantile_gap(GRID.sample(density.tempered(0.01), 4000, rng), chain)


@pytest.mark.parametrize("seed", range(3))
def test_nuts_accepts_most_proposals_after_a_short_burn_in(seed):
    sampler = Nuts(sampler="nuts", chains=2, steps=30, burn_in=25, extensions=0)
    draws = sampler.sample(mixture("round")[0], 60, np.random.default_rng(seed))
    assert len(np.unique(draws.unit[0], axis=0)) > 40


def test_a_chain_that_cannot_mix_is_extended_and_then_reported():
    density, _, _ = mixture("modes")
    calls = []
    counted = LogDensity(lambda u, which: calls.append(1) or density.function(u, which), 1, 2)
    draws = Emcee(sampler="emcee", steps=200, burn_in=100, extensions=2).sample(counted, 500, np.random.default_rng(0))
    assert not draws.converged[0]
    assert draws.r_hat[0] > 1.05
    assert 2 * 800 <= len(calls) < 2 * 900


@pytest.mark.parametrize(
    "sampler",
    [GRID, Smc(sampler="smc", most_moves=10), Emcee(sampler="emcee", steps=40, burn_in=10, extensions=0)],
    ids=lambda sampler: sampler.sampler,
)
def test_a_density_that_is_nowhere_defined_ends_unconverged(sampler):
    draws = sampler.sample(LogDensity(lambda u, _: u[:, 0] * torch.nan, 1, 2), 200, np.random.default_rng(0))
    assert not draws.converged[0]
    assert ((draws.unit >= 0) & (draws.unit <= 1)).all()


def test_smc_fills_the_thin_end_of_a_curved_ridge_and_leaves_idle_parameters_uniform():
    """Proposals that are fitted to the very particles that they move would fail both."""

    def ridge(unit, _):
        return -(((unit[:, 1] - 0.75 - (unit[:, 0] + 0.01).log() / 23) / 0.004) ** 2) / 2

    unit = SMC.sample(LogDensity(ridge, 1, 9), 4000, np.random.default_rng(0)).unit[0]
    assert (unit[:, 0] < 0.1).mean() == pytest.approx(0.1, abs=0.02)
    assert 12 * unit[:, 2:].var(0).mean() == pytest.approx(1, abs=0.025)
