"""The excursion set of an evolving box.

A cell is ionized if, smoothed at any radius R,

    n(δ_R) > (1 − x_e,R) (1 + N_rec,R / (1 + δ_R)).

Here n is the number of photons for each baryon, rescaled at each radius to the global mean; x_e is the fraction that
X-rays have ionized; and N_rec counts the recombinations so far. Otherwise x_HI = 1 − n − x_e at the cell's own scale.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from reion.cosmology.haloes import exp_in_place
from reion.simulators.lightcone.engines.ionization import MIN_IONIZED_FRACTION, MIN_MEAN_PHOTONS
from reion.simulators.lightcone.evolving.inputs import Astrophysics
from reion.simulators.lightcone.evolving.lookup import look_up, look_up_each
from reion.simulators.lightcone.evolving.realisation import (
    CELL_LEVELS,
    MIN_DENSITY,
    SMOOTHED_LEVELS,
    TABLE_POINTS,
    Box,
    Realisation,
    Snapshot,
    at_levels,
)
from reion.simulators.lightcone.evolving.recombinations import Recombinations
from reion.simulators.lightcone.evolving.sources import Sources

LOG_PHOTON_RANGE = -40.0, 40.0
MIN_UNIONIZED = 1e-3  # 21cmFAST's limit on 1 − x_e
ELECTRON_TOLERANCE = 2e-3  # the rms of x_e,R, relative to 1 − x_e, by which two radii may differ and count as one

# This gradient of a ReLU is torch's only kernel that compares and masks in a single pass.
_zero_where_at_most = torch.ops.aten.threshold_backward.grad_input


class Ionization:
    """Finds the neutral fraction at one node after another, for one parameter set.

    Args:
        source_redshifts: for each node, the redshift whose haloes do the ionizing. It is the node's own, except under
            photon conservation, where the overdensity grows to match.
        recombinations: their rates, if they are to be counted.
    """

    def __init__(
        self,
        realisation: Realisation,
        sources: Sources,
        parameters: Astrophysics,
        source_redshifts: np.ndarray,
        recombinations: Recombinations | None = None,
    ) -> None:
        self.box = box = realisation.box
        self.parameters, self.recombinations = parameters, recombinations
        self.recombined = torch.zeros(box.cells**3, device=box.device) if recombinations else None
        self.radii = box.radii[: max(1, np.searchsorted(box.radii, parameters.r_max_mpc, "right"))]
        self.sizes = box.tensor(self.radii)[:, None]
        z, growth = box.timeline.redshifts[: len(source_redshifts)], box.cosmology.growth(source_redshifts)
        self.extra_growth = growth / box.timeline.growth[: len(z)]
        self.mean_photons = sources.mean_photons(growth, z)
        # Tables start at the first node with enough photons, and have at least the last.
        self.first_node = int(np.argmax(np.r_[self.mean_photons[:-1] >= MIN_IONIZED_FRACTION, True]))
        nodes, radii = slice(self.first_node, len(z)), slice(len(self.radii))

        overdensity = realisation.table_points[nodes, radii] * box.tensor(self.extra_growth[nodes, None, None])
        tables = sources.log_photons(growth[nodes], z[nodes], self.radii, overdensity.clamp_(min=MIN_DENSITY - 1))
        box_means = (
            exp_in_place(tables.clamp_(*LOG_PHOTON_RANGE).clone()).mul_(realisation.table_weights[nodes, radii]).sum(-1)
        )
        self.holds_sources = (box_means[:, 0] > MIN_MEAN_PHOTONS).tolist()
        rescaling = box.tensor(self.mean_photons[nodes, None]) / box_means.clamp_(min=MIN_MEAN_PHOTONS)
        self.log_photons = tables.add_(rescaling.log_()[..., None])  # (nodes, radii, TABLE_POINTS)
        self.most_photons = self.log_photons.amax(-1).exp_().cpu().numpy()

    def is_dark(self, node: int) -> bool:
        """Say whether there are too few photons yet to ionize anything."""
        return self.mean_photons[node] < MIN_IONIZED_FRACTION

    def neutral_fraction(self, snapshot: Snapshot, electrons: Tensor | None = None) -> Tensor:
        """Return x_HI (n³,) at the next node that is not dark, given x_e (n³,) if there are X-rays."""
        row = snapshot.node - self.first_node
        if electrons is None and self.recombined is None and (thresholds := self._thresholds[row]) is not None:
            return self._by_thresholds(snapshot, thresholds)

        photons = look_up(self._cell_photons(snapshot), snapshot.level)
        unionized = torch.ones_like(photons) if electrons is None else (1 - electrons).clamp_(min=MIN_UNIONIZED)
        reach = self._reach(snapshot, photons * self.radii[0], unionized)
        neutral = unionized.sub_(photons).clamp_(min=0).mul_(torch.le(reach, 0, out=photons))
        if self.recombinations and self.recombined is not None:
            self.recombinations.add(self.recombined, snapshot, reach, self.parameters.t_star)
        return neutral

    def _cell_photons(self, snapshot: Snapshot) -> Tensor:
        """Return n at each level of the unsmoothed density."""
        row = snapshot.node - self.first_node
        photons = at_levels(self.log_photons[row, 0], CELL_LEVELS)
        if self.holds_sources[row]:  # this mean is exact, where that of the table came from the anchors
            photons *= self.mean_photons[snapshot.node] / (photons @ snapshot.level_fractions)
        return photons

    @functools.cached_property
    def _thresholds(self) -> list[np.ndarray | None]:
        """For each node, the last level of δ_R with n > 1 at each radius; None where n falls below 1 again."""
        passes = self.log_photons > 0
        count = passes.sum(-1, keepdim=True)
        is_simple = ~(passes[:, 1:, :-1] & ~passes[:, 1:, 1:]).flatten(1).any(1)
        first = (TABLE_POINTS - count).clamp_(1, TABLE_POINTS - 1)
        before, after = self.log_photons.gather(-1, first - 1), self.log_photons.gather(-1, first)
        levels = (1 - (first - after / (after - before)) / (TABLE_POINTS - 1)) * SMOOTHED_LEVELS - 0.5
        levels = levels.masked_fill_(count == 0, -1).masked_fill_(count == TABLE_POINTS, SMOOTHED_LEVELS)
        thresholds = levels[..., 0].floor_().short().cpu().numpy()
        return [each if simple else None for each, simple in zip(thresholds, is_simple.tolist())]

    def _by_thresholds(self, snapshot: Snapshot, thresholds: np.ndarray) -> Tensor:
        """Without X-rays and recombinations, a radius is mostly one comparison of δ_R."""
        if (thresholds[1:] == SMOOTHED_LEVELS).any():
            return torch.zeros(self.box.cells**3, device=self.box.device)
        neutral = look_up((1 - self._cell_photons(snapshot)).clamp_(min=0), snapshot.level)
        is_neutral = torch.ones_like(neutral, dtype=torch.int16)
        for group, own in self._groups_with(thresholds >= 0):
            levels, threshold = snapshot.smoothed_level(group, torch.int16), int(thresholds[own.start])
            if len(group) > 1:
                margins = levels[: own.stop - own.start] - levels.new_tensor(thresholds[own, None])
                levels, threshold = margins.amin(0, keepdim=True), 0
            _zero_where_at_most(is_neutral, levels[0], threshold, grad_input=is_neutral)
        return neutral.mul_(is_neutral.float())

    def _groups_with(self, may_ionize: np.ndarray) -> list[tuple[range, slice]]:
        """Return each of the box's groups of radii in which one `may_ionize` (radii,), and its part up to the last."""
        groups = []
        for group in self.box.radius_groups:
            if wanted := [radius for radius in group if radius < len(may_ionize) and may_ionize[radius]]:
                groups.append((group, slice(group.start, wanted[-1] + 1)))
        return groups

    def _reach(self, snapshot: Snapshot, own_reach: Tensor, unionized: Tensor) -> Tensor:
        """Return R n of the largest sphere that ionizes each cell, and 0 where none does."""
        box, row = self.box, snapshot.node - self.first_node
        smoothed_unionized = _SmoothedOnDemand(box, unionized)
        may_ionize = self.most_photons[row] > smoothed_unionized.least
        groups, recombined = self._groups_with(may_ionize), None
        if groups:
            wanted = slice(groups[-1][1].stop)
            tables = at_levels(self.log_photons[row, wanted], SMOOTHED_LEVELS).mul_(self.sizes[wanted])
            if self.recombined is not None:
                recombined = box.filters.coefficients(self.recombined.view(box.cube))

        def spheres(group: range, own: slice) -> tuple[Tensor, Tensor]:
            """R n of the largest sphere of these radii that ionizes each cell, and 1 where there is one."""
            radii, sizes = range(own.start, own.stop), self.sizes[own]
            reach = look_up_each(tables[own], snapshot.smoothed_level(group)[: len(radii)])
            barrier = smoothed_unionized.at(radii)
            if recombined is None:
                return _largest(reach, torch.gt(reach, barrier * sizes, out=torch.empty_like(reach)), sizes)
            recombinations = box.filters.fields(box.kept(recombined, radii).mul_(sizes[..., None, None])).flatten(1)
            density = self._grown(snapshot.smoothed_density(group)[: len(radii)], snapshot.node)
            torch.addcdiv(sizes, recombinations.clamp_(min=0), density, out=recombinations)
            return _largest(reach, recombinations.mul_(barrier).lt_(reach), sizes)

        if len(groups) > 1 and may_ionize[1:].all():  # after reionization, the largest radii settle it all
            reach, ionizes = spheres(*groups[-1])
            if ionizes.min() > 0:
                return reach
        barrier = unionized * float(self.radii[0])
        if self.recombined is not None:
            barrier.addcdiv_(self.recombined * barrier, self._grown(snapshot.density, snapshot.node))
        largest = barrier.lt_(own_reach).mul_(own_reach)
        for group, own in groups:
            largest.lerp_(*spheres(group, own))
        return largest

    def _grown(self, density: Tensor, node: int) -> Tensor:
        """Return 1 + δ at the time of the node's sources."""
        growth = self.extra_growth[node]
        return density if growth == 1 else (density * growth).add_(1 - growth).clamp_(min=MIN_DENSITY)


