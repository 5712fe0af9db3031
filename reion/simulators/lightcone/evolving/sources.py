"""The sources of light: how many ionizing photons and stars a region of given density has made.

Functions of the density are given as logarithms (nodes, radii, P), at overdensities of the same shape.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from scipy.interpolate import BarycentricInterpolator
from torch import Tensor

from reion.cosmology.background import Cosmology
from reion.cosmology.constants import YEAR
from reion.cosmology.haloes import (
    conditional_fraction,
    log_conditional_integral,
    moving_barrier,
    sheth_tormen,
    sheth_tormen_fraction,
)
from reion.simulators.lightcone.evolving.inputs import Astrophysics, Processes

PHOTONS_PER_STELLAR_BARYON = 5000.0
PIVOT_MASS = 1e10
MAX_HALO_MASS = 1e15
ATOMIC_COOLING = 1e4 * 0.6 / 0.59  # as a virial temperature: 10⁴ K at a molecular weight of 0.59
MASS_BELOW_TURNOVER = 50  # integrals start this factor below it
ONE_HALO = 0.99  # a region above this fraction of the barrier has collapsed as a whole
MASS_NODES, MEAN_MASS_NODES = 64, 200
DENSITY_NODES, DENSITY_STEPS = 20, 256
STAR_FORMATION_PER_LUMINOSITY = 1.15e-28  # M☉/yr for each erg/s/Hz in the UV
AB_ZERO_POINT = 51.63
NO_LIGHT = -80.0  # a logarithm

LogEfficiency = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of a halo's mass and the redshift


class ConstantEfficiency:
    """Every halo above a minimum mass makes ζ photons for each of its baryons.

    In the methods, `growth` is the growth factor of the haloes, and `z` the redshift that sets the minimum mass. They
    are of different times only under photon conservation.
    """

    def __init__(self, cosmology: Cosmology, parameters: Astrophysics, cut_by_temperature: bool) -> None:
        self.cosmology, self.parameters, self.cut_by_temperature = cosmology, parameters, cut_by_temperature

    def _sigma_of_lightest(self, z: np.ndarray) -> np.ndarray:
        mass = np.full_like(z, 10**self.parameters.log10_m_turn)
        if self.cut_by_temperature:
            mass = self.cosmology.virial_mass(10**self.parameters.log10_tvir, z)
        return self.cosmology.sigma(self.cosmology.radius_of(mass))

    def mean_photons(self, growth: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return the ionizing photons that have been made for each baryon in the universe."""
        return self.parameters.zeta * sheth_tormen_fraction(growth * self._sigma_of_lightest(z))

    def log_photons(self, growth: np.ndarray, z: np.ndarray, radii: np.ndarray, overdensity: Tensor) -> Tensor:
        """Return the logarithm of the same in regions. One that is lighter than the lightest source holds none."""
        spare_variance = self._sigma_of_lightest(z)[:, None] ** 2 - self.cosmology.sigma(radii) ** 2
        width = overdensity.new_tensor(growth[:, None] * np.sqrt(2 * spare_variance.clip(min=0)))[..., None]
        log_photons = conditional_fraction(overdensity, width).mul_(self.parameters.zeta).log_()
        return log_photons.masked_fill_(width == 0, NO_LIGHT)


