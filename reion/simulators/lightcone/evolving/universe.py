"""One parameter set on one realisation, stepped from node to node."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reion.cosmology.background import CMB_KELVIN
from reion.simulators.lightcone.evolving.gas import Gas, GasTables, primordial_gas
from reion.simulators.lightcone.evolving.inputs import Processes
from reion.simulators.lightcone.evolving.ionization import Ionization
from reion.simulators.lightcone.evolving.radiation import Radiation
from reion.simulators.lightcone.evolving.realisation import Snapshot


class Fields(NamedTuple):
    """A box (n³,) at one node. The last two are None without the spin temperature."""

    neutral_fraction: Tensor
    brightness: Tensor  # mK
    optical_depth: Tensor | None  # of the 21-cm line
    spin_temperature: Tensor | None  # K


class Universe:
    """Holds all that one node passes on to the next."""

    def __init__(
        self, processes: Processes, ionization: Ionization, heating: tuple[Radiation, GasTables] | None = None
    ) -> None:
        self.processes, self.ionization, self.heating = processes, ionization, heating
        self.gas: Gas | None = None

    def advance(self, snapshot: Snapshot) -> Fields:
        """Step to the next node, and return its fields."""
        z, electrons = snapshot.redshift, None
        if self.heating:
            radiation, tables = self.heating
            radiation.record_sources(snapshot)
            if self.gas is None or z >= self.processes.z_first_light:
                self.gas = Gas(tables, snapshot)
            else:
                self.gas.advance(snapshot, radiation.backgrounds(snapshot.node, self.gas.electrons))
            electrons = self.gas.electrons

        if not self.ionization.is_dark(snapshot.node):
            neutral = self.ionization.neutral_fraction(snapshot, electrons)
        elif electrons is not None:
            neutral = 1 - electrons
        else:
            neutral = torch.full_like(snapshot.density, 1 - primordial_gas(z)[0])

        saturated = (neutral * snapshot.density).mul_(float(snapshot.box.cosmology.neutral_brightness(z)))
        if self.gas is None:
            return Fields(neutral, saturated, None, None)
        # δT_b = (T_S − T_γ) (1 − e^−τ) / (1 + z), which is the saturated brightness if T_S ≫ T_γ.
        depth = saturated.mul_(self.gas.inverse_spin).mul_((1 + z) / 1000)
        spin = self.gas.inverse_spin.reciprocal()
        brightness = (-depth).expm1_().mul_(spin - CMB_KELVIN * (1 + z)).mul_(-1000 / (1 + z))
        return Fields(neutral, brightness, depth, spin)


class Recording:
    """Gathers a universe's lightcone (slices, n²), margins included, and its means at each node."""

    def __init__(self, slices: int, cells: int, device: torch.device, keeps_depth: bool) -> None:
        self.cells = cells
        self.brightness = torch.zeros(slices, cells**2, device=device)
        self.optical_depth = torch.zeros_like(self.brightness) if keeps_depth else None
        self.slice_neutral_fraction = torch.zeros(slices, 1, device=device)
        self._means: list[Tensor] = []

    def add(self, fields: Fields, slices: slice, weights: Tensor) -> None:
        """Take in the next node, which has these weights (S, 1) in these slices."""
        n = self.cells
        neutral_planes = fields.neutral_fraction.view(n, -1).mean(1, keepdim=True)
        averaged = neutral_planes, fields.brightness, fields.spin_temperature
        self._means.append(torch.stack([field.mean() for field in averaged if field is not None]))
        pairs = [(self.brightness, fields.brightness), (self.slice_neutral_fraction, neutral_planes)]
        if self.optical_depth is not None and fields.optical_depth is not None:
            pairs.append((self.optical_depth, fields.optical_depth))
        for box_start in range(slices.start - slices.start % n, slices.stop, n):
            start, stop = max(slices.start, box_start), min(slices.stop, box_start + n)
            own_weights = weights[start - slices.start : stop - slices.start]
            for lightcone, field in pairs:
                lightcone[start:stop].addcmul_(field.view(n, -1)[start - box_start : stop - box_start], own_weights)

    def histories(self) -> dict[str, np.ndarray]:
        """Return the means of the box at each node so far."""
        means = torch.stack(self._means, 1).cpu().numpy().astype(float)
        return dict(zip(("neutral_fraction", "mean_brightness", "spin_temperature"), means))
