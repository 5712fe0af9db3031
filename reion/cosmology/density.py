"""The evolved density: fine cells moved by second-order Lagrangian theory onto the coarse grid."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from reion.cosmology.fields import slabs
from reion.cosmology.grids import REFINEMENT

INITIAL_REDSHIFT = 300.0
# Masses are added as integers, so that a GPU's order of additions cannot change the sum.
MASS_UNITS_PER_CELL = 2**19


class InitialConditions(NamedTuple):
    """Linear fields extrapolated to z = 0, for B boxes of n coarse cells per side."""

    density: Tensor  # (B, 3n, 3n, 3n)
    first_order: Tensor  # (3, B, n, n, n), in coarse cells
    second_order: Tensor  # the same


def evolved_density(initial: InitialConditions, growth: Tensor, initial_growth: float) -> Tensor:
    """The overdensity δ, (B, A, n, n, n), at A growth factors D for each box, (B, A).

    A fine cell of mass 1 + δ D_i moves with its nearest coarse cell by
    (D − D_i) ψ₁ + 3/7 (D² − D_i²) ψ₂, and is shared out by cloud-in-cell.
    """
    boxes = len(initial.density)
    masses = _fine_masses(initial.density, initial_growth)
    fields = []
    for factor in growth.T.reshape(-1, boxes, 1, 1, 1):
        shift = (factor - initial_growth) * initial.first_order
        shift.addcmul_(3 / 7 * (factor**2 - initial_growth**2), initial.second_order)
        fields.append(_deposit(masses, shift))
    density = torch.stack(fields, 1)
    return density.div_(MASS_UNITS_PER_CELL).sub_(1)


def _fine_masses(density: Tensor, initial_growth: float) -> Tensor:
    """Return the masses (3, 3, 3, B n³) of the 27 fine cells centred on each coarse cell."""
    boxes, n = len(density), density.shape[1] // REFINEMENT
    centred = density.roll((1, 1, 1), (1, 2, 3)).view(boxes, n, 3, n, 3, n, 3)
    masses = centred.permute(2, 4, 6, 0, 1, 3, 5).reshape(3, 3, 3, -1)
    return masses.mul_(initial_growth * MASS_UNITS_PER_CELL / 27).add_(MASS_UNITS_PER_CELL / 27)


def _deposit(masses: Tensor, shift: Tensor) -> Tensor:
    """Cloud-in-cell for all 27 fine cells of a coarse cell at once, exactly.

    They share one shift, so along each axis their three clouds cover the same three coarse cells, and
    the 27 × 8 weights factor into one 3 × 3 matrix for each axis.
    """
    _, boxes, n, _, _ = shift.shape
    device, padded = shift.device, n + 2
    nearest = shift.round()
    offset = (shift - nearest).flatten(1)
    cell = torch.arange(n, device=device, dtype=shift.dtype)
    corner = torch.arange(boxes, device=device, dtype=torch.int32).view(-1, 1, 1, 1)
    for moved, start in zip(nearest, (cell[:, None, None], cell[:, None], cell)):
        laps = (moved.add_(start) + 0.5).div_(n).floor_()  # torch's remainder is many times slower
        corner = moved.sub_(laps, alpha=n).int().add_(corner, alpha=padded)
    corner = corner.flatten()

    grid = torch.zeros(boxes * padded**3, dtype=torch.int32, device=device)
    targets = [grid[(i * padded + j) * padded + k :] for i, j, k in itertools.product(range(3), repeat=3)]
    fine_offsets = shift.new_tensor([-1, 0, 1]).view(3, 1) / REFINEMENT
    for part in slabs(len(corner), 8, device):
        shares = masses[..., part]
        for axis in range(3):
            position = offset[axis, part] + fine_offsets
            shares = _share_out(shares.unbind(axis), position, axis)
        for target, share in zip(targets, shares.round_().int().view(27, -1)):
            target.index_add_(0, corner[part], share)

    cubes = grid.view(boxes, padded, padded, padded)
    for axis in (1, 2, 3):
        cubes.select(axis, n).add_(cubes.select(axis, 0))
        cubes.select(axis, 1).add_(cubes.select(axis, n + 1))
    return cubes[:, 1:-1, 1:-1, 1:-1].float()


def _share_out(masses: tuple[Tensor, ...], position: Tensor, axis: int) -> Tensor:
    """Three masses at `position` (3, M), within a cell of 0, as masses at −1, 0 and 1 along `axis`."""
    shares = masses[0].new_empty(3, 3, 3, position.shape[1])
    below, middle, above = shares.unbind(axis)
    torch.add(masses[0], masses[1], out=middle).add_(masses[2])
    for side, weight in ((below, (-position).clamp_(min=0)), (above, position.clamp(min=0))):
        torch.mul(masses[0], weight[0], out=side).addcmul_(masses[1], weight[1]).addcmul_(masses[2], weight[2])
        middle.sub_(side)
    return shares
