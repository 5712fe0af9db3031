"""Peculiar velocities along the line of sight, and their two effects on a lightcone (slices, n²)."""

import numpy as np
import torch
from torch import Tensor, fft

from reion.cosmology.constants import LIGHT_SPEED, MPC
from reion.cosmology.fields import frequencies, slabs
from reion.simulators.lightcone.evolving.realisation import Realisation

PARTS = 4  # into which a cell is split before it moves
MAX_GRADIENT = 0.2  # of the Hubble flow, for optically thin gas


def displacement(realisation: Realisation) -> Tensor:
    """Return v / H in cells, away from the observer, from linear theory on the evolved density: i k Ḋ δ_k / (D k²)."""
    box, n = realisation.box, realisation.box.cells
    timeline, cosmology, k = box.timeline, box.cosmology, 2 * np.pi / n * frequencies(n)
    squares = k[:, None, None] ** 2 + k[:, None] ** 2 + k[: n // 2 + 1] ** 2
    along = np.where(2 * frequencies(n) == -n, 0, k)[:, None, None]
    kernel = 1j * box.tensor(along / np.maximum(squares, 1e-12))
    flows = torch.stack([fft.irfftn(fft.rfftn(anchor) * kernel, box.cube) for anchor in realisation.anchors[0]], 1)

    growth_rate = -cosmology.growth_slope(timeline.redshifts) / cosmology.seconds_per_z(timeline.redshifts)
    hubble = LIGHT_SPEED / MPC * timeline.redshift_at(timeline.slice_distances, 1)
    weights = box.tensor(timeline.blend @ (growth_rate[:, None] * box.anchor_weights) / hubble[:, None])
    cells = flows.new_empty(len(weights), n * n)
    for plane, at_anchors in enumerate(flows):
        cells[plane::n] = weights[plane::n] @ at_anchors.flatten(1)
    return cells


def apply_gradient(brightness: Tensor, depth: Tensor | None, displaced: Tensor) -> None:
    """Divide the 21-cm optical depth by |1 + (dv/dr) / H|, in place. Without its `depth`, the gas is optically thin."""
    for part in slabs(len(brightness) - 2, brightness.shape[1], brightness.device):
        gradient = (displaced[2:][part] - displaced[:-2][part]).div_(2)  # the end slices are only a margin
        if depth is None:
            brightness[1:-1][part] /= gradient.clamp_(-MAX_GRADIENT, MAX_GRADIENT).add_(1)
        else:
            tau = -depth[1:-1][part].clamp(min=1e-10)
            brightness[1:-1][part] *= (tau / gradient.add_(1).abs_()).expm1_().div_(tau.expm1_())


def distorted(lightcones: list[Tensor], displaced: Tensor) -> list[Tensor]:
    """Return lightcones in redshift space, where their brightness has moved with the gas.

    Each part of a cell moves by the displacement at its centre, and is shared between the cells that it then overlaps.
    The shares depend on no parameter, so all the lightcones use them.
    """
    slices, sky = displaced.shape
    padded = torch.cat([2 * displaced[:1] - displaced[1:2], displaced, 2 * displaced[-1:] - displaced[-2:-1]])
    reach = int(padded.abs().max()) + 2
    results = [displaced.new_zeros(slices + 2 * reach, sky) for _ in lightcones]
    for part in slabs(slices, 4 * sky, displaced.device):
        nearer, own, farther = padded[:-2][part], displaced[part], padded[2:][part]
        shares = own.new_zeros(2 * reach + 1, *own.shape)  # by the number of cells moved
        for near_edge in np.arange(PARTS) / PARTS:
            offset = near_edge + 0.5 / PARTS - 0.5
            position = own.lerp(farther if offset > 0 else nearer, abs(offset)).add_(near_edge + reach)
            cell = position.long()[None]
            spill = position.frac_().sub_(1 - 1 / PARTS).clamp_(min=0)[None]
            shares[1:].scatter_add_(0, cell, spill)
            shares.scatter_add_(0, cell, spill.neg_().add_(1 / PARTS))
        moves = np.flatnonzero(shares.flatten(1).amax(1).cpu().numpy())
        for lightcone, result in zip(lightcones, results):
            for move in moves:
                result[part.start + move :][: len(own)].addcmul_(shares[move], lightcone[part])
    return [result[reach:-reach] for result in results]
