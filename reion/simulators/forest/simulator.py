"""Simulator kind `forest`: a survey's flux autocorrelation or distribution of τ_eff, given its physics."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpc.settings import FIRST_EDITION, current_edition
from hpc.store import Rows
from reion.inference.calibration.reasons import DataCheck
from reion.inference.compressors.base import Compressor
from reion.inference.prior import Prior, Ranges
from reion.io.formats.files import is_table
from reion.io.measurements import has_columns
from reion.io.name_mapping import COMMAND_LINE_HINT, PYTHON_HINT, ErrorHint, NameMapping
from reion.io.observations import Observations, ReadOptions
from reion.simulators.base import Simulator, SizeLimit, check_ranges
from reion.simulators.builder import SetBuilder, Setup
from reion.simulators.forest.builders import AutocorrelationBuilder, StretchBuilder
from reion.simulators.forest.data_check import ForestCheck, StretchCheck
from reion.simulators.forest.formats import in_memory
from reion.simulators.forest.hydro import POOL_FRACTIONS
from reion.simulators.forest.mean_flux import MEAN_FLUX_RANGE, mean_flux_prior
from reion.simulators.forest.measured_xi import read_xi
from reion.simulators.forest.observations import read_observations
from reion.simulators.forest.settings import ForestSettings
from reion.simulators.forest.skewers import Gas
from reion.simulators.forest.stretches import PUBLISHED, PUBLISHED_NAME, Stretches
from reion.simulators.forest.thermal import THERMAL_RANGES, ThermalNodes
from reion.simulators.forest.trained import TrainedSurvey
from reion.simulators.observing import ObservationModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARAMETER_RANGES = {"mfp": (1.0, 1000.0), "mean_flux": MEAN_FLUX_RANGE}
MAX_SKEWERS = 10**6
MAX_BACKGROUND_CELLS = 4 * 10**9  # in one pool


class _ForestObservation(ObservationModel):
    def __init__(self, edges_kms: list[float], mean_flux: tuple[float, float]) -> None:
        self.edges_kms, self.mean_flux = edges_kms, mean_flux

    def data_check(self, shape: tuple[int, ...], axes: Rows) -> ForestCheck:
        return ForestCheck(shape, edges_kms=self.edges_kms, mean_flux=self.mean_flux)


class _StretchObservation(ObservationModel):
    def data_check(self, shape: tuple[int, ...], axes: Rows) -> DataCheck:
        return StretchCheck(shape)


class Forest(ForestSettings):
    labels = {
        "mfp": r"\lambda_\mathrm{mfp}\ [\mathrm{cMpc}]",
        "mean_flux": r"\langle F \rangle",
        "t0_kelvin": r"T_0\ [\mathrm{K}]",
        "gamma": r"\gamma",
    }

    @classmethod
    def default_compressor(cls, sections: Mapping[str, Any]) -> str:
        return "none"

    @property
    def caveat(self) -> str:
        background = (
            "The UV background is uncorrelated with the gas, its transfer is approximate, and there are no "
            "neutral islands or temperature fluctuations from reionization."
        )
        return (
            background
            if self.skewer_file
            else (
                "This is not a hydrodynamic simulation. The gas is a lognormal field with one temperature-density "
                "relation, fitted to the mean autocorrelation of Nyx at z = 5.5; its covariance and its tails are "
                f"unchecked. {background} It is for testing methods and for forecasts. To publish a measurement, "
                "or at another redshift, bring hydrodynamic skewers in simulator.skewer_file."
            )
        )

    def rehearsal(self) -> tuple[Simulator, int]:
        box = self.background
        smaller = {
            "background": box.model_copy(update={"realisations": 1}),
            "skewers": self.skewers // box.realisations,
        }
        return self.model_copy(update=smaller), len(POOL_FRACTIONS) * box.realisations

    def complete_prior(self, prior: dict[str, Any]) -> dict[str, Any]:
        """A `mean_flux` that is left out spans what has been measured at the survey's redshift."""
        if "mean_flux" in prior:
            return prior
        # The first edition's presets had the range of z = 5.5 at any redshift, and their runs keep it.
        redshift = 5.5 if current_edition.get() == FIRST_EDITION else self.survey.redshift
        return prior | {"mean_flux": mean_flux_prior(redshift)}

    def check(self, setup: Setup) -> None:
        ranges = setup.prior.ranges
        thermal = {name: limits for name, limits in THERMAL_RANGES.items() if name in ranges}
        check_ranges(ranges, PARAMETER_RANGES | thermal, f", and for the built-in gas {', '.join(THERMAL_RANGES)}")
        for name in thermal:
            if self.skewer_file:
                raise ValueError(f"prior.{name} needs the built-in gas; simulator.skewer_file has its own temperatures")
            if getattr(self.gas, name) != getattr(Gas(), name):
                raise ValueError(f"prior.{name} is also set as simulator.gas.{name}")

    def size_limits(self, prior: Ranges) -> Iterator[SizeLimit]:
        box = self.background
        thermal_nodes = {"thermal nodes": len(ThermalNodes(prior).gases(self.gas))}
        yield SizeLimit({"simulator.skewers": self.skewers} | thermal_nodes, MAX_SKEWERS)
        fields = {"mfp_nodes": len(box.nodes(*prior["mfp"])), "realisations": box.realisations}
        yield SizeLimit({"simulator.background.cells³": box.cells**3} | fields, MAX_BACKGROUND_CELLS)

    def default_sets(self, given: dict[str, Any], compressor_trains: bool) -> dict[str, int]:
        return super().default_sets(given, compressor_trains) | {"estimator": 200_000}

    def open(self, setup: Setup, folder: Path) -> SetBuilder:
        return (StretchBuilder if self.summary == "tau_eff" else AutocorrelationBuilder)(self, setup, folder)

    def read(self, paths: list[Path], options: ReadOptions, shape: tuple[int, ...], axes: Rows) -> list[Observations]:
        if self.summary == "tau_eff":
            return [each for path in paths for each in self._read_stretches(path, options, shape, axes)]
        mapping = self._build_mapping(options, COMMAND_LINE_HINT)
        return read_observations(paths, options, mapping, self, TrainedSurvey(self.survey, axes))

    def _read_stretches(
        self, path: Path, options: ReadOptions, shape: tuple[int, ...], axes: Rows
    ) -> list[Observations]:
        """A table is one sample of stretches. Any other file holds their statistics, as a set of simulations does."""
        source = PUBLISHED if str(path) == PUBLISHED_NAME and not path.exists() else path
        if not is_table(source):
            return super().read([source], options, shape, axes)
        statistics = self._statistics_of(str(source), str(path), options, axes, COMMAND_LINE_HINT)
        return [Observations(str(path), lambda: statistics)]

    def _statistics_of(self, table: Any, origin: str, options: ReadOptions, axes: Rows, hint: ErrorHint) -> np.ndarray:
        options.require_no_spectrum_options("τ_eff")
        sample = Stretches.read(table, self.survey, mapped=options.mapped, dropped=options.dropped, hint=hint)
        sample.require_like(axes, origin)
        return sample.statistics(self.survey.redshift)[None]

    def from_python(self, x: Any, options: ReadOptions, shape: tuple[int, ...], axes: Rows) -> np.ndarray:
        """ξ that comes with its bins or with keywords, as in a dict or a table, is checked as a file's is."""
        if self.summary == "tau_eff" and has_columns(x):
            return self._statistics_of(x, "x", options, axes, PYTHON_HINT)
        is_bare = not hasattr(x, "keys") and not hasattr(x, "coords") and getattr(x, "unit", None) is None
        if is_bare or self.summary == "tau_eff":
            return super().from_python(x, options, shape, axes)
        mapping = self._build_mapping(options, PYTHON_HINT)
        stack = read_xi(in_memory(x), mapping, self, TrainedSurvey(self.survey, axes))
        mapping.validate_all_matched()
        return stack

    def observation_model(self, setup: Setup, compressor: Compressor) -> ObservationModel:
        if self.summary == "tau_eff":
            return _StretchObservation()
        return _ForestObservation(self.survey.edges.tolist(), setup.prior.ranges["mean_flux"])

    def _build_mapping(self, options: ReadOptions, hint: ErrorHint) -> NameMapping:
        return NameMapping(options.mapped, options.dropped, hint, defaults=NameMapping(self.map, self.drop))

    def picture(self, simulations: Rows, axes: Rows, prior: Prior) -> Figure:
        from reion.reporting.figures import simulations_as_curves

        if self.summary == "tau_eff":
            return super().picture(simulations, axes, prior)
        edges = axes["bin_edges_kms"]
        return simulations_as_curves(simulations, prior, (edges[1:] + edges[:-1]) / 2, ("Δv (km/s)", "ξ"), "log")
