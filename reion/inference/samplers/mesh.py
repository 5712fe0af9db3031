"""An adaptive mesh over the unit cube, for many log densities at once.

A block is 3 cells a side, with the log density known at each cell's centre. Its differences give each
cell a tangent plane, whose exponential can be integrated and sampled exactly. Where a log density is
concave, that plane lies above it, so a peak or a ridge that falls between the centres still shows up
as a large possible error. A block is refined by cutting it in three along its roughest axis, which
reuses all of its points.
"""

import itertools
from typing import NamedTuple

import numpy as np

from reion.inference.samplers.base import IMPOSSIBLE, LogDensity

# The total variation between a cell's density and its plane, per unit of second difference.
ERROR_PER_CURVATURE = 0.016
FINEST_CELL = 3e-7  # about the resolution of float32
CLIFF = 20.0  # how far below its block an impossible point is taken to lie
OFFSETS = np.array([-1.0, 0.0, 1.0])


class Blocks(NamedTuple):
    """N blocks of the mesh, of any of the observations."""

    owner: np.ndarray  # (N,): the observation
    centre: np.ndarray  # (N, d)
    step: np.ndarray  # (N, d): the cells' widths
    values: np.ndarray  # (N, 3ᵈ): the log density at the cells' centres
    log_mass: np.ndarray  # (N,), by the midpoint rule, which cannot overshoot
    log_error: np.ndarray  # (N,)
    roughest: np.ndarray  # (N,): the axis along which the error is largest

    def take(self, chosen: np.ndarray) -> Blocks:
        return Blocks(*(field[chosen] for field in self))


def log_sum(values: np.ndarray, owner: np.ndarray, count: int) -> np.ndarray:
    """Return log Σ exp of the values that belong to each of `count` observations."""
    peak = np.full(count, IMPOSSIBLE * 2)
    np.maximum.at(peak, owner, values)
    return peak + np.log(np.bincount(owner, np.exp(values - peak[owner]), count).clip(min=1))


def _log_sum_cells(values: np.ndarray) -> np.ndarray:
    """Return log Σ exp over the first axis. scipy's `logsumexp` is 5 times as slow on these arrays."""
    peak = values.max(0)
    return peak + np.log(np.exp(values - peak).sum(0))


def _log_mean_of_plane(slopes: np.ndarray) -> np.ndarray:
    """Return the log of the mean of exp(slope · t) over t in [−½, ½]ᵈ, for slopes (d, ...)."""
    steepness = np.abs(slopes) + 1e-12
    return steepness.sum(0) / 2 + np.log((-np.expm1(-steepness) / steepness).prod(0))


