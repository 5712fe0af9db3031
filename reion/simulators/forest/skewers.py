"""Built-in skewers: Lyman-α optical depth under a uniform background, up to a constant factor.

The linear density δ and the velocity v that goes with it are drawn along a line, Gaussian-smoothed. Then

    Δ ∝ exp(a δ),    T = T₀ Δ^(γ−1),    τ(u) = Σ Δ² T^−0.7 exp(−(u − Hx − c v)² / b²) / b,    b² = 2kT / m.

The smoothing length, a and c are the three constants that are fitted to hydrodynamic simulations.
"""

import numpy as np
import torch
from pydantic import Field
from scipy.integrate import cumulative_trapezoid
from torch import Tensor, fft

from hpc.settings import Settings
from hpc.streams import Key, stream
from reion.cosmology.background import Cosmology

DOPPLER_KMS_AT_1E4_K = 12.85
PARCELS_PER_PIXEL = 2
TEMPERATURE_BINS = 8
SKEWERS_PER_BATCH = 16


def kms_per_mpc(cosmology: Cosmology, redshift: float) -> float:
    """Return the Hubble flow across one comoving Mpc, in km/s."""
    return float(100 * cosmology.h * cosmology.expansion(redshift) / (1 + redshift))


class Gas(Settings):
    """The settings of the built-in lognormal gas. In the equations above, `contrast` is a and `velocity_scale` is c."""

    t0_kelvin: float = Field(10_000.0, ge=100, le=100_000)
    gamma: float = Field(1.35, ge=0.3, le=2.5)
    contrast: float = Field(0.348, gt=0, le=2)
    smoothing_mpc: float = Field(0.07, ge=0.01, le=2)
    velocity_scale: float = Field(1.138, ge=0, le=2)

    def optical_depths(
        self, cosmology: Cosmology, redshift: float, count: int, pixels: int, pixel_kms: float, key: Key
    ) -> np.ndarray:
        """Draw `count` periodic skewers of optical depth, as (count, pixels), from the random streams of `key`."""
        parcels = PARCELS_PER_PIXEL * pixels
        density_rms, correlated_rms, independent_rms = self._amplitudes(
            cosmology, redshift, parcels, pixel_kms / PARCELS_PER_PIXEL
        )
        depths = np.empty((count, pixels), np.float32)
        for start in range(0, count, SKEWERS_PER_BATCH):
            shape = (2, min(SKEWERS_PER_BATCH, count - start), parcels // 2 + 1, 2)
            first, second = torch.view_as_complex(torch.from_numpy(stream(*key, start).standard_normal(shape, "f4")))
            density = fft.irfft(first * density_rms, parcels, norm="forward")
            velocity = fft.irfft(1j * (first * correlated_rms + second * independent_rms), parcels, norm="forward")
            log_density = self.contrast * density - self.contrast**2 * 2 * density_rms.square().sum()
            absorbed = self._absorb(log_density, self.velocity_scale * velocity / pixel_kms, pixel_kms)
            depths[start : start + SKEWERS_PER_BATCH] = absorbed.numpy()
        return depths

    def _amplitudes(self, cosmology: Cosmology, redshift: float, parcels: int, parcel_kms: float) -> Tensor:
        """Return the Fourier amplitudes (3, parcels/2 + 1) of δ, of the part of v that follows δ, and of the rest of v.

        Along a line, P_δδ, P_δv and P_vv are ∫_k P(q) q (k/q²)ⁿ dq / 2π for n = 0, 1 and 2, times (aHf)ⁿ.
        """
        hubble = kms_per_mpc(cosmology, redshift)
        length = parcels * parcel_kms / hubble
        k, q = 2 * np.pi / length * np.arange(parcels // 2 + 1), np.geomspace(1e4, 1e-4, 8000)
        power = cosmology.power(q) * cosmology.growth(redshift) ** 2 * np.exp(-((q * self.smoothing_mpc) ** 2))
        flow = hubble * cosmology.matter_fraction(redshift) ** 0.55
        density, cross, velocity = (
            (flow * k) ** n * np.interp(-k, -q, cumulative_trapezoid(power * q ** (1 - 2 * n), -q, initial=0))
            for n in range(3)
        )
        correlated = cross / np.sqrt(density + 1e-300)
        amplitudes = np.array([np.sqrt(density), correlated, np.sqrt(np.maximum(velocity - correlated**2, 0))])
        amplitudes[:, [0, -1]] = 0
        return torch.tensor(amplitudes / np.sqrt(4 * np.pi * length), dtype=torch.float32)

    def _absorb(self, log_density: Tensor, shift: Tensor, pixel_kms: float) -> Tensor:
        """Return the optical depth of gas parcels that are each moved by `shift` pixels and broadened thermally.

        Each parcel is shared between the two nearest bins of temperature, so that each bin is one convolution.
        """
        count, parcels = log_density.shape
        pixels = parcels // PARCELS_PER_PIXEL
        log_temperature = (self.gamma - 1) * log_density  # ln T/T₀
        absorbers = (2 * log_density - 0.7 * log_temperature).exp() / PARCELS_PER_PIXEL
        coolest, span = log_temperature.min(), log_temperature.max() - log_temperature.min() + 1e-3
        temperature_bin = (log_temperature - coolest) / span * (TEMPERATURE_BINS - 1)
        position = torch.arange(parcels) / PARCELS_PER_PIXEL + shift
        grid = torch.zeros(count, TEMPERATURE_BINS * pixels)
        for row, row_weight in _two_nearest(temperature_bin):
            for column, column_weight in _two_nearest(position):
                grid.scatter_add_(1, row * pixels + column % pixels, absorbers * row_weight * column_weight)

        temperature = (coolest + span * torch.linspace(0, 1, TEMPERATURE_BINS)).exp()
        variance = DOPPLER_KMS_AT_1E4_K**2 / 2 * self.t0_kelvin / 1e4 * temperature / pixel_kms**2
        # Sharing a parcel between two pixels has already added 1/6 pixel² to its variance.
        profiles = torch.exp(-2 * (torch.pi * fft.rfftfreq(pixels)) ** 2 * (variance[:, None] - 1 / 6).clamp(min=0))
        modes = (fft.rfft(grid.view(count, TEMPERATURE_BINS, pixels)) * profiles).sum(1)
        return fft.irfft(modes, pixels).clamp_(min=1e-6)


def _two_nearest(position: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the (index, weight) of the two grid points around each position, for linear interpolation."""
    below = position.floor()
    return [(below.long(), 1 - (position - below)), (below.long() + 1, position - below)]
