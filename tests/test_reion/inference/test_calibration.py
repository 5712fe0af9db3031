import numpy as np
import pytest
import torch
from scipy import stats

from reion.inference.calibration.checks import CHECKS, LEVELS, diagnose, preference
from reion.inference.calibration.correction import Correction, Frames, fitted_moves, fitted_power
from reion.inference.calibration.recovery import recovery
from reion.inference.calibration.scores import score, tarp_mass
from reion.inference.prior import Prior
from reion.inference.samplers.base import Draws, LogDensity
from reion.verdict import MIN_CONCLUSIVE_SIMULATIONS, compute_detectable_factor

PRIOR = Prior({"a": [0, 1], "b": [0, 2]})
NOISE = 0.03
FAULTS = {"biased": {"bias": 0.9}, "overconfident": {"width": 0.6}, "underconfident": {"width": 1.6}}


def problem(seed, rows=1000, count=300, bias=0.0, width=1.0, noise=NOISE):
    """Posteriors for x = θ + noise, whose exact form is a truncated Gaussian; drawn without our samplers."""
    rng = np.random.default_rng(seed)
    truth = rng.random((rows, 2))
    centre, spread = truth + noise * (rng.standard_normal(truth.shape) + bias), noise * width
    below, above = stats.norm.cdf(0, centre, spread), stats.norm.cdf(1, centre, spread)
    unit = stats.norm.ppf(
        below[:, None] + (above - below)[:, None] * rng.random((rows, count, 2)), centre[:, None], spread
    )
    centres, spreads = torch.tensor(centre), torch.tensor(spread, dtype=torch.float64)
    density = LogDensity(lambda u, which: -((u - centres[which]) / spreads).square().sum(1) / 2, rows, 2, 2**20)
    log_norm, ones = np.log((above - below) * spread * np.sqrt(2 * np.pi)).sum(1), np.ones(rows)
    return Draws(unit, density.of_all(unit), log_norm, ones, ones, ones), density, truth


def diagnosis(seed, correction=Correction(), **options):  # noqa: B008
    return diagnose(score(*problem(seed, **options), correction, np.random.default_rng([seed, 1])), PRIOR)


def test_an_exact_posterior_fails_at_most_one_report_in_twenty():
    failures = sum(not diagnosis(seed, rows=200, count=50, noise=0.2)["passed"] for seed in range(400))
    assert failures <= stats.binom.ppf(0.99, 400, 0.05)


@pytest.mark.parametrize("rows", [10, 50, MIN_CONCLUSIVE_SIMULATIONS])
def test_the_checks_detect_the_stated_factor_in_one_parameter_and_a_pass_on_few_rows_is_inconclusive(rows):
    factor, trial_count = compute_detectable_factor(rows), 30
    options = {"rows": rows, "count": 100, "noise": 0.003, "width": np.array([1 / factor, 1.0])}
    results = [diagnosis(seed, **options) for seed in range(trial_count)]
    assert sum(not result["passed"] for result in results) >= stats.binom.ppf(0.01, trial_count, 0.8)
    exact = diagnosis(0, rows=rows)
    assert exact["verdict"] == ("calibrated" if factor <= 1.3 else "inconclusive")
    assert exact["detectable_factor"] == factor


@pytest.mark.parametrize("fault", FAULTS)
def test_every_check_catches_every_fault(fault):
    result, exact = diagnosis(0, **FAULTS[fault]), diagnosis(0)
    assert result["verdict"] == fault
    assert [name for name in CHECKS if result[name]["passed"]] == ["sharpness"]
    assert result["information_gain"] < exact["information_gain"] - 3 * result["sharpness"]["standard_error"]


def test_sharpness_tells_the_prior_from_a_posterior_and_matches_the_closed_form():
    vague, sharp = diagnosis(0, width=1e4), diagnosis(0, noise=0.002)
    assert vague["intervals"]["passed"] and not vague["sharpness"]["informative"]
    assert sharp["information_gain"] == pytest.approx(-np.log(2 * np.pi * np.e * 0.002**2), abs=0.1)
    assert sharp["sharpness"]["widths"]["68"] == pytest.approx({"a": 0.004, "b": 0.008}, rel=0.03)
    assert not diagnosis(0, bias=5.0)["sharpness"]["passed"]


def test_the_sharpest_that_covers_is_preferred_and_the_prior_is_last():
    best_first = [{"noise": 0.01}, {"noise": 0.03}, {"noise": 0.001, "width": 0.7}, {"width": 0.5}, {"width": 1e4}]
    keys = [preference(diagnosis(0, **options)) for options in best_first]
    assert keys == sorted(keys, reverse=True)


def test_ranks_and_densities_agree_with_sbi():
    from sbi.diagnostics.sbc import _run_sbc

    draws, density, truth = problem(0, rows=100, width=0.7)
    scores = score(draws, density, truth, Correction(), np.random.default_rng(0))
    arguments = torch.tensor(truth), torch.arange(100)[:, None], torch.tensor(draws.unit).swapaxes(0, 1)
    ranks = _run_sbc(*arguments, "marginals", False)
    assert (np.floor(scores.rank * 301) == ranks.numpy()).all()
    lower = _run_sbc(*arguments, lambda unit, x: density.function(unit, x.long().flatten().expand(len(unit))), False)
    np.testing.assert_allclose(scores.hpd, 1 - lower[:, 0] / 300, atol=2 / 300)


