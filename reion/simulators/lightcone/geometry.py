"""Where and when a lightcone's slices lie."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from reion.cosmology.background import Cosmology
from reion.cosmology.grids import SPHERE_PER_CUBE

LINE_HZ = 1.420405752e9
MARGIN_MPC = 15.0  # gas from beyond the ends is displaced into the lightcone


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """Independent periodic boxes in a row, nearest first.

    Each box has `snapshots` redshifts, evenly spaced in distance from its near face to its far face.
    A slice is the linear blend of the two snapshots on either side of it.
    """

    box_mpc: float
    cells: int
    boxes: int
    snapshots: int
    z_min: float
    r_max_mpc: float
    cosmology: Cosmology

    @property
    def cell_mpc(self) -> float:
        return self.box_mpc / self.cells

    @property
    def smallest_radius(self) -> float:
        """That of a sphere with a cell's volume, in Mpc; 21cmFAST takes a cell to be at least 1 Mpc across."""
        return SPHERE_PER_CUBE * max(self.cell_mpc, 1.0)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.cells, self.cells, self.boxes * self.cells

    def redshifts(self, depth: np.ndarray) -> np.ndarray:
        """Return redshifts (boxes, len(depth)) at depths from 0, a box's near face, to 1, its far face."""
        distance = (np.arange(self.boxes)[:, None] + depth) * self.box_mpc
        return self.cosmology.redshift_beyond(self.z_min, distance)

    @functools.cached_property
    def snapshot_redshifts(self) -> np.ndarray:
        return self.redshifts(np.linspace(0, 1, self.snapshots))

    @functools.cached_property
    def slice_redshifts(self) -> np.ndarray:
        return self.redshifts(np.arange(self.cells) / self.cells).ravel()

    @functools.cached_property
    def blend(self) -> tuple[np.ndarray, np.ndarray]:
        """The two snapshots of each slice of a box, and their weights; both (cells, 2)."""
        nearer, remainder = np.divmod(np.arange(self.cells) * (self.snapshots - 1), self.cells)
        farther_weight = remainder / self.cells
        return np.stack([nearer, nearer + 1], 1), np.stack([1 - farther_weight, farther_weight], 1)

    @functools.cached_property
    def radii(self) -> np.ndarray:
        """The excursion set's radii in Mpc. The first stands for the unfiltered cell."""
        smallest, largest = self.smallest_radius, min(self.r_max_mpc, SPHERE_PER_CUBE * self.box_mpc)
        return smallest * 1.1 ** np.arange(int(np.log(largest / smallest) / np.log(1.1) + 1))


def margin_slices(geometry: Geometry) -> int:
    """Return the number of slices that an evolving box simulates beyond each end of the lightcone."""
    return math.ceil(MARGIN_MPC / geometry.cell_mpc)


def node_redshifts(
    geometry: Geometry, step: float, highest: float = 0.0, lowest: float = math.inf, shift: float = 0.0
) -> np.ndarray:
    """Return falling redshifts, a factor `step` apart in 1 + z, that span the lightcone and its margins.

    They also reach `highest` and `lowest`, which only adds nodes at the ends. `shift` lowers them all by that fraction
    of a step.
    """
    ends = geometry.slice_redshifts[[0, -1]]
    beyond = 2 * (MARGIN_MPC + geometry.cell_mpc) / geometry.cosmology.distance_per_z(ends)
    nearest, farthest = (1 + ends + [-1, 1] * beyond) * [0.998, 1.002]  # 21cmFAST's distances allow for radiation
    nearest /= step**shift
    above = math.ceil(math.log(max(farthest, 1 + highest) / nearest, step))
    below = math.ceil(math.log(nearest / min(nearest, 1 + lowest), step))
    return nearest * step ** np.arange(above, -below - 1, -1.0) - 1
