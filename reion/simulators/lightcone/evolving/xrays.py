"""The heat, ionizations and Lyα photons that X-rays from each shell leave in the gas.

The spectrum is L_E ∝ E^−α, with the luminosity L_X between the threshold E₀ and 2 keV. For each baryon, a rate is

    c (1 + z)^(α+3) Σ_shells ρ̇ Δt (1 + z″)^−α ∫ dE (L_E / E) Σ_i a_i σ_i(E) g(E − E_i, x_e),

over the species H I, He I and He II with abundances a_i, where g is what the freed electron yields. The integral runs
from E₀, or from the energy at which the gas in between has an optical depth of one, if that is higher.
"""

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import exprel

from reion.cosmology.constants import (
    ELECTRON_VOLT,
    HELIUM_FRACTION,
    HYDROGEN_CROSS_SECTION,
    HYDROGEN_FRACTION,
    LIGHT_SPEED,
    MPC,
    YEAR,
)
from reion.simulators.lightcone.evolving.inputs import Astrophysics
from reion.simulators.lightcone.evolving.lookup import shipped_table
from reion.simulators.lightcone.evolving.realisation import Box
from reion.simulators.lightcone.evolving.shells import Shells

IONIZATION_ENERGIES = 13.6, 24.59, 54.4  # eV, of H I, He I and He II
BAND_TOP = 2000.0  # eV
ENERGIES = np.geomspace(50, 1e4, 1500)
OPACITY_ENERGIES = np.geomspace(25, 4000, 40)
MIN_NEUTRAL_VOLUME = 1e-4


