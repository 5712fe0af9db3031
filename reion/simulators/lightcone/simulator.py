"""Simulator kind `lightcone`: section 2.1 of Zhao et al. (2022)."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import PrivateAttr

from hpc.settings import FIRST_EDITION, current_edition
from hpc.store import Rows
from hpc.weights import under_prefix
from reion.inference.compressors.base import Compressor
from reion.inference.prior import Prior, Ranges
from reion.io.observations import Observations, ReadOptions, as_stack
from reion.simulators.base import Simulator, SizeLimit, check_ranges
from reion.simulators.builder import SetBuilder, Setup
from reion.simulators.lightcone.band_powers.observations import read_band_power_files, read_band_power_object
from reion.simulators.lightcone.band_powers.survey import Survey, SurveyObservation
from reion.simulators.lightcone.builders import JoinedBoxes
from reion.simulators.lightcone.evolving.inputs import check_prior, reject_ignored_inputs
from reion.simulators.lightcone.files import lightcones_from_python, read_lightcones, require_names_in_files
from reion.simulators.lightcone.files.trained import TrainedLightcones
from reion.simulators.lightcone.history import History
from reion.simulators.lightcone.history_output import ReionizationHistory
from reion.simulators.lightcone.observing import LightconeObservation
from reion.simulators.lightcone.settings import (
    AS_21CMFAST,
    KNOWN_BIASES,
    STRICT_INPUTS_EDITION,
    LightconeSettings,
    gives_lightcones,
)
from reion.simulators.lightcone.telescope import Telescope
from reion.simulators.lightcone.templates import TemplateIn21cmfast, TemplateInTorch
from reion.simulators.observing import ObservationModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARAMETER_RANGES = {"log10_tvir": (3.0, 7.0), "log10_zeta": (0.0, 3.5)}
LINEAR_RANGES = {"log10_tvir": (3.0, 7.0), "zeta": (1.0, 3000.0)}
MAX_CELLS = 4 * 10**9
HISTORY_STEP_MPC = 100.0
FIXED_TOLERANCE = 1e-4  # relative; a file may state a fixed parameter in float32, or as its logarithm


class Lightcone(LightconeSettings, Simulator):
    """The [simulator] table for lightcones, with all that is particular to them."""

    _prior: dict[str, list[float]] = PrivateAttr({})  # the ranges of the config that holds this simulator
    _telescope: Telescope | None = PrivateAttr(None)  # and its telescope

    default_estimator = "delfi"
    shares_realisations = True
    labels = {
        "log10_tvir": r"\log_{10}(T_\mathrm{vir}/\mathrm{K})",
        "log10_zeta": r"\log_{10}\zeta",
        "zeta": r"\zeta",
        "ION_Tvir_MIN": r"\log_{10}(T_\mathrm{vir}/\mathrm{K})",
        "HII_EFF_FACTOR": r"\zeta",
        "R_BUBBLE_MAX": r"R_\mathrm{mfp}\ [\mathrm{Mpc}]",
        "F_STAR10": r"\log_{10} f_{*,10}",
        "ALPHA_STAR": r"\alpha_*",
        "F_ESC10": r"\log_{10} f_\mathrm{esc,10}",
        "ALPHA_ESC": r"\alpha_\mathrm{esc}",
        "M_TURN": r"\log_{10}(M_\mathrm{turn}/M_\odot)",
        "t_STAR": r"t_*",
        "L_X": r"\log_{10}(L_X/\mathrm{SFR})",
        "NU_X_THRESH": r"E_0\ [\mathrm{eV}]",
        "X_RAY_SPEC_INDEX": r"\alpha_X",
    }

    @classmethod
    def default_compressor(cls, sections: Mapping[str, Any]) -> str:
        if not gives_lightcones(sections.get("simulator")):
            return super().default_compressor(sections)
        if sections.get("telescope") is not None:
            tunes_the_cnn = isinstance(table := sections.get("compressor"), dict) and "filters" in table
            return "pooled_cnn" if tunes_the_cnn or current_edition.get() == FIRST_EDITION else "scattering"
        return "slice_net" if current_edition.get() == FIRST_EDITION else "quantile_net"

    @property
    def caveat(self) -> str:
        if self.template:
            biases = [
                f' They have {setting} = "{value}", which {KNOWN_BIASES[setting]}.'
                for setting, value in self.effective_conventions.items()
                if value == AS_21CMFAST
            ]
            changes = f", changed by {self.options}" if self.options else ""
            model = f"21cmFAST's {self.template} model{changes}"
            return f"The lightcones are {model}, with no foregrounds." + "".join(biases)
        return "The lightcones have no foregrounds or peculiar velocities, and assume T_S ≫ T_CMB."

    @property
    def uses_gpu(self) -> bool:
        return self.engine == "torch"

    def check(self, setup: Setup) -> None:
        ranges = setup.prior.ranges
        self._prior = {name: list(edges) for name, edges in ranges.items()}  # a file's parameters are held against it
        for name, value in setup.prior.fixed.items():
            self._prior[name] = [value - FIXED_TOLERANCE * abs(value), value + FIXED_TOLERANCE * abs(value)]
        if self.template:
            check_prior(self.template, self.options, ranges, setup.prior.names, self.engine == "torch")
            if setup.edition >= STRICT_INPUTS_EDITION:
                reject_ignored_inputs(self.template, self.options, ranges, bool(self.velocity_gradient))
        else:
            hint = '. Other parameters need a simulator.template, such as "Park19"'
            check_ranges(ranges, LINEAR_RANGES if "zeta" in ranges else PARAMETER_RANGES, hint)
        self._telescope = telescope = setup.sections["telescope"]
        if telescope:
            telescope.check(self.geometry)
        if setup.sections["power_mcmc"]:
            if not setup.design.mocks:
                raise ValueError("power_mcmc needs design.mocks and sets.mocks")
            if setup.sizes["mocks"] and (telescope or len(setup.prior) != 2):
                raise ValueError("power_mcmc needs noise-free lightcones with two parameters, or sets.mocks = 0")

    def size_limits(self, prior: Ranges) -> Iterator[SizeLimit]:
        yield SizeLimit({"simulator.cells³": self.cells**3, "simulator.boxes": self.boxes}, MAX_CELLS)

    def open(self, setup: Setup, folder: Path) -> SetBuilder:
        if not self.template:
            return JoinedBoxes(self, setup)
        return TemplateInTorch(self, setup) if self.engine == "torch" else TemplateIn21cmfast(self, setup, folder)

    def observation_model(self, setup: Setup, compressor: Compressor) -> ObservationModel:
        if estimator := self.band_powers():
            return SurveyObservation(setup.sections["survey"] or Survey(), estimator)
        if self.observable != "lightcone":
            return super().observation_model(setup, compressor)
        return LightconeObservation(self.geometry, setup.sections["telescope"], setup.sections["errors"], compressor)

    @property
    def slice_groups(self) -> int:
        """The number of stretches of the lightcone whose mean neutral fractions make up its history."""
        return self.boxes * max(1, round(self.box_mpc / HISTORY_STEP_MPC) if self.template else 1)

    def fit_quantities(self, unit: np.ndarray, simulations: Rows, axes: Rows) -> ReionizationHistory:
        groups = self.slice_groups
        history = History.fit(unit, simulations["x_hi"], simulations["group"], axes["redshifts"], groups)
        return ReionizationHistory(history, groups)

    def load_quantities(self, arrays: Mapping[str, Any]) -> ReionizationHistory | None:
        own = {name: values.numpy() for name, values in under_prefix(ReionizationHistory.name, dict(arrays)).items()}
        return ReionizationHistory(History.from_arrays(own), self.slice_groups) if own else None

    @property
    def _trained(self) -> TrainedLightcones:
        return TrainedLightcones(self.geometry, self, self._prior, self._telescope)

    def read(self, paths: list[Path], options: ReadOptions, shape: tuple[int, ...], axes: Rows) -> list[Observations]:
        if estimator := self.band_powers():
            return read_band_power_files(paths, options, estimator, axes, self.model_dump())
        if self.observable != "lightcone":
            return super().read(paths, options, shape, axes)
        options.require_no_spectrum_options(self.kind)
        require_names_in_files(paths, options)
        trained = self._trained
        return [Observations(str(path), functools.partial(read_lightcones, path, trained, options)) for path in paths]

    def from_python(self, x: Any, options: ReadOptions, shape: tuple[int, ...], axes: Rows) -> np.ndarray:
        if estimator := self.band_powers():
            return read_band_power_object(x, options, estimator, axes)
        if self.observable != "lightcone":
            return super().from_python(x, options, shape, axes)
        if type(x) in (np.ndarray, np.memmap) and x.dtype.kind == "f" and not (options.mapped or options.dropped):
            return as_stack(x, shape, "x")  # it states nothing, and need not be copied
        return lightcones_from_python(x, self._trained, options)

    def picture(self, simulations: Rows, axes: Rows, prior: Prior) -> Figure:
        from reion.simulators.lightcone.figures import lightcone_strips

        if self.observable != "lightcone":
            return super().picture(simulations, axes, prior)
        return lightcone_strips(simulations, axes["redshifts"], self.box_mpc, prior)
