"""What all ways of making sets of lightcones share, and the way without a template: boxes joined in a row."""

import functools
import pkgutil
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpc.child import ChildError
from hpc.devices import batch_that_fits, compare_gpus, rank_device, reusing_memory
from hpc.progress import say
from hpc.ranks import world
from hpc.store import Column, Rows, Store
from hpc.streams import Key
from reion.inference.prior import Prior
from reion.reporting.text import CaptionedFigures
from reion.simulators.builder import DERIVED, Comparison, FinishedSets, Forecast, Observing, SetBuilder, Setup
from reion.simulators.lightcone.engines.py21cmfast_engine import require_21cmfast
from reion.simulators.lightcone.forecast import Outlook, forecast_figure, forecast_table
from reion.simulators.lightcone.power_at_mocks import power_comparison, power_mcmc
from reion.simulators.lightcone.realisations import has_other_fields
from reion.simulators.lightcone.settings import KNOWN_BIASES, LightconeSettings

ENGINES = {
    "torch": "reion.simulators.lightcone.engines.torch_engine:TorchEngine",
    "21cmfast": "reion.simulators.lightcone.engines.py21cmfast_engine:Py21cmfastEngine",
}
BAND_NEUTRAL_FRACTION = DERIVED + "band_neutral_fraction"
MAX_PARAMETERS_IN_STRIPS = 3  # each takes five simulations; more of them, or 21cmFAST, would take many minutes


