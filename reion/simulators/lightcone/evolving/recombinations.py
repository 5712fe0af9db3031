"""Recombinations in ionized gas, with the structure that a cell does not resolve (Sobacchi & Mesinger 2014).

The rate for each baryon is ∫ n_H α_B x_HII² Δ² P(Δ) dΔ at 10⁴ K. P is the density distribution of Miralda-Escudé et al.
(2000), and x_HII follows from photoionization equilibrium with the self-shielding of Rahmati et al. (2013). A cell
is treated as the mean universe at the redshift when that had its density.
"""

import numpy as np
from scipy.interpolate import CubicSpline
from torch import Tensor

from reion.cosmology.background import Cosmology
from reion.cosmology.constants import HELIUM_FRACTION, HYDROGEN_CROSS_SECTION, HYDROGEN_FRACTION, MPC
from reion.simulators.lightcone.evolving.lookup import LogGrid, look_up
from reion.simulators.lightcone.evolving.realisation import Box, Snapshot

CASE_B = 2.59e-13  # cm³/s
SPECTRAL_INDEX = 5.0  # of the ionizing background
REDSHIFT_STEP, REDSHIFTS = 0.2, 300
LOG_RATE_LIMIT = 10.0  # ln Γ₁₂ is tabulated within ± this
DENSITY_RANGE = 0.01, 200.0
# The distribution's C and β, at z = 2, 3, ...
DISTRIBUTION_C = 0.558, 0.599, 0.611, 0.769, 0.868, 0.930, 0.964, 0.983, 0.993, 0.998, 0.999, 1.0
DISTRIBUTION_BETA = -2.23, -2.35, -2.48, -2.49, -2.50


class Recombinations:
    """The rate as a table, in a cell's effective redshift and its photoionization rate Γ₁₂."""

    def __init__(self, box: Box) -> None:
        self.cosmology = box.cosmology
        self.grid = LogGrid(np.exp(-LOG_RATE_LIMIT - 0.1), np.exp(LOG_RATE_LIMIT), bits=5)
        log_gamma, wanted = np.linspace(-LOG_RATE_LIMIT, LOG_RATE_LIMIT, 31), np.log(self.grid.points)
        rates = recombination_rate(box.cosmology, REDSHIFT_STEP * np.arange(REDSHIFTS), np.exp(log_gamma))
        table = np.exp(CubicSpline(log_gamma, np.log(rates), axis=1)(wanted)) * (wanted > -LOG_RATE_LIMIT)
        self.table = box.tensor(table.ravel())

    def add(self, total: Tensor, snapshot: Snapshot, reach: Tensor, t_star: float) -> None:
        """Add the recombinations since the previous node to their running total for each baryon.

        `reach` is R n for the largest sphere that ionizes a cell: its radius in Mpc, times its photons for each baryon.
        It is 0 in other cells, and is overwritten.
        """
        cosmology, z = self.cosmology, snapshot.redshift
        emissivity = cosmology.nuclei_per_cm3(z) * cosmology.hubble(z) / t_star
        cross_section = HYDROGEN_CROSS_SECTION * SPECTRAL_INDEX / (SPECTRAL_INDEX + 2.75)
        gamma = reach.mul_(1e12 * MPC / (1 + z) * cross_section * emissivity)
        row = (snapshot.compression * ((1 + z) / REDSHIFT_STEP)).add_(0.5 - 1 / REDSHIFT_STEP)
        place = self.grid.index(gamma).add_(row.clamp_(0, REDSHIFTS - 1).int(), alpha=len(self.grid.points))
        seconds = (snapshot.box.timeline.redshifts[max(snapshot.node - 1, 0)] - z) * cosmology.seconds_per_z(z)
        total.add_(look_up(self.table, place), alpha=seconds)


def recombination_rate(cosmology: Cosmology, redshifts: np.ndarray, gamma_12: np.ndarray) -> np.ndarray:
    """Return the recombinations a second for each baryon (Z, G), at photoionization rates (G,) in 10⁻¹² / s."""
    z, gamma = redshifts[:, None, None], gamma_12[:, None]
    # The distribution is narrow at high redshift, so the points crowd around the mean density.
    points, weights = np.polynomial.legendre.leggauss(96)
    low, high = np.arcsinh(np.log(DENSITY_RANGE))
    stretched = (low + high + (high - low) * points) / 2
    density = np.exp(np.sinh(stretched))
    steps = density * np.cosh(stretched) * weights * (high - low) / 2

    hydrogen = HYDROGEN_FRACTION * cosmology.nuclei_per_cm3(z) * density
    shielding = density / (26.7 * ((1 + z) / 10) ** -3 * gamma ** (2 / 3))
    local_rate = 1e-12 * gamma * (0.98 * (1 + shielding**1.64) ** -2.28 + 0.02 * (1 + shielding) ** -0.84)
    ratio = local_rate / (hydrogen * (1 + HELIUM_FRACTION) * CASE_B)
    ionized = 2 * ratio / (ratio + np.sqrt(ratio**2 + 4 * ratio))  # solves x² = ratio (1 − x)
    return (hydrogen * CASE_B * ionized**2 * density * density_distribution(density, z) * steps).sum(-1)


def density_distribution(density: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return P(Δ) = A exp(−(Δ^−⅔ − C)² / 2 (2 δ₀ / 3)²) Δ^β by volume, with δ₀ = 7.61 / (1 + z).

    The last axis of `z` has length one, and stands for that of `density`.
    """

    def spline(values: tuple[float, ...]) -> np.ndarray:
        knots = 2.0 + np.arange(len(values))
        return CubicSpline(knots, values, bc_type="natural")(z.clip(knots[0], knots[-1]))

    def shape(density: np.ndarray) -> np.ndarray:
        deviation = (density ** (-2 / 3) - spline(DISTRIBUTION_C)) / (2 / 3 * 7.61 / (1 + z))
        return np.exp(-(deviation**2) / 2) * density ** spline(DISTRIBUTION_BETA)

    everywhere = np.exp(np.linspace(-6, 14, 1500))
    return shape(density) / np.trapezoid(shape(everywhere) * everywhere, np.log(everywhere))[..., None]
