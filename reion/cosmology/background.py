"""A flat ΛCDM background and its linear fluctuations. Lengths are in comoving Mpc, masses in M☉.

The collapsed fraction is exponentially sensitive to D(z) and σ(M), so this uses the same fitting
formulae and constants as 21cmFAST, not the most exact ones.
"""

import functools
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.integrate import simpson
from scipy.interpolate import CubicSpline
from scipy.special import spherical_jn

from hpc.settings import Settings
from reion.cosmology.constants import MPC, NUCLEI_PER_SOLAR_MASS, SOLAR_MASS

OMEGA_RADIATION = 8.6e-5
CMB_KELVIN = 2.7255
HUBBLE_DISTANCE = 2997.92458  # in Mpc/h
HUBBLE_RATE = 3.2407e-18  # in h/s
CRITICAL_DENSITY_OVER_H2 = 3 * HUBBLE_RATE**2 / (8 * np.pi * 6.6743e-8) * MPC**3 / SOLAR_MASS
MAX_REDSHIFT = 100.0


def top_hat(kr: np.ndarray) -> np.ndarray:
    """The Fourier transform of a uniform sphere, 3 j₁(kR) / kR."""
    safe = np.maximum(kr, 1e-8)
    return 3 * spherical_jn(1, safe) / safe


class Cosmology(Settings):
    """The cosmological parameters, and what follows from them. The defaults are those of Zhao et al. (2022)."""

    omega_m: float = Field(0.308, ge=0.1, le=0.9)
    omega_b: float = Field(0.0484, ge=0.01, le=0.2)
    h: float = Field(0.678, ge=0.3, le=1.2)
    n_s: float = Field(0.968, ge=0.7, le=1.3)
    sigma_8: float = Field(0.815, ge=0.3, le=1.5)

    @model_validator(mode="after")
    def _has_dark_matter(self) -> Self:
        if self.omega_b >= self.omega_m:
            raise ValueError(f"omega_b = {self.omega_b} must be below omega_m = {self.omega_m}")
        return self

    @property
    def matter_density(self) -> float:
        """The mean comoving density of matter, in M☉/Mpc³."""
        return self.omega_m * self.h**2 * CRITICAL_DENSITY_OVER_H2

    @property
    def baryon_density(self) -> float:
        """The mean comoving density of baryons, in M☉/Mpc³."""
        return self.matter_density * self.omega_b / self.omega_m

    def nuclei_per_cm3(self, z: Any) -> Any:
        """Return the mean proper number density of hydrogen and helium nuclei."""
        return self.baryon_density * NUCLEI_PER_SOLAR_MASS / MPC**3 * (1 + z) ** 3

    def hubble(self, z: Any) -> Any:
        """Return H(z) in 1/s."""
        return HUBBLE_RATE * self.h * self.expansion(z)

    def seconds_per_z(self, z: Any) -> Any:
        """Return |dt/dz|, without radiation."""
        return 1 / (HUBBLE_RATE * self.h * (1 + z) * np.sqrt(self.omega_m * (1 + z) ** 3 + 1 - self.omega_m))

    def expansion(self, z: Any) -> Any:
        """Return H(z) / H₀."""
        return np.sqrt(self.omega_m * (1 + z) ** 3 + OMEGA_RADIATION * (1 + z) ** 4 + 1 - self.omega_m)

    def matter_fraction(self, z: Any) -> Any:
        """Return Ω_m(z)."""
        return self.omega_m * (1 + z) ** 3 / self.expansion(z) ** 2

    def growth(self, z: Any) -> Any:
        """D(z) with D(0) = 1, from the fit of Carroll, Press & Turner (1992)."""

        def suppression(omega: Any) -> Any:
            return omega / (omega ** (4 / 7) - (1 - omega) + (1 + omega / 2) * (1 + (1 - omega) / 70))

        return suppression(self.matter_fraction(z)) / suppression(self.omega_m) / (1 + z)

    def growth_slope(self, z: Any) -> Any:
        """Return d ln D / dz, which is negative."""
        return np.log(self.growth(z + 1e-3) / self.growth(z - 1e-3)) / 2e-3

    def redshift_beyond(self, z_start: float, distance: np.ndarray) -> np.ndarray:
        """The redshifts at comoving distances behind `z_start`; NaN past z = 100."""
        z = np.geomspace(1 + z_start, 1 + MAX_REDSHIFT, 200) - 1
        comoving = self.distance(z)
        return CubicSpline(comoving - comoving[0], z, extrapolate=False)(distance)

    def distance(self, z: Any) -> Any:
        """Return the comoving distance to a redshift, in Mpc."""
        from astropy.cosmology import FlatLambdaCDM

        return FlatLambdaCDM(H0=100 * self.h, Om0=self.omega_m).comoving_distance(z).value

    def distance_per_z(self, z: Any) -> Any:
        """Return c / H(z), the comoving distance in Mpc per unit of redshift."""
        return HUBBLE_DISTANCE / (self.h * self.expansion(z))

    def transfer(self, k: np.ndarray) -> np.ndarray:
        """T(k) of Eisenstein & Hu (1999) without massive neutrinos; it has no baryon wiggles."""
        matter, baryons, theta = self.omega_m * self.h**2, self.omega_b * self.h**2, CMB_KELVIN / 2.7
        f_b = self.omega_b / self.omega_m
        equality = 2.5e4 * matter / theta**4  # 1 + z, as is `drag`
        b1, b2 = 0.313 * matter**-0.419 * (1 + 0.607 * matter**0.674), 0.238 * matter**0.223
        drag = 1 + 1291 * matter**0.251 / (1 + 0.659 * matter**0.828) * (1 + b1 * baryons**b2)
        load_drag, load_equality = 31.5e3 * baryons / theta**4 / np.array([drag, equality])
        reach = (np.sqrt(1 + load_drag) + np.sqrt(load_drag + load_equality)) / (1 + np.sqrt(load_equality))
        sound_horizon = 2 * theta**2 / (3 * 0.0746 * matter) * np.sqrt(6 / load_equality) * np.log(reach)

        p_c, y = (5 - np.sqrt(25 - 24 * f_b)) / 4, 1 + equality / drag
        alpha = (1 - f_b) * (1 - 0.4 * p_c) * (1 - 0.553 * f_b + 0.126 * f_b**3) * y**-p_c
        alpha *= 1 + p_c / 2 * (1 + 1 / (7 * (3 - 4 * p_c))) / y
        shape = np.sqrt(alpha) + (1 - np.sqrt(alpha)) / (1 + (0.43 * k * sound_horizon) ** 4)
        q = k * theta**2 / (matter * shape)
        logarithm = np.log(np.e + 1.84 * np.sqrt(alpha) * q / (1 - 0.949 * f_b))
        return logarithm / (logarithm + q**2 * (14.4 + 325 / (1 + 60.5 * q**1.11)))

    def power(self, k: np.ndarray) -> np.ndarray:
        """The linear matter power spectrum today, in Mpc³, at k in 1/Mpc."""
        return _power_shape(self, k) * (self.sigma_8 / _sigma_shape(self)(np.log(8 / self.h))) ** 2

    def sigma(self, radius: Any) -> np.ndarray:
        """The rms linear density today in spheres of a radius."""
        spline = _sigma_shape(self)
        return self.sigma_8 * spline(np.log(radius)) / spline(np.log(8 / self.h))

    def variance_slope(self, radius: Any) -> np.ndarray:
        """Return |dσ² / d ln M| today, for spheres of a radius."""
        spline, log_radius = _sigma_shape(self), np.log(radius)
        return -2 / 3 * self.sigma(radius) ** 2 * spline(log_radius, 1) / spline(log_radius)

    def mass_of(self, radius: Any) -> Any:
        """Return the mass in M☉ of a sphere of this comoving radius, in Mpc, at the mean density."""
        return 4 / 3 * np.pi * radius**3 * self.matter_density

    def radius_of(self, mass: Any) -> Any:
        """Return the comoving radius in Mpc of a sphere that holds this mass, in M☉, at the mean density."""
        return np.cbrt(3 * mass / (4 * np.pi * self.matter_density))

    def virial_mass(self, kelvin: float, z: Any) -> Any:
        """The mass of a halo with this virial temperature (Barkana & Loeb 2001)."""
        molecular_weight = 0.6 if kelvin >= 9999.99 else 1.22  # ionized from 10⁴ K, else neutral
        omega = self.matter_fraction(z)
        overdensity = 18 * np.pi**2 + 82 * (omega - 1) - 39 * (omega - 1) ** 2
        scaled = kelvin / (molecular_weight * (1 + z))
        return 7030.97 / self.h * np.sqrt(omega / (self.omega_m * overdensity)) * scaled**1.5

    def neutral_brightness(self, z: Any) -> Any:
        """The 21-cm brightness in mK of neutral gas at the mean density with T_S ≫ T_CMB."""
        baryons, matter = self.omega_b * self.h**2, self.omega_m * self.h**2
        return 27 * baryons / 0.023 * np.sqrt(0.15 / matter * (1 + z) / 10)


