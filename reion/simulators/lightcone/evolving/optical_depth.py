"""The optical depth of the CMB to Thomson scattering."""

import numpy as np

from reion.cosmology.background import Cosmology
from reion.cosmology.constants import HELIUM_FRACTION, LIGHT_SPEED, THOMSON_CROSS_SECTION

HELIUM_REIONIZATION = 3.0  # a redshift


def thomson_depth(cosmology: Cosmology, redshifts: np.ndarray, x_hi: np.ndarray) -> float:
    """Return τ_e = σ_T ∫ n_e c dt, from volume-weighted neutral fractions at falling redshifts.

    Helium is singly ionized with hydrogen, and doubly below z = 3. Below the last redshift all hydrogen is ionized.
    """

    def integral(low: float, high: float, ionized: float | None = None) -> float:
        z = np.linspace(low, high, 2000)
        electrons = 1 - np.interp(z, redshifts[::-1], x_hi[::-1]) if ionized is None else ionized
        return float(np.trapezoid(electrons * cosmology.nuclei_per_cm3(z) * cosmology.seconds_per_z(z), z))

    column = integral(0, HELIUM_REIONIZATION, HELIUM_FRACTION) + integral(0, redshifts[-1], 1)
    return THOMSON_CROSS_SECTION * LIGHT_SPEED * (column + integral(redshifts[-1], redshifts[0]))
