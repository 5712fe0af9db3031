"""The pools of skewers and backgrounds from which a forest's sets are drawn."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpc.files import digest
from hpc.pool import spread
from hpc.progress import progress
from hpc.ranks import world
from hpc.settings import fingerprint
from hpc.store import Rows
from hpc.streams import stream
from hpc.weights import is_whole, load_weights, save_weights
from reion.inference.design import TRAINING_SETS
from reion.io.name_mapping import CONFIG_HINT, NameMapping
from reion.simulators.builder import SetBuilder, Setup
from reion.simulators.forest.background import solve_series
from reion.simulators.forest.hydro import HydroSkewers
from reion.simulators.forest.mocks import MockSurvey
from reion.simulators.forest.settings import ForestSettings
from reion.simulators.forest.skewers import Gas, kms_per_mpc
from reion.simulators.forest.stretches import MockStretches
from reion.simulators.forest.thermal import ThermalNodes
from reion.simulators.forest.transmission import Pool

SKEWER_LENGTHS = 4  # a built-in skewer is periodic over this many sightlines, or more


def pool_of(name: str) -> str:
    """Sets that draw on different pools share neither a skewer nor a background."""
    return (
        "training"
        if name in TRAINING_SETS or name.startswith("round")
        else "calibration"
        if name == "calibration"
        else "test"
    )


class ForestBuilder(SetBuilder):
    """What both summaries share. A subclass calls `_set_up` once it knows its sightlines."""

    settings: ForestSettings
    own_folders = ("forest",)

    def __init__(self, settings: ForestSettings, setup: Setup, folder: Path) -> None:
        super().__init__(settings, setup)
        self.folder, self.mapping = folder / "forest", NameMapping(settings.map, settings.drop, CONFIG_HINT)
        self.mfps = settings.background.nodes(*self.prior.ranges["mfp"])
        self.thermal = ThermalNodes(self.prior.ranges)
        self.mock_survey = functools.lru_cache(1)(lambda name: self._mock_survey(self._pool(name)))

    def _set_up(self, sightlines: int, pixel_kms: float, pixels: int) -> None:
        """Take note of how many sightlines a mock has, and of how the skewers are to sample them."""
        settings, self.sightlines, self.pixel_kms, self.pixels = self.settings, sightlines, pixel_kms, pixels
        self.hydro, self.hydro_digest = None, None
        if settings.skewer_file:
            path, redshift = Path(settings.skewer_file), settings.survey.redshift
            self.hydro = HydroSkewers(path, self.mapping, settings.cosmology, redshift, sightlines, pixels * pixel_kms)
            self.hydro_digest = world().on_root(lambda: digest(path))
        if settings.quasars or settings.skewer_file:
            world().on_root(self.mapping.validate_all_matched)

    @abstractmethod
    def _mock_survey(self, pool: Pool) -> MockSurvey | MockStretches:
        """Return what draws the mocks from a pool."""

    def identity(self, name: str) -> dict[str, Any]:
        identity: dict[str, Any] = super().identity(name) | {"skewer file": self.hydro_digest}
        # Like the paths, these matter only through what is read.
        identity["simulator"] = {key: own for key, own in identity["simulator"].items() if key not in ("map", "drop")}
        return identity

    def _ingredients(self, pool: str) -> dict[Path, functools.partial[torch.Tensor]]:
        """The files of a pool's backgrounds and then of its skewers, each with the work that makes it."""
        settings, survey = self.settings, self.settings.survey
        common = self.setup.seed, pool, settings.cosmology, survey.redshift
        background = settings.background.identity(exclude={"realisations", "interpolation"}), self.mfps.tolist()
        files = {
            f"background-{fingerprint(*common, background, index)}": functools.partial(self._background, pool, index)
            for index in range(settings.background.realisations)
        }
        for gas in self.thermal.gases(settings.gas):
            inputs = (gas, settings.skewers, self.sightlines, self.hydro_digest), (self.pixel_kms, self.pixels)
            files[f"skewers-{fingerprint(*common, *inputs)}"] = functools.partial(self._skewers, pool, gas)
        return {self.folder / f"{name}.safetensors": work for name, work in files.items()}

    def _background(self, pool: str, index: int) -> torch.Tensor:
        """Solve one realisation of the UV background, and return ln Γ as (columns, nodes, cells)."""
        settings, box = self.settings, self.settings.background
        key = self.setup.seed, pool, "background", index
        fields = box.sources.draw(settings.cosmology, settings.survey.redshift, box.cells, box.box_mpc, key)
        mfps = self.mfps[::-1] * box.cells / box.box_mpc
        ladder = [log_gamma.half() for log_gamma in solve_series(*fields, mfps, box.cell_mean)]
        return torch.stack(ladder[::-1], 2).flatten(0, 1)

    def _skewers(self, pool: str, gas: Gas) -> torch.Tensor:
        settings = self.settings
        if self.hydro is not None:
            return torch.from_numpy(self.hydro.optical_depths(pool, self.pixel_kms))
        count = max(settings.skewers, 2 * self.sightlines)
        pixels = 2 ** int(np.ceil(np.log2(SKEWER_LENGTHS * self.pixels)))
        key = self.setup.seed, pool, "skewers"
        depths = gas.optical_depths(settings.cosmology, settings.survey.redshift, count, pixels, self.pixel_kms, key)
        return torch.from_numpy(depths)

    def prepare(self, name: str) -> None:
        ingredients = self._ingredients(pool_of(name))
        missing = world().on_root(lambda: [path for path in ingredients if not is_whole(path)])
        if missing:
            with progress(f"backgrounds and skewers, {pool_of(name)} pool", len(missing)) as advance:
                spread(
                    lambda path: save_weights(path, {"values": ingredients[path]()}, {}), missing, lambda _: advance(1)
                )

    def _pool(self, name: str) -> Pool:
        settings, box = self.settings, self.settings.background
        arrays = (load_weights(path)[0]["values"] for path in self._ingredients(name))
        log_gamma = torch.cat(list(itertools.islice(arrays, box.realisations))).numpy()
        has_nodes = len(self.thermal.gases(settings.gas)) > 1
        skewers = torch.stack([depths.log_().half() for depths in arrays]) if has_nodes else next(arrays)
        cell_kms = box.box_mpc / box.cells * kms_per_mpc(settings.cosmology, settings.survey.redshift)
        return Pool(skewers.numpy(), self.pixel_kms, log_gamma, self.mfps, cell_kms, box.interpolation == "cubic")

    def simulate(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterable[Rows | str]:
        survey = self.mock_survey(pool_of(name))
        for row, point in zip(rows, theta):
            values, rng = self.named(point), stream(self.setup.seed, name, row)
            yield {"x": survey.mock(values["mfp"], values["mean_flux"], rng, self.thermal.weights(values))}
