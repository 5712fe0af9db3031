"""An opened simulator, which makes the simulations of a run's sets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from hpc.store import Column, Rows, Store
from reion.inference.design import Design
from reion.inference.prior import Prior
from reion.reporting.text import CaptionedFigures, TextTable

DERIVED = "derived."  # starts the name of a stored column that holds a derived quantity
MAX_VALUES_ALWAYS_IN_FLOAT64 = 4096
MAX_ROUNDING = 1e-3  # of the differences between values


class Setup(NamedTuple):
    """All that a simulator is told of a run, beside its own settings."""

    seed: int
    prior: Prior
    design: Design
    sizes: Mapping[str, int]  # of each set
    device: str
    edition: int  # of the defaults
    sections: Mapping[str, Any]  # the config's tables that simulators' packages have added


class FinishedSets(Protocol):
    """What a simulator may ask of a run whose sets are simulated."""

    @property
    def digest(self) -> Callable[[str], str]: ...

    def finished_set(self, name: str) -> tuple[Store, np.ndarray]: ...
    def stage_path(self, name: str, suffix: str, *inputs: Any) -> Path: ...
    def mock_places(self) -> dict[str, np.ndarray]: ...


class Comparison(NamedTuple):
    """What another method makes of the first realisation of one mock."""

    samples: np.ndarray  # (n, d)
    figures: list[CaptionedFigures]
    note: str
    problems: list[str]


class Observing(NamedTuple):
    """One variation of a campaign: the tables that describe its observation, and its metrics."""

    sections: Mapping[str, Any]
    metrics: dict[str, Any]


class Forecast(NamedTuple):
    table: TextTable
    draw: Callable[[], Any]  # its figure


class SetBuilder(ABC):
    """Makes the simulations of one config's sets. Opening one is collective and cheap; simulating is neither.

    Args:
        settings: the simulator's settings, which must have `identity` and `path_settings`.
    """

    columns: dict[str, Column]  # `x`, and whatever else a simulation keeps
    takes_any_rows = False  # each simulation is its own group, and `simulate` is quicker when given many at once
    own_folders: tuple[str, ...] = ()  # that it keeps in the run's folder
    own_stage_files: tuple[str, ...] = ()  # how the names of its files under stages/ begin

    def __init__(self, settings: Any, setup: Setup) -> None:
        self.settings, self.setup, self.prior = settings, setup, setup.prior
        self.axes: Rows = {}

    @property
    def derived_names(self) -> list[str]:
        return [name.removeprefix(DERIVED) for name in self.columns if name.startswith(DERIVED)]

    @property
    def closed_forms(self) -> dict[str, Callable[..., np.ndarray]]:
        """For any derived quantities that need no simulation, the function of the free parameters (N, d)."""
        return {}

    @property
    def derived_axes(self) -> Rows:
        """Those of the `axes` that derived quantities are given on."""
        return {}

    @property
    def little_h(self) -> float | None:
        """H₀ in units of 100 km/s/Mpc, if it has a cosmology."""
        return None

    def named(self, theta: np.ndarray) -> dict[str, Any]:
        """Values (..., d) of the free parameters, by name, together with the fixed ones."""
        return dict(zip(self.prior.distributions, np.moveaxis(self.prior.with_fixed(theta), -1, 0)))

    def identity(self, name: str) -> dict[str, Any]:
        """All that decides a set's simulations. Those made under another identity are never mixed in."""
        return {
            "seed": self.setup.seed,
            "parameters": self.prior.names,
            "prior": self.prior.identity(),
            "simulator": self.settings.identity(exclude=set(self.settings.path_settings)),
            "design": self.setup.design.of_set(name),
        }

    def design(self, name: str, blocks: list[int]) -> Rows:
        """A set's parameters `theta`, and the `group` of simulations that share a realisation."""
        if name == "mocks":
            rows, points = np.arange(sum(blocks)), np.array(list(self.setup.design.mocks.values()))
            place = rows % len(points)
            return {"theta": points[place], "group": rows - place * self.settings.shares_realisations}
        unit, groups = self.setup.design.points(self.setup.seed, name, blocks, len(self.prior))
        return {"theta": self.prior.from_unit(unit), "group": groups}

    def while_simulating(self) -> AbstractContextManager:
        """A context that lasts for as long as this process simulates."""
        return nullcontext()

    def prepare(self, name: str) -> None:  # noqa: B027
        """Get ready to simulate a set, or raise BadInput. Collective, and called only when simulations are due."""

    def before_adding_to(self, name: str, store: Store) -> None:  # noqa: B027
        """Tell the user anything that they should know before simulations join those in a stored set. Collective."""

    @abstractmethod
    def simulate(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterable[Rows | str]:
        """For each simulation of one group of a set, its columns or the reason why it failed.

        `rows` (N,) are the simulations' numbers in the set, which key their random streams, and `theta` is (N, d).
        """

    def compare_at_mocks(self, run: FinishedSets) -> dict[str, Any]:
        """The results of other methods on the mocks, under their keys in the metrics. Collective."""
        return {}

    def comparison(self, run: FinishedSets, key: str, mock: str) -> Comparison:
        """What the report shows of one of those results."""
        raise NotImplementedError

    def forecast(self, ways_of_observing: list[Observing]) -> Forecast | None:
        """Sum up a campaign's ways of observing, which all have the same compressor, if there is more to say."""
        return None

    def simulation_figures(self) -> list[CaptionedFigures]:
        """Figures for the report that need simulations of their own."""
        return []

    def derived_figures(self, draws: Rows) -> list[CaptionedFigures]:
        """Figures of one posterior's draws (n, ...) of derived quantities."""
        return []

    def compressor_figures(self, network: nn.Module, observed: Tensor, prior: Prior) -> list[CaptionedFigures]:
        """Figures of what a trained compressor finds in a few simulations (B, *shape), as it sees them."""
        return []


def derived_columns(quantities: Rows) -> dict[str, Column]:
    """The columns for derived quantities like those of one simulation."""
    return {DERIVED + name: Column(values.shape, "float64") for name, values in quantities.items()}


def as_stored(x: np.ndarray, quantities: Rows, columns: Mapping[str, Column]) -> Rows | str:
    """One simulation's x and derived quantities as the given columns, or why they cannot be stored."""
    arrays = {"x": x} | {DERIVED + name: values for name, values in quantities.items()}
    if arrays.keys() != columns.keys():
        expected = [name.removeprefix(DERIVED) for name in columns if name != "x"]
        return f"its derived quantities are {list(quantities)}, where other simulations have {expected}"
    for name, (shape, dtype) in columns.items():
        label = name.removeprefix(DERIVED)
        if arrays[name].shape != shape:
            return f"{label} has shape {arrays[name].shape}, where other simulations have {shape}"
        with np.errstate(over="ignore"):
            arrays[name] = arrays[name].astype(dtype)
        if not np.isfinite(arrays[name]).all():
            return f"{label} is not finite"
    return arrays


def column_for(examples: np.ndarray) -> Column:
    """The column for simulations like `examples` (N, ...).

    Short arrays are kept in float64. Long ones are kept in float32, unless its rounding would show beside the
    differences between neighbouring values or between the examples, as it does under a large offset.
    """
    shape, values = examples.shape[1:], examples.reshape(len(examples), -1).astype(float)
    if values.shape[1] <= MAX_VALUES_ALWAYS_IN_FLOAT64:
        return Column(shape, "float64")
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = np.abs(values.astype(np.float32) - values)
        shows = [
            np.mean(np.delete(rounding, 0, axis) > MAX_ROUNDING * np.abs(np.diff(values, axis=axis)))
            for axis in (0, 1)
            if values.shape[axis] > 1
        ]
    return Column(shape, "float64" if max(shows) > 0.5 or np.isinf(rounding).any() else "float32")