class Mesh:
    """The blocks that cover the cube for each observation, starting from a regular grid of them."""

    def __init__(self, density: LogDensity, blocks_per_side: int) -> None:
        self.density, d = density, density.dimensions
        self.cell_offsets = np.array(list(itertools.product(OFFSETS, repeat=d)))
        first, second = (
            np.array([[-1.5, 2, -0.5], [-0.5, 0, 0.5], [0.5, -2, 1.5]]),
            np.tile([1.0, -2, 1], (3, 1)),
        )

        def along_each_axis(stencil: np.ndarray) -> np.ndarray:
            return np.array([np.kron(np.kron(np.eye(3**a), stencil), np.eye(3 ** (d - a - 1))) for a in range(d)])

        self.slope_stencil, self.curvature_stencil = along_each_axis(first), along_each_axis(second)
        middles = (np.arange(blocks_per_side) + 0.5) / blocks_per_side
        centre = np.tile(list(itertools.product(middles, repeat=d)), (density.count, 1))
        owner = np.repeat(np.arange(density.count), blocks_per_side**d)
        step = np.full_like(centre, 1 / (3 * blocks_per_side))
        values = density(centre[:, None] + step[:, None] * self.cell_offsets, owner[:, None])
        self.blocks = self._assess(owner, centre, step, values)

    def _planes(self, values: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each cell's height (3ᵈ, N), and its slopes and second differences (d, 3ᵈ, N) per cell width."""
        possible = values.T > IMPOSSIBLE / 2
        lowest = np.where(possible, values.T, values.max(1)).min(0)
        heights = np.where(possible, values.T, lowest - CLIFF)
        # What is still rough at the finest scale is a jump, and a plane would overshoot it.
        smooth = (step.T > FINEST_CELL)[:, None]
        relative = heights - heights.max(0)
        return heights, self.slope_stencil @ relative * smooth, self.curvature_stencil @ relative * smooth

    def _assess(self, owner: np.ndarray, centre: np.ndarray, step: np.ndarray, values: np.ndarray) -> Blocks:
        """Estimate each block's mass and error, and find the axis along which to cut it."""
        heights, slopes, curvatures = self._planes(values, step)
        bending = np.abs(curvatures)
        middle = len(self.cell_offsets) // 2
        twist = np.abs(self.slope_stencil[:, None, None, middle] @ slopes[None])[:, :, 0]  # (d, d, N)
        twist = (twist * (1 - np.eye(len(slopes)))[..., None]).sum(0) * (step.T > FINEST_CELL)
        roughness = bending + twist[:, None] / 2
        # The planes are exact only for a quadratic, so an unresolved cell gets a margin.
        bound = heights + _log_mean_of_plane(slopes) + np.maximum(bending.sum(0) / 2 - 1, 0)
        errors = bound + np.log((ERROR_PER_CURVATURE * roughness.sum(0)).clip(1e-30, 1))
        roughest = (roughness * np.exp(errors - errors.max(0))).sum(1).argmax(0)
        log_volume = np.log(step).sum(1)
        log_mass, log_error = (_log_sum_cells(cells) + log_volume for cells in (heights, errors))
        return Blocks(owner, centre, step, values, log_mass, log_error, roughest)

    def refine(self, tolerance: np.ndarray, most_points: int) -> np.ndarray:
        """Refine until each observation's estimated total variation is within its `tolerance` (B,).

        Returns whether that was possible (B,) with at most `most_points` evaluations of each density.
        """
        count = self.density.count
        finished: list[Blocks] = []
        within = np.zeros(count, bool)
        blocks = self.blocks
        while len(blocks.owner):
            owner = blocks.owner
            sizes = np.bincount(owner, minlength=count)
            allowed = log_sum(blocks.log_mass, owner, count) + np.log(tolerance)
            within |= (sizes > 0) & (log_sum(blocks.log_error, owner, count) <= allowed)
            # Errors are uneven, so a few times the even share is enough to split on.
            worst = np.full(count, -np.inf)
            np.maximum.at(worst, owner, blocks.log_error)
            limit = np.minimum(allowed + np.log(3 / sizes.clip(min=1)), worst - 1)
            split = blocks.log_error >= limit[owner]
            points = (sizes + 2 * np.bincount(owner[split], minlength=count)) * len(self.cell_offsets)
            going = (~within & (points <= most_points))[owner]
            finished.append(blocks.take(~going))
            parts = blocks.take(going & ~split), self._thirds(blocks.take(going & split))
            blocks = Blocks(*map(np.concatenate, zip(*parts)))
        blocks = Blocks(*map(np.concatenate, zip(*finished)))
        self.blocks = blocks.take(np.argsort(blocks.owner, kind="stable"))
        return within

    def _thirds(self, parents: Blocks) -> Blocks:
        """Cut each block in three along its roughest axis."""
        cut = np.eye(self.density.dimensions, dtype=bool)[parents.roughest]
        centre = (parents.centre[:, None] + OFFSETS[:, None] * (parents.step * cut)[:, None]).reshape(-1, cut.shape[1])
        step = np.repeat(np.where(cut, parents.step / 3, parents.step), 3, 0)
        owner = np.repeat(parents.owner, 3)
        # A third's middle layer is one of its parent's three layers.
        layer = self.cell_offsets.T[parents.roughest]
        known = np.repeat(layer == 0, 3, 0)
        values = np.empty(known.shape)
        in_layer = layer[:, None] == OFFSETS[:, None]
        values[known] = np.broadcast_to(parents.values[:, None], in_layer.shape)[in_layer]
        block, cell = np.nonzero(~known)
        values[~known] = self.density(centre[block] + step[block] * self.cell_offsets[cell], owner[block])
        return self._assess(owner, centre, step, values)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return independent draws (B, count, d) from the planes, and their normalised log density (B, count)."""
        blocks, cells = self.blocks, len(self.cell_offsets)
        heights, slopes, curvatures = self._planes(blocks.values, blocks.step)
        heights = heights + curvatures.sum(0).clip(-4, 4) / 24  # the mean of a parabola over a cell
        log_volume = np.log(blocks.step).sum(1)
        log_mass = (heights + _log_mean_of_plane(slopes) + log_volume).T.ravel()
        log_norm = log_sum(log_mass, np.repeat(blocks.owner, cells), self.density.count)
        edges = cells * np.searchsorted(blocks.owner, np.arange(self.density.count + 1))
        chosen = []
        for start, stop, total in zip(edges, edges[1:], log_norm):
            cumulative = np.exp(log_mass[start:stop] - total).cumsum()
            chosen.append(start + np.searchsorted(cumulative, rng.random(count) * cumulative[-1]))
        block, cell = np.divmod(np.array(chosen), cells)

        slope = np.moveaxis(slopes[:, cell, block], 0, -1)
        steepness = np.abs(slope) + 1e-12
        below_top = np.log1p(rng.random(slope.shape) * np.expm1(-steepness)) / steepness
        within = np.where(slope < 0, -1, 1) * (0.5 + below_top)
        unit = blocks.centre[block] + blocks.step[block] * (self.cell_offsets[cell] + within)
        return unit.clip(0, 1), heights[cell, block] + (slope * within).sum(-1) - log_norm[:, None]