class Galaxies:
    """The galaxies of Park et al. (2019), with the methods of `ConstantEfficiency`.

    A halo has turned f★ = min(1, F★ (M / 10¹⁰ M☉)^α★) of its baryons into stars, over a time t★ / H. Of their photons
    f_esc, a like power law, escape. The fraction of haloes that host a galaxy is exp(−M_t / M), where M_t is the larger
    of M_turn and the mass for atomic cooling.
    """

    def __init__(self, cosmology: Cosmology, parameters: Astrophysics) -> None:
        self.cosmology, self.parameters = cosmology, parameters

    def _turnover(self, z: np.ndarray) -> np.ndarray:
        return np.maximum(10**self.parameters.log10_m_turn, self.cosmology.virial_mass(ATOMIC_COOLING, z))

    def _log_stars(self, mass: np.ndarray, z: np.ndarray) -> np.ndarray:
        """ln(f★ exp(−M_t / M))."""
        stellar_fraction = _log_power_law(mass, self.parameters.log10_f_star, self.parameters.alpha_star)
        return stellar_fraction - self._turnover(z) / mass

    def _log_photons(self, mass: np.ndarray, z: np.ndarray) -> np.ndarray:
        escape_fraction = _log_power_law(mass, self.parameters.log10_f_esc, self.parameters.alpha_esc)
        return self._log_stars(mass, z) + (escape_fraction + np.log(PHOTONS_PER_STELLAR_BARYON))

    def mean_photons(self, growth: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self._mean(self._log_photons, growth, z)

    def log_photons(self, growth: np.ndarray, z: np.ndarray, radii: np.ndarray, overdensity: Tensor) -> Tensor:
        return self._in_regions(self._log_photons, growth, z, radii, overdensity)

    def mean_star_formation(self, z: np.ndarray) -> np.ndarray:
        """Return the star formation rate density, in M☉/s for each comoving Mpc³."""
        stars = self.cosmology.baryon_density * self._mean(self._log_stars, self.cosmology.growth(z), z)
        return stars * self.cosmology.hubble(z) / self.parameters.t_star

    def log_stellar_fraction(self, z: np.ndarray, radii: np.ndarray, overdensity: Tensor) -> Tensor:
        """Return the logarithm of the fraction of a region's baryons that is in stars."""
        return self._in_regions(self._log_stars, self.cosmology.growth(z), z, radii, overdensity)

    def luminosity_function(self, z: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """Return φ in 1/Mpc³/mag, with no dust or scatter, at redshifts and absolute AB magnitudes that broadcast.

        φ = (dn/dM) exp(−M_t / M) / |dM_UV / dM|, where the UV luminosity follows the halo's star formation rate.
        """
        cosmology, parameters = self.cosmology, self.parameters
        star_formation = STAR_FORMATION_PER_LUMINOSITY * 10 ** (0.4 * (AB_ZERO_POINT - magnitudes))
        stellar_mass = star_formation * parameters.t_star / (cosmology.hubble(z) * YEAR)
        all_in_stars = stellar_mass * cosmology.omega_m / cosmology.omega_b  # the halo's mass if f★ were 1
        slope = 1 + parameters.alpha_star
        power_law = PIVOT_MASS * (all_in_stars / (PIVOT_MASS * 10**parameters.log10_f_star)) ** (1 / slope)
        mass = np.maximum(all_in_stars, power_law).clip(1e4, 100 * MAX_HALO_MASS)
        haloes = cosmology.matter_density / mass * sheth_tormen(cosmology, mass, cosmology.growth(z))
        magnitudes_per_log_mass = 2.5 / np.log(10) * np.where(power_law > all_in_stars, slope, 1)
        return haloes * np.exp(-self._turnover(z) / mass) / magnitudes_per_log_mass

    def _masses(self, heaviest: np.ndarray, z: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the masses and weights (R, count) of Gauss-Legendre rules in ln M, up to each of `heaviest`."""
        lightest = np.minimum(self._turnover(z).min() / MASS_BELOW_TURNOVER, heaviest / 2)
        points, weights = _gauss_legendre(count)
        half_range = np.log(heaviest / lightest)[:, None] / 2
        return lightest[:, None] * np.exp(half_range * (points + 1)), half_range * weights

    def _mean(self, log_efficiency: LogEfficiency, growth: np.ndarray, z: np.ndarray) -> np.ndarray:
        mass, weights = self._masses(np.array([MAX_HALO_MASS]), z, MEAN_MASS_NODES)
        fractions = weights * sheth_tormen(self.cosmology, mass, growth[:, None])
        return (np.exp(log_efficiency(mass, z[:, None])) * fractions).sum(1)

    def _in_regions(
        self, log_efficiency: LogEfficiency, growth: np.ndarray, z: np.ndarray, radii: np.ndarray, overdensity: Tensor
    ) -> Tensor:
        """Integrate over the haloes of regions with rising overdensities.

        Up to the density at which a region is one halo the result is smooth, so a few Chebyshev points give it all.
        """
        cosmology, region_mass = self.cosmology, self.cosmology.mass_of(radii)
        mass, weights = self._masses(region_mass, z, MASS_NODES)
        log_weight = log_efficiency(mass, z[:, None, None]) + np.log(weights)
        barrier = growth[:, None] * moving_barrier(cosmology.sigma(radii) ** 2, growth[:, None])
        collapse = overdensity.new_tensor(ONE_HALO * barrier)[..., None]
        low = overdensity[..., :1]
        width = torch.minimum(overdensity[..., -1:], collapse) - low
        chebyshev, to_steps = (overdensity.new_tensor(values) for values in _chebyshev_interpolation())
        steps = log_conditional_integral(cosmology, mass, log_weight, radii, growth, low + width * chebyshev) @ to_steps

        position = (overdensity - low).mul_((DENSITY_STEPS - 1) / width).clamp_(0, DENSITY_STEPS - 1.001)
        below = position.long()
        smooth = steps.gather(-1, below).lerp_(steps[..., 1:].gather(-1, below), position.frac_())
        one_halo = overdensity.new_tensor(log_efficiency(region_mass, z[:, None]))[..., None]
        return smooth.lerp_(one_halo, torch.gt(overdensity, collapse, out=position))


Sources = ConstantEfficiency | Galaxies


def sources_of(cosmology: Cosmology, processes: Processes, parameters: Astrophysics) -> Sources:
    if processes.galaxies:
        return Galaxies(cosmology, parameters)
    return ConstantEfficiency(cosmology, parameters, processes.cut_by_temperature)


def _log_power_law(mass: np.ndarray, log10_amplitude: float, slope: float) -> np.ndarray:
    """Return ln min(1, A (M / 10¹⁰ M☉)^slope)."""
    return np.minimum(0, log10_amplitude * np.log(10) + slope * np.log(mass / PIVOT_MASS))


_gauss_legendre = functools.cache(np.polynomial.legendre.leggauss)


@functools.cache
def _chebyshev_interpolation() -> tuple[np.ndarray, np.ndarray]:
    """Return Chebyshev points from 0 to 1, and the matrix that takes values there to DENSITY_STEPS even steps."""
    points = (1 - np.cos(np.linspace(0, np.pi, DENSITY_NODES))) / 2
    weights = (-1.0) ** np.arange(DENSITY_NODES) * np.r_[0.5, np.ones(DENSITY_NODES - 2), 0.5]
    return points, BarycentricInterpolator(points, np.eye(DENSITY_NODES), wi=weights)(
        np.linspace(0, 1, DENSITY_STEPS)
    ).T
