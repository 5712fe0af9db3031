"""The sampler `direct` on a Gaussian that is raised to a power, against the closed form."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from reion.inference.samplers.base import LogDensity
from reion.inference.samplers.direct import Direct

SIGMA, CENTRES = 0.03, np.array([0.3, 0.5, 0.6])


def log_integral(power, dimensions):
    return dimensions * np.log(SIGMA * np.sqrt(2 * np.pi / power))


def gaussians(dimensions, evaluations):
    def function(unit, which):
        evaluations.append(len(unit))
        return -((unit - torch.tensor(CENTRES)[which, None]) / SIGMA).square().sum(1) / 2

    def draw(which, count, rng):
        points = CENTRES[which, None, None] + SIGMA * rng.standard_normal((len(which), count, dimensions))
        return points, np.full(len(which), log_integral(1, dimensions))

    return LogDensity(function, len(CENTRES), dimensions, draw=draw)


@pytest.mark.parametrize(
    ("power", "dimensions", "is_resampled"), [(0.8, 8, True), (1.3, 8, True), (0.4, 5, False), (4.0, 8, False)]
)
def test_tempered_draws_have_the_right_width_and_integral(power, dimensions, is_resampled):
    evaluations, wanted = [], np.array([2, 0])
    density = gaussians(dimensions, evaluations).tempered(power).select(wanted)
    draws = Direct(sampler="direct").sample(density, 2000, np.random.default_rng(0))
    assert (sum(evaluations) == 4 * 2000 * len(wanted)) == is_resampled
    assert draws.converged.all()
    np.testing.assert_allclose(draws.unit.mean((1, 2)), CENTRES[wanted], atol=0.1 * SIGMA)
    np.testing.assert_allclose(draws.unit.std((1, 2)), SIGMA / power**0.5, rtol=0.03)
    np.testing.assert_allclose(draws.log_norm, log_integral(power, dimensions), atol=0.03 if is_resampled else 0.3)
    np.testing.assert_allclose(draws.log_density, density.of_all(draws.unit))


@pytest.mark.parametrize("power", [1.0, 0.8])
def test_the_points_are_the_same_when_their_density_is_not_wanted(power):
    evaluations, sampler = [], Direct(sampler="direct")
    density = gaussians(8, evaluations).tempered(power)
    alone = sampler.sample(replace(density, only_points_wanted=True), 200, np.random.default_rng(0))
    assert bool(evaluations) == (power != 1)
    np.testing.assert_array_equal(alone.unit, sampler.sample(density, 200, np.random.default_rng(0)).unit)
