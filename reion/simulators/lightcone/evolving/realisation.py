"""The density of one random box at every redshift node, which all its parameter sets share.

Moving the matter is costly, and δ / D changes slowly. So that is done at a few anchor redshifts, and a cubic in the
growth factor D, through the four nearest, gives a node's densities and their distributions.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from hpc.streams import Key
from reion.cosmology.density import INITIAL_REDSHIFT, evolved_density
from reion.cosmology.fields import slabs
from reion.cosmology.filters import SharpKFilters
from reion.cosmology.haloes import exp_in_place
from reion.simulators.lightcone.engines.initial import LagrangianTheory
from reion.simulators.lightcone.evolving.timeline import Timeline
from reion.simulators.lightcone.geometry import Geometry

ANCHOR_SPACING = 0.023  # in √D
MIN_DENSITY = 1e-4  # of the mean
TABLE_POINTS = 400  # at which functions of the density are tabulated, as in 21cmFAST
# A density's range is divided into this many levels for look-ups.
CELL_LEVELS, SMOOTHED_LEVELS = 40 * (TABLE_POINTS - 1), 10 * (TABLE_POINTS - 1)
NEAREST_ANCHORS = 4
HISTOGRAM_BINS = 2048
# The cumulative probabilities that divide the cells into groups of nearly equal density; the tails get many groups.
GROUP_EDGES = ndtr(np.r_[-np.inf, np.linspace(-4, 5, 255), np.inf])
MIN_KEPT_FREQUENCIES = 0.4  # of the cells a side. A field with more is quicker to interpolate than to smooth.
RANGE_MARGIN = 0.02  # of a range, since its ends are interpolated


class Box:
    """What all realisations with one geometry and one timeline have in common. Radius 0 stands for the cell itself.

    Attributes:
        radius_groups: the numbers of the other radii, in runs that are smoothed together. A GPU takes many at once,
            since it needs longer to start an operation than to do it for one radius.
    """

    def __init__(self, geometry: Geometry, timeline: Timeline, device: torch.device) -> None:
        self.geometry, self.device = geometry, device
        self.cosmology, self.cells, self.radii = geometry.cosmology, geometry.cells, geometry.radii
        self.cube = (self.cells,) * 3
        self.theory = LagrangianTheory(geometry, device)
        self.filters = SharpKFilters(self.cells, geometry.box_mpc, self.radii[1:], device)
        numbers = range(1, len(self.radii))
        self.radius_groups = [numbers[part] for part in slabs(len(numbers), self.cells**3, device)]
        self.set_timeline(timeline)

    def set_timeline(self, timeline: Timeline) -> None:
        self.timeline = timeline
        first, last = np.sqrt(timeline.growth[[0, -1]])
        self.anchor_growth = (
            np.linspace(first, last, max(NEAREST_ANCHORS, round((last - first) / ANCHOR_SPACING) + 1)) ** 2
        )
        self.anchor_weights = np.array([_cubic_weights(each, self.anchor_growth) for each in timeline.growth])
        self.nearest_anchors = []  # for each node: which they are, and their weights
        for weights in self.anchor_weights:
            first, last = np.flatnonzero(weights)[[0, -1]]
            self.nearest_anchors.append((slice(first, last + 1), self.tensor(weights[first : last + 1])))

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def kept(self, coefficients: Tensor, radii: range) -> Tensor:
        """Return what smoothing at the radii with these numbers leaves of a field's coefficients (n, n, n)."""
        return self.filters.kept_by_each(coefficients, range(radii.start - 1, radii.stop - 1))

    def smoothed(self, coefficients: Tensor, radii: range) -> Tensor:
        """Return a field smoothed at the radii with these numbers (radii, n³), from its coefficients (n, n, n)."""
        return self.filters.fields(self.kept(coefficients, radii)).flatten(1)


