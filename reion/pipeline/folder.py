"""A run's folder: where each stage's files lie, and which of them belong to the present config.

The files under `stages/` are named by the fingerprint of all that went into them. So a stage is done
exactly when its file exists, and results of other settings are neither mixed in nor lost.
"""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.devices import rank_device
from hpc.errors import BadInput
from hpc.files import make_folder, read_json, write_json
from hpc.hdf5 import open_hdf5
from hpc.progress import say
from hpc.row_status import DONE, PENDING
from hpc.settings import fingerprint
from hpc.store import Rows, Store
from reion.config import Config, stored_config
from reion.inference.compressors.base import Trained
from reion.inference.design import SETS
from reion.inference.estimators.base import Estimator
from reion.io.layout import (
    CONFIG,
    EARLIER,
    FIGURES,
    METRICS,
    MODEL,
    POSTERIOR,
    REPORT,
    ROUNDS_ATTRIBUTE,
    STAGES,
    set_path,
)
from reion.pipeline.failures import require_few_failures
from reion.pipeline.initial_weights import InitialWeights
from reion.pipeline.narrowed_prior import NarrowedPrior
from reion.pipeline.statistic_versions import StatisticVersion
from reion.pipeline.table import Stage, stages_of
from reion.reporting.text import as_file_name, flat_settings

MAX_CHANGES_NAMED = 2
PDF_CREATOR = "reion"  # tells the report's figures from any that the user keeps in the same folder


class Variant(NamedTuple):
    """One estimator of a campaign, with its seed; an ordinary run has one."""

    estimator: Estimator
    seed: int


