"""The default estimator and its parts, against exact posteriors. benchmarks/default_estimator.py has the full sizes."""

import numpy as np
import pytest
import torch
from exact_problems import PROBLEMS, GaussianNoise, exact_widths
from scipy import stats

from hpc.errors import BadInput
from reion.inference.compressors.auto import Auto
from reion.inference.estimators.base import Estimator, Member
from reion.inference.estimators.centring import Centring
from reion.inference.estimators.ensemble import Ensemble, fit_member, fit_prepared
from reion.inference.estimators.modes import Modes
from reion.inference.estimators.npe import Npe
from reion.inference.estimators.preparation import prepare
from reion.inference.estimators.reduction.polynomials import basis, least_squares, significant_terms
from reion.inference.estimators.reduction.stabiliser import Stabiliser
from reion.inference.prior import Prior
from reion.inference.samplers.direct import Direct
from reion.inference.samplers.grid import Grid

AUTO, DIRECT = Auto(kind="auto"), Direct(sampler="direct")
TIMES = np.linspace(0, 1, 200)
WAVE_IN_UNKNOWN_NOISE = GaussianNoise(
    {"cycles": [2.0, 6.0], "sigma": [0.2, 0.6]},
    1500,
    lambda cycles, sigma: np.sin(2 * np.pi * cycles * TIMES),
    lambda cycles, sigma: sigma,
)


def fitted(problem, simulations, fresh, **settings):
    """The prior, and for fresh simulations their parameters, data and posteriors."""
    prior, rng = Prior(problem.prior), np.random.default_rng(0)
    unit = rng.random((simulations + fresh, len(prior)))
    x = np.array([problem.simulate(theta, rng) for theta in prior.from_unit(unit)])
    summaries, estimator = AUTO.network(x.shape[1:], prior)(torch.tensor(x)).numpy(), Npe(kind="npe", **settings)
    columns = unit[:simulations], summaries[:simulations], np.arange(simulations)
    weights, _ = fit_prepared(prepare(estimator, 0, *columns, values_to_reduce=AUTO.values_to_reduce(x.shape[1:])), 0)
    density = Ensemble(estimator, len(prior), [weights]).given(summaries[simulations:])
    return prior, prior.from_unit(unit[simulations:]), x[simulations:], density


@pytest.mark.parametrize(
    ("problem", "simulations"),
    [
        (PROBLEMS["few_repeats"], 400),
        (PROBLEMS["ten_decades"], 1000),
        pytest.param(WAVE_IN_UNKNOWN_NOISE, 1500, marks=pytest.mark.long),
    ],
    ids=["few_repeats", "ten_decades", "wave_in_unknown_noise"],
)
def test_it_has_the_exact_width_and_covers(problem, simulations):
    prior, truth, x, density = fitted(problem, simulations, 200, training={"epochs": 15})
    rng = np.random.default_rng(1)
    samples = prior.from_unit(DIRECT.sample(density, 300, rng).unit)
    exact = [exact_widths(problem, *one, rng, points=500) for one in zip(x[:20], truth, samples)]
    assert (samples[:20].std(1).mean(0) / np.mean(exact, 0) < 1.3).all()
    low, high = np.quantile(samples, [0.025, 0.975], axis=1)
    assert (((low < truth) & (truth < high)).sum(0) >= stats.binom.ppf(0.001, 200, 0.95)).all()


@pytest.mark.long
def test_several_modes_are_kept_and_direct_draws_are_those_of_the_density():
    problem = GaussianNoise({"a": [-1.0, 1.0]}, 0, lambda a: np.abs(a) * np.ones(1), 0.01)
    prior, truth, _, density = fitted(problem, 1500, 8, training={"epochs": 20}, mixtures=1)
    rng = np.random.default_rng(0)
    direct, grid = (sampler.sample(density, 2000, rng) for sampler in (DIRECT, Grid(sampler="grid")))
    np.testing.assert_allclose(direct.log_norm, grid.log_norm, atol=0.02)
    assert max(stats.ks_2samp(*pair).statistic for pair in zip(direct.unit[..., 0], grid.unit[..., 0])) < 0.07
    samples = prior.from_unit(direct.unit)[..., 0]
    assert ((np.abs(np.abs(samples) - np.abs(truth)) < 0.05).mean(1) > 0.9).all()
    np.testing.assert_allclose((samples > 0).mean(1), 0.5, atol=0.15)


