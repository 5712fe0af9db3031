"""Power spectra and scattering covariances of a lightcone: statistics that still work under a telescope's noise.

Each box is smoothed with Gaussians whose widths double, giving fields g_j, and f_j = g_j − g_(j+1) are its wavelet
bands. The correlations of f_i with |f_j|, and of |f_i| with |f_j| (Mallat, Zhang & Rochette 2020), say whether the fine
structure lies in the bright regions, as it does where bubbles have erased it. They are 0 for a Gaussian field.
"""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor

from reion.cosmology.fields import frequencies
from reion.simulators.lightcone.power import PowerSpectra

POWER_BANDS = 8  # along each of k⊥ and k∥
MAX_SCALES, FINEST_SCALE = 5, 0.9  # in cells
SLICES_PER_GROUP = 25
POWER_FLOOR = 1e-4  # of a box's mean band power; a band that the telescope removes would hold only rounding errors
MOMENTS = ("mean modulus", "asymmetry", "skewness", "kurtosis")


class Scattering:
    """Measures lightcones (B, n, n, slices), giving (B, statistics, groups of slices). None is negative.

    Attributes:
        names: of the statistics. The first are the box's band powers, which all its groups share.
    """

    def __init__(self, cells: int) -> None:
        self.cells, self.spectra = cells, PowerSpectra(cells, POWER_BANDS, cylindrical=True)
        self.scales = FINEST_SCALE * 2.0 ** np.arange(min(MAX_SCALES, cells.bit_length() - 2))
        self.groups_per_box = max(1, round(cells / SLICES_PER_GROUP))
        # Noise fills the finer half of the sky's modes, so the fields are made without it, on a quarter of the cells.
        reach = max(1, (cells - 1) // 4)
        across = frequencies(min(cells, 2 * reach + 2)).astype(int)
        k_across = np.hypot(across[:, None, None], across[:, None])
        k = 2 * np.pi / cells * np.hypot(k_across, np.arange(cells // 2 + 1))
        windows = np.exp(-0.5 * np.multiply.outer(self.scales, k) ** 2) * ((k_across > 0) & (k_across <= reach))
        self.kept = torch.tensor(across % cells)
        # Far tails would be subnormal numbers, which are slow.
        self.windows = torch.tensor(np.where(windows > 1e-6, windows, 0)[..., None].repeat(2, -1), dtype=torch.float32)

    @functools.cached_property
    def names(self) -> list[str]:
        scales = [f"{scale:.1f} cells" for scale in self.scales]
        return [
            *(
                f"the power at k⊥ = {across:.1f}, k∥ = {along:.1f} fundamentals"
                for across, along in self.spectra.places
            ),
            *(f"the rms at {scale}" for scale in scales),
            *(f"the correlation of {a} with the modulus at {b}" for a, b in itertools.product(scales, scales)),
            *(f"the correlation of the moduli at {a} and {b}" for a, b in itertools.combinations(scales, 2)),
            *(f"the {moment} after smoothing by {scale}" for moment in MOMENTS for scale in scales),
        ]

    def __call__(self, x: Tensor) -> Tensor:
        modes = self.spectra.modes_of(x)
        power = self.spectra.of_modes(modes)
        power = power + POWER_FLOOR * power.mean(-1, keepdim=True)
        # The fields are smooth, so every second slice says nearly all.
        groups = self._smoothed(modes)[..., ::2].tensor_split(self.groups_per_box, -1)
        of_fields = torch.stack([_statistics(group.flatten(-3)) for group in groups], 2)
        shared = power[:, :, None].expand(-1, -1, self.groups_per_box, -1)
        return torch.cat([shared, of_fields], -1).flatten(1, 2).transpose(1, 2)

    def _smoothed(self, modes: Tensor) -> Tensor:
        """Return the fields g_j (B, boxes, scales, m, m, n) on a coarser sky, from the modes of each box."""
        kept, windows = self.kept.to(modes.device), self.windows.to(modes.real)
        coarse = torch.view_as_real(modes.index_select(2, kept).index_select(3, kept))[:, :, None] * windows
        return torch.fft.irfftn(torch.view_as_complex(coarse), (len(kept), len(kept), self.cells), norm="forward")


def _statistics(smoothed: Tensor) -> Tensor:
    """Reduce fields (..., scales, cells) to (..., statistics). Those that have a sign are given as exponentials."""
    count, cells = smoothed.shape[-2:]
    bands = torch.cat([smoothed[..., :-1, :] - smoothed[..., 1:, :], smoothed[..., -1:, :]], -2)
    moduli = bands.abs()
    both = torch.cat([bands, moduli - moduli.mean(-1, keepdim=True)], -2)
    covariance = both @ both.mT / cells
    rms = (covariance.diagonal(0, -2, -1) + 1e-12).sqrt()
    correlation = covariance / (rms[..., None] * rms[..., None, :])
    first, second = count + torch.triu_indices(count, count, 1, device=smoothed.device)

    standard = smoothed * (smoothed.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
    modulus, square = standard.abs(), standard.square()
    mean_modulus, asymmetry, skewness, kurtosis = (
        values.mean(-1) for values in (modulus, standard * modulus, standard * square, square.square())
    )
    parts = [
        rms[..., :count],
        correlation[..., :count, count:].flatten(-2).exp(),
        correlation[..., first, second].exp(),
        mean_modulus,
        asymmetry.exp(),
        skewness.asinh().exp(),
        kurtosis,
    ]
    return torch.cat(parts, -1)
