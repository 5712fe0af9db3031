"""The excursion set, as thresholds on the smoothed density.

A cell is ionized if ζ f > 1 at any radius R, where

    f = c_R min(1, erfc((δ_c − δ_R) / w_R)),    w_R = D √(2 (σ²(M_min) − σ²(R))),

and c_R makes the box mean of f the Sheth-Tormen collapsed fraction. Otherwise x_HI = 1 − ζ f at the
cell's own scale. As f rises with δ_R, the test is one comparison, and the box mean needs only a
histogram of δ_R, which serves every (T_vir, ζ).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reion.cosmology.background import Cosmology
from reion.cosmology.haloes import COLLAPSE_DENSITY, conditional_fraction, sheth_tormen_fraction

MIN_IONIZED_FRACTION = 1e-5  # a box below this stays neutral
MIN_MEAN_PHOTONS = 1e-7  # a floor on the box mean of ζ f before it is rescaled


class Histograms(NamedTuple):
    """The distribution of δ_R over each whole box, for B boxes, S snapshots and R radii."""

    centres: Tensor  # (B, 1, R, bins)
    fractions: Tensor  # (B, S, R, bins)


class Barrier(NamedTuple):
    """The densities at which gas is ionized, for one parameter set (T_vir, ζ)."""

    threshold: Tensor  # (B, S, R): a cell is ionized where δ_R exceeds it
    cell_width: Tensor  # (B, S): w at the cell's own scale
    cell_amplitude: Tensor  # (B, S): ζ c at that scale


class ExcursionSet:
    """Computes the barrier for smoothing radii in Mpc, of which the first stands for the cell itself."""

    def __init__(self, cosmology: Cosmology, radii: np.ndarray) -> None:
        self.cosmology, self.variance = cosmology, cosmology.sigma(radii) ** 2

    def barrier(self, tvir: float, zeta: float, redshifts: np.ndarray, histograms: Histograms) -> Barrier:
        """Return the barrier for snapshots at `redshifts` (B, S), with T_vir in K."""
        cosmology, like = self.cosmology, histograms.centres
        growth = cosmology.growth(redshifts)
        sigma_min = cosmology.sigma(cosmology.radius_of(cosmology.virial_mass(tvir, redshifts)))
        ionized_fraction = (zeta * sheth_tormen_fraction(growth * sigma_min))[..., None]
        spare_variance = sigma_min[..., None] ** 2 - self.variance
        # A sphere lighter than the lightest source holds none.
        active = (spare_variance > 0) & (ionized_fraction >= MIN_IONIZED_FRACTION)
        width = like.new_tensor(growth[..., None] * np.sqrt(2 * np.where(active, spare_variance, 1)))

        fraction = conditional_fraction(histograms.centres, width[..., None])
        mean_photons = (zeta * fraction.mul_(histograms.fractions).sum(-1)).clamp(min=MIN_MEAN_PHOTONS)
        amplitude = like.new_tensor(zeta * ionized_fraction * active) / mean_photons
        # erfc⁻¹(y) = −Φ⁻¹(y/2) / √2
        threshold = COLLAPSE_DENSITY + width * torch.special.ndtri(0.5 / amplitude) / 2**0.5
        return Barrier(threshold.where(amplitude > 1, torch.inf), width[..., 0], amplitude[..., 0])
