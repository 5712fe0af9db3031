"""Power spectra of a lightcone (B, n, n, slices), one for each cube of n slices.

P(k) = V ⟨|δT_k|²⟩ in mK² Mpc³. Modes with k⊥ = 0 are left out, as an interferometer lacks them.
"""

import numpy as np
import torch
from torch import Tensor

from reion.cosmology.fields import frequencies


def band_edges(cells: int, bands: int, dimensions: int) -> np.ndarray:
    """Return logarithmic edges in units of the fundamental mode, from it to the corner of a grid."""
    return np.geomspace(0.99, 1.01 * dimensions**0.5 * (cells // 2), bands + 1)


def copies(cells: int) -> np.ndarray:
    """Count the modes that each entry along the last axis of a real transform stands for."""
    return np.where(2 * np.arange(cells // 2 + 1) % cells == 0, 1, 2)


class PowerSpectra:
    """Averages power in `bands` bands of |k| or, if cylindrical, in as many of k⊥ and of k∥. Empty ones are dropped.

    Attributes:
        modes, k: (bands,) the number of modes in each band, and their mean |k| in 1/Mpc.
        places: (bands, 2) their mean k⊥ and k∥, in units of the fundamental mode.
    """

    def __init__(self, cells: int, bands: int, cylindrical: bool = False, box_mpc: float = 1.0) -> None:
        self.cells, self.volume = cells, box_mpc**3
        across, along = np.hypot(*np.ix_(*[frequencies(cells)] * 2))[..., None], np.arange(cells // 2 + 1)
        k = np.hypot(across, along)
        if cylindrical:
            rings, layers = band_edges(cells, bands, 2), band_edges(cells, bands, 1)
            band = np.digitize(across, rings[1:]) * bands + np.digitize(along, layers[1:])
        else:
            band = np.digitize(k, band_edges(cells, bands, 3)[1:])
        weights = copies(cells) * (across > 0)
        counts = np.bincount(band.ravel(), weights.ravel())
        filled = np.flatnonzero(counts)
        self.modes = counts[filled]

        def mean_in_bands(values: np.ndarray) -> np.ndarray:
            return np.bincount(band.ravel(), (weights * values).ravel())[filled] / self.modes

        self.k = 2 * np.pi / box_mpc * mean_in_bands(k)
        self.places = np.stack([mean_in_bands(across), mean_in_bands(along)], 1)
        # Lines of sight whose modes fall in the same bands are added up first, which is far quicker.
        lines, line_of = np.unique(np.where(weights > 0, band, -1).reshape(cells**2, -1), axis=0, return_inverse=True)
        shares = (lines[..., None] == filled) * copies(cells)[:, None] / self.modes
        self.alike = torch.tensor(np.arange(len(lines))[:, None] == line_of.ravel(), dtype=torch.float32)
        self.shares = torch.tensor(shares, dtype=torch.float32).flatten(0, 1)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the spectra (B, cubes, bands) of lightcones (B, n, n, slices)."""
        return self.of_modes(self.modes_of(x))

    def modes_of(self, x: Tensor) -> Tensor:
        """Return the real transform (B, cubes, n, n, n / 2 + 1) of each cube."""
        cubes = x.unfold(-1, self.cells, self.cells).movedim(-2, 1)
        return torch.fft.rfftn(cubes, dim=(2, 3, 4), norm="forward")

    def of_modes(self, modes: Tensor) -> Tensor:
        power = squared_size(torch.view_as_real(modes)).flatten(2, 3)
        return self.volume * (self.alike.to(power) @ power).flatten(2) @ self.shares.to(power)


def squared_size(modes: Tensor) -> Tensor:
    """Return |z|² of (..., 2) pairs; torch's own abs takes a slow square root."""
    return modes[..., 0].square().addcmul(modes[..., 1], modes[..., 1])