def _largest(reach: Tensor, ionizes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce both fields (radii, n³) to their values (n³,) at the largest of the `sizes` at which `ionizes` is 1."""
    if len(sizes) == 1:
        return reach[0], ionizes[0]
    size, place = ionizes.mul_(sizes).max(0, keepdim=True)
    return reach.gather(0, place)[0], size[0].gt_(0)


class _SmoothedOnDemand:
    """1 − x_e at one radius after another. X-rays travel far, so most radii can keep the field of the previous one."""

    def __init__(self, box: Box, field: Tensor) -> None:
        self.box, self.field = box, field
        mean = field.mean()
        self.held, self.held_variance = mean[None], 0.0
        self.least, mean_value, variance = torch.stack([field.min(), mean, (field - mean).square_().mean()]).tolist()
        self.tolerated_variance = (ELECTRON_TOLERANCE * mean_value) ** 2
        self.is_uniform = variance <= self.tolerated_variance

    @functools.cached_property
    def _coefficients(self) -> Tensor:
        return self.box.filters.coefficients(self.field.view(self.box.cube))

    @functools.cached_property
    def _variances(self) -> np.ndarray:
        squares = self._coefficients.square()
        squares[0, 0, :1].zero_()
        sums = [self.box.kept(squares, group).sum((1, 2, 3)) for group in self.box.radius_groups]
        return np.r_[np.inf, torch.cat(sums).cpu().numpy() / squares.numel()]

    def at(self, radii: range) -> Tensor:
        """Return the field at these radii, in a shape that broadcasts to (radii, n³)."""
        if self.is_uniform or np.abs(self._variances[radii] - self.held_variance).max() <= self.tolerated_variance:
            return self.held
        fields = self.box.smoothed(self._coefficients, radii).clamp_(MIN_UNIONIZED, 1)
        self.held, self.held_variance = fields[-1], self._variances[radii[-1]]
        return fields
