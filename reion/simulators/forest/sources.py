"""Ionizing sources: clustered haloes, whose luminosities are abundance-matched to a UV luminosity function."""

from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field

from hpc.devices import CPU
from hpc.settings import Settings
from hpc.streams import Key, stream
from reion.cosmology.background import Cosmology, top_hat
from reion.cosmology.fields import GaussianField
from reion.cosmology.grids import SPHERE_PER_CUBE
from reion.cosmology.haloes import conditional_fraction, sheth_tormen_fraction

MAX_HALO_MASS = 1e13  # M☉
MASS_BINS = 12
STEPS_PER_BIN = 20
MIN_SUBCELL_VARIANCE = 0.3  # a fraction of a cell's variance; it applies to haloes about as heavy as the cell


class HaloBins(NamedTuple):
    """The haloes in each bin of mass."""

    sigma: np.ndarray  # σ(M) at the survey's redshift
    number_density: np.ndarray  # in 1/Mpc³
    luminosity: np.ndarray  # the mean, in units of L*


class Sources(Settings):
    """The settings of the sources: the smallest halo mass in M☉, and φ* and α of a Schechter luminosity function."""

    least_mass: float = Field(2e9, ge=1e7, le=1e12)
    knee_density: float = Field(5e-4, gt=0, le=1)  # φ*, in 1/Mpc³
    faint_slope: float = Field(-1.9, ge=-3, le=-1)

    def populations(self, cosmology: Cosmology, redshift: float) -> HaloBins:
        """Return the abundance of haloes in bins of mass, and the luminosities that match it."""
        edges = np.geomspace(self.least_mass, MAX_HALO_MASS, MASS_BINS * STEPS_PER_BIN + 1)
        sigma = cosmology.sigma(cosmology.radius_of(edges)) * cosmology.growth(redshift)
        number = -np.diff(sheth_tormen_fraction(sigma)) * cosmology.matter_density / np.sqrt(edges[1:] * edges[:-1])
        heavier = number[::-1].cumsum()[::-1] - number / 2

        ln_l, step = np.linspace(4, -25, 3000, retstep=True)
        brighter = np.cumsum(self.knee_density * np.exp((self.faint_slope + 1) * ln_l - np.exp(ln_l)) * -step)
        light = number * np.exp(np.interp(np.log(heavier), np.log(brighter), ln_l))
        number, light = (values.reshape(MASS_BINS, -1).sum(1) for values in (number, light))
        return HaloBins(sigma[STEPS_PER_BIN // 2 :: STEPS_PER_BIN], number, light / number)

    def draw(
        self, cosmology: Cosmology, redshift: float, cells: int, box_mpc: float, key: Key
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw a box of density Δ and of emissivity, each (cells, cells, cells) with a mean of 1.

        A cell's haloes are Poisson draws, in proportion to its density and its collapsed fraction.
        """
        cell, growth = box_mpc / cells, cosmology.growth(redshift)

        def power(k: np.ndarray) -> np.ndarray:
            return cosmology.power(k) * (growth * top_hat(k * SPHERE_PER_CUBE * cell)) ** 2

        linear = GaussianField(power, cells, box_mpc, CPU).draw((*key, "density"))
        density, variance, rng = linear.exp(), float(linear.var()), stream(*key, "haloes")
        emissivity = np.zeros(linear.shape)
        for sigma, number, luminosity in zip(*self.populations(cosmology, redshift)):
            width = np.sqrt(2 * max(sigma**2 - variance, MIN_SUBCELL_VARIANCE * variance))
            weight = (density * conditional_fraction(linear, torch.tensor(width))).double()
            emissivity += luminosity * rng.poisson((weight * (number * cell**3 / weight.mean())).numpy())
        return density / density.mean(), torch.tensor(emissivity / emissivity.mean(), dtype=torch.float32)
