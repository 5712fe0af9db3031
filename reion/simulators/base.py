"""The settings of a simulator, through which it owns all that is particular to its data."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from hpc.settings import FIRST_EDITION, Settings, current_edition
from hpc.store import Rows
from reion.inference.compressors.base import Compressor
from reion.inference.prior import Prior, Ranges
from reion.io.observations import Observations, ReadOptions
from reion.io.row_format import DataFormat
from reion.simulators.builder import SetBuilder, Setup
from reion.simulators.observing import ObservationModel
from reion.simulators.quantities import OwnQuantities
from reion.simulators.reading import read_files, read_observation

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SizeLimit(NamedTuple):
    """The product of some named settings may not exceed `limit`."""

    factors: dict[str, int]
    limit: int


class Simulator(Settings):
    """The [simulator] table. Only `open` has to be implemented; the other methods suit any array of numbers."""

    kind: str

    default_estimator: ClassVar[str] = "npe"
    shares_realisations: ClassVar[bool] = False  # several parameter sets can be simulated on one random field
    takes_any_parameters: ClassVar[bool] = True  # false if it only hands out simulations that exist
    path_settings: ClassVar[tuple[str, ...]] = ()  # relative to the config file
    labels: ClassVar[dict[str, str]] = {}  # LaTeX for the parameters that it knows

    @classmethod
    def default_compressor(cls, sections: Mapping[str, Any]) -> str:
        """The kind of compressor for a config that has these top-level tables and names none."""
        return "none" if current_edition.get() == FIRST_EDITION else "auto"

    @property
    def caveat(self) -> str:
        """What the report has to say of this model's limits."""
        return ""

    @property
    def uses_gpu(self) -> bool:
        return False

    def rehearsal(self) -> tuple[Simulator, int]:
        """For planning: a simulator that is quicker to prepare, and how many times quicker; 0 if none prepares."""
        return self, 0

    def complete_prior(self, prior: dict[str, Any]) -> dict[str, Any]:
        """The user's [prior] table, with ranges for the parameters that it may leave out."""
        return prior

    def check(self, setup: Setup) -> None:
        """Raise ValueError, starting with the key at fault, if the simulator cannot serve this run."""

    def size_limits(self, prior: Ranges) -> Iterator[SizeLimit]:
        """Limits far above real use, which are checked before any work."""
        return iter(())

    def default_sets(self, given: dict[str, Any], compressor_trains: bool) -> dict[str, int]:
        """Sizes for the sets that the config leaves out."""
        return {"compressor": 10_000 if compressor_trains else 0, "estimator": 9000, "calibration": 1000, "test": 1000}

    @abstractmethod
    def open(self, setup: Setup, folder: Path) -> SetBuilder:
        """Get ready to make sets. `folder` is the run's, for what the simulator keeps between jobs."""

    def observation_model(self, setup: Setup, compressor: Compressor) -> ObservationModel:
        """How its stored simulations are observed."""
        return ObservationModel()

    def fit_quantities(self, unit: np.ndarray, simulations: Rows, axes: Rows) -> OwnQuantities | None:
        """Its own further quantities, from the training set's columns and their points (N, d) of the unit cube."""
        return None

    def load_quantities(self, arrays: Mapping[str, Any]) -> OwnQuantities | None:
        """The same, from all the tensors of a model file."""
        return None

    def read(self, paths: list[Path], options: ReadOptions, shape: tuple[int, ...], axes: Rows) -> list[Observations]:
        """The observations in the user's files, for a model that was trained on arrays of `shape` with `axes`."""
        options.require_no_spectrum_options(self.kind)
        return read_files(paths, options, DataFormat.from_axes(shape, axes), self.model_dump())

    def from_python(self, x: Any, options: ReadOptions, shape: tuple[int, ...], axes: Rows) -> np.ndarray:
        """One observation or a stack, given as an object in memory, as a plain stack (N, *shape)."""
        return read_observation(x, options, DataFormat.from_axes(shape, axes))

    def picture(self, simulations: Rows, axes: Rows, prior: Prior) -> Figure:
        """Draw a few stored simulations for the report."""
        from reion.reporting.figures import simulations_as_curves

        return simulations_as_curves(simulations, prior)


def check_ranges(prior: Ranges, allowed: Ranges, advice: str = "") -> None:
    """Refuse parameters that a simulator does not know, or ranges beyond those that it is good for."""
    for name, (low, high) in prior.items():
        if name not in allowed:
            raise ValueError(
                f"prior.{name} is not a parameter of this simulator; allowed: {', '.join(allowed)}{advice}"
            )
        lowest, highest = allowed[name]
        if low < lowest or high > highest:
            hint = ""
            if name.startswith("log10_") and low > 0 and high > highest:
                hint = f"; it is a logarithm, so linear values would be [{np.log10(low):.4g}, {np.log10(high):.4g}]"
            stated = f"{low:.15g}" if low == high else f"[{low:.15g}, {high:.15g}]"
            raise ValueError(f"prior.{name} = {stated} must lie within [{lowest:g}, {highest:g}]{hint}")
    if missing := [name for name in allowed if name not in prior]:
        raise ValueError(f"prior.{missing[0]} is required")
