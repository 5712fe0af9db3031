"""The redshift nodes through which a box evolves, and the lightcone's slices between them."""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from reion.cosmology.background import redshift_at_distance
from reion.cosmology.grids import linear_weights
from reion.simulators.lightcone.evolving.inputs import Processes
from reion.simulators.lightcone.geometry import Geometry, margin_slices, node_redshifts

HISTORY_END = 5.5  # histories reach this redshift wherever the lightcone ends, since τ_e needs all of reionization


def history_redshifts(geometry: Geometry, processes: Processes, shift: float = 0.0) -> np.ndarray:
    """Return the nodes of the torch engine: from before the first light to the end of reionization."""
    return node_redshifts(geometry, processes.step, processes.z_first_light, HISTORY_END, shift)


class SliceWeights(NamedTuple):
    """The consecutive slices to which one node contributes, and its weight in each."""

    slices: slice
    weights: np.ndarray


class Timeline:
    """Nodes at falling `redshifts`, and slices that blend the two nearest linearly in comoving distance.

    Slices are counted from the near end of the margin, and slice s is plane s mod n of the box.
    """

    def __init__(self, geometry: Geometry, redshifts: np.ndarray) -> None:
        cosmology = geometry.cosmology
        self.redshifts, self.growth = redshifts, cosmology.growth(redshifts)
        self.redshift_at = redshift_at_distance(cosmology.h, cosmology.omega_m, True)
        distance_at = CubicSpline(self.redshift_at(self.redshift_at.x), self.redshift_at.x)
        self.distances = distance_at(redshifts)
        self.margin = margin_slices(geometry)
        depth = np.arange(-self.margin, geometry.shape[-1] + self.margin) * geometry.cell_mpc
        self.slice_distances = distance_at(geometry.z_min) + depth
        self.blend = linear_weights(-self.slice_distances, -self.distances)  # (slices, nodes)

    def slices_of(self, node: int) -> SliceWeights:
        used = np.flatnonzero(self.blend[:, node])
        slices = slice(used[0], used[-1] + 1) if len(used) else slice(0, 0)
        return SliceWeights(slices, self.blend[slices, node])
