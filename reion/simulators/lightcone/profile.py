"""How a lightcone's slices look, as statistics that no shift, turn or reflection of the sky changes.

Without noise, the ionized cells of a slice all lie at its minimum. Heights above that floor are then true
brightnesses, although the slice's mean is gone, and the highest of them mark the density at which gas starts to
ionize itself.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reion.cosmology.fields import frequencies, slabs
from reion.simulators.lightcone.power import band_edges, copies, squared_size

LEVELS = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.997, 1.0)  # quantiles of the neutral cells
IONIZED_BELOW_MK = 0.1
BANDS = 6
MAX_SLICE_GROUPS = 110

STATISTIC_NAMES = (
    *(f"the {level:.1%} quantile of the neutral cells' brightness" for level in LEVELS),
    "the peak brightness",
    "the mean brightness above the minimum",
    "the size of the minimum",
    "the share of cells at the minimum",
    "the share of cells above the minimum",
    "the share of slices with ionized cells",
    "the peak brightness in slices with ionized cells",
    "the mean brightness in slices with ionized cells",
    *(
        f"{field} power in band {band + 1} of {BANDS}"
        for field in ("the brightness's", "the bubbles'", "the neutral gas's")
        for band in range(BANDS)
    ),
    "the highest brightness",
)
# Shares of cells and the outlines of bubbles have no unit, and all other statistics are in mK.
IS_BRIGHTNESS = np.array([not name.startswith(("the share", "the bubbles'")) for name in STATISTIC_NAMES])


def slice_profile(x: Tensor) -> Tensor:
    """Measure 37 statistics, none negative, for each group of neighbouring slices.

    Lightcones are (B, n, n, slices), and the result is (B, statistics, groups).
    """
    sky = x.movedim(-1, 1).contiguous()
    pieces = slabs(sky.shape[1], sky[:, 0].numel(), x.device)
    each = torch.cat([_slice_statistics(sky[:, piece]) for piece in pieces], 1).transpose(1, 2)
    groups = min(MAX_SLICE_GROUPS, x.shape[-1])
    highest = functional.adaptive_max_pool1d(each[:, len(LEVELS) - 1, None], groups)
    return torch.cat([functional.adaptive_avg_pool1d(each, groups), highest], 1)


def profile_statistics(profile: Tensor) -> Tensor:
    """Average a profile over the near and the far half, giving (B, 2 × statistics) for the data check.

    Square roots even out the scatter of bright and of nearly blank lightcones.
    """
    return torch.cat([half.mean(-1) for half in profile.tensor_split(2, -1)], 1).sqrt()


def _slice_statistics(sky: Tensor) -> Tensor:
    """Measure slices (B, slices, n, n), giving (B, slices, statistics)."""
    ordered = sorted_values(sky.flatten(2))
    cells, floor = ordered.shape[-1], ordered[..., :1]
    limit = floor + IONIZED_BELOW_MK
    ionized = torch.searchsorted(ordered.detach(), limit.detach())
    ranks = (ionized + sky.new_tensor(LEVELS) * (cells - 1 - ionized)).round().long().clamp(max=cells - 1)
    heights = ordered.gather(-1, ranks) - floor
    peak = ordered[..., -max(2, cells // 100) :].mean(-1, keepdim=True) - floor
    fraction = ionized / cells
    # Where one cell alone is lowest, the floor is probably not zero brightness.
    has_floor = (ionized > 1).to(sky)

    bubbles = (limit[..., None] - sky).clamp(min=0) / IONIZED_BELOW_MK
    brightness, outline = (torch.view_as_real(torch.fft.rfft2(field, norm="forward")) for field in (sky, bubbles))
    filled = brightness.addcmul(outline, heights[..., LEVELS.index(0.5), None, None, None])
    shares = band_sums(*sky.shape[2:]).to(sky)
    spectra = [(squared_size(modes).flatten(2) @ shares + 1e-12).sqrt() for modes in (brightness, outline, filled)]

    depth = ordered.mean(-1, keepdim=True) - floor
    where_ionized = has_floor, has_floor * peak, has_floor * depth
    statistics = heights, peak, depth, floor.abs(), fraction, 1 - fraction, *where_ionized
    return torch.cat([*statistics, *spectra], -1).clamp(min=0)


def sorted_values(values: Tensor) -> Tensor:
    """Sort along the last axis."""
    if values.is_cpu and not values.requires_grad:
        return torch.from_numpy(np.sort(values.numpy()))  # vectorised, and ten times as fast as torch's
    return values.sort().values


@functools.lru_cache(4)
def band_sums(rows: int, columns: int, bands: int = BANDS) -> Tensor:
    """Return the matrix (modes, bands) that adds up the modes of a real 2D transform in rings."""
    k = np.hypot(frequencies(rows)[:, None], np.arange(columns // 2 + 1))
    band = np.digitize(k, band_edges(max(rows, columns), bands, 2)) - 1
    with torch.inference_mode(False):  # a later gradient may need it
        return torch.tensor((band[..., None] == np.arange(bands)) * copies(columns)[:, None]).flatten(0, 1).float()