class Realisation:
    """One random box. Unless it `is_shared` by several parameter sets, a snapshot keeps only one group of radii.

    Attributes:
        anchors: (radii, A, n, n, n) the overdensity at the anchor redshifts, for the smallest few radii.
        coefficients: (A, n, n, n) from which the filters give it at any radius.
        lowest, highest: (nodes, radii) the range of the smoothed overdensity δ_R.
        table_points: (nodes, radii, TABLE_POINTS) evenly spaced values of δ_R over that range.
        table_weights: the same shape; the fraction of the box that each point stands for.
    """

    def __init__(self, box: Box, key: Key, is_shared: bool = True) -> None:
        self.box, self.is_shared = box, is_shared
        initial_growth = float(box.cosmology.growth(INITIAL_REDSHIFT))
        evolved = evolved_density(box.theory([key]), box.tensor(box.anchor_growth)[None], initial_growth)[0]
        self.coefficients = torch.stack([box.filters.coefficients(field) for field in evolved])
        self.anchors = [evolved]
        for radius, mask in enumerate(box.filters.masks):
            if len(mask) > MIN_KEPT_FREQUENCIES * box.cells:
                self.anchors.append(torch.stack([box.filters.smoothed(each, radius) for each in self.coefficients]))
        at_anchors = [
            np.stack([_sorted_groups(fields.flatten(1)) for fields in self._samples(part)], 1)
            for part in slabs(len(evolved), box.cells**3, box.device)
        ]
        at_nodes = np.tensordot(box.anchor_weights, np.concatenate(at_anchors), 1)
        margin = RANGE_MARGIN * (at_nodes[..., -1] - at_nodes[..., 0]) + 1e-3
        self.lowest = np.maximum(at_nodes[..., 0] - margin, MIN_DENSITY - 1)
        self.highest = at_nodes[..., -1] + margin
        width = (self.highest - self.lowest)[..., None]
        self.table_points = box.tensor(self.lowest[..., None] + width * np.linspace(0, 1, TABLE_POINTS))
        self.table_weights = box.tensor(_shared_out((at_nodes[..., 1:-1] - self.lowest[..., None]) / width))
        self._snapshots: dict[int, Snapshot] = {}

    def _samples(self, anchors: slice) -> Iterator[Tensor]:
        """Yield these anchors' overdensity at each radius. A smooth field is sampled at fewer cells."""
        filters, cells = self.box.filters, self.box.cells
        yield from (fields[anchors] for fields in self.anchors)
        for radius, mask in list(enumerate(filters.masks))[len(self.anchors) - 1 :]:
            strides = [stride for stride in (2, 3, 4) if cells % stride == 0 and 2.5 * len(mask) * stride <= cells]
            yield filters.smoothed(self.coefficients[anchors], radius, max(strides, default=1))

    def snapshot(self, node: int) -> Snapshot:
        if node not in self._snapshots:
            self._snapshots[node] = Snapshot(self, node)
        return self._snapshots[node]

    def snapshots(self, count: int) -> Iterator[Snapshot]:
        """Yield the first `count` nodes in turn, and free each once it is done with."""
        for node in range(count):
            yield self.snapshot(node)
            del self._snapshots[node]
        self._snapshots.clear()


class Snapshot:
    """The fields (n³,) of one node. Each is computed when a parameter set first asks for it."""

    def __init__(self, realisation: Realisation, node: int) -> None:
        self.realisation, self.node, self.box = realisation, node, realisation.box
        self.redshift = float(self.box.timeline.redshifts[node])
        self._densities: dict[range, Tensor] = {}
        self._levels: dict[tuple[range, torch.dtype], Tensor] = {}

    @functools.cached_property
    def _coefficients(self) -> Tensor:
        return self._interpolated(self.realisation.coefficients).view(self.box.cube)

    def _interpolated(self, at_anchors: Tensor) -> Tensor:
        nearest, weights = self.box.nearest_anchors[self.node]
        return weights @ at_anchors[nearest].flatten(1)

    @functools.cached_property
    def density(self) -> Tensor:
        """1 + δ."""
        return self._interpolated(self.realisation.anchors[0]).add_(1).clamp_(min=MIN_DENSITY)

    @functools.cached_property
    def level(self) -> Tensor:
        """The density as one of the CELL_LEVELS parts of its range; 0 is the densest."""
        return self._as_levels(self.density[None], range(1), CELL_LEVELS)[0].int()

    def smoothed_density(self, radii: range) -> Tensor:
        """Return 1 + δ_R (radii, n³) for one of the box's `radius_groups`."""
        if radii not in self._densities:
            if not self.realisation.is_shared:
                self._densities, self._levels = {}, {}
            if len(radii) == 1 and radii[0] < len(self.realisation.anchors):
                overdensity = self._interpolated(self.realisation.anchors[radii[0]])[None]
            else:
                overdensity = self.box.smoothed(self._coefficients, radii)
            self._densities[radii] = overdensity.add_(1).clamp_(min=MIN_DENSITY)
        return self._densities[radii]

    def smoothed_level(self, radii: range, dtype: torch.dtype = torch.int32) -> Tensor:
        """Return that density as one of the SMOOTHED_LEVELS parts of its range at each radius."""
        if (radii, dtype) not in self._levels:
            level = self._as_levels(self.smoothed_density(radii), radii, SMOOTHED_LEVELS)
            self._levels[radii, dtype] = level.to(dtype)
        return self._levels[radii, dtype]

    def _as_levels(self, density: Tensor, radii: range, levels: int) -> Tensor:
        lowest, highest = (end[self.node, radii] for end in (self.realisation.lowest, self.realisation.highest))
        scale = levels / (highest - lowest)
        top = (1 + highest) * scale
        if len(radii) == 1:  # a CPU is three times as fast with plain numbers
            return torch.rsub(density, top.item(), alpha=scale.item()).clamp_(0, levels - 1)
        tops, scales = self.box.tensor(np.stack([top, scale])[..., None])
        return torch.addcmul(tops, density, scales, value=-1).clamp_(0, levels - 1)

    @functools.cached_property
    def level_fractions(self) -> Tensor:
        """The fraction of the cells that is at each level, unsmoothed."""
        return torch.bincount(self.level, minlength=CELL_LEVELS).float().mul_(self.box.cells**-3)

    @functools.cached_property
    def compression(self) -> Tensor:
        """(1 + δ)^⅓, the factor in 1 + z at which the mean density was that of each cell."""
        return self.density.log2().div_(3).exp2_()


