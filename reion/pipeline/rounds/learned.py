"""Rounds for a learned estimator and one observation. The run's own sets come first, and fix the compressor."""

import functools
from pathlib import Path

import numpy as np
import torch

from hpc.cached_rows import cached_rows
from hpc.errors import BadInput, JobError
from hpc.store import Column, Rows
from hpc.training import split_by_group
from hpc.weights import flatten_state, under_prefix
from reion.inference.calibration.checks import diagnose
from reion.inference.calibration.correction import Correction
from reion.inference.calibration.scores import score
from reion.inference.derived import DerivedPosterior
from reion.inference.estimators.base import Neural
from reion.inference.estimators.ensemble import Ensemble, fit_prepared
from reion.inference.estimators.preparation import prepare
from reion.inference.prior import Prior
from reion.inference.rounds.region import DRAWS, MARGIN, Ellipsoids, Region
from reion.inference.rounds.terms import digest_of
from reion.inference.samplers.base import LogDensity
from reion.io.layout import MODEL
from reion.io.observations import ReadOptions, require_finite
from reion.model.trained import Checked, TrainedModel
from reion.pipeline.compress import load_compression, noise_keys, summarised_set
from reion.pipeline.fit import derived_values
from reion.pipeline.folder import Run
from reion.pipeline.rounds.method import Analysis, Method, Proposal, Result, Round, joined

MAX_NEAR_THE_EDGE = 0.01  # of the posterior, in the margin that a region has around an earlier posterior
MAX_TESTS, DRAWS_FOR_TESTS = 200, 500


def read_observation(run: Run) -> np.ndarray:
    """Return the one observation (1, *shape) that the rounds are for."""
    assert run.config.rounds and run.config.rounds.observation
    path = Path(run.config.rounds.observation)
    stacks = [each.open() for each in run.config.simulator.read([path], ReadOptions(), run.shape, run.axes)]
    if (count := sum(map(len, stacks))) != 1:
        raise BadInput(f"rounds.observation = {str(path)!r} holds {count} observations, but rounds are for one")
    require_finite(stacks[0], str(path))
    return np.asarray(stacks[0][:1])


