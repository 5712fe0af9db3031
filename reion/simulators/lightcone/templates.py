"""Sets of lightcones from one evolving box, with the physics of a template of 21cmFAST, by either engine."""

import contextlib
import dataclasses
import functools
import gc
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpc.child import Child, ChildError
from hpc.devices import CPU, rank_device, reusing_memory
from hpc.errors import BadInput
from hpc.files import write_json
from hpc.progress import say
from hpc.ranks import world
from hpc.settings import FIRST_EDITION, fingerprint
from hpc.store import Column, Rows
from hpc.streams import Key, stream
from reion.reporting.text import CaptionedFigures
from reion.simulators.builder import DERIVED, Setup, as_stored
from reion.simulators.lightcone.builders import LightconeBuilder, as_row
from reion.simulators.lightcone.engines.initial import fine_field
from reion.simulators.lightcone.engines.py21cmfast_options import as_21cmfast, has_haloes
from reion.simulators.lightcone.engines.py21cmfast_template import Physics, simulate_lightcone, validate_inputs
from reion.simulators.lightcone.evolving import inputs
from reion.simulators.lightcone.evolving.derived import UVLF_GRID, DerivedQuantities, log10_uvlf
from reion.simulators.lightcone.evolving.engine import EvolvingEngine, Job
from reion.simulators.lightcone.geometry import Geometry
from reion.simulators.lightcone.settings import AS_21CMFAST, KNOWN_BIASES, STRICT_INPUTS_EDITION, LightconeSettings

TRIAL_CELLS = 10
TRIAL_STEP = 1.1  # between redshifts, in 1 + z


class _TemplateBuilder(LightconeBuilder):
    def parameters(self, theta: np.ndarray) -> dict[str, float]:
        """Return the free and the fixed parameters of one simulation, as 21cmFAST 4.3 names them."""
        return dict(as_21cmfast(name, float(value)) for name, value in self.named(theta).items())

    def physics(self, name: str, row: int) -> Physics:
        """Return one simulation's physics. An effect of velocities that is "random" is on in half of them."""
        settings, coins = self.settings, stream(self.setup.seed, name, row, "velocities").random(2) < 0.5
        rsd, gradient = (
            bool(coin if switch == "random" else switch)
            for coin, switch in zip(coins, (settings.rsd, settings.velocity_gradient))
        )
        return Physics(settings.template, settings.options, rsd, gradient)

    def node_shift(self, name: str, rows: np.ndarray) -> float:
        """Return the fraction of a step by which a group's redshift nodes are lowered."""
        return stream(self.setup.seed, name, rows[0], "nodes").random() if self.settings.random_nodes else 0.0

    def density_key(self, name: str, rows: np.ndarray) -> Key:
        """Return the key of a group's initial density, which is that of the first of joined boxes."""
        return self.setup.seed, name, rows[0], 0


