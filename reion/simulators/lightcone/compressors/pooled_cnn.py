"""Compressor kind `pooled_cnn`: a small 3D CNN that knows that no place on the sky is special.

Its feature maps are averaged over the sky and kept along the line of sight. Fixed statistics of each
slice join them, and a 1D network reads the history that they tell together.
"""

import itertools
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from hpc.normalisation import TeamBatchNorm
from hpc.training import Recipe
from reion.inference.compressors.base import Regressor, Trained, Width
from reion.inference.prior import Prior
from reion.simulators.lightcone.compressors.layers import FoldedConv3d, PaddedConv3d, normalised, turned_sky

SLICE_GROUPS = 8  # along the line of sight, as the dense layers see it
FLOOR_MK = 0.01  # keeps blank slices finite


class PooledCnn(Trained):
    """The settings: the `filters` of each 3D convolution, and the `width` of the layers that follow them."""

    filters: list[Width] = Field([8, 16], min_length=1, max_length=5)
    width: Width = 48
    training: Recipe = Recipe(learning_rate=0.005, weight_decay=0.02, epochs=30, schedule="cosine")

    description: ClassVar[str] = "a sky-averaged 3D convolutional network"

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        self.require_cube(shape, least=4)
        return _Network(self, prior)


class _Network(Regressor):
    def __init__(self, settings: PooledCnn, prior: Prior) -> None:
        super().__init__(prior, list(2 / prior.width))
        filters, width = settings.filters, settings.width
        layers = normalised(FoldedConv3d(filters[0], 4), filters[0])
        for inputs, outputs in itertools.pairwise(filters):
            layers += normalised(PaddedConv3d(inputs, outputs, 3, stride=2), outputs)
        self.convolutions = nn.Sequential(*layers)
        self.per_slice = nn.Sequential(TeamBatchNorm(6), nn.Conv1d(6, width, 1), nn.ReLU())
        self.history = nn.Sequential(
            *normalised(nn.Conv1d(filters[-1] + width, width, 3, padding=1), width),
            nn.AdaptiveAvgPool1d(SLICE_GROUPS),
            nn.Flatten(),
            nn.Linear(SLICE_GROUPS * width, 2 * width),
            nn.SiLU(),
            nn.Linear(2 * width, width),
            nn.SiLU(),
            nn.Linear(width, len(prior)),
        )

    def features(self, x: Tensor) -> Tensor:
        learned = self.convolutions(turned_sky(x) if self.training else x).mean((2, 3))
        with torch.autocast(x.device.type, enabled=False):
            fixed = self.per_slice(_slice_statistics(x))
        return torch.cat([learned, nn.functional.adaptive_avg_pool1d(fixed, learned.shape[-1])], 1)

    def head(self, features: Tensor) -> Tensor:
        return self.history(features)


def _slice_statistics(x: Tensor) -> Tensor:
    """Return (B, 6, slices): the logarithms of each slice's depth, height, rms, mean |x| and roughness; its skew."""
    rms = x.square().mean((1, 2)).sqrt()
    roughness = (x - x.roll(1, 1)).abs_().mean((1, 2)) + (x - x.roll(1, 2)).abs_().mean((1, 2))
    sizes = torch.stack([x.amin((1, 2)).abs(), x.amax((1, 2)).abs(), rms, x.abs().mean((1, 2)), roughness], 1)
    skew = x.pow(3).mean((1, 2)) / (rms + FLOOR_MK) ** 3
    return torch.cat([(sizes + FLOOR_MK).log(), skew.asinh()[:, None]], 1)