def test_a_simulator_without_noise_gets_a_narrow_posterior_around_the_truth():
    problem = GaussianNoise({"a": [0.0, 1.0], "b": [0.0, 1.0]}, 0, lambda a, b: a * TIMES[::4] + b**2, 0.0)
    _, truth, _, density = fitted(problem, 600, 16, training={"epochs": 8})
    draws = DIRECT.sample(density, 200, np.random.default_rng(0)).unit
    assert np.median(np.abs(draws - truth[:, None])) < 0.005


def test_a_tempered_density_is_sampled_as_it_is_and_not_as_the_flow():
    *_, density = fitted(PROBLEMS["ten_decades"], 300, 2, training={"epochs": 2})
    rng = np.random.default_rng(0)
    plain, tempered = (DIRECT.sample(density.tempered(power), 2000, rng).unit.std(1) for power in (1, 0.25))
    np.testing.assert_allclose(tempered / plain, 2, rtol=0.15)


@pytest.mark.parametrize("kind", [Centring, Modes])
def test_a_density_with_any_weights_is_normalised_and_is_that_of_its_draws(kind):
    torch.manual_seed(0)
    network = kind(2, 3).requires_grad_(False)
    for weights in network.parameters():
        weights.add_(0.1 * torch.randn_like(weights))
    points = (torch.cartesian_prod(*[torch.arange(120)] * 2) + 0.5) / 120
    x = torch.tensor([0.3, -1.0, 0.5]).expand(len(points), 3)
    if kind is Centring:
        quantiles = torch.rand(len(x), 2)
        draws, log_density = network.inverse(quantiles, x), network(points, x)[0]
        torch.testing.assert_close(network(draws.float(), x)[1], quantiles, atol=1e-4, rtol=0)
    else:
        draws, log_density = network.draw(x), network(points, x)
    assert log_density.exp().mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(log_density.exp() @ points / len(points), draws.mean(0), atol=0.01)


def test_the_series_grows_only_along_the_parameter_that_needs_it():
    rng = np.random.default_rng(0)
    unit = rng.random((2000, 3))
    mean = np.sin(20 * unit[:, :1] * TIMES) + unit[:, 1:2]
    terms = significant_terms(unit, mean + 0.1 * rng.standard_normal(mean.shape), 500)
    assert terms[:, 0].max() > 10 and terms[:, 1:].max() == 1 and len(terms) < 25
    assert np.abs(basis(unit, terms) @ least_squares(basis(unit, terms), mean) - mean).max() < 0.05


def test_each_column_gets_the_transform_that_evens_its_noise():
    rng = np.random.default_rng(0)
    unit, noise = rng.random((1000, 1)), rng.standard_normal(1000)
    level = 10 ** (3 * unit[:, 0] + 1)
    data = np.column_stack([1e9 + level + 100 * noise, rng.poisson(level), -level * np.exp(0.1 * noise), 0 * level])
    stabiliser = Stabiliser.fit(unit, data)
    np.testing.assert_allclose(stabiliser.power[:3], [1, 0.5, 0], atol=1e-3)
    assert np.isfinite(stabiliser(data)).all()


@pytest.mark.parametrize("shape", [(3,), (20_001,), (64, 64), (3, 1000), (20, 21, 22)])
def test_any_array_is_compressed_to_block_means_and_a_blank_stays_finite(shape):
    x = torch.stack([torch.full(shape, 7.0), torch.zeros(shape), torch.randn(shape)]).double()
    summaries, values = AUTO.network(shape, Prior({"a": [0, 1]}))(x), AUTO.values_to_reduce(shape)
    assert min(np.prod(shape), 1024) <= values <= 2048 and summaries.isfinite().all()
    torch.testing.assert_close(summaries[0, :values], torch.full((values,), 7.0).double())


def test_an_estimator_that_is_not_neural_is_fitted_or_refused():
    class Counting(Member):
        def fit(self, unit, x):
            self.register_buffer("rows", torch.tensor(len(x)))

    def fit(kind):
        class Own(Estimator):
            members = property(lambda self: 1)

            def member(self, index, parameters, summaries):
                return kind()

        unit = np.random.default_rng(0).random((30, 1))
        return fit_member(Own(kind="own"), 0, 0, unit, unit, np.arange(30))[0]

    assert fit(Counting)["member.rows"] == 30
    with pytest.raises(BadInput, match="without being fitted"):
        fit(Member)
