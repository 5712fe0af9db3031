"""The average of a likelihood over the simulator's scatter, against closed forms and quadrature."""

import numpy as np
import pytest
from explicit_problems import PRIOR, BlackBoxTerm, TableTerm, build_posterior, sample_on_grid
from scipy import special, stats

from reion.inference.rounds.denoising import denoise_values
from reion.inference.rounds.error_covariance import estimate_error_factor
from reion.inference.rounds.marginalisation import MAX_ERROR

GRID, LEVELS = np.linspace(-1, 1, 4001), [0.16, 0.5, 0.84]
SCATTER, SIGMA = 0.1, 0.05


def draw_white_noise(value_count, row_count=400):
    """Return residuals whose second moment is exactly SCATTER² times the identity."""
    normal = np.random.default_rng(1).standard_normal((row_count, value_count))
    return SCATTER * np.sqrt(row_count) * np.linalg.qr(normal)[0]


def draw_data(value_count):
    return np.random.default_rng(2).normal(0.3, np.hypot(SCATTER, SIGMA), value_count)


def assert_posterior_matches(posterior, exact_log_likelihood):
    marginalised, draws = posterior.sample_marginalised(sample_on_grid, 4000)
    exact = np.quantile(GRID, LEVELS, weights=special.softmax(exact_log_likelihood), method="inverted_cdf")
    actual = np.quantile(PRIOR.from_unit(draws.unit[0]), LEVELS)
    np.testing.assert_allclose(actual, exact, atol=0.12 * (exact[2] - exact[0]) / 2)
    assert marginalised.measure_integration_error(draws.unit[0]) < MAX_ERROR


@pytest.mark.parametrize(("value_count", "sigma"), [(1, SIGMA), (3, 0.001), (10, SIGMA), (30, SIGMA)])
def test_scatter_adds_to_the_variance_of_a_gaussian_function(value_count, sigma):
    data = draw_data(value_count)
    term = BlackBoxTerm(lambda values: -np.square((values - data) / sigma).sum(1) / 2)
    posterior = build_posterior({"f": term}, {"f": draw_white_noise(value_count)})
    assert_posterior_matches(posterior, stats.norm.logpdf(GRID[:, None], data, np.hypot(SCATTER, sigma)).sum(1))


@pytest.mark.parametrize(("measurement_count", "limit_count"), [(0, 1), (0, 10), (4, 4)])
def test_scatter_softens_limits(measurement_count, limit_count):
    measured, limits = np.split(draw_data(measurement_count + limit_count), [measurement_count])
    limits = limits + SCATTER

    def compute_log_likelihood(values, sigma=SIGMA):
        log_likelihood = stats.norm.logpdf(values[:, :measurement_count], measured, sigma).sum(1)
        return log_likelihood + special.log_ndtr((limits - values[:, measurement_count:]) / sigma).sum(1)

    value_count = measurement_count + limit_count
    posterior = build_posterior({"f": BlackBoxTerm(compute_log_likelihood)}, {"f": draw_white_noise(value_count)})
    exact = compute_log_likelihood(np.tile(GRID[:, None], value_count), np.hypot(SCATTER, SIGMA))
    assert_posterior_matches(posterior, exact)


def test_scatter_that_two_likelihoods_share_is_counted_once():
    shared = draw_white_noise(1) * np.ones(5)
    terms = {"first": TableTerm(np.full(5, 0.28), SIGMA), "second": TableTerm(np.full(5, 0.32), SIGMA)}
    posterior = build_posterior(terms, {"first": shared, "second": shared})
    assert_posterior_matches(posterior, stats.norm.logpdf(GRID, 0.3, np.sqrt(SCATTER**2 + SIGMA**2 / 10)))


def test_an_integral_that_few_nodes_dominate_reports_its_error():
    term = BlackBoxTerm(lambda values: -np.square((np.abs(values - 0.3) - 0.1) / 0.01).sum(1) / 2)  # 2¹⁰ narrow modes
    posterior, unit = build_posterior({"f": term}, {"f": draw_white_noise(10)}), np.linspace(0.6, 0.7, 16)[:, None]
    assert posterior.marginalise_errors(unit).measure_integration_error(unit) > MAX_ERROR


def test_values_that_a_function_ignores_get_no_errors_and_fractions_stay_in_range():
    posterior = build_posterior(
        {"f": BlackBoxTerm(lambda values: np.log(values[:, 2]))}, {"f": draw_white_noise(4) / 9}
    )
    posterior.tests["f"].extremes[:] = [[0.1], [0.9]]
    model = posterior.error_model
    assert model.columns.tolist() == [2, 4] and model.rank == 1
    values = model.add_offsets(np.full(5, 0.5), np.array([[-2.0, 0], [2.0, 0]]))[:, 2]
    assert 0 < values[0] < 0.001 and values[1] == 1


@pytest.mark.parametrize(("value_count", "correlation"), [(10, 0.0), (300, 0.0), (30, 0.5), (100, 0.02)])
def test_the_error_of_a_mean_is_estimated_from_few_residuals(value_count, correlation):
    rng = np.random.default_rng(3)
    covariance = (1 - correlation) * np.eye(value_count) + correlation
    residuals = rng.multivariate_normal(np.zeros(value_count), covariance, 100)
    factor = estimate_error_factor(residuals, rng.random((100, 1)) * np.ones(value_count), 1)
    estimated, exact = (np.linalg.inv(matrix).sum() ** -0.5 for matrix in (factor @ factor.T, covariance))
    assert estimated == pytest.approx(exact, rel=0.2)


def test_only_values_that_scatter_dominates_are_smoothed():
    rng = np.random.default_rng(4)
    unit = np.concatenate([rng.random(200), rng.normal(0.6, 0.02, 200)])[:, None]
    means, noise = np.hstack([np.sin(3 * unit), np.sin(3 * unit)]), rng.normal(0, [0.1, 0.001], (400, 2))
    test_rows = np.arange(200, 400, 2)
    values, residuals = denoise_values(unit, means + noise, test_rows, 1.1 * noise[test_rows])
    assert np.abs(values - means)[test_rows, 0].max() < 0.02
    assert residuals[:, 0].std() == pytest.approx(noise[test_rows, 0].std(), rel=0.03)
    np.testing.assert_array_equal(values[:, 1], (means + noise)[:, 1])
