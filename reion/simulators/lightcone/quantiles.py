"""Statistics of a lightcone's slices that hold up under a wrong gain and under noise, in emission and in absorption.

Each is in mK, is never negative, and is proportional to the brightness scale: thresholds are parts of a slice's own
range, and shares of cells are multiplied by that range. So a gain is one common factor, and all of them go smoothly to
zero as a slice becomes blank. None changes when the sky is shifted, turned or reflected.

Ionized gas lies at the bottom of the range in emission, at the top in absorption, and inside it where there is both.
The distribution is therefore described from both ends, and the gradient, which vanishes in a bubble, finds it anywhere.
"""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reion.cosmology.fields import slabs
from reion.simulators.lightcone.profile import band_sums, sorted_values

TAIL_SHARES = (0.0005, 0.0014, 0.0037, 0.009, 0.023, 0.05, 0.1, 0.18, 0.3, 0.43)  # edges of the bins of rank
HEIGHTS = (0.06, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 0.94)  # edges of the histogram, in parts of the range
END = 0.25  # the part of the range, at either end, in which ionized gas may lie
LEVELS = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)  # quantiles of the cells outside an end
BANDS = 8
MAX_SLICE_GROUPS = 30
RANGE, STEP = "the range of the brightness", "the step between values"
ACROSS, ALONG = "the gradient across the sky", "the gradient along the line of sight"
ONLY_FOR_THE_CHECK = [ALONG, STEP]


def statistic_names(cells: int) -> list[str]:
    """Name the statistics of a slice of so many cells, each as the subject of a sentence."""
    ranks, heights = _rank_edges(cells)[1:-1], itertools.pairwise((0, *HEIGHTS, 1))
    names = [f"the spread of the brightness around its {rank / cells:.2%} quantile" for rank in ranks]
    names += ["the lowest brightness", "the highest brightness", RANGE]
    names += [f"the share of cells at {low:.0%} to {high:.0%} of the range" for low, high in heights]
    for end in ("lowest", "highest"):
        names += [f"the spread of the {end} cells", f"the gap beside the {end} cells"]
        names += [f"the spread beyond the {level:.0%} quantile of all but the {end} cells" for level in LEVELS]
        names += [f"the brightness of the {end} cells"]
    for field in ("the brightness's", "the lowest cells'", "the gradient's"):
        names += [f"{field} power in band {band + 1} of {BANDS}" for band in range(BANDS)]
    return [*names, ACROSS, *ONLY_FOR_THE_CHECK]


def quantile_profile(x: Tensor) -> Tensor:
    """Measure lightcones (B, n, n, slices), giving the means (B, statistics, groups) over groups of slices."""
    # A matrix is transposed three times as fast as a cube is permuted.
    sky = torch.stack([cube.flatten(0, 1).T.contiguous() for cube in x]).unflatten(2, x.shape[1:3])
    pieces = slabs(sky.shape[1], sky[:, 0].numel(), x.device)
    each = torch.cat([_of_slices(sky[:, piece]) for piece in pieces], 1)
    along = _gradient_along(sky, pieces)[..., None]
    each = torch.cat([each[..., :-1], along, each[..., -1:]], -1)
    return functional.adaptive_avg_pool1d(each.transpose(1, 2), min(MAX_SLICE_GROUPS, x.shape[-1]))


def _of_slices(sky: Tensor) -> Tensor:
    """Measure slices (B, slices, n, n), giving (B, slices, statistics) without the gradient between them."""
    ordered = sorted_values(sky.flatten(2))
    cells = ordered.shape[-1]
    bins = ordered @ _rank_means(cells).to(ordered)
    low, high = bins[..., :1], bins[..., -1:]
    span = (high - low).clamp(min=0)
    below = torch.searchsorted(ordered.detach(), (low + span * sky.new_tensor(HEIGHTS)).detach())
    histogram = functional.pad(functional.pad(below, (1, 0)), (0, 1), value=cells).diff() * span / cells

    at_bottom, at_top = below[..., HEIGHTS.index(END), None], cells - below[..., HEIGHTS.index(1 - END), None]
    upward = ordered.gather(-1, _ranks_from_an_end(at_bottom, cells))
    downward = ordered.gather(-1, cells - 1 - _ranks_from_an_end(at_top, cells))

    lowest_cells = sky.clamp(max=(low + END * span)[..., None])
    gradient = (sky - sky.roll(1, 2)).abs_().add_((sky - sky.roll(1, 3)).abs_())
    statistics = [
        *(bins.diff(), low.abs(), high.abs(), span, histogram),
        *(torch.cat([low, upward, high], -1).diff(), upward[..., :1].abs()),
        *(-torch.cat([high, downward, low], -1).diff(), downward[..., :1].abs()),
        *map(_band_amplitudes, (sky, lowest_cells, gradient)),
        gradient.mean((2, 3))[..., None] / 2,
        _step_between_values(ordered.detach(), upward.detach()),
    ]
    return torch.cat(statistics, -1).clamp(min=0)


def _ranks_from_an_end(count: Tensor, cells: int) -> Tensor:
    """The rank of the median of the `count` cells at one end, and then those of the other cells' quantiles."""
    others = count + torch.tensor(LEVELS, device=count.device) * (cells - 1 - count)
    return torch.cat([count // 2, others.long()], -1).clamp(0, cells - 1)


def _band_amplitudes(field: Tensor) -> Tensor:
    """The rms of a field (B, slices, n, n) in each ring of the sky's modes."""
    squares = torch.view_as_real(torch.fft.rfft2(field)).square().flatten(2)
    return (squares @ _paired_band_sums(*field.shape[2:]).to(field) + 1e-6).sqrt() / field[0, 0].numel()


def _gradient_along(sky: Tensor, pieces: list[slice]) -> Tensor:
    """Each slice's mean absolute difference from the more similar of its neighbours, so that a seam does not show."""
    near, far = sky[:, :-1], sky[:, 1:]
    differences = torch.cat([(far[:, piece] - near[:, piece]).abs_().mean((2, 3)) for piece in pieces], 1)
    padded = functional.pad(differences, (1, 1), value=torch.inf)
    return torch.minimum(padded[:, :-1], padded[:, 1:])


def _step_between_values(ordered: Tensor, values: Tensor) -> Tensor:
    """The least distance from any of some values to the next in their slice: the step, if they were rounded."""
    following = torch.searchsorted(ordered, values, right=True).clamp(max=ordered.shape[-1] - 1)
    steps = ordered.gather(-1, following) - values
    return steps.where(steps > 0, torch.inf).amin(-1, keepdim=True).nan_to_num(posinf=0.0)


def _rank_edges(cells: int) -> np.ndarray:
    tail = np.unique(np.round(cells * np.array([0, *TAIL_SHARES])).astype(int))
    return np.unique([*tail, *(cells - tail)])


@functools.lru_cache(4)
def _rank_means(cells: int) -> Tensor:
    """Return the matrix (cells, bins) that averages sorted values in bins of rank, which are narrow in the tails."""
    edges = _rank_edges(cells)
    members = np.digitize(np.arange(cells), edges[1:])[:, None] == np.arange(len(edges) - 1)
    with torch.inference_mode(False):  # a later gradient may need it
        return torch.tensor(members / np.diff(edges), dtype=torch.float32)


@functools.lru_cache(4)
def _paired_band_sums(rows: int, columns: int) -> Tensor:
    """Return `band_sums` for the real and the imaginary part of each mode in turn."""
    with torch.inference_mode(False):
        return band_sums(rows, columns, BANDS).repeat_interleave(2, 0)
