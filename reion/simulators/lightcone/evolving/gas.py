"""The mostly neutral gas: its free electrons x_e, its kinetic temperature T and its spin temperature T_S.

As in 21cmFAST, a node takes one Euler step in z, from the old x_e and T with the new redshift, density and light:

    dx_e/dt = Λ_X − C α_A(T) x_e² n_H (1 + δ)
    dT/dz   = ⅔ T [3 / (1 + z) + (D′/D) δ / (1 + δ)] + [⅔ (Q_X / k_B) dt/dz − T dx_e/dz] / (1 + x_e) + Compton
    1 / T_S = (x_γ / T_γ + x_α / T_c + x_c / T) / (x_γ + x_α + x_c)

S_α, within x_α, and the colour temperature T_c are the fits of Hirata (2006).
"""

import functools

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from reion.cosmology.background import CMB_KELVIN, Cosmology
from reion.cosmology.constants import BOLTZMANN, HELIUM_FRACTION, HYDROGEN_FRACTION, LIGHT_SPEED, LYMAN_ALPHA_HZ, PLANCK
from reion.cosmology.fields import slabs
from reion.cosmology.grids import linear_weights
from reion.simulators.lightcone.evolving.lookup import LogGrid, look_up, shipped_table
from reion.simulators.lightcone.evolving.radiation import Backgrounds
from reion.simulators.lightcone.evolving.realisation import Box, Snapshot
from reion.simulators.lightcone.geometry import LINE_HZ

EINSTEIN_A = 2.85e-15  # 1/s, of the 21-cm line
LINE_KELVIN = 0.0682
LYMAN_ALPHA_HALF_WIDTH = 4.98289e7  # Hz
CLUMPING = 2.0
MAX_KELVIN = 5e4  # gas above this keeps its temperature
COMPTON = 1.51e-4  # its coefficient in dT/dz, for T_γ in K
GUNN_PETERSON = 1.342881e-7  # the optical depth is this times n_HI / H, in cgs
COLOUR_KELVIN = 0.405535
HYDROGEN_COLLISION_SLOPE = 0.381  # of the rate against T, beyond its table
# ln α_A as a polynomial in ln(T / eV), highest power first (Abel et al. 1997).
CASE_A = (
    *(-3.07113524e-9, -1.85676704e-8, 5.75561414e-7, 4.98910892e-6, -1.42150291e-5),
    *(-3.21260521e-4, -2.38086188e-3, -2.02604473e-2, -0.72411256, -28.6130338),
)
KELVIN_PER_EV = 1.1604505e4


@functools.lru_cache(4096)
def primordial_gas(z: float) -> tuple[float, float]:
    """Return x_e and T before the first light."""
    redshifts, *columns = shipped_table("recombination_history")
    x_e, temperature = CubicSpline(redshifts, columns, axis=1)(z)
    return float(x_e), float(temperature)


class GasTables:
    """The rate coefficients as look-up tables."""

    def __init__(self, box: Box, electron_fractions: np.ndarray) -> None:
        self.temperatures = LogGrid(0.1, 3e5)
        log_t = np.log(self.temperatures.points)
        self.case_a = box.tensor(np.exp(np.polyval(CASE_A, log_t - np.log(KELVIN_PER_EV))))
        columns = shipped_table("collision_rates").reshape(3, 2, -1)
        slopes = [HYDROGEN_COLLISION_SLOPE, *(np.diff(rate)[-1] / np.diff(at)[-1] for at, rate in columns[1:])]
        atoms, protons, electrons = (
            np.exp(np.interp(log_t, at, rate) + slope * np.maximum(log_t - at[-1], 0))
            for (at, rate), slope in zip(columns, slopes)
        )
        # In cm³/s for each nucleus: the rate in neutral gas, and its slope against x_e.
        self.collisions = box.tensor(HYDROGEN_FRACTION * atoms)
        self.collisions_per_electron = box.tensor(electrons + HYDROGEN_FRACTION * (protons - atoms))

        self.depths = LogGrid(1e-14, 1e5)  # of 10⁻⁷ τ_GP / T²
        self.scattering = box.tensor(1 / np.polyval([3.85289, 1.53583, 2.98394, 1], np.cbrt(self.depths.points)))
        self.electrons = LogGrid(*electron_fractions[[0, -1]])
        self.to_electron_grid = box.tensor(linear_weights(self.electrons.points, electron_fractions).T)


