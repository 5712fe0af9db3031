"""Products of posteriors and likelihoods, against Gaussian closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import ndtri

from hpc.errors import BadInput
from reion.inference.calibration.correction import Correction, Frames
from reion.inference.prior import Prior
from reion.inference.products import corrected_density, joint_posterior
from reion.inference.samplers.base import IMPOSSIBLE, LogDensity
from reion.inference.samplers.grid import Grid
from reion.inference.samplers.nuts import Nuts
from reion.inference.samplers.smc import Smc

GRID, SMC = Grid(sampler="grid"), Smc(sampler="smc")
MOVE = Correction(0.6, [0.5, -0.3], [[1.2, 0.0], [0.4, 0.7]])


def gaussians(centres, sigma, transform=lambda unit: unit):
    """Unnormalised Gaussian likelihoods, one for each centre."""
    centres, sigma = torch.tensor(np.array(centres, float)), torch.tensor(sigma)

    def function(unit, which):
        return 3 - ((transform(unit) - centres[which]) / sigma).square().sum(1) / 2

    return LogDensity(function, *centres.shape)


def joint(density, correction=Correction(), sampler=GRID, **terms):  # noqa: B008
    return joint_posterior(density, correction, sampler, 4000, np.random.default_rng(0), **terms)


def assert_gaussian(values, mean, sigma):
    np.testing.assert_allclose((values.mean(0) - mean) / sigma, 0, atol=0.1)
    np.testing.assert_allclose(values.std(0), sigma, rtol=0.07)


@pytest.mark.parametrize("correction", [Correction(), Correction(0.5), MOVE])
def test_the_corrected_density_is_normalised_and_describes_the_corrected_draws(correction):
    density = gaussians([[0.3, 0.6], [0.9, 0.2]], [0.05, 0.08])
    draws = GRID.sample(density.tempered(correction.power), 20_000, np.random.default_rng(0))
    corrected = corrected_density(density, correction, draws)
    z = np.stack(np.meshgrid(*2 * [np.linspace(-5.5, 5.5, 300)]), -1).reshape(-1, 2)
    points = stats.norm.cdf(z)
    mass = np.exp(corrected.of_all(np.stack([points, points]))) * stats.norm.pdf(z).prod(1) * (11 / 299) ** 2
    np.testing.assert_allclose(mass.sum(1), 1, atol=0.01)
    np.testing.assert_allclose(mass @ points, correction.move(draws.unit, Frames.of(draws.unit)).mean(1), atol=0.003)
    assert (corrected(np.array([[-0.01, 0.5], [0.5, 1.01]]), 0) == IMPOSSIBLE).all()
    inside = torch.tensor([[0.35, 0.55]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda unit: corrected.function(unit, torch.tensor([0])), inside)


@pytest.mark.parametrize(("count", "sampler"), [(2, SMC), (40, GRID)])
def test_a_normal_prior_counts_once(count, sampler):
    prior, sigma = Prior({"a": {"normal": [1.0, 2.0]}}), 6.0
    x = np.random.default_rng(1).normal(4, sigma, (count, 1))
    density = gaussians(x, sigma, lambda unit: 1 + 2 * torch.special.ndtri(unit.clamp(1e-9, 1 - 1e-9)))
    result, precision = joint(density, sampler=sampler), 1 / 4 + count / sigma**2
    assert result.converged and result.tail_probability > 0.01
    assert_gaussian(prior.from_unit(result.unit), (1 / 4 + x.sum() / sigma**2) / precision, precision**-0.5)


def test_each_observation_is_corrected_and_a_free_parameter_stays_free():
    centres = np.random.default_rng(2).normal(0.5, 0.02, (20, 2))
    correction = Correction(0.25, [0.5, 0.0], [[1.5, 0.0], [0.0, 1.1]])
    result = joint(gaussians(centres, [0.01, 1e3]), correction)
    assert result.converged
    assert_gaussian(result.unit[:, 0], centres[:, 0].mean() + 0.5 * 0.02, 0.03 / 20**0.5)
    assert_gaussian(ndtri(result.unit[:, 1]), 0, 1.1)


@pytest.mark.parametrize(("centre", "sampler"), [(0.52, GRID), (0.52, SMC), (0.8, Nuts(sampler="nuts"))])
def test_a_narrow_likelihood_is_found_even_in_the_far_tail(centre, sampler):
    def log_likelihood(unit, derived):
        return stats.norm.logpdf(unit[:, 0], centre, 3e-4)

    result = joint(gaussians([[0.5, 0.4]], 0.03), sampler=sampler, log_likelihood=log_likelihood)
    assert result.converged and (result.tail_probability < 1e-6) == (centre == 0.8)
    assert_gaussian(result.unit, [centre + (0.5 - centre) * 1e-4, 0.4], np.array([3e-4, 0.03]))


def test_two_modes_keep_their_weights_beside_a_hard_cut():
    def log_likelihood(unit, derived):
        modes = np.logaddexp(*(stats.norm.logpdf(unit[:, 0], centre, 0.002) for centre in (0.4, 0.7)))
        return np.where(unit[:, 1] > 0.5, modes, -np.inf)

    result = joint(gaussians([[0.5, 0.5]], 0.1), log_likelihood=log_likelihood)
    assert result.converged and result.unit[:, 1].min() > 0.5
    assert (result.unit[:, 0] > 0.55).mean() == pytest.approx(1 / (1 + np.exp(1.5)), abs=0.025)


def test_a_peak_that_the_sampler_misses_is_not_called_converged():
    def log_likelihood(unit, derived):
        return np.where((np.abs(unit - 0.4321) < 2e-4).all(1), 12.0, 0.0)

    class Blind(Grid):
        def sample(self, density, draws, rng):
            return GRID.sample(learned, draws, rng)

    learned = gaussians([[0.43, 0.43]], 0.003)
    result = joint(learned, sampler=Blind(sampler="grid"), log_likelihood=log_likelihood)
    assert not result.converged or (log_likelihood(result.unit, {}) > 0).mean() > 0.9


@pytest.mark.parametrize("values", [1, 6])
def test_a_likelihood_of_a_derived_quantity_moves_it_and_the_parameters_together(values):
    def derived(unit, noise):
        return {"q": unit[:, 0] + 0.04 * ndtri(noise).sum(1) / values**0.5}

    def log_likelihood(unit, quantities):
        return stats.norm.logpdf(quantities["q"], 0.6, 0.005)

    result = joint(gaussians([[0.5]], 0.03), log_likelihood=log_likelihood, derived=derived, derived_dimensions=values)
    total = 0.05**2 + 0.005**2
    assert result.converged
    assert_gaussian(result.unit, 0.5 + 0.1 * 0.03**2 / total, (0.03**2 - 0.03**4 / total) ** 0.5)
    assert_gaussian(result.derived["q"], 0.5 + 0.1 * 0.05**2 / total, 0.05 * 0.005 / total**0.5)


def test_quantities_that_the_likelihood_ignores_keep_their_scatter():
    result = joint(
        gaussians([[0.5]], 0.03),
        log_likelihood=lambda unit, quantities: stats.norm.logpdf(unit[:, 0], 0.6, 0.03),
        derived=lambda unit, noise: {"q": unit + 0.04 * ndtri(noise)},
        derived_dimensions=60,
    )
    assert_gaussian(result.unit, 0.55, 0.03 / 2**0.5)
    assert_gaussian(result.derived["q"] - result.unit, 0, 0.04)


@pytest.mark.parametrize(
    ("log_likelihood", "words"),
    [
        (lambda unit, _: np.where(unit[:, 0] > 0.9, np.nan, 0), r"is nan where .* quantiles \[0\.9"),
        (lambda unit, _: np.full(len(unit), np.inf), "is inf where"),
        (lambda unit, _: np.full(len(unit), -np.inf), "is -inf at all"),
        (lambda unit, _: 0.0, "one value for each point"),
    ],
)
def test_a_faulty_likelihood_is_refused(log_likelihood, words):
    with pytest.raises(BadInput, match=words):
        joint(gaussians([[0.5]], 0.03), log_likelihood=log_likelihood)
