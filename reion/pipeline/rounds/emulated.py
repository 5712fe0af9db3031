"""Rounds for explicit likelihoods. Closed forms choose the first round, and emulators of the others the rest."""

import itertools
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from hpc.settings import fingerprint
from hpc.store import Column, Rows
from hpc.weights import flatten_state, under_prefix
from reion.inference.rounds.denoising import denoise_values
from reion.inference.rounds.emulator import Emulator
from reion.inference.rounds.error_model import EmulatorTest
from reion.inference.rounds.explicit import ExplicitPosterior, SampleFunction
from reion.inference.rounds.goodness_of_fit import assess_fit
from reion.inference.rounds.marginalisation import MAX_ERROR
from reion.inference.rounds.settings import LEVELS, largest_shift
from reion.inference.rounds.terms import SimulatedTerm, digests_of
from reion.model.likelihood import terms_of
from reion.pipeline.folder import Run
from reion.pipeline.rounds.method import Analysis, Method, Proposal, Result, Round, derived_of, joined
from reion.reporting.goodness_of_fit import describe_misfits
from reion.simulators.builder import DERIVED

DRAWS_FOR_FIGURES = 1000


class EmulatedRounds(Method):
    """Every second simulation of a round is a draw from the posterior, and tests the emulators. The others explore."""

    analysis_version = 2

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.terms = terms_of(run.config, run.builder)
        self.simulated = {name: term for name, term in self.terms.items() if isinstance(term, SimulatedTerm)}
        self.simulation_inputs = []  # an emulator can use any simulation, whatever data it was chosen for
        self.inputs = [digests_of(self.terms), run.config.posterior]

    @property
    def needs_simulations(self) -> bool:
        return bool(self.simulated)

    @property
    def columns(self) -> dict[str, Column]:
        return {name: column for name, column in self.run.builder.columns.items() if name.startswith(DERIVED)}

    def _fit(self, simulations: Rows, values: np.ndarray, name: str) -> Emulator:
        """Fit an emulator to the values (N, ...) of simulations whose last ones are nearest the posterior."""
        unit = self.prior.to_unit(simulations["theta"])
        latest = np.arange(len(unit))[-self.settings.simulations :]
        key = self.run.config.seed, "emulator", name, len(unit)
        return Emulator.fit(unit, values.reshape(len(unit), -1), latest, key)

    def _residuals(self, finished: Round) -> Rows:
        """Return, for a round's draws from the posterior, the simulated values minus those that had been predicted."""
        if finished.store.attributes["chosen_by"]["inputs"] != fingerprint(self.inputs):
            return {}
        simulations = finished.without_x()
        tests, quantities = simulations["from_posterior"], derived_of(simulations)
        return {
            name: (term.observe(quantities) - simulations[f"predicted.{name}"])[tests]
            for name, term in self.simulated.items()
            if f"predicted.{name}" in simulations and tests.any()
        }

    def _compute_training_values(self, rounds: list[Round]) -> tuple[Rows, dict[str, EmulatorTest]]:
        """Return each term's training values (N, n), and its test if the last round had predictions for these data."""
        if not rounds:
            return {}, {}
        simulations, residuals = joined([finished.without_x() for finished in rounds]), self._residuals(rounds[-1])
        theta, values, tests = simulations["theta"], {}, {}
        last_round_rows = np.arange(len(theta) - len(rounds[-1].rows), len(theta))
        test_rows = last_round_rows[simulations["from_posterior"][last_round_rows]]
        for name, term in self.simulated.items():
            values[name] = observed = term.observe(derived_of(simulations))
            if name in residuals:
                values[name], errors = denoise_values(self.prior.to_unit(theta), observed, test_rows, residuals[name])
                extremes = np.array([observed.min(0), observed.max(0)], float)
                tests[name] = EmulatorTest(theta[test_rows], observed[test_rows] - errors, errors, extremes)
        return values, tests

    def posterior(self, rounds: list[Round], state: Rows) -> ExplicitPosterior:
        """Return the posterior of an analysis's emulators, whose errors are not yet marginalised."""
        tensors = {name: torch.tensor(values) for name, values in state.items()}
        emulators = {name: Emulator.from_state(own) for name in self.simulated if (own := under_prefix(name, tensors))}
        return ExplicitPosterior(self.prior, self.terms, emulators, self._compute_training_values(rounds)[1])

    def _create_sampler(self, *key: int | str) -> SampleFunction:
        return lambda density, draw_count: self.sample(density, draw_count, *key)

    def analyse(self, rounds: list[Round]) -> Analysis:
        state = {}
        if rounds:
            simulations = joined([each.without_x() for each in rounds])
            for name, values in self._compute_training_values(rounds)[0].items():
                state[name] = self._fit(simulations, values, name).state_dict()
        arrays = {name: values.numpy() for name, values in flatten_state(state).items()}
        sample = self._create_sampler(len(rounds), "posterior")
        posterior, draws = self.posterior(rounds, arrays).sample_marginalised(sample, self.draws)
        analysis = Analysis.of(draws.unit[0], draws, arrays)
        analysis.sampler["integration_error"] = posterior.measure_integration_error(analysis.unit)
        return analysis

    def propose(self, rounds: list[Round], analysis: Analysis) -> Proposal:
        posterior, count = self.posterior(rounds, analysis.state), self.settings.simulations
        density = posterior.marginalise_roughly().density(exploring=True)
        wider = self.sample(density, max(100, count), len(rounds), "exploring").unit[0]
        rng, from_posterior = self.rng(len(rounds), "choice"), np.arange(count) % 2 == 0
        tests = rng.choice(analysis.unit, count, replace=count > len(analysis.unit))
        unit = np.where(from_posterior[:, None], tests, rng.permutation(wider)[:count])
        given = {f"predicted.{name}": posterior.predict(name, unit) for name in posterior.emulators}
        return Proposal(self.prior.from_unit(unit), given | {"from_posterior": from_posterior}, {})

    def describe(self, finished: Round) -> dict[str, Any]:
        """The rms error of the emulators in this round's test, and the part of it that a whole realisation shares."""
        simulations, errors = finished.without_x(), {}
        groups = simulations["group"][simulations["from_posterior"]]
        for name, residuals in self._residuals(finished).items():
            errors[self.simulated[name].quantity] = {"rms": _rms(residuals), "shared": _shared_rms(residuals, groups)}
        return {"errors": errors}

    def result(self, rounds: list[Round], analysis: Analysis) -> Result:
        posterior, unit = self.posterior(rounds, analysis.state), analysis.unit
        arrays = {f"predicted/{name}": posterior.predict(name, unit[:DRAWS_FOR_FIGURES]) for name in self.terms}
        for names in list(itertools.accumulate([name] for name in self.terms))[:-1]:
            sample = self._create_sampler(len(rounds), *names)
            draws = posterior.select_terms(names).sample_marginalised(sample, len(unit))[1]
            arrays[f"up_to/{names[-1]}"] = self.prior.from_unit(draws.unit[0])

        log_likelihoods = posterior.marginalise_errors(unit).density()(unit, 0)
        weights = softmax(posterior.density()(unit, 0) - log_likelihoods)
        without_errors = np.quantile(unit, LEVELS, axis=0, weights=weights, method="inverted_cdf")
        derived, errors = self._derived(rounds, unit)
        metrics: dict[str, Any] = {
            "effect_of_errors": largest_shift(without_errors, analysis.quantiles),
            "derived_errors": errors,
            "integration_error": analysis.sampler["integration_error"],
            "fit": assess_fit(posterior, self._create_sampler(len(rounds), "fit")),
        }
        problems = []
        if metrics["integration_error"] > MAX_ERROR:
            problems.append(
                f"the simulator's scatter cannot be marginalised in this likelihood (ln L is uncertain by at least "
                f"{metrics['integration_error']:.2f}; allowed: {MAX_ERROR}); reduce the scatter or the number of "
                "values, or use a learned estimator with rounds.observation"
            )
        reason = describe_misfits(metrics["fit"])
        posteriors = self.posteriors(analysis, derived=derived, flagged=np.array([bool(reason)]), reason=[reason])
        log_posterior = log_likelihoods + self.prior.log_density(posteriors.samples[0])
        return Result(posteriors, arrays, metrics, problems, log_posterior)

    def _derived(self, rounds: list[Round], unit: np.ndarray) -> tuple[Rows, dict[str, float]]:
        """Return the draws (1, n, ...) of the derived quantities, and the errors of those that are emulated.

        An error is the rms on the last round's draws from the posterior, which are left out of this fit, over the
        quantity's own spread in those draws.
        """
        builder, derived, errors = self.run.builder, {}, {}
        for name in self.run.config.derived or builder.derived_names:
            if name in builder.closed_forms:
                derived[name] = builder.closed_forms[name](self.prior.from_unit(unit))[None]
            elif rounds:
                *earlier, last = (each.without_x() for each in rounds)
                is_test = last["from_posterior"]
                tests, others = ({key: values[rows] for key, values in last.items()} for rows in (is_test, ~is_test))
                training, truth = joined([*earlier, others]), tests[DERIVED + name].reshape(len(tests["theta"]), -1)
                emulator = self._fit(training, training[DERIVED + name], name)
                derived[name] = emulator.mean(unit).reshape(1, len(unit), *builder.columns[DERIVED + name].shape)
                residuals = truth - emulator.mean(self.prior.to_unit(tests["theta"]))
                varies = truth.std(0) > 0
                errors[name] = (
                    float(np.median(np.sqrt(np.square(residuals).mean(0))[varies] / truth.std(0)[varies]))
                    if varies.any()
                    else 0
                )
        return derived, errors


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _shared_rms(residuals: np.ndarray, groups: np.ndarray) -> float | None:
    """Estimate the sample variance's rms, from the covariance of different simulations on one realisation."""
    centred, total, pairs = residuals - residuals.mean(0), 0.0, 0
    for group in np.unique(groups):
        own = centred[groups == group]
        total += float((np.square(own.sum(0)) - np.square(own).sum(0)).mean())
        pairs += len(own) * (len(own) - 1)
    return max(total / pairs, 0) ** 0.5 if pairs else None
