"""A trained model in one file: all that is needed to go from an observation to its posterior."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hpc.devices import rank_device
from hpc.errors import BadInput
from hpc.files import read_json
from hpc.settings import Settings, defaults_of
from hpc.store import Rows
from hpc.streams import Key
from hpc.weights import flatten_state, load_weights, save_weights, under_prefix
from reion.config import Config, stored_config
from reion.config.parts import load_plugins, part_class
from reion.inference.calibration.correction import Correction
from reion.inference.calibration.novelty import Novelty
from reion.inference.calibration.reasons import DataCheck, disguised, reason
from reion.inference.derived import DerivedPosterior
from reion.inference.estimators.ensemble import Ensemble
from reion.inference.prior import Prior
from reion.io.layout import METRICS, MODEL
from reion.io.observations import ReadOptions, require_finite
from reion.model.compression import Compression
from reion.model.plugin_check import (
    PluginHashes,
    get_plugin_hashes,
    probe_compression,
    validate_plugin_code,
    validate_probe_summaries,
)
from reion.presets import shipped_models
from reion.reporting.goodness_of_fit import FitResults
from reion.simulators import is_own_attribute
from reion.simulators.quantities import OwnQuantities
from reion.verdict import Verdicts, verdicts_of

FAR_OUT = 5.0  # times the score from which an observation is flagged


class Checked(NamedTuple):
    """B observations, compressed and held against the simulations."""

    summaries: np.ndarray  # (B, k)
    statistics: np.ndarray  # (B, m)
    p_value: np.ndarray
    reason: np.ndarray  # why each is flagged; empty for one that is not
    hopeless: np.ndarray  # so far from the simulations that the density is arbitrary


@dataclass(repr=False)
class TrainedModel:
    """The parts of a model, and its file."""

    config: Config
    axes: Rows  # what the simulator says of its arrays, such as their coordinates or their bins
    compression: Compression
    ensemble: Ensemble
    novelty: Novelty
    correction: Correction
    quantities: OwnQuantities | None = None
    derived: DerivedPosterior | None = None
    verdicts: Verdicts = field(default_factory=Verdicts)
    fit_results: FitResults = field(default_factory=list)  # of the config's prior_likelihoods
    # As read from the model's file, in which they may be missing. A model that is not yet saved has None.
    plugin_hashes: PluginHashes | None = None
    probe_summaries: list[float] | None = None

    def __getattr__(self, name: str) -> Any:
        """The simulator's own quantities are an attribute under their name."""
        quantities = vars(self).get("quantities")
        if quantities is not None and name == quantities.name:
            return quantities
        if not is_own_attribute(name):
            raise AttributeError(f"this model has no {name!r}")
        return None

    def __repr__(self) -> str:
        return (
            f"<{self.ensemble.estimator.kind} model of {', '.join([*self.prior.names, *self.config.derived])}, "
            f"for observations of shape {self.compression.shape}: {self.verdict}>"
        )

    @property
    def verdict(self) -> str:
        """One of "calibrated", "inconclusive", "underconfident", "overconfident", "biased" and "unchecked"."""
        return self.verdicts.delivered

    @functools.cached_property
    def prior(self) -> Prior:
        """The prior of the parameters that the model infers."""
        return self.config.inferred

    def save(self, path: str | Path) -> None:
        """Write the model to the file `path`, which by custom ends in .safetensors. It holds no code."""
        arrays = {"axes": self.axes, "novelty": self.novelty._asdict()}
        if self.quantities:
            arrays[self.quantities.name] = self.quantities.arrays()
        state: dict[str, Any] = {name: torch.tensor(values) for name, values in flatten_state(arrays).items()}
        state |= self.compression.observing.state_dict()
        state["compressor"] = self.compression.network.state_dict()
        state["estimator"] = dict(enumerate(self.ensemble.weights))
        settings: dict[str, Any] = {
            "config": self.config.shareable(),
            "shape": self.compression.shape,
            "estimator": self.ensemble.estimator.model_dump(mode="json"),
            "correction": self.correction._asdict(),
            "verdicts": self.verdicts._asdict(),
        }
        if self.fit_results:
            settings["fit"] = self.fit_results
        if self.plugin_hashes is None:
            self.plugin_hashes = get_plugin_hashes(_get_parts(self.config, self.ensemble.estimator))
            self.probe_summaries = probe_compression(self.compression)
        if self.plugin_hashes:
            settings |= {"plugin_hashes": self.plugin_hashes, "probe_summaries": self.probe_summaries}
        if self.derived:
            state["derived"], settings["derived"] = self.derived.state()
        save_weights(Path(path), flatten_state(state), settings)

    @classmethod
    def load(cls, source: str | Path, plugins: Iterable[str | Path] = ()) -> Self:
        """Read a model. It needs neither its simulator nor its simulations, and no code that the file names is run.

        Args:
            source: a model file, a run's folder, or the name of a shipped model.
            plugins: the modules or .py files of any plug-ins that it uses, unless they are installed. They must have
                the code with which the model was trained.

        Example::

            model = reion.Model.load("runs/line")
        """
        path = _model_file(source)
        tensors, settings = load_weights(path)
        if "correction" not in settings:
            raise BadInput(f"{path} holds one stage's weights; give the run's folder or its {MODEL}")
        load_plugins(plugins)
        config = stored_config(settings["config"])
        with defaults_of(config.defaults):
            estimator = part_class("estimator", settings["estimator"]).model_validate(settings["estimator"])
        plugin_hashes = settings.get("plugin_hashes", {})
        validate_plugin_code(plugin_hashes, _get_parts(config, estimator))
        device = rank_device("cpu" if config.device == "cpu" else "auto")  # one that trained on a GPU runs anywhere
        prior, observing = config.inferred, config.observation_model()
        observing.load_state_dict(tensors)
        compression = Compression(observing, config.compressor, tuple(settings["shape"]), prior, device)
        compression.network.load_state_dict(under_prefix("compressor", tensors))
        validate_probe_summaries(settings.get("probe_summaries"), compression)
        members = [under_prefix(f"estimator.{index}", tensors) for index in range(estimator.members)]
        axes, novelty = (
            {name: values.numpy() for name, values in under_prefix(part, tensors).items()}
            for part in ("axes", "novelty")
        )
        derived = settings.get("derived")
        return cls(
            config=config,
            axes=axes,
            compression=compression,
            ensemble=Ensemble(estimator, len(prior), members, device),
            novelty=Novelty(**novelty),
            correction=Correction(**settings["correction"]),
            quantities=config.simulator.load_quantities(tensors),
            derived=DerivedPosterior.from_state(under_prefix("derived", tensors), derived) if derived else None,
            verdicts=Verdicts(**settings["verdicts"]).require_evidence()
            if "verdicts" in settings
            else _verdicts_beside(path),
            fit_results=settings.get("fit", []),
            plugin_hashes=plugin_hashes,
            probe_summaries=settings.get("probe_summaries"),
        )

    def as_stack(self, x: Any, options: ReadOptions) -> np.ndarray:
        """One observation or several, in any container, as a plain and finite array (N, *shape)."""
        stack = self.config.simulator.from_python(x, options, self.compression.shape, self.axes)
        require_finite(stack, "x")
        return stack

    def check(self, x: np.ndarray, first: int = 0, add_noise: bool = False) -> Checked:
        """Compress a stack, and see whether it looks like the simulations. `first` numbers it, to key any noise."""
        if add_noise and self.compression.observing.instrument is None:
            raise BadInput("noise cannot be added, because this model has no telescope")
        # A notebook may have redefined a function that a plug-in calls.
        validate_plugin_code(self.plugin_hashes or {}, _get_parts(self.config, self.ensemble.estimator))
        keys: list[Key] = [(self.config.seed, "infer", "noise", first + row) for row in range(len(x)) if add_noise]
        compressed = self.compression(x, keys)
        statistics = compressed["statistics"]
        p_value = self.novelty.p_values(statistics)
        unlike = self.novelty.flags(p_value)
        reasons = np.array(
            [self._reason(x[n], statistics[n], unlike[n], keys[n : n + 1]) for n in range(len(x))], object
        )
        p_value[~unlike & (reasons != "")] = 0
        hopeless = unlike & (self.novelty.excess(statistics) > FAR_OUT) if unlike.any() else unlike
        return Checked(compressed["summaries"], statistics, p_value, reasons, hopeless)

    @functools.cached_property
    def data_check(self) -> DataCheck:
        return self.compression.observing.data_check(self.compression.shape, self.axes)

    def _reason(self, x: np.ndarray, statistics: np.ndarray, is_unlike: bool, keys: list[Key]) -> str:
        """Why an observation is flagged; empty if it is not."""

        def measure(stack: np.ndarray) -> np.ndarray:
            return self.compression(stack, keys)["statistics"]

        if is_unlike:
            return reason(x, statistics, self.novelty, self.data_check, measure)
        return disguised(x, self.novelty, self.data_check, measure)


def _get_parts(config: Config, estimator: Settings) -> dict[str, Settings]:
    """Return the parts of a model that may be plug-ins, by their sections of the config."""
    return {
        "simulator": config.simulator,
        "compressor": config.compressor,
        "estimator": estimator,
        "posterior": config.posterior,
    }


def _model_file(source: str | Path) -> Path:
    path = Path(source) / MODEL if Path(source).is_dir() else Path(source)
    if path.is_file():
        return path
    shipped = shipped_models()
    if str(source) not in shipped:
        raise BadInput(f"{path} does not exist; `reion run` makes it. Shipped models: {', '.join(shipped)}")
    return shipped[str(source)]


def _verdicts_beside(path: Path) -> Verdicts:
    """A model of release 0.1.0 has its verdict only in its run's metrics."""
    try:
        return verdicts_of(read_json(path.with_name(METRICS))) if path.name == MODEL else Verdicts()
    except OSError, KeyError, BadInput:
        return Verdicts()
