"""The fraction of mass that has collapsed into haloes, on average and in a region of given density."""

import math

import numpy as np
import torch
from scipy.special import binom, gamma, gammaincc
from torch import Tensor

from reion.cosmology.background import Cosmology

COLLAPSE_DENSITY = 1.686
SHETH_TORMEN = 0.73, 0.175, 0.353  # a, p and the amplitude
BARRIER_AMPLITUDE, BARRIER_SLOPE = 0.34, 0.81
BARRIER_ORDER = 5  # of its Taylor series


def exp_in_place(values: Tensor) -> Tensor:
    """Return exp(values), by way of exp2, which torch computes four times as fast on AMD's processors."""
    return values.mul_(1 / math.log(2)).exp2_()


def sheth_tormen_fraction(sigma: np.ndarray) -> np.ndarray:
    """The mass fraction in haloes above the mass whose rms density, at that time, is `sigma`."""
    a, p, amplitude = SHETH_TORMEN
    x = a * COLLAPSE_DENSITY**2 / (2 * sigma**2)
    return amplitude * (gammaincc(0.5, x) + 2**-p * gamma(0.5 - p) / np.sqrt(np.pi) * gammaincc(0.5 - p, x))


def sheth_tormen(cosmology: Cosmology, mass: np.ndarray, growth: np.ndarray) -> np.ndarray:
    """Return dF / d ln M, the fraction of all mass in haloes of these masses, at growth factors D."""
    a, p, amplitude = SHETH_TORMEN
    radius = cosmology.radius_of(mass)
    sigma = cosmology.sigma(radius)
    nu = np.sqrt(a) * COLLAPSE_DENSITY / (sigma * growth)
    multiplicity = amplitude * np.sqrt(2 / np.pi) * (1 + nu ** (-2 * p)) * nu * np.exp(-(nu**2) / 2)
    return multiplicity * cosmology.variance_slope(radius) / (2 * sigma**2)


def moving_barrier(variance: np.ndarray, growth: np.ndarray) -> np.ndarray:
    """Return Sheth and Tormen's barrier B = b [1 + 0.34 (S / b²)^0.81] at variances S, with b = √a δ_c / D."""
    base = np.sqrt(SHETH_TORMEN[0]) * COLLAPSE_DENSITY / growth
    return base * (1 + BARRIER_AMPLITUDE * (variance / base**2) ** BARRIER_SLOPE)


def log_conditional_integral(
    cosmology: Cosmology,
    mass: np.ndarray,
    log_weight: np.ndarray,
    radii: np.ndarray,
    growth: np.ndarray,
    overdensity: Tensor,
) -> Tensor:
    """Return ln Σ_M w(M) dF / d ln M, (Z, R, P), in regions of given radii and overdensities (Sheth & Tormen 2002).

    With S = σ²(M), S_R the region's variance, ΔS = S − S_R, and T the barrier's Taylor series about S, taken at S_R,

        dF = (T − δ/D) exp(−(B − δ/D)² / 2ΔS) dS / √(2π ΔS³).

    Args:
        mass: (R, M) halo masses, each below the mass of its region.
        log_weight: (Z, R, M) ln w, with the weights of the quadrature in ln M.
        radii: (R,) in Mpc.
        growth: (Z,) growth factors D.
        overdensity: (Z, R, P) values of δ.
    """
    halo_radius = cosmology.radius_of(mass)
    variance = cosmology.sigma(halo_radius) ** 2
    spare = variance - cosmology.sigma(radii)[:, None] ** 2
    series = sum(binom(BARRIER_SLOPE, order) * (-spare / variance) ** order for order in range(BARRIER_ORDER + 1))
    base, barrier = (moving_barrier(each, growth[:, None, None]) for each in (np.zeros(1), variance))
    log_weight = log_weight + np.log(cosmology.variance_slope(halo_radius) / np.sqrt(2 * np.pi * spare**3))

    def for_each_density(values: np.ndarray) -> Tensor:
        return overdensity.new_tensor(values).unsqueeze(-2)

    linear = (overdensity / overdensity.new_tensor(growth)[:, None, None])[..., None]
    exponent = (for_each_density(barrier) - linear).square_()
    torch.addcmul(for_each_density(log_weight), exponent, for_each_density(-0.5 / spare), out=exponent)
    largest = exponent.amax(-1, keepdim=True)  # the integral spans far more decades than float32 does
    terms = exp_in_place(exponent.sub_(largest).clamp_(min=-30))
    terms *= for_each_density(base + (barrier - base) * series) - linear
    return terms.sum(-1).clamp_(min=1e-30).log_() + largest[..., 0]


def conditional_fraction(density: Tensor, width: Tensor) -> Tensor:
    """The collapsed fraction erfc((δ_c − δ) / w) of regions with overdensity δ; w = D √(2 (σ²_min − σ²_R))."""
    # Past 8, erfc is under 10⁻²⁸; nearer underflow it is many times slower to compute.
    return ((COLLAPSE_DENSITY - density) / width).clamp_(0, 8).erfc_()
