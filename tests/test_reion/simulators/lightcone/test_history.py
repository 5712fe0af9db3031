import numpy as np
import pytest
from scipy.special import expit

from reion.simulators.lightcone.history import History, own_histories

REDSHIFTS, BOXES = np.linspace(7, 12, 200), 10


def mean_history(unit, z):
    return expit(2 * (z - 6 - 8 * unit[:, :1] + unit[:, 1:]))


def lightcones(count, cosmic_variance, rng):
    """Points of the prior, and the neutral fractions of their slices, which each box shifts by chance."""
    unit = rng.random((count, 2))
    x_hi = mean_history(unit, REDSHIFTS)
    return unit, x_hi + cosmic_variance * x_hi * (1 - x_hi) * rng.normal(size=(count, BOXES)).repeat(20, 1)


@pytest.mark.parametrize("cosmic_variance_in_training", [0.1, 0.03])
def test_the_history_and_its_midpoint_cover_where_the_regression_alone_does_not(cosmic_variance_in_training):
    rng = np.random.default_rng(0)
    history = History.fit(*lightcones(1000, cosmic_variance_in_training, rng), np.arange(1000), REDSHIFTS, BOXES)

    def narrow_posteriors():
        unit, x_hi = lightcones(400, 0.1, rng)
        centres = unit + 1e-4 * rng.standard_normal(unit.shape)
        return centres[:, None] + 1e-4 * rng.standard_normal((400, 79, 2)), own_histories(x_hi, REDSHIFTS, BOXES)

    history, (unit, truth) = history.widened(*narrow_posteriors(), rng), narrow_posteriors()
    assert not history.coverage(history(unit.reshape(-1, 2)).reshape(400, 79, -1), truth)["covers"]
    coverage = history.coverage(history.draw(unit, rng), truth)
    for quantity in ("x_hi", "midpoint"):
        assert 0.6 < np.mean(coverage[quantity]["68"]) < 0.85 and np.mean(coverage[quantity]["95"]) > 0.9
