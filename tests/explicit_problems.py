"""Explicit posteriors of one parameter `a`, whose simulated values all have the mean `a`."""

import numpy as np

from reion.inference.prior import Prior
from reion.inference.rounds.error_model import EmulatorTest
from reion.inference.rounds.explicit import ExplicitPosterior
from reion.inference.rounds.terms import SimulatedTerm
from reion.inference.samplers.grid import Grid
from reion.io.measurement_errors import MeasuredValues
from reion.likelihoods.base import GaussianErrors, GaussianTerm

PRIOR = Prior({"a": [-1.0, 1.0]})


class ExactEmulator:
    def __init__(self, value_count):
        self.centre = np.zeros(value_count)

    def mean(self, unit):
        return PRIOR.from_unit(unit) + self.centre


class BlackBoxTerm(SimulatedTerm):
    title = "a function"

    def __init__(self, function):
        self.function = function

    def contents(self):
        return []

    def observe(self, quantities):
        raise NotImplementedError

    def log_likelihood(self, values, theta):
        return self.function(values)


class TableTerm(GaussianTerm, BlackBoxTerm):
    title = "a table"

    def __init__(self, values, sigma, kinds="measurement"):
        self.data = GaussianErrors(MeasuredValues(*np.broadcast_arrays(values, sigma, sigma, kinds)))


def build_posterior(terms, residuals):
    """Return the posterior of `terms`, whose emulators have these `residuals` (N, n). Both are dicts by name."""
    emulators, tests = {}, {}
    for name, errors in residuals.items():
        theta = np.linspace(0.2, 0.4, len(errors))[:, None]
        emulators[name] = ExactEmulator(errors.shape[1])
        extremes = np.array([[-1.5], [1.5]]) + emulators[name].centre
        tests[name] = EmulatorTest(theta, theta + emulators[name].centre, errors, extremes)
    return ExplicitPosterior(PRIOR, terms, emulators, tests)


def sample_on_grid(density, draw_count):
    return Grid(sampler="grid").sample(density, draw_count, np.random.default_rng(0))
