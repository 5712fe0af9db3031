"""The regions of learned rounds hold all of a posterior, and are simulated uniformly."""

import numpy as np
import pytest
from scipy import stats

from reion.inference.rounds.region import DRAWS, Ellipsoids, Region
from reion.inference.samplers.base import LogDensity
from reion.inference.samplers.grid import Grid


def modes(rng, count, weights=(0.9, 0.09, 0.01)):
    centres = np.array([[0.2, 0.2, 0.2], [0.8, 0.3, 0.6], [0.4, 0.8, 0.9]])
    return centres[rng.choice(3, count, p=weights)] + rng.normal(0, [0.01, 0.003, 0.02], (count, 3))


def banana(rng, count):
    a, b = rng.standard_normal((2, count))
    return np.stack([0.5 + 0.08 * a, 0.2 + 0.03 * a**2 + 0.003 * b], 1)


def heavy_tails(rng, count):
    return 0.5 + 0.005 * rng.standard_t(4, (count, 2))


def in_a_corner(rng, count):
    return rng.exponential(0.01, (count, 4))


def nine_parameters(rng, count):
    return 0.5 + 0.02 * rng.standard_normal((count, 9)).cumsum(1)


@pytest.mark.parametrize("posterior", [modes, banana, heavy_tails, in_a_corner, nine_parameters])
def test_a_region_cuts_off_under_a_thousandth_of_the_posterior(posterior):
    rng = np.random.default_rng(0)
    draws = posterior(rng, DRAWS)
    region = Region(draws.shape[1]).narrowed(Ellipsoids.around(draws, rng))
    assert region.contains(posterior(rng, 100_000)).mean() > 0.999
    assert region.contains(rng.random((100_000, draws.shape[1]))).mean() < 0.35


def test_a_mode_that_an_early_round_underrates_is_still_held():
    rng = np.random.default_rng(0)
    region = Region(3).narrowed(Ellipsoids.around(modes(rng, DRAWS, (0.9, 0.097, 0.003)), rng))
    assert region.contains(modes(rng, 100_000, (0, 0, 1))).mean() > 0.99


def test_draws_are_uniform_where_ellipsoids_overlap_and_within_earlier_regions():
    rng, circle = np.random.default_rng(0), np.eye(2)
    pair = Ellipsoids(np.array([[0.1, 0.5], [0.2, 0.5]]), np.array([0.15 * circle, 0.1 * circle]))
    region = Region(2).narrowed(Ellipsoids(np.array([[0.3, 0.3]]), np.array([0.35 * circle]))).narrowed(pair)
    by_rejection = (tried := rng.random((400_000, 2)))[region.contains(tried)]
    for ours, expected in zip(region.draw(20_000, rng).T, by_rejection.T):
        assert stats.ks_2samp(ours, expected).pvalue > 0.001


def test_a_posterior_that_the_edge_cuts_off_is_sampled_with_few_evaluations():
    """The inner half of a Gaussian on the edge of a disc."""
    region, evaluations = Region(2).narrowed(Ellipsoids(np.full((1, 2), 0.5), 0.5 * np.eye(2)[None])), []
    on_the_edge = 0.5 + 0.5 * 0.5**0.5

    def gaussian(unit, which):
        evaluations.append(len(unit))
        return -((unit - on_the_edge) / 0.01).square().sum(1) / 2

    draws = Grid(sampler="grid").sample(region.restricted(LogDensity(gaussian, 1, 2)), 1000, np.random.default_rng(0))
    depth = (0.5 - np.linalg.norm(draws.unit[0] - 0.5, axis=1)) / 0.01
    assert draws.converged[0] and stats.ks_1samp(depth, stats.halfnorm.cdf).statistic < 0.07
    assert sum(evaluations) < 100_000