def test_tarp_agrees_with_the_tarp_package_and_with_sbi():
    from sbi.diagnostics.tarp import _run_tarp
    from tarp import get_tarp_coverage

    draws, _, truth = problem(0, width=0.6)
    rng = np.random.default_rng(5)
    references, samples = rng.random(truth.shape), draws.unit.swapaxes(0, 1)
    ours = np.sort(np.floor(301 * tarp_mass(draws.unit, truth, references, rng)) / 300)  # less its random last step
    for (coverage, levels), step in (
        (get_tarp_coverage(samples, truth, references, norm=False), 1e-6),
        # sbi takes a random last step of its own.
        (_run_tarp(*map(torch.tensor, (samples, truth, references)), z_score_theta=False), 1 / 300),
    ):
        below, up_to = (np.searchsorted(ours, np.asarray(levels) + side) for side in (-step, step))
        covered = np.rint(np.asarray(coverage) * len(ours))
        assert ((below <= covered) & (covered <= up_to)).all()


def test_the_tarp_band_is_as_wide_as_binomial_error():
    low, high = np.array(diagnosis(0)["tarp"]["band"])[:, len(LEVELS) // 2]
    assert high - low == pytest.approx(2 * np.sqrt(0.25 / 1000), rel=0.3)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_move_fitted_on_one_set_mends_another(fault):
    draws, _, truth = problem(1, rows=4000, **FAULTS[fault])
    robust = fitted_moves(1.0, draws, truth)[-1]
    raw, corrected = (diagnosis(2, form, rows=500, **FAULTS[fault]) for form in (Correction(), robust))
    assert corrected["passed"] and not raw["passed"]
    assert corrected["information_gain"] > raw["information_gain"]


def moves_for_errors(errors, rng):
    """The two moves for Gaussian posteriors whose truths lie so many σ (B, d) from their centres."""
    unit = 0.5 + 0.01 * rng.standard_normal((len(errors), 400, errors.shape[1]))
    return fitted_moves(1.0, Draws(unit, *[None] * 5), 0.5 + 0.01 * errors)


def test_the_robust_move_fits_little_of_the_noise_of_many_parameters():
    rng, sizes = np.random.default_rng(0), []
    for _ in range(5):
        moves = moves_for_errors(rng.standard_normal((500, 8)), rng)
        sizes.append([np.square(move.shift).sum() + np.square(np.tril(move.scale, -1)).sum() for move in moves])
    plain, robust = np.mean(sizes, 0)
    assert plain == pytest.approx((8 + 28) / 500, rel=0.3)
    assert robust < plain / 10


def test_the_robust_move_keeps_a_fault_of_one_parameter_among_many():
    rng, scale, shift = np.random.default_rng(0), np.eye(8), 0.8 * np.eye(8)[3]
    scale[1, 1], scale[5, 2] = 2.0, 0.7
    robust = moves_for_errors(rng.standard_normal((2000, 8)) @ scale.T + shift, rng)[-1]
    np.testing.assert_allclose(robust.shift, shift, atol=0.15)
    np.testing.assert_allclose(robust.scale, scale, atol=0.15)


@pytest.mark.parametrize("width", [0.4, 2.0])
def test_the_power_undoes_a_wrong_width(width):
    draws, density, truth = problem(0, rows=3000, width=width, noise=0.003)
    assert fitted_power(draws, density(truth, np.arange(3000))) == pytest.approx(width**2, rel=0.1)


def test_a_corrected_density_is_normalised_and_is_that_of_its_draws():
    draws, density, _ = problem(0, rows=1, count=50_000, noise=0.2)
    correction, frames = Correction(1.0, [0.5, -0.3], [[1.2, 0.0], [0.4, 0.7]]), Frames.of(draws.unit)
    points = (np.indices((600, 600)).reshape(2, -1).T[None] + 0.5) / 600
    origins = correction.move_back(points, frames)
    weights = np.exp(density.of_all(origins) + correction.log_jacobian(origins, points) - draws.log_norm)[0]
    assert weights.mean() == pytest.approx(1, abs=0.003)
    np.testing.assert_allclose(
        weights @ points[0] / weights.sum(), correction.move(draws.unit, frames)[0].mean(0), atol=0.003
    )


def test_r2_is_scikit_learns():
    from sklearn.metrics import r2_score

    truth, noise = np.random.default_rng(0).random((2, 50, 2))
    ours = recovery(truth + noise / 5, truth, ["a", "b"])["r2"]
    np.testing.assert_allclose(list(ours.values()), r2_score(truth, truth + noise / 5, multioutput="raw_values"))


def test_a_miss_that_is_significant_but_too_small_to_notice_is_shown_and_passes():
    slight, plain = (diagnosis(0, rows=40_000, count=30, width=width) for width in (0.98, 0.9))
    assert slight["intervals"]["significant"] and slight["intervals"]["value"] < 0.02
    assert (slight["verdict"], plain["verdict"]) == ("calibrated", "overconfident")


def test_a_posterior_that_is_too_wide_in_one_parameter_and_too_narrow_in_another_is_not_called_safe():
    assert diagnosis(0, width=np.array([3.0, 0.75]))["verdict"] == "overconfident"