class Run:
    """A config with its opened simulator, and the files of its stages.

    Args:
        results: the folder for the model, the metrics and the report, if it is not the run's own.
    """

    def __init__(self, config: Config, folder: Path, results: Path | None = None) -> None:
        # Absolute, so that a simulator that changes the working folder does not move the run.
        self.config, self.folder = config, folder.absolute()
        self.results = results or self.folder
        self.may_replace_sets = False
        self.prior = config.inferred  # the builder's has the nuisance parameters too
        self.device = rank_device(config.device)
        self.builder, self.observing = config.open_simulator(self.folder), config.observation_model()
        self.shape = self.builder.columns["x"].shape
        self.statistic_version = StatisticVersion(config.compressor, self.shape, self.folder)
        likelihoods = config.prior_likelihoods
        self.narrowed_prior = NarrowedPrior(likelihoods, self.builder) if likelihoods else None
        if unknown := [name for name in config.derived if name not in self.builder.derived_names]:
            raise BadInput(
                f"targets names {unknown[0]}, which is neither a parameter nor a derived quantity; allowed: "
                f"{', '.join([*self.builder.prior.names, *self.builder.derived_names])}. "
                "A function returns derived quantities as the pair (x, {name: value})"
            )
        seeds = dict.fromkeys(config.campaign.seeds or [config.seed])
        distinct = {fingerprint(estimator): estimator for estimator in config.estimators}
        self.variants = [Variant(estimator, seed) for estimator in distinct.values() for seed in seeds]
        self.digest = functools.cache(self._digest)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return stages_of(bool(self.config.likelihoods), bool(self.config.rounds))

    @property
    def axes(self) -> Rows:
        """What a model keeps, to check observations against."""
        return self.builder.axes | self.observing.axes()

    def inferred(self, theta: np.ndarray) -> np.ndarray:
        """Select, from values (..., D) of all free parameters, those (..., d) that get a posterior."""
        return np.take(theta, [self.builder.prior.names.index(name) for name in self.prior.names], -1)

    def mock_places(self) -> dict[str, np.ndarray]:
        """The places of each mock's realisations among the good simulations of the mocks set."""
        names, rows = list(self.config.design.mocks), self.finished_set("mocks")[1]
        places = {name: np.flatnonzero(rows % len(names) == index) for index, name in enumerate(names)}
        return {name: own for name, own in places.items() if len(own)}

    def size(self, name: str) -> int:
        return getattr(self.config.sets, name)

    def sets(self, with_x: bool) -> list[str]:
        """The sets that have simulations, and are kept whole or else as summaries."""
        return [name for name in SETS if self.size(name) and (name not in self.config.design.summaries_only) == with_x]

    def stage_path(self, name: str, suffix: str, *inputs: Any) -> Path:
        return self.folder / STAGES / f"{name}-{fingerprint(*inputs)}.{suffix}"

    def finished_set(self, name: str) -> tuple[Store, np.ndarray]:
        """A set's store and the numbers of its good simulations. An unfinished set, or another config's, is refused."""
        path, size = set_path(self.folder, name), self.size(name)
        if not size:
            raise BadInput(f"sets.{name} = 0, but this stage needs that set")
        store = Store(path) if path.exists() else None
        if store is not None:
            self.require_same_identity(name, store)
        if store is None or store.rows < size or (store.status()[:size] == PENDING).any():
            raise BadInput(f"the {name} set in {self.folder} is not finished; run `reion simulate` first")
        require_few_failures(store, size, self.builder.prior)
        return store, np.flatnonzero(store.status()[:size] == DONE)

    def design(self, name: str, blocks: list[int]) -> Rows:
        """A set's parameters `theta`, and the `group` of simulations that share a realisation."""
        given = self.builder.design(name, blocks)
        if self.narrowed_prior and name != "mocks":
            given["theta"] = self.narrowed_prior.draw(sum(blocks), (self.config.seed, name, len(blocks)))
        return given

    def identity(self, name: str, with_x: bool = False) -> dict[str, Any]:
        """All that decides a set. One that is kept `with_x` suits any compressor."""
        identity = self.builder.identity(name)
        if self.narrowed_prior and name != "mocks":
            identity["prior_likelihoods"] = self.narrowed_prior.identity
        if name in self.config.design.summaries_only and not with_x:
            identity["compressor"] = self.compressor_path.stem.removeprefix("compressor-")
        return identity

    def conflicts(self, name: str, store: Store) -> list[str]:
        """How a stored set differs from what the config asks for."""
        return _differences(store.attributes["identity"], self.identity(name, with_x="x" in store.columns))

    def require_same_identity(self, name: str, store: Store) -> None:
        if conflicts := self.conflicts(name, store):
            raise BadInput(
                f"{store.path} was simulated with other settings ({'; '.join(conflicts)}). "
                "Use another --out, or add --replace-simulations to `run` or `simulate` to discard it"
            )

    def _digest(self, name: str) -> str:
        """A hash of the contents of a finished set."""
        store, rows = self.finished_set(name)
        return hashlib.sha256(store.dataset("checksum")[rows].tobytes()).hexdigest()

    @functools.cached_property
    def initial_weights(self) -> InitialWeights | None:
        compressor = self.config.compressor
        source = compressor.initial_weights if isinstance(compressor, Trained) else None
        return InitialWeights(source, self.folder) if source else None

    @property
    def compressor_path(self) -> Path:
        config = self.config
        settings = config.compressor.identity(exclude={"backend", "initial_weights"})
        data = self.digest("compressor") if config.compressor.trains else None
        inputs: list[Any] = [settings, self.observing.instrument, config.seed, self.builder.prior.identity(), data]
        if self.observing.errors:
            inputs.append(self.observing.errors)
        if len(self.prior) < len(self.builder.prior):
            inputs.append(self.prior.names)
        if self.initial_weights:
            inputs.append(self.initial_weights.content_hash)
        if self.statistic_version.number:
            inputs.append(self.statistic_version.number)
        return self.stage_path("compressor", "safetensors", *inputs)

    def inputs_path(self, name: str) -> Path:
        """The cache of a set's fixed statistics, which serve any training of the same kind of compressor."""
        config = self.config
        settings = config.compressor.identity(include=set(config.compressor.statistics_settings))
        inputs: list[Any] = [settings, self.digest(name)]
        if errors := self.observing.errors:
            inputs += [errors.identity(exclude=set() if name == "compressor" else {"draws"}), config.seed]
        if instrument := self.observing.instrument:
            inputs += [instrument, config.seed]
        return self.stage_path("fronts" if name == "compressor" else f"fronts-{name}", "h5", *inputs)

    def summaries_path(self, name: str) -> Path:
        return self.stage_path(f"summaries-{name}", "h5", self.compressor_path.name, self.digest(name))

    def member_paths(self, variant: Variant) -> list[Path]:
        settings = variant.estimator.identity(exclude={"label"})
        inputs = (settings, variant.seed), self.compressor_path.name, self.digest(variant.estimator.training_set)
        return [
            self.stage_path(variant.estimator.kind, "safetensors", *inputs, index)
            for index in range(variant.estimator.members)
        ]

    @property
    def training_sets(self) -> list[str]:
        """The sets that the estimators are fitted to."""
        return list(dict.fromkeys(variant.estimator.training_set for variant in self.variants))

    @property
    def derived_path(self) -> Path:
        """The file of the network for the derived quantities."""
        inputs = self.config.derived, self.compressor_path.name, self.digest(self.training_sets[0])
        return self.stage_path("derived", "safetensors", *inputs)

    def adopt_config(self) -> None:
        """Record the config. If it has changed, put the results of the earlier one aside. Rank 0 only."""
        self.statistic_version.save()
        path, tables, change = self.results / CONFIG, self.config.model_dump(mode="json"), "before-a-change"
        if path.exists():
            stored = read_json(path)
            with contextlib.suppress(BadInput):  # it names a plug-in that is no longer used
                if (earlier := stored_config(stored)) == self.config:
                    return
                stored = earlier.model_dump(mode="json")
            change = _what_changed(stored, tables) or change
        self.put_results_aside(change)
        write_json(path, tables)

    def put_results_aside(self, name: str, keep_model: bool = False) -> None:
        """Move the results to a numbered folder, whose `name` says how they differ from those to come."""
        files = (REPORT,) if keep_model else (REPORT, METRICS, MODEL)
        results = [self.results / file for file in files if (self.results / file).exists()]
        results += filter(_is_result_of_rounds, [self.results / POSTERIOR])
        results += filter(_is_report_figure, (self.results / FIGURES).glob("*.pdf"))
        if not results:
            return
        earlier = self.results / EARLIER
        target = earlier / f"{len(list(earlier.glob('*'))) + 1}-{as_file_name(name)}"
        if (self.results / CONFIG).exists():
            write_json(target / CONFIG, read_json(self.results / CONFIG))
        for path in results:
            moved = target / path.relative_to(self.results)
            make_folder(moved.parent)
            path.rename(moved)
        with contextlib.suppress(OSError):  # it stays if it holds anything else
            (self.results / FIGURES).rmdir()
        say(f"the inputs have changed; the earlier results are now in {target}")