def at_levels(log_tables: Tensor, levels: int) -> Tensor:
    """Return functions (..., levels) of the density's level, from their logarithms (..., TABLE_POINTS)."""
    parts = levels // (TABLE_POINTS - 1)
    centres = torch.linspace(0.5 / parts, 1 - 0.5 / parts, parts, device=log_tables.device)
    falling = log_tables.flip(-1)
    return exp_in_place(torch.addcmul(falling[..., :-1, None], falling.diff()[..., None], centres)).flatten(-2)


def _cubic_weights(growth: float, anchors: np.ndarray) -> np.ndarray:
    """Return the weights of the anchors that give δ at one growth factor, from Lagrange's cubic in δ / D."""
    first = np.clip(np.searchsorted(anchors, growth) - NEAREST_ANCHORS // 2, 0, len(anchors) - NEAREST_ANCHORS)
    weights, nearest = np.zeros(len(anchors)), range(first, first + NEAREST_ANCHORS)
    for own in nearest:
        factors = [(growth - anchors[other]) / (anchors[own] - anchors[other]) for other in nearest if other != own]
        weights[own] = math.prod(factors) * growth / anchors[own]
    return weights


def _sorted_groups(fields: Tensor) -> np.ndarray:
    """Return for each field (F, cells) its minimum, its means in the groups of GROUP_EDGES, and its maximum."""
    low, high = fields.amin(1, keepdim=True), fields.amax(1, keepdim=True)
    step = (high - low + 1e-6) / (HISTOGRAM_BINS - 1)
    first_bins = torch.arange(len(fields), device=fields.device)[:, None] * HISTOGRAM_BINS + 0.5
    bins = (fields - (low - first_bins * step)).mul_(1 / step).int()
    counts = torch.bincount(bins.flatten(), minlength=len(fields) * HISTOGRAM_BINS).view(len(fields), -1).cpu().numpy()
    groups = []
    for fractions, (lowest, highest, width) in zip(counts / fields.shape[1], torch.cat([low, high, step], 1).tolist()):
        values = lowest + width * np.arange(HISTOGRAM_BINS)
        integral = np.interp(GROUP_EDGES, np.r_[0, fractions.cumsum()], np.r_[0, (fractions * values).cumsum()])
        groups.append(np.r_[lowest, np.diff(integral) / np.diff(GROUP_EDGES), highest])
    return np.array(groups)


def _shared_out(positions: np.ndarray) -> np.ndarray:
    """Share each group's cells, at positions (..., groups) from 0 to 1, between the two nearest table points."""
    scaled = positions.clip(0, 1 - 1e-9) * (TABLE_POINTS - 1)
    lower = scaled.astype(int)
    upper_share = scaled - lower
    tables = math.prod(positions.shape[:-1])
    places = (lower.reshape(tables, -1) + TABLE_POINTS * np.arange(tables)[:, None]).ravel()
    weights = sum(
        np.bincount(places + offset, (np.diff(GROUP_EDGES) * share).ravel(), tables * TABLE_POINTS)
        for offset, share in ((0, 1 - upper_share), (1, upper_share))
    )
    return np.reshape(weights, (*positions.shape[:-1], TABLE_POINTS))
