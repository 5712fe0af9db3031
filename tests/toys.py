"""Simulators for the tests. Some act on environment variables, so that their code stays the same."""

import os
import time

import numpy as np

NOISE = np.array([0.1, 0.5])


def noisy(theta, rng):
    if "TOY_CALLS" in os.environ:
        with open(os.environ["TOY_CALLS"], "a") as calls:  # noqa: PTH123
            calls.write(f"{theta[0]!r}\n")
    time.sleep(float(os.environ.get("TOY_SECONDS", 0)))
    return theta + NOISE * rng.standard_normal(2)


def fails_above(theta, rng):
    if theta[0] > float(os.environ["TOY_LIMIT"]):
        if theta[1] > 5:
            raise ArithmeticError("too steep")
        return np.array([np.nan, 0.0])
    return noisy(theta, rng)


def changes_shape(theta, rng):
    return np.zeros(2 + (theta[0] > 0.9)) + rng.random()


def first_alone(theta, rng):
    return float(theta[0] + 0.1 * rng.standard_normal())


def six(theta, rng):
    return np.cumsum(theta) + 0.1 * rng.standard_normal(6)


def with_extras(theta, rng):
    """For the prior a, offset (fixed), scale: x measures a + offset and ln scale, each to 0.2."""
    a, offset, scale = theta
    x = np.array([a + offset, np.log(scale)]) + 0.2 * rng.standard_normal(2)
    return {"x": x, "growth": np.exp(a)}


def squares(theta, rng):
    """Each derived quantity has a little noise, as a simulated box has sample variance."""
    a, b = theta
    return np.zeros(1), {"square": a**2 + 0.001 * rng.standard_normal(), "sum": b + a**2}


def squares_likelihood(values):
    """It has two modes, at a = ±0.5 and b = 0.35."""
    return -(((values["square"] - 0.25) / 0.02) ** 2 + ((values["sum"] - 0.6) / 0.03) ** 2) / 2


def mirrored(theta, rng):
    return np.array([abs(theta[0]), theta[1]]) + 0.02 * rng.standard_normal(2)


def simulate_scattered_values(theta, rng):
    values = theta[0] + 0.1 * rng.standard_normal(10)
    return values, {"q": values}


def compute_scattered_log_likelihood(values):
    """With the simulator's scatter, the posterior is a = 0.3 ± √((0.1² + 0.05²) / 10)."""
    measured = np.array([0.33, 0.21, 0.42, 0.16, 0.29, 0.45, 0.24, 0.37, 0.13, 0.40])
    return -np.square((values["q"] - measured) / 0.05).sum(1) / 2
