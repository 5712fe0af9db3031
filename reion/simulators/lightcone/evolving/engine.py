"""Simulating evolving lightcones: several parameter sets step through one realisation together."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpc.devices import batch_that_fits
from hpc.streams import Key
from reion.simulators.lightcone.engines.torch_engine import require_gpu_memory
from reion.simulators.lightcone.evolving import photon_conservation, velocities
from reion.simulators.lightcone.evolving.gas import GasTables
from reion.simulators.lightcone.evolving.inputs import Astrophysics, Processes
from reion.simulators.lightcone.evolving.ionization import Ionization
from reion.simulators.lightcone.evolving.radiation import Radiation
from reion.simulators.lightcone.evolving.realisation import Box, Realisation
from reion.simulators.lightcone.evolving.recombinations import Recombinations
from reion.simulators.lightcone.evolving.shells import Shells
from reion.simulators.lightcone.evolving.sources import Galaxies, sources_of
from reion.simulators.lightcone.evolving.timeline import Timeline, history_redshifts
from reion.simulators.lightcone.evolving.universe import Recording, Universe
from reion.simulators.lightcone.evolving.xrays import Absorption
from reion.simulators.lightcone.geometry import Geometry, node_redshifts

# What the parameter sets that step together may take. More would share the smoothing of the density more widely.
MIN_BATCH_BYTES, BATCH_BYTES_PER_CELL = 850e6, 800
STATE_BYTES_PER_CELL = 48  # of one parameter set with the spin temperature
TABLE_BYTES = 4e6  # of one parameter set


class Job(NamedTuple):
    """One lightcone to simulate."""

    parameters: Astrophysics
    velocity_gradient: bool = False
    rsd: bool = False


class Result(NamedTuple):
    brightness: Tensor  # (slices, n, n) in mK
    slice_neutral_fraction: np.ndarray  # (slices,)
    redshifts: np.ndarray  # of the nodes
    histories: dict[str, np.ndarray]  # means of the box there


class EvolvingEngine:
    """Simulates lightcones with one geometry, whose `r_max_mpc` is the largest that any parameter set will have."""

    def __init__(self, geometry: Geometry, processes: Processes, device: torch.device) -> None:
        require_gpu_memory(geometry.cells, device)
        self.geometry, self.processes, self.node_shift = geometry, processes, 0.0
        self.box = Box(geometry, self._timeline(), device)
        self.recombinations = Recombinations(self.box) if processes.recombinations else None
        self._set_up_heating()

    @property
    def redshifts(self) -> np.ndarray:
        """The nodes through which the box evolves."""
        return history_redshifts(self.geometry, self.processes, self.node_shift)

    def _timeline(self) -> Timeline:
        processes, nodes = self.processes, self.redshifts
        if processes.photon_conservation:  # its calibration goes on for longer
            ends = processes.z_first_light, photon_conservation.CALIBRATION_END
            nodes = node_redshifts(self.geometry, processes.step, *ends, self.node_shift)
        return Timeline(self.geometry, nodes)

    def _set_up_heating(self) -> None:
        if self.processes.spin_temperature:
            self.shells = Shells(self.box, self.processes)
            self.absorption = Absorption(self.box, self.shells)
            self.gas_tables = GasTables(self.box, self.absorption.electron_fractions)

    def simulate(self, jobs: Sequence[Job], key: Key, node_shift: float = 0.0) -> Iterator[Result]:
        """Yield the lightcone of each job, on the realisation of `key`. No result depends on the other jobs.

        The nodes are lowered by `node_shift`, a fraction of their step.
        """
        if node_shift != self.node_shift:
            self.node_shift = node_shift
            self.box.set_timeline(self._timeline())
            self._set_up_heating()
        realisation = Realisation(self.box, key, is_shared=len(jobs) > 1)
        uses_velocities = any(job.velocity_gradient or job.rsd for job in jobs)
        displaced = velocities.displacement(realisation) if uses_velocities else None
        batches = -(-len(jobs) // self._jobs_at_once(uses_velocities))
        for batch in np.array_split(np.arange(len(jobs)), batches):
            yield from self._simulate_together([jobs[index] for index in batch.tolist()], realisation, displaced)

    def _jobs_at_once(self, uses_velocities: bool) -> int:
        box, heated = self.box, self.processes.spin_temperature
        lightcone = 4 * len(box.timeline.slice_distances) * box.cells**2
        state = box.cells**3 * (STATE_BYTES_PER_CELL if heated else 4)
        each = int(lightcone * (1 + uses_velocities) + state + TABLE_BYTES)
        budget = max(MIN_BATCH_BYTES, BATCH_BYTES_PER_CELL * box.cells**3)
        return batch_that_fits(int(budget // each), each, box.device)

    def _simulate_together(
        self, jobs: list[Job], realisation: Realisation, displaced: Tensor | None
    ) -> Iterator[Result]:
        box, timeline = self.box, self.box.timeline
        recordings = self._evolve(jobs, realisation)
        if displaced is not None:
            for job, recording in zip(jobs, recordings):
                if job.velocity_gradient:
                    velocities.apply_gradient(recording.brightness, recording.optical_depth, displaced)
                    recording.optical_depth = None
            if moved := [recording for job, recording in zip(jobs, recordings) if job.rsd]:
                for recording, brightness in zip(
                    moved, velocities.distorted([each.brightness for each in moved], displaced)
                ):
                    recording.brightness = brightness
        inside = slice(timeline.margin, -timeline.margin)
        for recording in recordings:
            x_hi = recording.slice_neutral_fraction[inside, 0].cpu().numpy()
            brightness = recording.brightness[inside].view(-1, box.cells, box.cells)
            yield Result(brightness, x_hi, self.redshifts, recording.histories())

    def _evolve(self, jobs: list[Job], realisation: Realisation) -> list[Recording]:
        box, timeline = self.box, self.box.timeline
        universes = self.universes([job.parameters for job in jobs], realisation)
        shape, heated = (len(timeline.slice_distances), box.cells), self.processes.spin_temperature
        recordings = [Recording(*shape, box.device, keeps_depth=heated and job.velocity_gradient) for job in jobs]
        for snapshot in realisation.snapshots(len(self.redshifts)):
            slices, weights = timeline.slices_of(snapshot.node)
            on_device = box.tensor(weights[:, None])
            for universe, recording in zip(universes, recordings):
                recording.add(universe.advance(snapshot), slices, on_device)
        return recordings

    def universes(self, parameter_sets: list[Astrophysics], realisation: Realisation) -> list[Universe]:
        """Set up each parameter set, ready for the first of the realisation's snapshots."""
        source_redshifts = [self.redshifts] * len(parameter_sets)
        if self.processes.photon_conservation:
            source_redshifts = self._conserving_redshifts(parameter_sets, realisation)
        universes = []
        for parameters, redshifts in zip(parameter_sets, source_redshifts):
            sources, heating = sources_of(self.box.cosmology, self.processes, parameters), None
            if self.processes.spin_temperature and isinstance(sources, Galaxies):
                heating = Radiation(realisation, self.processes, self.shells, self.absorption, sources), self.gas_tables
            ionization = Ionization(realisation, sources, parameters, redshifts, self.recombinations)
            universes.append(Universe(self.processes, ionization, heating))
        return universes

    def _conserving_redshifts(self, parameter_sets: list[Astrophysics], realisation: Realisation) -> list[np.ndarray]:
        """Run each parameter set's calibration box, and return the redshifts of its sources at each node."""
        z, calibrations = self.box.timeline.redshifts, []
        for parameters in parameter_sets:
            if self.processes.recombinations and not self.processes.exact_calibration:
                parameters = dataclasses.replace(parameters, r_max_mpc=photon_conservation.CALIBRATION_RADIUS)
            sources = sources_of(self.box.cosmology, self.processes, parameters)
            calibrations.append(Ionization(realisation, sources, parameters, z))
        neutral = np.ones((len(calibrations), len(z)))
        for snapshot in realisation.snapshots(len(z)):
            for calibration, history in zip(calibrations, neutral):
                if not calibration.is_dark(snapshot.node):
                    history[snapshot.node] = float(calibration.neutral_fraction(snapshot).mean())
        invert_history = photon_conservation.approximate_source_redshifts
        if self.processes.exact_calibration:
            invert_history = photon_conservation.compute_source_redshifts
        return [
            invert_history(z, calibration.mean_photons, history)[: len(self.redshifts)]
            for calibration, history in zip(calibrations, neutral)
        ]
