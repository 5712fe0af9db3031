"""Small simulators for the benchmarks, each `f(theta, rng) -> x` as simulator kind `python` wants."""

from pathlib import Path

import numpy as np

from reion.config import parse_config

PRIORS = {
    "two_moons": {"a": [-1.0, 1.0], "b": [-1.0, 1.0]},
    "band_powers": {"amplitude": [0.5, 2.0], "slope": [0.0, 2.0]},
    "six": {f"p{index}": [-1.0, 1.0] for index in range(6)},
}


def two_moons(theta, rng):
    """The task of Lueckmann et al. (2021)."""
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2), rng.normal(0.1, 0.01)
    moon = np.array([radius * np.cos(angle) + 0.25, radius * np.sin(angle)])
    return moon + np.array([-abs(theta[0] + theta[1]), theta[1] - theta[0]]) / np.sqrt(2)


def band_powers(theta, rng):
    """22 skewed, correlated measurements of a power law."""
    k = np.geomspace(0.5, 2, 22)
    return theta[0] * k ** -theta[1] * rng.gamma(20, 1 / 20, len(k)) * rng.lognormal(0, 0.05)


def six(theta, rng):
    """Six correlated parameters with a Gaussian posterior."""
    return np.cumsum(theta) + 0.05 * rng.standard_normal(6)


def table(name, rows, seed):
    """Parameters in the unit cube, and their simulations."""
    rng, (low, high) = np.random.default_rng(seed), np.array(list(PRIORS[name].values())).T
    unit = rng.random((rows, len(low)))
    return unit, np.array([globals()[name](theta, rng) for theta in low + unit * (high - low)])


def config(name, **tables):
    simulator = {"kind": "python", "function": f"problems:{name}", "folder": str(Path(__file__).parent)}
    return parse_config({"simulator": simulator, "prior": PRIORS[name], **tables})
