"""The posterior of derived quantities, on a problem whose exact posterior is known."""

import json

import numpy as np
import pytest
from scipy import stats

from hpc.errors import BadInput
from hpc.weights import load_weights, save_weights
from reion.inference.derived import DerivedPosterior, diagnose_derived
from reion.inference.prior import Prior

NOISE, LATENT_NOISE = 0.02, 0.2


def functions_of(unit):
    a, b = unit[..., 0], unit[..., 1]
    return {"skewed": 10 ** (38 + 6 * a + b**2), "bounded": np.stack([(2 * a - b).clip(0, 1), np.sin(5 * a) * b], -1)}


def simulate(count, rng):
    """The data measure both parameters and a latent variable, of which the parameters say nothing."""
    unit, latent = rng.random((count, 2)), rng.standard_normal(count)
    x = np.column_stack([rng.normal(unit, NOISE), rng.normal(latent, LATENT_NOISE)])
    common = rng.standard_normal((count, 1))
    extras = {
        "latent": np.exp(latent),
        "count": rng.poisson(1 + 6 * unit[:, 0]),
        "pair": unit + 0.3 * common + 0.1 * rng.standard_normal((count, 2)),
        "constant": np.full(count, 0.1),
    }
    return unit, x, functions_of(unit) | extras


def exact_draws(x, rng, sigma=NOISE):
    centre = x[:, None, :2]
    return stats.truncnorm.ppf(rng.random((len(x), 200, 2)), -centre / sigma, (1 - centre) / sigma, centre, sigma)


@pytest.fixture(scope="module")
def posterior():
    return DerivedPosterior.fit(*simulate(3000, np.random.default_rng(0)), np.arange(3000), seed=0)


@pytest.fixture(scope="module")
def held_out(posterior):
    rng = np.random.default_rng(1)
    _, x, truths = simulate(400, rng)
    unit = exact_draws(x, rng)
    return unit, x, truths, posterior.draw(unit, x, rng)


def test_every_kind_of_quantity_is_calibrated(held_out):
    *_, truths, draws = held_out
    results = json.loads(json.dumps(diagnose_derived(draws, truths, np.random.default_rng(2))))
    assert {name: result["verdict"] for name, result in results.items()} == dict.fromkeys(truths, "calibrated")


def test_a_function_of_the_parameters_is_as_narrow_as_that_function_of_their_draws(held_out):
    unit, _, _, draws = held_out
    exact = functions_of(unit)
    assert np.median(np.log(draws["skewed"]).std(1) / np.log(exact["skewed"]).std(1)) == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(draws["bounded"].std(1).mean(0), exact["bounded"].std(1).mean(0), rtol=0.1)


def test_a_latent_quantity_is_measured_by_the_data(held_out):
    _, x, _, draws = held_out
    latent, sigma = np.log(draws["latent"]), (1 + LATENT_NOISE**-2) ** -0.5
    assert np.median(latent.std(1)) == pytest.approx(sigma, rel=0.1)
    assert np.median(np.abs(latent.mean(1) - x[:, 2] / (1 + LATENT_NOISE**2))) < 0.2 * sigma


def test_bounds_whole_numbers_constants_and_correlations_are_kept(held_out):
    unit, _, _, draws = held_out
    assert draws["bounded"][..., 0].min() == 0 and draws["bounded"][..., 0].max() == 1
    assert (draws["count"] % 1 == 0).all() and (draws["constant"] == 0.1).all()
    assert np.corrcoef((draws["pair"] - unit).reshape(-1, 2).T)[0, 1] == pytest.approx(0.9, abs=0.03)


def test_calibration_widens_only_what_covers_too_little(posterior, held_out):
    unit, x, truths, _ = held_out
    rng = np.random.default_rng(3)
    assert (posterior.calibrated(unit, x, truths, rng).stretch == 1).all()
    widened = posterior.calibrated(exact_draws(x, rng, NOISE / 2), x, truths, rng)
    _, x, truths = simulate(400, rng)
    narrow = exact_draws(x, rng, NOISE / 2)
    before, after = (diagnose_derived(one.draw(narrow, x, rng), truths, rng) for one in (posterior, widened))
    assert before["skewed"]["verdict"] == "overconfident"
    assert 0.62 < after["skewed"]["coverage"]["68"] < 0.85
    assert after["latent"]["mean_sigma"] == pytest.approx(before["latent"]["mean_sigma"], rel=0.02)


def test_a_saved_posterior_gives_the_same_values(posterior, held_out, tmp_path):
    unit, x, *_ = held_out
    save_weights(tmp_path / "derived", *posterior.state())
    loaded = DerivedPosterior.from_state(*load_weights(tmp_path / "derived"))
    noise = np.random.default_rng(4).random((200, loaded.dimensions))
    assert loaded.shapes == posterior.shapes and loaded.dimensions == 8
    np.testing.assert_equal(loaded.at(unit[0], x[0], noise), posterior.at(unit[0], x[0], noise))


def test_a_function_of_normal_parameters_is_reproduced_after_loading():
    rng, prior = np.random.default_rng(7), Prior({"a": {"normal": [0, 1]}, "b": {"normal": [0, 1]}})
    theta = rng.standard_normal((700, 2))
    unit, x, q = prior.to_unit(theta), rng.normal(theta, 0.05), theta[:, 0] + theta[:, 1] ** 2
    fitted = DerivedPosterior.fit(unit[:500], x[:500], {"q": q[:500]}, np.arange(500), 0, prior=prior)
    draws = DerivedPosterior.from_state(*fitted.state()).draw(unit[500:, None], x[500:], rng)
    assert np.quantile(np.abs(draws["q"][:, 0] - q[500:]), 0.95) < 0.005


def test_long_data_are_reduced_without_losing_a_latent_quantity():
    rng = np.random.default_rng(5)
    causes, patterns = rng.random((2200, 3)), np.linalg.qr(rng.standard_normal((150, 3)))[0].T
    x = rng.normal(causes @ patterns, NOISE)
    fitted = DerivedPosterior.fit(causes[:2000, :2], x[:2000], {"q": causes[:2000, 2]}, np.arange(2000), 0, 150)
    draws = fitted.draw(exact_draws(x[2000:] @ patterns.T, rng), x[2000:], rng)
    result = diagnose_derived(draws, {"q": causes[2000:, 2]}, rng)["q"]
    assert result["verdict"] == "calibrated" and result["mean_sigma"] == pytest.approx(NOISE, rel=0.2)


@pytest.mark.parametrize(
    ("shift", "width", "verdict"),
    [(0, 1, "calibrated"), (0, 0.6, "overconfident"), (0, 1.6, "underconfident"), (0.6, 1, "biased")],
)
def test_the_verdict_names_the_fault(shift, width, verdict):
    rng = np.random.default_rng(6)
    result = diagnose_derived({"q": rng.normal(shift, width, (500, 300, 2))}, {"q": rng.normal(size=(500, 2))}, rng)
    assert result["q"]["verdict"] == verdict and result["q"]["mean_sigma"] == pytest.approx(width, rel=0.03)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (np.ones((50, 5, 13)), "at most 64 values in all, but q has 65"),
        (np.where(np.arange(50) == 7, np.nan, 1), "q is not finite in 1 simulations, first in 7"),
        (np.ones(49), "for each of 50 simulations"),
    ],
)
def test_quantities_that_cannot_be_learned_are_refused(values, words):
    with pytest.raises(BadInput, match=words):
        DerivedPosterior.fit(np.zeros((50, 2)), np.zeros((50, 2)), {"q": values}, np.arange(50), 0)
