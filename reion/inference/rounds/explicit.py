"""The posterior of explicit likelihoods, with emulators in place of the simulator."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.special import logsumexp

from reion.inference.prior import Prior
from reion.inference.rounds.emulator import Emulator
from reion.inference.rounds.error_model import EmulatorTest, ErrorModel
from reion.inference.rounds.marginalisation import ErrorIntegral, ErrorProposal
from reion.inference.rounds.terms import ClosedFormTerm, Term
from reion.inference.samplers.base import Draws, LogDensity

# New simulations are drawn from the likelihood to this power, which is 1.7 times as wide as a Gaussian posterior.
EXPLORING_POWER = 1 / 3
PILOT_DRAW_COUNT, PILOT_NODE_COUNT = 1000, 32
CHECK_POINT_COUNT = 128  # draws at which an integral is compared with its reference

# Takes a density and a number of draws.
SampleFunction = Callable[[LogDensity, int], Draws]


@dataclass(frozen=True)
class ExplicitPosterior:
    """The product of some terms, in the prior's unit cube. Nothing is cut off: it is defined over the whole prior.

    Attributes:
        emulators: of the simulated terms, by name. A term that has none yet is left out.
        tests: of all emulators or of none, on fresh simulations. Their residuals hold both the emulators' own error
            and the scatter between realisations.
        integral: averages the simulated terms over such errors, jointly. `marginalise_errors` sets it.
    """

    prior: Prior
    terms: Mapping[str, Term]
    emulators: Mapping[str, Emulator] = field(default_factory=dict)
    tests: Mapping[str, EmulatorTest] = field(default_factory=dict)
    integral: ErrorIntegral | None = None

    def select_terms(self, names: Collection[str]) -> ExplicitPosterior:
        """Return the posterior of the named terms alone."""
        terms = {name: term for name, term in self.terms.items() if name in names}
        emulators = {name: emulator for name, emulator in self.emulators.items() if name in names}
        return ExplicitPosterior(self.prior, terms, emulators, self.tests)

    def predict(self, name: str, unit: np.ndarray) -> np.ndarray:
        """Return one term's predictions (M, n) at points (M, d)."""
        term = self.terms[name]
        if isinstance(term, ClosedFormTerm):
            return term.predict(self.prior.from_unit(unit))
        return self.emulators[name].mean(unit)

    def predict_points(self, unit: np.ndarray) -> np.ndarray:
        """Return the values of all emulators and then the parameters, (M, n + d), at points (M, d)."""
        return np.hstack([*(emulator.mean(unit) for emulator in self.emulators.values()), self.prior.from_unit(unit)])

    def _evaluate_simulated_terms(self, points: np.ndarray) -> np.ndarray:
        """Return ln L (M,) of the simulated terms, for points as `predict_points` gives them."""
        value_counts = [len(emulator.centre) for emulator in self.emulators.values()]
        *term_values, theta = np.split(points, np.cumsum(value_counts), 1)
        total = np.zeros(len(points))
        for name, values in zip(self.emulators, term_values):
            total += self.terms[name].log_likelihood(values, theta)
        return total

    @functools.cached_property
    def error_model(self) -> ErrorModel | None:
        """The errors of the emulated values, or None if no emulator has been tested."""
        if not self.emulators or not self.tests:
            return None
        test = EmulatorTest.concatenate([self.tests[name] for name in self.emulators])
        return ErrorModel.fit(self._evaluate_simulated_terms, test, self.prior)

    @property
    def _has_errors(self) -> bool:
        return self.error_model is not None and self.error_model.rank > 0

    def marginalise_errors(self, unit: np.ndarray) -> ExplicitPosterior:
        """Return this posterior with an `integral` that is accurate around its draws (M, d)."""
        if self.error_model is None or not self._has_errors:
            return self
        return replace(self, integral=ErrorIntegral.select(self.error_model, self._predict_check_points(unit)))

    def marginalise_roughly(self) -> ExplicitPosterior:
        """Return this posterior with a cheap `integral`, which is adapted to the emulators' test points."""
        if self.error_model is None or not self._has_errors:
            return self
        points = self.predict_points(self.prior.to_unit(next(iter(self.tests.values())).theta))
        proposal = ErrorProposal.fit(self.error_model, points)
        return replace(self, integral=ErrorIntegral(self.error_model, proposal, PILOT_NODE_COUNT))

    def sample_marginalised(self, sample: SampleFunction, draw_count: int) -> tuple[ExplicitPosterior, Draws]:
        """Return this posterior with its errors marginalised, and draws from it. A pilot run adapts the integral."""
        posterior = self
        if self._has_errors:
            posterior = self.marginalise_errors(sample(self.marginalise_roughly().density(), PILOT_DRAW_COUNT).unit[0])
        return posterior, sample(posterior.density(), draw_count)

    def measure_integration_error(self, unit: np.ndarray) -> float:
        """Return the mean absolute error of ln L that `integral` makes at draws (M, d) from this posterior."""
        return self.integral.measure_error(self._predict_check_points(unit)) if self.integral else 0.0

    def _predict_check_points(self, unit: np.ndarray) -> np.ndarray:
        return self.predict_points(unit[:: max(1, len(unit) // CHECK_POINT_COUNT)])

    def log_likelihood(self, unit: np.ndarray, exploring: bool = False) -> np.ndarray:
        """Return ln L (M,). When `exploring`, it is tempered, and is high wherever any one network says so."""
        theta, total, power = self.prior.from_unit(unit), np.zeros(len(unit)), EXPLORING_POWER if exploring else 1
        for term in self.terms.values():
            if isinstance(term, ClosedFormTerm):
                total += power * term.log_likelihood(term.predict(theta), theta)
        if not self.emulators:
            return total
        evaluate = self.integral.evaluate if self.integral else self._evaluate_simulated_terms
        if not exploring:
            return total + evaluate(self.predict_points(unit))
        members = zip(*(emulator.members(unit) for emulator in self.emulators.values()))
        log_likelihoods = np.array([evaluate(np.hstack([*values, theta])) for values in members])
        return total + logsumexp(power * log_likelihoods, 0) - np.log(len(log_likelihoods))

    def density(self, exploring: bool = False) -> LogDensity:
        """Return the same for a sampler."""
        return LogDensity(
            lambda unit, _: torch.from_numpy(self.log_likelihood(unit.numpy(), exploring)), 1, len(self.prior), 1024
        )
