import re

import numpy as np
import pytest
import torch
from scipy import stats

from reion.inference.calibration.novelty import Novelty
from reion.inference.calibration.reasons import DataCheck, reason
from reion.simulators.forest.data_check import ForestCheck


def test_p_values_are_uniform_for_fresh_rows_and_small_for_strange_ones():
    rng = np.random.default_rng(0)

    def rows(count, share):
        return np.repeat(rng.normal(size=(count, 6)).cumsum(1), share, 0) + 0.01 * rng.normal(size=(count * share, 6))

    novelty = Novelty.fit(rows(1500, 8), rng.random((12000, 2)), np.repeat(np.arange(1500), 8), rng)
    fresh = rows(2000, 1)
    assert stats.kstest(novelty.p_values(fresh), "uniform").statistic < 0.06
    assert novelty.flags(novelty.p_values(fresh + np.array([0, 0, 8, 0, 0, 0]))).mean() > 0.95


def test_false_alarms_are_one_in_a_hundred_when_rows_share_few_realisations():
    rng, rates = np.random.default_rng(0), []

    def rows(count, share):
        unit = rng.random((count * share, 2))
        scatter = np.repeat(rng.normal(size=(count, 8)), share, 0) + 0.5 * rng.normal(size=(len(unit), 8))
        return np.tile(unit, 4) + 0.05 * scatter, unit

    for _ in range(40):
        novelty = Novelty.fit(*rows(40, 8), np.repeat(np.arange(40), 8), rng, rows(200, 1)[0])
        rates.append(novelty.flags(novelty.p_values(rows(1000, 1)[0])).mean())
    assert np.mean(rates) == pytest.approx(0.01, abs=0.003)


def explained(check, simulate, spoil):
    rng = np.random.default_rng(0)
    unit = rng.random((1001, 1))
    unit[0] = 0.5
    x = simulate(unit, rng)

    def measure(stack):
        return check.statistics(torch.tensor(stack.copy())).numpy()

    novelty, observed = Novelty.fit(measure(x[1:]), unit[1:], np.arange(1000), rng), spoil(x[0], rng)
    assert novelty.flags(novelty.p_values(measure(observed[None])))[0]
    return reason(observed, measure(observed[None])[0], novelty, check, measure)


@pytest.mark.parametrize("points", [30, 600])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, rng: x / 1000, "too low.*units: the values are 1,000 times too small"),
        (lambda x, rng: x[::-1], "direction: axis 0 is reversed"),
        (lambda x, rng: x + 0.2 * rng.standard_normal(x.shape), "noise"),
        (lambda x, rng: x + 2, "too high.*outside the prior"),
    ],
)
def test_a_flag_names_its_cause(points, spoil, cause):
    def decay(unit, rng):
        return 3 * np.exp(-(1 + unit) * np.linspace(0, 3, points)) + 0.05 * rng.standard_normal((len(unit), points))

    assert re.search(cause, explained(DataCheck((points,)), decay, spoil))


def test_a_flag_names_the_column_that_is_off_and_which_way():
    def columns(unit, rng):
        return unit + 0.1 * rng.standard_normal((len(unit), 3))

    text = explained(DataCheck((3,), ["u", "g", "r"]), columns, lambda x, rng: x - [0, 2, 0])
    assert text.startswith("`g` is too low")


def test_a_forest_with_too_much_flux_is_told_so():
    def autocorrelation(unit, rng):
        return (0.05 + 0.02 * unit) ** 2 * (1 + np.exp(-np.arange(10.0))) * rng.normal(1, 0.02, (len(unit), 10))

    check = ForestCheck((10,), edges_kms=30.0 * np.arange(11), mean_flux=(0.05, 0.07))
    assert re.search(
        r"km/s is too high.*mean flux: .* 0\.12", explained(check, autocorrelation, lambda x, rng: 4.1 * x)
    )
