"""The data check's test for a wrong scale of the values."""

import numpy as np
import pytest
import torch
from scipy import stats

from reion.inference.calibration.gain import GAIN_TOLERANCE, estimate_log_gain
from reion.inference.calibration.novelty import Novelty
from reion.inference.calibration.reasons import DataCheck, reason
from reion.simulators.lightcone.data_check import LightconeCheck

STATISTIC_COUNT = 40
EXPONENTS = np.arange(STATISTIC_COUNT) % 2


def simulate_statistics(count, rng):
    """Return statistics with 2% of scatter each, and the parameter on which they all depend."""
    parameter = rng.random((count, 1))
    trend = 1 + 0.2 * parameter * np.cos(np.arange(STATISTIC_COUNT))
    return trend * (1 + 0.02 * rng.standard_normal((count, STATISTIC_COUNT))), parameter


def test_the_fit_matches_the_closed_form_for_independent_statistics():
    rng = np.random.default_rng(0)
    neighbours = 1 + 0.1 * rng.standard_normal((20_000, 25))
    residual = 0.1 * stats.zscore(rng.standard_normal(25), ddof=1)
    log_gain, error = estimate_log_gain(1.05 + residual, np.ones(25), neighbours)
    assert log_gain == pytest.approx(0.05, abs=0.002)
    assert error == pytest.approx(np.hypot(0.1 / 25**0.5, GAIN_TOLERANCE), rel=0.05)


def test_a_small_gain_is_flagged_and_named_at_the_same_false_alarm_rate():
    rng = np.random.default_rng(1)
    arguments = *simulate_statistics(1500, rng), np.arange(1500), rng
    distance_only, with_gain = Novelty.fit(*arguments), Novelty.fit(*arguments, gain_exponents=EXPONENTS)
    fresh = simulate_statistics(1000, rng)[0]
    assert stats.kstest(with_gain.p_values(fresh), "uniform").statistic < 0.07
    assert with_gain.flags(with_gain.p_values(fresh)).mean() < 0.025

    def count_flagged(novelty, gain):
        return novelty.flags(novelty.p_values(fresh[:200] * gain**EXPONENTS)).sum()

    assert count_flagged(with_gain, 1.02) > 1.5 * count_flagged(distance_only, 1.02)
    assert count_flagged(with_gain, 1.03) > 190
    observed = fresh[0] * 1.06**EXPONENTS
    message = reason(observed, observed, with_gain, DataCheck((STATISTIC_COUNT,)), lambda stack: stack)
    assert "likely cause: gain: the values are about 1.0" in message


def test_the_statistics_of_lightcones_scale_with_their_stated_exponents():
    generator = torch.Generator().manual_seed(0)
    brightness, is_neutral = 10 + 20 * torch.rand(2, 1, 16, 16, 8, generator=generator)
    lightcone, check = brightness * (is_neutral > 18), LightconeCheck((16, 16, 8))
    expected = check.statistics(lightcone).numpy() * 1.5 ** check.get_gain_exponents()
    np.testing.assert_allclose(check.statistics(1.5 * lightcone), expected, rtol=1e-3)
