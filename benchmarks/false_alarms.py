"""How often the goodness-of-fit tests flag mock data that the model itself has generated, and how often a conflict.

Three likelihoods measure values that are linear in two parameters: a table of 12 measurements with asymmetric errors, a
table of 4 measurements and 8 limits, and a function of 3 values. The simulator's scatter is as large as the errors, and
is estimated from 100 residuals, as in a run. The emulators are exact, so no network is trained.

    python benchmarks/false_alarms.py [--mocks 200] [--shift 0]
"""

import argparse

import numpy as np
import torch

from reion.inference.prior import Prior
from reion.inference.rounds.error_model import EmulatorTest
from reion.inference.rounds.explicit import ExplicitPosterior
from reion.inference.rounds.goodness_of_fit import MIN_P_VALUE, assess_fit
from reion.inference.samplers.grid import Grid
from reion.io.measurement_errors import MeasuredValues
from reion.likelihoods.base import GaussianErrors, GaussianTerm

PRIOR = Prior({"a": [-1.0, 1.0], "b": [-1.0, 1.0]})
SIGMA, TEST_COUNT = 0.1, 100
KINDS = {
    "asymmetric": ["measurement"] * 12,
    "limits": ["measurement"] * 4 + ["upper", "lower"] * 4,
    "function": ["measurement"] * 3,
}
LEVELS = (0.1, 0.05, 0.01, MIN_P_VALUE)


class LinearEmulator:
    def __init__(self, slopes):
        self.slopes, self.centre = slopes, slopes[0]

    def mean(self, unit):
        return PRIOR.from_unit(unit) @ self.slopes


class MockTerm(GaussianTerm):
    def __init__(self, title, data):
        self.title, self.data = title, data

    def contents(self):
        return self.data.contents()

    def compute_deviations(self, values):
        return None if self.title == "function" else super().compute_deviations(values)


def draw_scatter(shape, rng):
    """A quarter of its variance is shared by all values of a likelihood."""
    return SIGMA * (0.75**0.5 * rng.standard_normal(shape) + 0.5 * rng.standard_normal((*shape[:-1], 1)))


def draw_mock(shift, rng):
    """Return the posterior of one mock. The limits lie at the true values, where they are violated most often."""
    truth, terms, emulators, tests = rng.random((1, 2)), {}, {}, {}
    test_unit = rng.normal(truth, 0.02, (TEST_COUNT, 2)).clip(0, 1)
    for name, kinds in KINDS.items():
        emulator = emulators[name] = LinearEmulator(rng.standard_normal((2, len(kinds))))
        plus, minus = np.outer([1.3, 0.7] if name == "asymmetric" else [1, 1], np.full(len(kinds), SIGMA))
        is_model_above = rng.random(len(kinds)) < plus / (plus + minus)
        noise = np.abs(rng.standard_normal(len(kinds))) * np.where(is_model_above, -plus, minus)
        offset = np.array([shift / 2 if name == "function" else 0, 0])
        values = emulator.mean(truth + offset)[0] + draw_scatter((len(kinds),), rng) + noise
        terms[name] = MockTerm(name, GaussianErrors(MeasuredValues(values, plus, minus, np.array(kinds))))
        extremes = np.outer([-1, 1], np.abs(emulator.slopes).sum(0))
        residuals = draw_scatter((TEST_COUNT, len(kinds)), rng)
        tests[name] = EmulatorTest(PRIOR.from_unit(test_unit), emulator.mean(test_unit), residuals, extremes)
    return ExplicitPosterior(PRIOR, terms, emulators, tests)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mocks", type=int, default=200)
    parser.add_argument("--shift", type=float, default=0, help="of `a` in the function's data, to make a conflict")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rng, sampler, p_values = np.random.default_rng(options.seed), Grid(sampler="grid", tolerance=0.05), []
    for _ in range(options.mocks):
        results = assess_fit(draw_mock(options.shift, rng), lambda density, count: sampler.sample(density, count, rng))
        p_values.append([result["p_value"] for result in results])
    columns = dict(zip(KINDS, np.transpose(p_values))) | {"smallest": np.min(p_values, 1)}
    print(f"Of {options.mocks} mocks, p is below", *(f"{level:7g}" for level in LEVELS))
    for name, column in columns.items():
        print(f"{name:24}", *(f"{(column < level).sum():7d}" for level in LEVELS))


if __name__ == "__main__":
    main()
