"""Every estimator, sampler and check under normal, truncated normal and log-uniform priors, against closed forms.

Each problem has two parameters, and x = y + noise, where y is θ, or log θ under a log-uniform prior. So the posterior
of y is a truncated normal.
"""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import stats

from reion.inference.calibration.checks import diagnose
from reion.inference.calibration.correction import Correction
from reion.inference.calibration.recovery import recovery
from reion.inference.calibration.scores import score
from reion.inference.design import grid_nodes
from reion.inference.estimators.bnre import Bnre
from reion.inference.estimators.coordinates import Coordinates
from reion.inference.estimators.delfi import Delfi
from reion.inference.estimators.ensemble import Ensemble, fit_prepared
from reion.inference.estimators.gaussian import Gaussian
from reion.inference.estimators.npe import Npe
from reion.inference.estimators.preparation import prepare
from reion.inference.prior import Prior
from reion.inference.samplers.base import LogDensity
from reion.inference.samplers.direct import Direct
from reion.inference.samplers.emcee import Emcee
from reion.inference.samplers.grid import Grid
from reion.inference.samplers.nuts import Nuts
from reion.inference.samplers.smc import Smc

NOISE = 0.3
GRID, DIRECT = Grid(sampler="grid"), Direct(sampler="direct")


class Problem(NamedTuple):
    prior: Prior
    observed: np.ndarray

    def y(self, unit):
        theta = self.prior.from_unit(unit)
        return np.stack([np.log(v) if name == "log" else v for name, v in zip(self.prior.names, theta.T)]).T

    def simulate(self, unit, rng):
        return self.y(unit) + NOISE * rng.standard_normal(unit.shape)

    def posterior(self, x):
        """The normal priors are N(1, 1), and the log-uniform one has no precision in y."""
        precision = np.array([name != "log" for name in self.prior.names])
        sigma = (precision + NOISE**-2) ** -0.5
        mean, (low, high) = (precision + x / NOISE**2) * sigma**2, self.y(np.array([[0.0, 0.0], [1.0, 1.0]]))
        return stats.truncnorm((low - mean) / sigma, (high - mean) / sigma, mean, sigma)


NORMAL, CUT, LOG = {"normal": [1.0, 1.0]}, {"normal": [1.0, 1.0], "range": [0.5, 9.0]}, {"log_uniform": [1e-2, 1e2]}
PROBLEMS = {
    # The second and third posteriors are centred 2.5σ above and below the prior's mean.
    "normal": Problem(Prior({"normal": NORMAL, "cut": CUT}), np.array([[1.3, 1.8], [3.725, 0.5], [-1.725, 1.2]])),
    "log": Problem(Prior({"log": LOG, "fixed": 3.0, "cut": CUT}), np.array([[0.0, 1.0], [-4.4, 2.5], [3.0, 0.4]])),
}
ESTIMATORS = {
    "npe": Npe(kind="npe", transforms=2, training={"epochs": 12}),
    "unbounded npe": Npe(kind="npe", flow="maf", transforms=2, bounded=False, training={"epochs": 20}),
    "delfi": Delfi(kind="delfi", components=[1], transforms=0, training={"epochs": 20}),
    "bnre": Bnre(kind="bnre", gamma=10.0),
}


@functools.cache
def fitted(name, problem):
    problem, rng = PROBLEMS[problem], np.random.default_rng(0)
    unit = rng.random((6000, 2))
    prepared = prepare(ESTIMATORS[name], 0, unit, problem.simulate(unit, rng), np.arange(6000), prior=problem.prior)
    return Ensemble(ESTIMATORS[name], 2, [fit_prepared(prepared, 0)[0]])


def assert_exact(problem, unit, observed, shift, stretch):
    y, exact = problem.y(unit), problem.posterior(observed)
    np.testing.assert_allclose((y.mean(1) - exact.mean()) / exact.std(), 0, atol=shift)
    np.testing.assert_allclose(y.std(1), exact.std(), rtol=stretch)


# An unbounded flow blurs a prior's sharp edge, whatever the prior, and one "log" posterior lies against such an edge.
CASES = [(name, problem) for name in ESTIMATORS for problem in PROBLEMS if (name, problem) != ("unbounded npe", "log")]


@pytest.mark.parametrize(("name", "problem"), CASES)
def test_every_network_finds_the_posterior(name, problem):
    density, problem = fitted(name, problem).given(PROBLEMS[problem].observed), PROBLEMS[problem]
    for sampler in (GRID, DIRECT) if density.draw else (GRID,):
        draws = sampler.sample(density, 4000, np.random.default_rng(0))
        assert draws.converged.all()
        # A classifier is the least precise, and it sees some 40 simulations beyond 2.5σ.
        assert_exact(problem, draws.unit, problem.observed, *((0.6, 0.35) if name == "bnre" else (0.35, 0.25)))
        if name == "npe":
            np.testing.assert_allclose(draws.log_norm, 0, atol=0.03)


@pytest.mark.parametrize("entry", [NORMAL, CUT, LOG], ids=["normal", "cut", "log"])
def test_the_gaussian_likelihood_finds_the_posterior_where_the_grid_has_nodes(entry):
    prior, rng = Prior({"a": entry}), np.random.default_rng(0)
    to_y, unit = np.log if entry is LOG else np.asarray, grid_nodes([1000], rng, 200_000)
    x, estimator = to_y(prior.from_unit(unit)) + NOISE * rng.standard_normal(unit.shape), Gaussian(kind="gaussian")
    weights, _ = fit_prepared(prepare(estimator, 0, unit, x, np.arange(len(x)), prior=prior), 0)
    points, observed = (np.arange(100_000)[:, None] + 0.5) / 100_000, np.array([[0.6], [3.725]])
    y, density = to_y(prior.from_unit(points))[:, 0], Ensemble(estimator, 1, [weights]).given(observed)
    for index, (value,) in enumerate(observed):
        ours, exact = np.exp(density(points, index)), stats.norm.pdf(value, y, NOISE)
        assert np.abs(ours.cumsum() / ours.sum() - exact.cumsum() / exact.sum()).max() < 0.05


