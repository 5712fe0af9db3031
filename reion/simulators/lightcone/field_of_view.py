"""What limits a telescope's field: its primary beam, and the taper with which the field's edges are faded out."""

import numpy as np
from scipy import constants, signal

from reion.simulators.lightcone.geometry import LINE_HZ, Geometry

BEAM_WIDTH = 1.06  # the FWHM of the beam's power, in λ / D; as in 21cmSense
# Of the aperture, by the antenna theorem A = λ² / Ω for that beam.
BEAM_EFFICIENCY = 1 / (np.pi / (4 * np.log(2)) * BEAM_WIDTH**2 * np.pi / 4)


def beam_width_mpc(geometry: Geometry, dish_m: float) -> np.ndarray:
    """Return the primary beam's FWHM (slices,) at each slice."""
    z = geometry.slice_redshifts
    return BEAM_WIDTH * constants.c * (1 + z) / (LINE_HZ * dish_m) * geometry.cosmology.distance(z)


def primary_beam(geometry: Geometry, dish_m: float) -> np.ndarray:
    """Return a Gaussian beam (n, n, slices) that is 1 at the cell n // 2 of each side."""
    offsets = (np.arange(geometry.cells) - geometry.cells // 2)[:, None] * geometry.cell_mpc
    profile = np.exp(-4 * np.log(2) * (offsets / beam_width_mpc(geometry, dish_m)) ** 2).astype(np.float32)
    return profile[:, None] * profile


def edge_taper(cells: int, fraction: float) -> np.ndarray:
    """Return a Tukey window (n, n, 1), whose cosine edges take this fraction of each side.

    A simulation is periodic and the sky is not. Once the edges are faded out, nothing tells them apart.
    """
    window = signal.windows.tukey(cells, fraction, sym=False).astype(np.float32)
    return np.outer(window, window)[..., None]


def area_factor(geometry: Geometry, dish_m: float) -> float:
    """Return the area within the beam's half power, over that of the simulated field, at the middle slice."""
    return float(np.pi / 4 * (np.median(beam_width_mpc(geometry, dish_m)) / geometry.box_mpc) ** 2)