@functools.cache
def redshift_at_distance(h: float, omega_m: float, as_21cmfast: bool) -> CubicSpline:
    """Return a function that gives the redshift at a comoving distance in Mpc.

    With `as_21cmfast`, the cosmology has Planck's radiation and neutrinos as in 21cmFAST. They move z = 8 by 20 Mpc.
    """
    from astropy.cosmology import FlatLambdaCDM, Planck18

    given = {"H0": 100 * h, "Om0": omega_m}
    cosmology = Planck18.clone(**given) if as_21cmfast else FlatLambdaCDM(**given)
    z = np.geomspace(1, 1 + MAX_REDSHIFT, 100) - 1
    return CubicSpline(cosmology.comoving_distance(z).value, z)


def _power_shape(cosmology: Cosmology, k: np.ndarray) -> np.ndarray:
    return k**cosmology.n_s * cosmology.transfer(k) ** 2


@functools.lru_cache(16)
def _sigma_shape(cosmology: Cosmology) -> CubicSpline:
    """σ against ln R, up to a factor: σ² = ∫ k³ P(k) W²(kR) dln k / 2π²."""
    radii = np.geomspace(1e-4, 1e3, 160)
    kr = np.geomspace(1e-8, 350, 4001)
    k = kr / radii[:, None]
    variance = simpson(k**3 * _power_shape(cosmology, k) * top_hat(kr) ** 2, x=np.log(kr)) / (2 * np.pi**2)
    return CubicSpline(np.log(radii), np.sqrt(variance))