def _is_result_of_rounds(path: Path) -> bool:
    """A user may keep the output of `infer` under the same name."""
    with contextlib.suppress(OSError), open_hdf5(path) as file:
        return ROUNDS_ATTRIBUTE in file.attrs
    return False


def _is_report_figure(path: Path) -> bool:
    return path.is_file() and f"/Creator ({PDF_CREATOR})".encode() in path.read_bytes()


def _what_changed(before: dict[str, Any], now: dict[str, Any]) -> str:
    """The first settings that differ, with their earlier values. A new kind stands for all of its section.

    >>> _what_changed({"estimator": {"kind": "npe", "flow": "nsf"}}, {"estimator": {"kind": "bnre"}})
    'estimator.kind=npe'
    """
    old, new = flat_settings(before), flat_settings(now)
    changed = [key for key in old if key != "format_version" and old[key] != new.get(key)]
    kinds = [key for key in changed if key.endswith((".kind", ".sampler"))]
    sections = tuple(key.partition(".")[0] + "." for key in kinds)
    named = [*kinds, *(key for key in changed if not key.startswith(sections))]
    return " ".join(f"{key}={old[key]}" for key in named[:MAX_CHANGES_NAMED])


def _differences(stored: Any, wanted: Any, key: str = "") -> list[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        return [
            line
            for name in {**stored, **wanted}
            if name in stored or name != "dependencies"  # earlier releases did not record those of a plug-in
            for line in _differences(stored.get(name), wanted.get(name), f"{key}.{name}".lstrip("."))
        ]
    return [] if stored == wanted else [f"{key} was {stored!r}, now {wanted!r}"]
