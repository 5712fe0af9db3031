"""The `torch` engine: 21cmFAST's model on a CPU or a GPU.

Everything up to the smoothed densities is free of T_vir and ζ, so it is done once for all the parameter
sets of a realisation. Across one box the density changes by a few per cent, so it is computed at a few
anchor redshifts, and snapshots are polynomials through those, taken only on the slices that use them.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import BarycentricInterpolator
from torch import Tensor

from hpc.devices import batch_that_fits, require_memory
from hpc.streams import Key
from reion.cosmology.density import INITIAL_REDSHIFT, evolved_density
from reion.cosmology.fields import slabs
from reion.cosmology.filters import SharpKFilters
from reion.cosmology.haloes import conditional_fraction
from reion.simulators.lightcone.engines.initial import LagrangianTheory
from reion.simulators.lightcone.engines.ionization import ExcursionSet, Histograms
from reion.simulators.lightcone.geometry import Geometry

GROWTH_BETWEEN_ANCHORS = 0.025  # in ln D
MAX_HISTOGRAM_BINS = 512
CELLS_AT_ONCE = {"cpu": 2**15, "cuda": 2**22}
# For each coarse cell: the tables that all boxes share, and a box's own peak without the scratch of one slab.
TABLE_BYTES_PER_CELL, BOX_BYTES_PER_CELL = 162, 620


def require_gpu_memory(cells: int, device: torch.device) -> None:
    """Refuse a box whose initial conditions cannot fit on this device, if it is a GPU."""
    if device.type == "cuda":
        needed = (TABLE_BYTES_PER_CELL + BOX_BYTES_PER_CELL) * cells**3
        require_memory(needed, f"a box of simulator.cells = {cells}", device)


class Realisation(NamedTuple):
    """The fields of B boxes that do not depend on the parameters."""

    density: Tensor  # (R, B, n, 2, n²): δ_R of each slice in its two snapshots; R = 0 is unsmoothed
    histograms: Histograms
    redshifts: np.ndarray  # (B, S)


class TorchEngine:
    """Simulates the boxes of lightcones with one geometry, on one device."""

    max_parameter_sets = 1024

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, device
        cosmology, n = geometry.cosmology, geometry.cells
        require_gpu_memory(n, device)
        self.theory = LagrangianTheory(geometry, device)
        self.filters = SharpKFilters(n, geometry.box_mpc, geometry.radii[1:], device)
        self.excursion_set = ExcursionSet(cosmology, geometry.radii)
        self.boxes_at_once = batch_that_fits(CELLS_AT_ONCE[device.type] // n**3, BOX_BYTES_PER_CELL * n**3, device)
        self.next_key: Key | None = None  # the realisation that is likely to follow, whose noise is drawn ahead
        self.bins = int(np.clip(n**3 // 32, 128, MAX_HISTOGRAM_BINS))

        growth = cosmology.growth(geometry.snapshot_redshifts)
        steps = int(np.ceil(np.log(growth[:, 0] / growth[:, -1]).max() / GROWTH_BETWEEN_ANCHORS))
        anchors = np.linspace(0, 1, min(geometry.snapshots, steps + 1))
        self.anchor_growth = self._tensor(cosmology.growth(geometry.redshifts(anchors)))
        basis = BarycentricInterpolator(anchors, np.eye(len(anchors)), wi=_barycentric_weights(anchors))
        self.anchor_weights = self._tensor(basis(np.linspace(0, 1, geometry.snapshots)))  # (S, A)

        snapshots, weights = geometry.blend
        self.snapshots = torch.tensor(snapshots, device=device)
        self.weights = self._tensor(weights)
        self.brightness = self._tensor(cosmology.neutral_brightness(geometry.snapshot_redshifts))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def boxes(self, tvir_and_zeta: np.ndarray, key: Key) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
        """Simulate the realisation of `key` for each parameter set (T_vir in K, ζ), a few boxes at a time.

        Yields:
            The index of the parameter set, which boxes these are, their brightness in mK and their neutral fraction.
            Both fields are (slices, n, n).
        """
        geometry = self.geometry
        for start in range(0, geometry.boxes, self.boxes_at_once):
            boxes = slice(start, min(start + self.boxes_at_once, geometry.boxes))
            realisation = self._realise(boxes, key)
            neutral_brightness = self.brightness[boxes][:, self.snapshots] * self.weights
            neutral_brightness = (1 + realisation.density[0]).mul_(neutral_brightness[..., None])
            for index, (tvir, zeta) in enumerate(tvir_and_zeta):
                neutral = self._neutral_fraction(realisation, tvir, zeta)
                yield (
                    index,
                    boxes,
                    self._blend(neutral, neutral_brightness),
                    self._blend(neutral, self.weights[..., None]),
                )
            del realisation

    def _blend(self, neutral: Tensor, weights: Tensor) -> Tensor:
        (near, far), (near_weight, far_weight) = neutral.unbind(-2), weights.unbind(-2)
        return (near * near_weight).addcmul_(far, far_weight).view(-1, *self.geometry.shape[:2])

    def _batch_keys(self, key: Key, start: int) -> list[Key]:
        return [(*key, box) for box in range(start, min(start + self.boxes_at_once, self.geometry.boxes))]

    def _realise(self, boxes: slice, key: Key) -> Realisation:
        geometry, n = self.geometry, self.geometry.cells
        keys, noise = self._batch_keys(key, boxes.start), self.theory.field.noise
        following = self._batch_keys(key, boxes.stop) or (self._batch_keys(self.next_key, 0) if self.next_key else [])
        noise.draw_ahead(keys + following)
        initial = self.theory(keys)
        initial_growth = float(geometry.cosmology.growth(INITIAL_REDSHIFT))
        anchors = evolved_density(initial, self.anchor_growth[boxes], initial_growth)
        del initial

        slice_weights = self.anchor_weights[self.snapshots]  # (n, 2, A)
        density = anchors.new_empty(len(geometry.radii), len(anchors), n, 2, n * n)
        centres, fractions = [], []
        for target, smoothed in zip(density, itertools.chain([anchors], self.filters(anchors))):
            torch.matmul(slice_weights, smoothed.clamp(min=-1).flatten(3).transpose(1, 2), out=target)
            middles, counts = _histograms(smoothed.flatten(2), self.bins)
            centres.append(middles.clamp_(min=-1))
            fractions.append(self.anchor_weights @ (counts / n**3))
        histograms = Histograms(torch.stack(centres, 2), torch.stack(fractions, 2))
        return Realisation(density, histograms, geometry.snapshot_redshifts[boxes])

    def _neutral_fraction(self, realisation: Realisation, tvir: float, zeta: float) -> Tensor:
        """Return x_HI (B, n, 2, n²) of each slice in its two snapshots."""
        barrier = self.excursion_set.barrier(tvir, zeta, realisation.redshifts, realisation.histograms)
        thresholds, width, amplitude = (values[:, self.snapshots] for values in barrier)
        density = realisation.density
        excess, scratch = torch.full_like(density[0], -1), torch.empty_like(density[0])
        for smoothed, threshold in zip(density[1:], thresholds.unbind(-1)[1:]):
            torch.maximum(excess, torch.sub(smoothed, threshold[..., None], out=scratch), out=excess)
        partly = conditional_fraction(density[0], width[..., None]).mul_(-amplitude[..., None])
        return partly.add_(1).clamp_(min=0).mul_(excess.le_(0))


def _barycentric_weights(nodes: np.ndarray) -> np.ndarray:
    """Compute the weights for scipy's interpolator, which would itself multiply them out in a random order."""
    return 1 / (nodes[:, None] - nodes + np.eye(len(nodes))).prod(1)


def _histograms(fields: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Return the bin centres (B, 1, bins) and the counts (B, A, bins) of fields (B, A, cells)."""
    boxes, anchors, cells = fields.shape
    low, high = fields.amin((1, 2), keepdim=True), fields.amax((1, 2), keepdim=True)
    step = (high - low + 1e-6) / (bins - 1)
    first_bin = bins * torch.arange(boxes * anchors, device=fields.device).view(boxes, anchors, 1)
    counts = first_bin.new_zeros(boxes * anchors * bins)
    for part in slabs(cells, boxes * anchors, fields.device):
        index = (fields[..., part] - low).div_(step).add_(first_bin + 0.5).int()
        counts += torch.bincount(index.flatten(), minlength=len(counts))
    return low + step * torch.arange(bins, device=fields.device), counts.view(boxes, anchors, bins)
