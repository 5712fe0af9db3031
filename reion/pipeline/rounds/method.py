"""What the loop of rounds asks of a way of inferring, and the files of the rounds."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import Stopped
from hpc.row_status import DONE
from hpc.settings import fingerprint
from hpc.signals import STOP_MESSAGE, stop_requested
from hpc.store import Column, Rows, Store
from hpc.streams import stream
from reion.inference.rounds.settings import LEVELS
from reion.inference.samplers.base import Draws, LogDensity, Sampler
from reion.io.layout import SIMULATIONS
from reion.model.posteriors import Posteriors
from reion.pipeline.folder import Run
from reion.simulators.builder import DERIVED

MIN_DRAWS = 8000  # with fewer, chance alone would move a posterior by as much as the tolerance
SAMPLER_CHECKS = ("converged", "r_hat", "effective_size")


class Round(NamedTuple):
    """A finished round: its number from 1, its store, and the rows of the simulations that did not fail."""

    number: int
    store: Store
    rows: np.ndarray

    @classmethod
    def of(cls, number: int, store: Store) -> Round:
        return cls(number, store, np.flatnonzero(store.status() == DONE))

    @property
    def name(self) -> str:
        return f"round-{self.number}"

    def digest(self) -> str:
        return hashlib.sha256(self.store.dataset("checksum")[self.rows].tobytes()).hexdigest()

    def without_x(self) -> Rows:
        """Return all that is stored of the good simulations, but for their data."""
        filled = {name: self.store.dataset(name) for name in self.store.columns if name != "x"}
        return {name: values[self.rows] for name, values in (self.store.given | filled).items()}


class Analysis(NamedTuple):
    """The posterior after some rounds."""

    unit: np.ndarray  # (n, d) its draws, in the prior's unit cube
    sampler: dict[str, Any]  # SAMPLER_CHECKS, and any that the method adds
    state: Rows  # the weights of its networks

    @classmethod
    def of(cls, unit: np.ndarray, draws: Draws, state: Rows) -> Analysis:
        checks = {name: getattr(draws, name)[0].item() for name in SAMPLER_CHECKS}
        return cls(unit, checks, state)

    @property
    def quantiles(self) -> np.ndarray:
        return np.quantile(self.unit, LEVELS, axis=0)


class Proposal(NamedTuple):
    """Where a round is to be simulated, and what its file is to remember of the posterior that chose it."""

    theta: np.ndarray
    given: Rows
    attributes: dict[str, Any]


class Result(NamedTuple):
    """All that posterior.h5 gets from a method."""

    posteriors: Posteriors
    arrays: Rows  # for the report
    metrics: dict[str, Any]
    problems: list[str]  # reasons not to call it converged
    log_posterior: np.ndarray  # (n,) at each draw, in the parameters' own units, up to a constant


class Method(ABC):
    """A way of inferring from rounds. Only `prepare` is collective; the others are called on rank 0.

    Attributes:
        simulation_inputs: all that decides whether earlier rounds can be used, beside the simulator and the prior.
        inputs: all else that decides the posterior of some rounds.
        analysis_version: raised when the same rounds and inputs give another posterior, which is then computed again.
    """

    simulation_inputs: list[Any]
    inputs: list[Any]
    analysis_version = 1

    def __init__(self, run: Run) -> None:
        assert run.config.rounds is not None
        self.run, self.settings, self.prior = run, run.config.rounds, run.prior

    @property
    def folder(self) -> Path:
        """Where the rounds' simulations lie. Those of other settings have other folders, and so are never lost."""
        identity = self.run.builder.identity("round")
        return self.run.folder / SIMULATIONS / f"rounds-{fingerprint(identity, self.simulation_inputs)}"

    def rng(self, *key: int | str) -> np.random.Generator:
        return stream(self.run.config.seed, "rounds", *key)

    def sample(self, density: LogDensity, count: int, *key: int | str) -> Draws:
        sampler: Sampler = self.run.config.posterior
        rng, parts = self.rng(*key), []
        for start in range(0, density.count, sampler.batch):
            if start and stop_requested.is_set():
                raise Stopped(STOP_MESSAGE)
            parts.append(sampler.sample(density.select(np.arange(density.count)[start:][: sampler.batch]), count, rng))
        return Draws.joined(parts)

    @property
    def draws(self) -> int:
        return max(MIN_DRAWS, self.run.config.posterior.draws)

    def posteriors(self, analysis: Analysis, **fields: Any) -> Posteriors:
        """Return an analysis as the result for one observation."""
        checks: dict[str, Any] = {name: np.array([analysis.sampler[name]]) for name in SAMPLER_CHECKS}
        checks |= {"p_value": np.array([np.nan]), "flagged": np.array([False]), "reason": [""]}
        return Posteriors(prior=self.prior, samples=self.prior.from_unit(analysis.unit[None]), **checks | fields)

    @property
    def needs_simulations(self) -> bool:
        return True

    @property
    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """What a round keeps of each simulation."""

    def prepare(self, rounds: list[Round]) -> None:  # noqa: B027
        """Do any work on these rounds that all ranks can share. Collective."""

    @abstractmethod
    def analyse(self, rounds: list[Round]) -> Analysis:
        """Return the posterior after these rounds, of which there may be none yet."""

    @abstractmethod
    def propose(self, rounds: list[Round], analysis: Analysis) -> Proposal:
        """Choose the parameters of the next round."""

    def describe(self, finished: Round) -> dict[str, Any]:
        """Return any metrics of one round."""
        return {}

    @abstractmethod
    def result(self, rounds: list[Round], analysis: Analysis) -> Result:
        """Complete the last analysis."""


def derived_of(simulations: Rows) -> Rows:
    """Return the derived quantities among some stored columns, under their own names."""
    return {name.removeprefix(DERIVED): values for name, values in simulations.items() if name.startswith(DERIVED)}


def joined(tables: list[Rows]) -> Rows:
    """Put the columns that all the tables have one after another."""
    names = [name for name in tables[0] if all(name in table for table in tables)]
    return {name: np.concatenate([table[name] for table in tables]) for name in names}