def exact_density(problem, x):
    def log_likelihood(unit, which):
        return torch.tensor(stats.norm.logpdf(x[which.numpy()], problem.y(unit.numpy()), NOISE).sum(1))

    return LogDensity(log_likelihood, len(x), 2, 2**16)


@pytest.mark.parametrize(
    "sampler",
    [GRID, Smc(sampler="smc"), pytest.param(Emcee(sampler="emcee"), marks=pytest.mark.long)],
    ids=lambda sampler: sampler.sampler,
)
def test_every_sampler_reaches_the_tails(sampler):
    # The posteriors are centred 2.5σ above and 3.7σ below the prior's mean.
    problem, observed = PROBLEMS["normal"], np.array([[3.725, 0.5], [-3.0, 1.2]])
    draws = sampler.sample(exact_density(problem, observed), 2000, np.random.default_rng(0))
    assert draws.converged.all()
    assert_exact(problem, draws.unit, observed, 0.2, 0.12)


def test_nuts_follows_gradients_into_the_tail():
    problem = PROBLEMS["normal"]
    density = fitted("delfi", "normal").given(problem.observed[1:2])
    draws = Nuts(sampler="nuts", chains=2, steps=100, burn_in=50, extensions=0).sample(
        density, 200, np.random.default_rng(0)
    )
    assert_exact(problem, draws.unit, problem.observed[1:2], 0.6, 0.35)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_checks_pass_exact_posteriors_and_fail_those_that_count_the_data_twice(name):
    problem, rng = PROBLEMS[name], np.random.default_rng(0)
    truth = rng.random((200, 2))
    x = problem.simulate(truth, rng)
    exact, twice = (
        diagnose(score(GRID.sample(density, 300, rng), density, truth, Correction(), rng), problem.prior)
        for density in (exact_density(problem, x), exact_density(problem, x).tempered(2))
    )
    assert (exact["verdict"], twice["verdict"]) == ("calibrated", "overconfident")
    ends = problem.posterior(x).ppf(np.array([0.16, 0.84])[:, None, None])
    if name == "log":
        ends[..., 0] = np.exp(ends[..., 0])
    widths = list(exact["sharpness"]["widths"]["68"].values())
    np.testing.assert_allclose(widths, (ends[1] - ends[0]).mean(0), rtol=0.05)


def test_r2_of_a_log_uniform_parameter_is_that_of_its_logarithm():
    prior, rng = Prior({"a": LOG}), np.random.default_rng(0)
    truth = prior.from_unit(rng.random((20_000, 1)))
    found = recovery(truth * np.exp(rng.standard_normal(truth.shape)), truth, prior.names, prior)
    assert found["r2"]["a"] == pytest.approx(1 - 12 / np.log(1e4) ** 2, abs=0.01)


def test_the_members_coordinates_are_linear_in_a_normal_parameter_unless_the_summaries_estimate_its_quantile():
    prior = Prior({"a": NORMAL, "b": [0, 1], "c": CUT, "d": {"normal": [0, 2], "range": [-9, -4]}})
    coordinates, unit = Coordinates.of(prior), np.random.default_rng(0).random((500, 4))
    theta, (points, log_jacobian) = prior.from_unit(unit), coordinates.with_log_jacobian(torch.tensor(unit))
    np.testing.assert_allclose(points, (theta - prior.low) / prior.width, atol=1e-9)
    np.testing.assert_allclose(coordinates.to_unit(points.numpy()), unit, atol=1e-9)
    np.testing.assert_allclose(log_jacobian, -prior.log_density(theta) - np.log(prior.width).sum(), atol=1e-9)
    assert coordinates.suited_to(unit, np.column_stack([unit[:, :2], theta[:, 2:]])).axes.tolist() == [2, 3]


def test_data_that_need_reducing_give_the_posterior_of_quadrature():
    prior, rng, times = Prior({"cycles": {"normal": [4.0, 0.5]}}), np.random.default_rng(0), np.linspace(0, 1, 100)

    def wave(cycles):
        return np.sin(2 * np.pi * cycles * times)

    unit, estimator = rng.random((2000, 1)), ESTIMATORS["npe"]
    x = wave(prior.from_unit(unit)) + NOISE * rng.standard_normal((2000, 100))
    prepared = prepare(estimator, 0, unit, x, np.arange(2000), values_to_reduce=100, prior=prior)
    observed = wave(np.array([[2.75], [3.8], [4.4], [5.25]])) + NOISE * rng.standard_normal((4, 100))
    draws = DIRECT.sample(Ensemble(estimator, 1, [fit_prepared(prepared, 0)[0]]).given(observed), 2000, rng)
    cycles, nodes = prior.from_unit(draws.unit)[..., 0], np.linspace(2, 6, 4001)
    weights = np.exp(-np.square(observed[:, None] - wave(nodes[:, None])).sum(2) / NOISE**2 / 2) * stats.norm.pdf(
        nodes, 4, 0.5
    )
    mean = weights @ nodes / weights.sum(1)
    sigma = np.sqrt(weights @ nodes**2 / weights.sum(1) - mean**2)
    np.testing.assert_allclose((cycles.mean(1) - mean) / sigma, 0, atol=0.6)
    np.testing.assert_allclose(cycles.std(1), sigma, rtol=0.35)