class Gas:
    """The state (n³,) of one parameter set's gas. It starts as the primordial gas at a node before the first light."""

    def __init__(self, tables: GasTables, snapshot: Snapshot) -> None:
        self.tables, self.box, self.redshift = tables, snapshot.box, snapshot.redshift
        z, density = self.redshift, snapshot.density
        x_e, mean_temperature = primordial_gas(z)
        adiabatic_slope = 0.58 - 0.006 * (z - 10)
        self.electrons = torch.full_like(density, x_e)
        self.temperature = (density - 1).mul_(adiabatic_slope).add_(1).mul_(mean_temperature)
        coupling = self._collisions(torch.full_like(density, mean_temperature), self.electrons, density)
        coupling *= _collisional_coupling(self.box.cosmology, z)
        self.inverse_spin = (coupling / mean_temperature + 1 / (CMB_KELVIN * (1 + z))) / (coupling + 1)

    def advance(self, snapshot: Snapshot, light: Backgrounds) -> None:
        """Step to the next node."""
        cosmology, z = self.box.cosmology, snapshot.redshift
        step, self.redshift = z - self.redshift, z
        seconds = -step * cosmology.seconds_per_z(z)
        line_area = (LIGHT_SPEED / LYMAN_ALPHA_HZ) ** 2
        coupling = (
            8 * np.pi * line_area * LYMAN_ALPHA_HALF_WIDTH * LINE_KELVIN / (9 * EINSTEIN_A * CMB_KELVIN * (1 + z))
        )
        flux = LIGHT_SPEED * cosmology.nuclei_per_cm3(z) / (4 * np.pi * LYMAN_ALPHA_HZ * cosmology.hubble(z))
        # From the X-rays' rates to the gain in T, the gain in x_e, and x_α / S_α at the mean density.
        effects = light.x_ray_rates * np.array([2 / 3 / BOLTZMANN * seconds, seconds, coupling * flux])[:, None, None]
        x_ray_tables = self.box.tensor(effects) @ self.tables.to_electron_grid
        for part in slabs(len(self.electrons), 2, self.box.device):
            density, index = snapshot.density[part], self.tables.electrons.index(self.electrons[part])
            patterns = [pattern[part] for pattern in light.x_ray_patterns]
            heat, ionizations, lyman_alpha = (_x_ray_effect(tables, index, patterns) for tables in x_ray_tables)
            lyman_alpha.mul_(density).add_(light.lyman_alpha[part], alpha=coupling * light.lyman_alpha_flux)
            cmb_coupling = self._cmb_coupling(part)
            self._heat(part, density, heat, ionizations, step)
            self._set_spin(part, density, lyman_alpha, cmb_coupling)

    def _heat(self, part: slice, density: Tensor, heat: Tensor, ionizations: Tensor, step: float) -> None:
        """Take the Euler step of x_e and T. `heat` and `ionizations` are the X-rays' gains, and are overwritten."""
        cosmology, z = self.box.cosmology, self.redshift
        x_e, temperature, cmb = self.electrons[part], self.temperature[part], CMB_KELVIN * (1 + z)
        column = -step * cosmology.seconds_per_z(z) * CLUMPING * HYDROGEN_FRACTION * cosmology.nuclei_per_cm3(z)
        recombinations = look_up(self.tables.case_a, self.tables.temperatures.index(temperature)).mul_(x_e).mul_(x_e)
        gained = ionizations.addcmul_(recombinations, density, value=-column)

        particles = x_e + 1
        change = heat.addcmul_(gained, temperature, value=-1).div_(particles)
        compton = COMPTON * cmb**4 / ((1 + z) * cosmology.h * cosmology.expansion(z)) * step
        change.addcdiv_((temperature - cmb).mul_(x_e), particles.add_(HELIUM_FRACTION), value=compton)
        collapse = 2 / 3 * cosmology.growth_slope(z) * step
        change.add_(temperature, alpha=2 * step / (1 + z) + collapse).addcdiv_(temperature, density, value=-collapse)
        temperature.addcmul_(change, torch.lt(temperature, MAX_KELVIN, out=particles))
        torch.threshold_(temperature, 0, cmb)  # the step can overshoot in an almost empty cell
        x_e.add_(gained).clamp_(0, 1 - 1e-7)

    def _cmb_coupling(self, part: slice) -> Tensor:
        """Return x_γ = (1 − e^−τ) / τ, with τ at the mean density, and the x_e and T_S of the previous node."""
        cosmology, z = self.box.cosmology, self.redshift
        strength = 3 * PLANCK * EINSTEIN_A * LIGHT_SPEED * (LIGHT_SPEED / LINE_HZ) ** 2 / (32 * np.pi * BOLTZMANN)
        scale = strength * HYDROGEN_FRACTION * cosmology.nuclei_per_cm3(z) / cosmology.hubble(z)
        depth = torch.addcmul(self.inverse_spin[part], self.electrons[part], self.inverse_spin[part], value=-1)
        return (depth * (scale**2 / 12)).add_(scale / 2).mul_(depth).add_(1).reciprocal_()  # right up to τ⁴ / 720

    def _collisions(self, temperature: Tensor, x_e: Tensor, density: Tensor) -> Tensor:
        """Return x_c, in units of `_collisional_coupling`."""
        index = self.tables.temperatures.index(temperature)
        rate = look_up(self.tables.collisions, index).addcmul_(x_e, look_up(self.tables.collisions_per_electron, index))
        return rate.mul_(density)

    def _set_spin(self, part: slice, density: Tensor, lyman_alpha: Tensor, cmb_coupling: Tensor) -> None:
        """Solve for T_S. With the previous T_S inside S_α, the equation is linear in 1 / T_S."""
        cosmology, z = self.box.cosmology, self.redshift
        x_e, temperature, inverse_spin = self.electrons[part], self.temperature[part], self.inverse_spin[part]
        inverse_t = temperature.reciprocal()
        depth = torch.addcmul(density, density, x_e, value=-1).mul_(inverse_t).mul_(inverse_t)
        depth *= 1e-7 * GUNN_PETERSON * HYDROGEN_FRACTION * cosmology.nuclei_per_cm3(z) / cosmology.hubble(z)
        s_alpha = (inverse_spin * 0.336463).add_(0.115995).mul_(inverse_t)
        s_alpha.sub_(inverse_spin, alpha=0.401403).sub_(0.0631789).mul_(inverse_t).add_(1)
        x_alpha = lyman_alpha.mul_(s_alpha).mul_(look_up(self.tables.scattering, self.tables.depths.index(depth)))

        gas_coupling = x_alpha.addcmul_(x_alpha, inverse_t, value=-COLOUR_KELVIN)
        gas_coupling.add_(self._collisions(temperature, x_e, density), alpha=_collisional_coupling(cosmology, z))
        gas_coupling.abs_()  # the fit has a pole below 0.41 K; this keeps T_S between T and T_γ there too
        weighted = inverse_t.mul_(gas_coupling).add_(cmb_coupling, alpha=1 / (CMB_KELVIN * (1 + z)))
        torch.div(weighted, gas_coupling.add_(cmb_coupling), out=inverse_spin)


def _x_ray_effect(tables: Tensor, index: Tensor, patterns: list[Tensor]) -> Tensor:
    """Return the sum of the patterns, each times its table at the cells' x_e."""
    effect = look_up(tables[0], index).mul_(patterns[0])
    for table, pattern in zip(tables[1:], patterns[1:]):
        effect.addcmul_(look_up(table, index), pattern)
    return effect.clamp_(min=0)


def _collisional_coupling(cosmology: Cosmology, z: float) -> float:
    """Return x_c at the mean density, for a rate coefficient of 1 cm³/s."""
    return cosmology.nuclei_per_cm3(z) * LINE_KELVIN / (EINSTEIN_A * CMB_KELVIN * (1 + z))