class LightconeBuilder(SetBuilder):
    settings: LightconeSettings
    own_stage_files = ("parameters-", "power-")

    def __init__(self, settings: LightconeSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.geometry = settings.geometry
        self.axes = {"redshifts": self.geometry.slice_redshifts}
        shape = self.geometry.shape
        self.columns = {"x": Column(shape, settings.precision), "x_hi": Column(shape[2:], "float32")}
        self.lightcone_column, self.band_powers = self.columns["x"], settings.band_powers()
        if self.band_powers:
            bins = self.band_powers.format.shape
            self.axes |= self.band_powers.format.to_axes()
            self.columns |= {"x": Column(bins, "float64"), BAND_NEUTRAL_FRACTION: Column(bins[:1], "float64")}

    def identity(self, name: str) -> dict[str, Any]:
        identity = super().identity(name)
        for setting in KNOWN_BIASES.keys() - self.settings.effective_conventions:
            identity["simulator"].pop(setting, None)  # it cannot change these simulations
        return identity

    @abstractmethod
    def lightcones(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterator[Rows | str]:
        """Do as `simulate`, but before any band powers take the place of the lightcone."""

    def simulate(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterator[Rows | str]:
        for row in self.lightcones(name, rows, theta):
            if self.band_powers and not isinstance(row, str):
                row["x"] = self.band_powers(row["x"])
                row[BAND_NEUTRAL_FRACTION] = self.band_powers.band_means(row["x_hi"])
            yield row

    def while_simulating(self) -> AbstractContextManager:
        return reusing_memory()

    def prepare(self, name: str) -> None:
        if self.settings.engine == "21cmfast":
            require_21cmfast()
        else:
            compare_gpus(world(), rank_device(self.setup.device))  # for the share of memory that the engine may take

    def before_adding_to(self, name: str, store: Store) -> None:
        if has_other_fields(self, name, store):
            say(
                f"{store.path} holds random fields that cannot be drawn again, as when release 0.1.0 made it on a GPU. "
                "Its finished simulations stay; those that are added or redone get other realisations of the same model"
            )

    def compare_at_mocks(self, run: FinishedSets) -> dict[str, Any]:
        return {"power_mcmc": power_mcmc(self, run)} if self.setup.sections["power_mcmc"] else {}

    def comparison(self, run: FinishedSets, key: str, mock: str) -> Comparison:
        return power_comparison(self, run, mock)

    def forecast(self, ways_of_observing: list[Observing]) -> Forecast | None:
        outlooks = [
            Outlook(sections["telescope"], metrics)
            for sections, metrics in ways_of_observing
            if sections["telescope"] and metrics["test"]
        ]
        if len({each.label for each in outlooks}) < max(2, len(outlooks)):
            return None  # they differ in something else than hours and wedge
        outlooks.sort(
            key=lambda each: (each.telescope.wedge_degrees, each.telescope.wedge_buffer, each.telescope.hours)
        )
        prior = self.prior.marginal(outlooks[0].metrics["parameters"])
        table = forecast_table(outlooks, outlooks[0].telescope.describe_field(self.geometry))
        return Forecast(table, lambda: forecast_figure(outlooks, prior))

    def simulation_figures(self) -> list[CaptionedFigures]:
        from reion.simulators.lightcone.pictures import parameter_strips

        is_quick = self.settings.engine == "torch" and len(self.prior) <= MAX_PARAMETERS_IN_STRIPS
        return [parameter_strips(self)] if is_quick and self.settings.observable == "lightcone" else []

    def compressor_figures(self, network: nn.Module, observed: Tensor, prior: Prior) -> list[CaptionedFigures]:
        from reion.simulators.lightcone.pictures import what_the_network_sees

        return what_the_network_sees(network, observed, prior)


class JoinedBoxes(LightconeBuilder):
    """Independent boxes, each at its own redshifts, joined along the line of sight as in Zhao et al. (2022)."""

    def identity(self, name: str) -> dict[str, Any]:
        identity = super().identity(name)
        for only_with_a_template in ("template", "options", "rsd"):
            del identity["simulator"][only_with_a_template]
        return identity

    @functools.cached_property
    def engine(self) -> Any:
        return pkgutil.resolve_name(ENGINES[self.settings.engine])(self.geometry, rank_device(self.setup.device))

    @functools.cached_property
    def lightcones_at_once(self) -> int:
        """A group that outgrows this repeats its realisation, which gives the same lightcones more slowly."""
        return batch_that_fits(self.engine.max_parameter_sets, self.lightcone_column.nbytes, self.engine.device)

    def lightcones(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterator[Rows | str]:
        values = self.named(theta)
        tvir_and_zeta = np.stack(
            [10 ** values["log10_tvir"], values["zeta"] if "zeta" in values else 10 ** values["log10_zeta"]], 1
        )
        if self.settings.engine == "torch":
            self.engine.next_key = (self.setup.seed, name, rows[-1] + 1)
        for part in np.array_split(tvir_and_zeta, -(-len(rows) // self.lightcones_at_once)):
            yield from self._on_one_realisation(part, (self.setup.seed, name, rows[0]))

    def _on_one_realisation(self, tvir_and_zeta: np.ndarray, key: Key) -> Iterator[Rows | str]:
        n, _, slices = self.geometry.shape
        dtype, device = getattr(torch, self.settings.precision), self.engine.device
        brightness = [torch.empty(slices, n, n, dtype=dtype, device=device) for _ in tvir_and_zeta]
        history = torch.empty(len(tvir_and_zeta), slices, device=device)
        try:
            for row, boxes, box_brightness, neutral in self.engine.boxes(tvir_and_zeta, key):
                part = slice(boxes.start * n, boxes.stop * n)
                brightness[row][part], history[row, part] = box_brightness, neutral.mean((1, 2))
        except ChildError as error:
            yield from [f"21cmFAST: {error}"] * len(tvir_and_zeta)
            return
        for x_hi in history.cpu().numpy():
            yield as_row(brightness.pop(0), x_hi)


def as_row(brightness: Tensor, x_hi: np.ndarray) -> Rows | str:
    """Return a lightcone (slices, n, n) as it is stored, with the line of sight last; or why it cannot be."""
    x = brightness.flatten(1).T.contiguous().view(*brightness.shape[1:], -1)
    return {"x": x.cpu().numpy(), "x_hi": x_hi} if x.sum(dtype=torch.float32).isfinite() else "x is not finite"