def cross_sections(energy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cross-sections in cm² of H I, He I (Verner et al. 1996) and He II, at photon energies in eV."""

    def hydrogenic(threshold: float, charge: int) -> np.ndarray:
        excess = np.sqrt(np.maximum(energy / threshold - 1, 1e-12))
        gaunt = np.exp(4 - 4 * np.arctan(excess) / excess) / -np.expm1(-2 * np.pi / excess)
        return HYDROGEN_CROSS_SECTION / charge**2 * (threshold / energy) ** 4 * gaunt * (energy >= threshold)

    x = energy / 13.61 - 0.4434
    y = np.hypot(x, 2.136)
    helium = 9.492e-16 * ((x - 1) ** 2 + 2.039**2) * y ** (3.188 / 2 - 5.5) * (1 + np.sqrt(y / 1.469)) ** -3.188
    hydrogen_edge, helium_edge, helium_ion_edge = IONIZATION_ENERGIES
    return hydrogenic(hydrogen_edge, 1), helium * (energy >= helium_edge), hydrogenic(helium_ion_edge, 2)


class Absorption:
    """How the gas absorbs X-rays, whatever their source.

    Attributes:
        electron_fractions: (X,) the values of x_e at which the yields are known.
        yields: (energies, 3, X) Σ a_i σ_i g, for heat in erg, for ionizations and for Lyα photons.
    """

    def __init__(self, box: Box, shells: Shells) -> None:
        fractions, energy, heat, ionizations, lyman_alpha = shipped_table("fast_electrons")
        self.electron_fractions = np.unique(fractions)
        self.yields = np.zeros((len(ENERGIES), 3, len(self.electron_fractions)))
        for column, x_e in enumerate(self.electron_fractions):
            rows = fractions == x_e
            abundances = HYDROGEN_FRACTION * (1 - x_e), HELIUM_FRACTION * (1 - x_e), HELIUM_FRACTION * x_e
            for abundance, cross_section, edge in zip(abundances, cross_sections(ENERGIES), IONIZATION_ENERGIES):
                kinetic = ENERGIES - edge
                heated, ionized, excited = (
                    np.interp(kinetic, energy[rows], values[rows]) for values in (heat, ionizations, lyman_alpha)
                )
                of_electron = np.column_stack([heated * kinetic * ELECTRON_VOLT, 1 + ionized, excited])
                self.yields[..., column] += abundance * cross_section[:, None] * of_electron

        # The path from one shell's centre to the next, by Gauss's rule with two points: (nodes, shells, 2).
        z = box.timeline.redshifts
        ends = np.column_stack([z, shells.redshifts])
        half_steps = np.diff(ends)[..., None] / 2
        self.path_redshifts = ends[:, :-1, None] + half_steps * (1 + np.array([-1, 1]) / np.sqrt(3))
        seconds = half_steps * box.cosmology.seconds_per_z(self.path_redshifts)
        nuclei_per_cm2 = (LIGHT_SPEED * seconds * box.cosmology.nuclei_per_cm3(self.path_redshifts))[..., None]
        stretch = (1 + self.path_redshifts) / (1 + z[:, None, None])
        hydrogen, helium, helium_ions = cross_sections(OPACITY_ENERGIES * stretch[..., None])
        self.neutral_depth = nuclei_per_cm2 * (HYDROGEN_FRACTION * hydrogen + HELIUM_FRACTION * helium)
        self.ionized_depth = nuclei_per_cm2 * HELIUM_FRACTION * helium_ions

    def log_cutoff(self, node: int, ionized_volume: np.ndarray, x_e: float) -> np.ndarray:
        """Return ln(E / eV) at which each shell lies at an optical depth of one.

        `ionized_volume` (shells, 2) is the mean number of photons for each baryon along the path.
        """
        neutral_volume = np.maximum(1 - ionized_volume / (1 - x_e), MIN_NEUTRAL_VOLUME)[..., None]
        depth = neutral_volume * ((1 - x_e) * self.neutral_depth[node] + x_e * self.ionized_depth[node])
        log_depth = np.log(depth.sum(1).cumsum(0))
        first_thin = (log_depth > 0).sum(1).clip(1, len(OPACITY_ENERGIES) - 1)
        before, after = (log_depth[np.arange(len(depth)), place] for place in (first_thin - 1, first_thin))
        place = first_thin - 1 + np.clip(before / (before - after), 0, 1)
        return np.interp(place, np.arange(len(OPACITY_ENERGIES)), np.log(OPACITY_ENERGIES))


class XRays:
    """The X-rays of one parameter set. `mean_photons` (nodes,) are its ionizing photons for each baryon."""

    def __init__(
        self, absorption: Absorption, shells: Shells, parameters: Astrophysics, mean_photons: np.ndarray
    ) -> None:
        self.absorption, self.log_threshold = absorption, np.log(parameters.x_ray_threshold)
        index, z = parameters.x_ray_index, shells.node_redshifts[:, None]
        integrand = absorption.yields * ENERGIES[:, None, None] ** (-index - 1)
        self.above = -cumulative_trapezoid(integrand[::-1], ENERGIES[::-1], axis=0, initial=0)[::-1]
        log_band = np.log(BAND_TOP) - self.log_threshold
        band_integral = parameters.x_ray_threshold ** (1 - index) * log_band * exprel((1 - index) * log_band)
        luminosity = 10**parameters.log10_l_x * YEAR / (band_integral * ELECTRON_VOLT)
        dilution = (1 + z) ** (index + 3) * (1 + shells.redshifts) ** -index
        self.flux = luminosity * LIGHT_SPEED * shells.seconds * dilution / MPC**3
        log_photons = np.log(mean_photons[::-1] + 1e-300)
        self.ionized_volume = np.exp(np.interp(absorption.path_redshifts, shells.node_redshifts[::-1], log_photons))

    def rates(self, node: int, mean_x_e: float) -> np.ndarray:
        """Return the three yields a second for each baryon (shells, 3, X), for 1 M☉/s/Mpc³ of star formation."""
        cutoff = np.maximum(self.absorption.log_cutoff(node, self.ionized_volume[node], mean_x_e), self.log_threshold)
        below, share = np.divmod(np.interp(cutoff, np.log(ENERGIES), np.arange(len(ENERGIES))), 1)
        lower, upper = self.above[below.astype(int)], self.above[below.astype(int) + 1]
        return (lower + share[:, None, None] * (upper - lower)) * self.flux[node, :, None, None]
