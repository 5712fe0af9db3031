"""The tests of a likelihood's fit, against the χ² of linear problems."""

import numpy as np
import pytest
from explicit_problems import BlackBoxTerm, TableTerm, build_posterior, sample_on_grid
from scipy import stats

from reion.inference.rounds.goodness_of_fit import assess_fit
from reion.reporting.goodness_of_fit import build_fit_attributes, describe_misfits

DATA = np.array([0.33, 0.21, 0.42, 0.16, 0.29, 0.45, 0.24, 0.37, 0.13, 0.40])


def assess_terms(value_count, scatter=1e-4, **terms):
    normal = np.random.default_rng(0).standard_normal((200, value_count * len(terms)))
    residuals = np.split(scatter * np.sqrt(200) * np.linalg.qr(normal)[0], len(terms), 1)
    return assess_fit(build_posterior(terms, dict(zip(terms, residuals))), sample_on_grid)


@pytest.mark.parametrize(("scatter", "is_flagged"), [(0.1, False), (1e-4, True)])
def test_chi_squared_counts_the_scatter_and_the_fitted_parameter(scatter, is_flagged):
    (result,) = assess_terms(10, scatter, table=TableTerm(DATA, 0.05))
    chi_squared = np.square(DATA - DATA.mean()).sum() / (0.05**2 + scatter**2)
    assert result["chi_squared"] == pytest.approx(chi_squared, abs=0.3)
    assert result["degrees_of_freedom"] == pytest.approx(9, abs=0.3)
    assert result["flagged"] is is_flagged


def test_satisfied_limits_do_not_hide_one_that_is_violated():
    limits = np.array([-1.3, *np.full(19, 2.0)])  # the prior ends at −1, which is 6σ above the first
    (result,) = assess_terms(20, table=TableTerm(limits, 0.05, "upper"))
    assert (result["chi_squared"], result["degrees_of_freedom"]) == (pytest.approx(36, abs=1.5), 1)
    assert "no point of the prior fits `table`" in describe_misfits([result])
    assert assess_terms(19, table=TableTerm(limits[1:], 0.05, "upper"))[0]["p_value"] == 1


@pytest.mark.parametrize("tension", [1.0, 2.5, 4.5])
def test_a_conflict_has_the_significance_of_the_difference(tension):
    second_value = 0.3 + tension * np.hypot(0.02, 0.02)
    function = BlackBoxTerm(lambda values: 17 - np.square((values[:, 0] - second_value) / 0.02) / 2)
    results = assess_terms(1, table=TableTerm([0.3], 0.02), function=function)
    for result in results:
        assert stats.norm.isf(result["conflict_p_value"] / 2) == pytest.approx(tension, abs=0.25)
        assert result["alone_p_value"] > 0.5 and result["flagged"] is (tension > 4)
    assert describe_misfits(results).count("conflicts with the other data") == (2 if tension > 4 else 0)
    attributes = build_fit_attributes(results)
    assert attributes["fit_p_value"] == min(attributes["fit_p_value_table"], attributes["fit_p_value_function"])


@pytest.mark.parametrize("constant", [0.0, -500.0])
def test_the_deviance_of_a_function_is_its_chi_squared_whatever_its_normalisation(constant):
    term = BlackBoxTerm(lambda values: constant - np.square((values - DATA) / 0.05).sum(1) / 2)
    (result,) = assess_terms(10, 0.1, function=term)
    assert result["chi_squared"] == pytest.approx(np.square(DATA - DATA.mean()).sum() / 0.0125, abs=0.3)
    assert result["degrees_of_freedom"] == 10


def test_a_function_of_a_mean_beyond_the_prior_is_flagged():
    (result,) = assess_terms(20, function=BlackBoxTerm(lambda values: -(((values.mean(1) - 1.25) / 0.05) ** 2) / 2))
    assert result["degrees_of_freedom"] == 1 and result["flagged"]


@pytest.mark.parametrize("compute_sigma", [lambda value: np.exp(value - 3), lambda value: np.abs(value) / 6])
def test_a_predicted_standard_deviation_is_no_misfit(compute_sigma):
    term = BlackBoxTerm(lambda values: stats.norm.logpdf(0.3, values[:, 0], compute_sigma(values[:, 1])))
    assert not assess_terms(2, 0.01, function=term)[0]["flagged"]


@pytest.mark.parametrize(
    ("function", "is_flagged"),
    [(lambda values: -(((values[:, 0] - 1.5) / 0.1) ** 2) / 2, True), (lambda values: 20 * values[:, 0], False)],
)
def test_a_fraction_that_reaches_its_bound_misfits_data_beyond_it_but_not_a_limit(function, is_flagged):
    residuals = np.random.default_rng(0).normal(0, 1e-4, (50, 1))
    posterior = build_posterior({"function": BlackBoxTerm(function)}, {"function": residuals})
    posterior.tests["function"].extremes[:] = [[0.0], [1.0]]
    assert assess_fit(posterior, sample_on_grid)[0]["flagged"] is is_flagged