class TemplateInTorch(_TemplateBuilder):
    """The torch engine's evolving box, which also gives derived quantities."""

    def __init__(self, settings: LightconeSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.options = inputs.all_options(settings.template, settings.options)
        self.processes = inputs.processes_of(
            self.options,
            global_emissivity=settings.emissivity_normalisation == "global",
            exact_calibration=settings.photon_calibration == "own-radius",
        )
        self.largest_radii = self.prior.ranges.get("R_BUBBLE_MAX", [self.options["R_BUBBLE_MAX"]])
        if self.largest_radii[0] < (smallest := self.geometry.smallest_radius):
            raise BadInput(
                f"R_BUBBLE_MAX = {self.largest_radii[0]:g} must be at least a cell's radius, {smallest:.3g} Mpc; "
                "raise it in simulator.options or in the prior, or use smaller cells"
            )
        self.derived = DerivedQuantities(self.geometry, self.processes, settings.power_bands)
        self.axes |= self.derived.axes
        self.columns |= {DERIVED + name: Column(shape, "float64") for name, shape in self.derived.shapes.items()}
        if settings.observable in self.derived.shapes:
            self.columns["x"] = self.columns[DERIVED + settings.observable]

    @functools.cached_property
    def engine(self) -> EvolvingEngine:
        geometry = dataclasses.replace(self.geometry, r_max_mpc=self.largest_radii[-1])
        engine = EvolvingEngine(geometry, self.processes, rank_device(self.setup.device))
        gc.collect()  # the imports of its set-up leave cycles that hold on to large arrays
        return engine

    def while_simulating(self) -> contextlib.AbstractContextManager:
        return reusing_memory(even_huge=False)

    @property
    def closed_forms(self) -> dict[str, Callable[..., np.ndarray]]:
        return {"log10_uvlf": self._log10_uvlf} if self.processes.galaxies else {}

    @property
    def derived_axes(self) -> Rows:
        return self.derived.axes

    @property
    def little_h(self) -> float:
        return self.geometry.cosmology.h

    def _log10_uvlf(self, theta: np.ndarray, *points: np.ndarray) -> np.ndarray:
        """Return it (N, ...) at some `points`, redshifts and magnitudes, or else on the stored quantity's axes."""
        points = points or UVLF_GRID
        spread = np.expand_dims(theta, tuple(range(1, 1 + np.broadcast(*points).ndim)))
        varied = dict(as_21cmfast(name, values) for name, values in self.named(spread).items())
        values = log10_uvlf(self.geometry.cosmology, inputs.astrophysics_of(self.options | varied), *points)
        return np.broadcast_to(values, np.broadcast(spread[..., 0], *points).shape)  # it may depend on none that vary

    def derived_figures(self, draws: Rows) -> list[CaptionedFigures]:
        from reion.simulators.lightcone.figures import histories

        caption = "The posterior's histories, as means over the box, and its optical depth. Bands hold 68% and 95%."
        figure = histories(draws, self.derived.redshifts)
        return [CaptionedFigures("histories", caption, [figure])] if figure else []

    def job(self, name: str, row: int, theta: np.ndarray) -> Job:
        physics = self.physics(name, row)
        return Job(
            inputs.astrophysics_of(self.options | self.parameters(theta)), physics.velocity_gradient, physics.rsd
        )

    def lightcones(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterator[Rows | str]:
        jobs = [self.job(name, row, point) for row, point in zip(rows, theta)]
        results = self.engine.simulate(jobs, self.density_key(name, rows), self.node_shift(name, rows))
        for job, result in zip(jobs, results):
            derived = self.derived(job.parameters, result)
            row: Any = {"x": derived.get(self.settings.observable), "x_hi": result.slice_neutral_fraction}
            if row["x"] is None:
                row = as_row(result.brightness.to(getattr(torch, self.settings.precision)), row["x_hi"])
            if failed := [quantity for quantity, values in derived.items() if not np.isfinite(values).all()]:
                row = f"{failed[0]} is not finite"
            yield row if isinstance(row, str) else row | {DERIVED + key: values for key, values in derived.items()}


class TemplateIn21cmfast(_TemplateBuilder):
    """21cmFAST's own evolving lightcone."""

    def __init__(self, settings: LightconeSettings, setup: Setup, folder: Path) -> None:
        super().__init__(settings, setup)
        self.child = Child()
        self.checked = folder / "stages" / f"parameters-{fingerprint(settings, self.prior.identity())}.json"

    def prepare(self, name: str) -> None:
        super().prepare(name)
        for setting in self.settings.effective_conventions:
            say(f'simulate: engine = "21cmfast" has {setting} = "{AS_21CMFAST}", which {KNOWN_BIASES[setting]}')
        options = inputs.all_options(self.settings.template, self.settings.options)
        # With haloes or minihaloes even a small box takes minutes, so the config's own check has to suffice.
        is_slow = self.setup.edition >= STRICT_INPUTS_EDITION and (has_haloes(options) or options["USE_MCGS"])
        # A call of `forward` infers nothing, and would repeat the trial each time.
        world().on_root(functools.partial(self._check_inputs, runs_trial=name != "forward" and not is_slow))

    def _check_inputs(self, runs_trial: bool) -> None:
        """Raise BadInput if 21cmFAST rejects the inputs at the prior's centre, or if the trial finds one ignored."""
        if self.checked.exists():
            return
        physics, centre = self.physics("check", 0), self.prior.from_unit(np.full(len(self.prior), 0.5))
        try:
            self.child.call(validate_inputs, self.geometry, physics, self.parameters(centre))
            if runs_trial:
                self._require_effects(physics)
        except ChildError as error:
            raise BadInput(f'21cmFAST cannot run simulator.template = "{physics.template}": {error}') from None

    def _require_effects(self, physics: Physics) -> None:
        """Which parameters a model ignores depends on many flags, so 21cmFAST itself is asked."""
        say("simulate: checking on a small box that each parameter changes the lightcone")
        cells = min(self.geometry.cells, TRIAL_CELLS)
        small = dataclasses.replace(
            self.geometry,
            cells=cells,
            box_mpc=cells * self.geometry.cell_mpc,
            boxes=self.geometry.shape[-1] // cells,
        )
        quick = {key: value for key, value in physics.options.items() if key != "DIM"}
        trial = dataclasses.replace(physics, options=quick | {"ZPRIME_STEP_FACTOR": TRIAL_STEP})
        idle = self.prior.names
        with contextlib.suppress(ChildError):  # the small box may be what 21cmFAST rejects, so the full box decides
            idle = self._idle(idle, small, trial, 0.3)
        # A small box can hide an effect, such as that of the largest bubble's radius.
        idle = idle and self._idle(idle, self.geometry, physics, 0.95)
        if idle:
            raise BadInput(inputs.has_no_effect(idle[0], physics.template, physics.options))
        write_json(self.checked, {"parameters": self.prior.names})

    def _idle(self, names: list[str], geometry: Geometry, physics: Physics, place: float) -> list[str]:
        """The parameters that change nothing when moved from the prior's centre to `place` in their range."""

        def brightness(moved: str | None) -> np.ndarray:
            unit = np.array([place if name == moved else 0.5 for name in self.prior.names])
            return self.child.call(
                simulate_lightcone, geometry, physics, self.parameters(self.prior.from_unit(unit)), 1
            )[0]

        centre = brightness(None)
        return [name for name in names if np.array_equal(brightness(name), centre)]

    def initial_density(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        """Return the torch engine's initial density, if that engine has this physics. Otherwise 21cmFAST draws one."""
        try:
            inputs.check_options(self.settings.template, self.settings.options)
        except ValueError:
            return None
        if self.setup.edition == FIRST_EDITION:
            return None
        return fine_field(self.geometry, CPU).draw(self.density_key(name, rows)).numpy()

    def lightcones(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterator[Rows | str]:
        seed, density = int(stream(self.setup.seed, name, rows[0]).integers(1, 2**31)), self.initial_density(name, rows)
        # Sampling the haloes takes most of the time, and they are the same for a whole group.
        keeps_haloes = len(rows) > 1 and has_haloes(inputs.all_options(self.settings.template, self.settings.options))
        with tempfile.TemporaryDirectory() as folder:
            for row, point in zip(rows, theta):
                physics = dataclasses.replace(self.physics(name, row), node_shift=self.node_shift(name, rows))
                arguments = self.geometry, physics, self.parameters(point), seed, density
                simulate = functools.partial(simulate_lightcone, halo_cache=folder if keeps_haloes else None)
                try:
                    brightness, x_hi = self.child.call(simulate, *arguments)
                except ChildError as error:
                    yield f"21cmFAST: {error}"
                else:
                    outcome = as_stored(brightness, {}, {"x": self.lightcone_column})
                    yield outcome if isinstance(outcome, str) else outcome | {"x_hi": x_hi}