class LearnedRounds(Method):
    """Each round follows the prior within a region around the posterior, and the estimator is fitted there anew."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.x, self.estimator = read_observation(run), run.config.estimator
        # Regions have to lie within each other, so rounds for another observation or first guess are of no use.
        first_fit = [path.name for path in run.member_paths(run.variants[0])]
        self.simulation_inputs, self.inputs = [digest_of([self.x]), first_fit], [run.config.posterior]
        self.tables: list[Rows] = []  # the summaries of the estimator's set and of each round

    @property
    def columns(self) -> dict[str, Column]:
        return self.run.builder.columns

    @property
    def draws(self) -> int:
        return max(DRAWS, super().draws)

    @functools.cached_property
    def model(self) -> TrainedModel:
        return TrainedModel.load(self.run.results / MODEL)

    @functools.cached_property
    def checked(self) -> Checked:
        checked = self.model.check(self.x)
        if checked.hopeless[0]:
            raise JobError(f"rounds.observation is unlike any simulation, so no round is made: {checked.reason[0]}")
        return checked

    def prepare(self, rounds: list[Round]) -> None:
        self.tables = self.tables or [summarised_set(self.run, "estimator")]
        self.tables += map(self._summarised, rounds[len(self.tables) - 1 :])

    def _summarised(self, finished: Round) -> Rows:
        run, compression = self.run, load_compression(self.run)

        def compute(places: np.ndarray) -> Rows:
            rows = finished.rows[places]
            return compression.of_simulations(finished.store.read(rows)["x"], noise_keys(run, finished.name, rows))

        path = run.stage_path(f"summaries-{finished.name}", "h5", run.compressor_path.name, finished.digest())
        label, batch = f"compress {finished.name}", compression.rows_at_once
        table = finished.without_x() | cached_rows(
            path, finished.rows, lambda: compression.columns, compute, batch, label
        )
        # Realisations are numbered anew in each round.
        first_group = run.size("estimator") + finished.number * 10**7
        return table | {"theta": run.inferred(table["theta"]), "group": table["group"] + first_group}

    def _region(self, rounds: list[Round]) -> Region:
        unions = (Ellipsoids(*map(np.array, each.store.attributes["ellipsoids"])) for each in rounds)
        return Region(len(self.prior), tuple(unions))

    def _inside(self, region: Region) -> Rows:
        """Return the simulations within a region, with their `unit` in the coordinates of its box."""
        simulations = joined(self.tables)
        unit = self.prior.to_unit(simulations["theta"])
        simulations["unit"], inside = region.to_box(unit), region.contains(unit)
        return {name: values[inside] for name, values in simulations.items()}

    @property
    def _values_to_reduce(self) -> int:
        return self.run.config.compressor.values_to_reduce(self.run.shape)

    def _density(self, region: Region, state: Rows, summaries: np.ndarray) -> LogDensity:
        tensors = {name: torch.tensor(values) for name, values in state.items()}
        members = [under_prefix(str(index), tensors) for index in range(self.estimator.members)]
        return region.restricted(Ensemble(self.estimator, len(self.prior), members, self.run.device).given(summaries))

    def analyse(self, rounds: list[Round]) -> Analysis:
        region, state = self._region(rounds), {}
        if rounds:
            inside, run = self._inside(region), self.run
            columns = inside["unit"], inside["summaries"].astype(float), inside["group"]
            prepared = prepare(self.estimator, run.config.seed, *columns, run.device, self._values_to_reduce)
            members = {index: fit_prepared(prepared, index)[0] for index in range(self.estimator.members)}
            state = {name: values.cpu().numpy() for name, values in flatten_state(members).items()}
            density = self._density(region, state, self.checked.summaries)
        else:
            density = self.model.ensemble.given(self.checked.summaries)
        draws = self.sample(density, self.draws, len(rounds), "posterior")
        return Analysis.of(region.from_box(draws.unit[0]), draws, state)

    def propose(self, rounds: list[Round], analysis: Analysis) -> Proposal:
        rng, whole_prior = self.rng(len(rounds), "region"), self.run.builder.prior
        union = Ellipsoids.around(rng.permutation(analysis.unit), rng)
        unit = rng.random((self.settings.simulations, len(whole_prior)))  # nuisance parameters keep their prior
        inferred = [whole_prior.names.index(name) for name in self.prior.names]
        unit[:, inferred] = self._region(rounds).narrowed(union).draw(len(unit), rng)
        return Proposal(whole_prior.from_unit(unit), {}, {"ellipsoids": [part.tolist() for part in union]})

    def result(self, rounds: list[Round], analysis: Analysis) -> Result:
        region, checked, seed = self._region(rounds), self.checked, self.run.config.seed
        inside, derived, problems = self._inside(region), {}, []
        near_the_edge = 1 - region.contains(analysis.unit, 1 / MARGIN).mean()
        if near_the_edge > MAX_NEAR_THE_EDGE:
            problems.append(
                f"{near_the_edge:.0%} of the posterior lies at the edge of the simulated region, so some may be cut "
                "off; raise sets.estimator"
            )
        if self.run.config.derived:
            columns = inside["unit"], inside["summaries"], derived_values(self.run, inside), inside["group"]
            fitted = DerivedPosterior.fit(*columns, seed, self._values_to_reduce)
            derived = fitted.draw(region.to_box(analysis.unit)[None], checked.summaries, self.rng("derived"))

        assert isinstance(self.estimator, Neural)
        tests = split_by_group(inside["group"], self.estimator.training.validation_fraction, (seed, "estimator"))[1]
        density = self._density(region, analysis.state, inside["summaries"][tests := tests[:MAX_TESTS]])
        draws = self.sample(density, DRAWS_FOR_TESTS, "tests")
        scores = score(draws, density, inside["unit"][tests], Correction(), self.rng("scores"))
        verdict = diagnose(scores, Prior({name: [0, 1] for name in self.prior.names}))["verdict"]
        checks = {"p_value": checked.p_value, "flagged": checked.reason != "", "reason": checked.reason.tolist()}
        posteriors = self.posteriors(analysis, derived=derived, verdict=verdict, checked_on=len(tests), **checks)
        observed_density = self._density(region, analysis.state, checked.summaries)
        log_posterior = observed_density(region.to_box(analysis.unit), 0) + self.prior.log_density(
            posteriors.samples[0]
        )
        return Result(posteriors, {}, {"simulations_in_region": len(inside["unit"])}, problems, log_posterior)
