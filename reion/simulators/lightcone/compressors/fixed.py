"""Networks that read fixed statistics (B, statistics, groups) of groups of neighbouring slices, none negative."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from hpc.errors import BadInput
from hpc.settings import Added
from hpc.training import Recipe
from reion.inference.compressors.base import Regressor, Trained, Width
from reion.inference.prior import Prior
from reion.inference.whitening import symmetric_whitener

FLOOR = 0.003  # of a statistic's mean; keeps the logarithms of blank slices finite
MAX_SLICE_GROUPS = 30
DEGREES_OF_FREEDOM = 4
FIRST_LOG_PRECISION = 2.0

Shrinkage = Annotated[float, Added(edition=2, before=1e-3), Field(gt=0, le=10)]
Jitter = Annotated[float, Added(edition=2, before=0.0), Field(ge=0, le=10)]


class OnStatistics(Trained):
    """The settings that all such networks share.

    Attributes:
        width: of their layers.
        shrinkage: is added to the statistics' correlation matrix before whitening, to damp its weakest directions.
        jitter: the rms of noise on the whitened statistics in training, which keeps them from being learned by heart.
    """

    width: Width = 96
    shrinkage: Shrinkage = 1e-3
    jitter: Jitter = 0.0
    training: Recipe = Recipe(
        learning_rate=0.003, weight_decay=0.15, epochs=50, patience=50, schedule="cosine", clip_norm=1.0
    )

    def require_boxes(self, shape: tuple[int, ...]) -> None:
        self.require_cube(shape, least=4)
        if shape[0] != shape[1] or shape[2] % shape[0]:
            raise BadInput(f'compressor.kind = "{self.kind}" needs whole cubes in a row, but x has shape {shape}')


class Whitening(nn.Module):
    """Decorrelates the statistics and their logarithms, whose small differences a network would be slow to find."""

    floor: Tensor
    mean: Tensor
    matrix: Tensor

    def __init__(self, statistics: int, floor_share: float, shrinkage: float) -> None:
        super().__init__()
        self.floor_share, self.shrinkage = floor_share, shrinkage
        self.register_buffer("floor", torch.ones(statistics, 1))
        self.register_buffer("mean", torch.zeros(2 * statistics))
        self.register_buffer("matrix", torch.eye(2 * statistics))

    def _with_logarithms(self, statistics: Tensor) -> Tensor:
        return torch.cat([statistics, (statistics + self.floor).log()], 1).transpose(1, 2)

    def adapt(self, statistics: Tensor) -> None:
        self.floor.copy_(self.floor_share * statistics.mean((0, 2))[:, None] + 1e-12)
        values = self._with_logarithms(statistics).flatten(0, 1).double()
        mean, spread = values.mean(0), values.std(0) + 1e-6 * values.abs().mean(0) + 1e-30
        standard = (values - mean) / spread
        correlation = (standard.T @ standard / len(standard)).cpu().numpy()
        matrix = symmetric_whitener(correlation + self.shrinkage * np.eye(len(correlation)))
        self.mean.copy_(mean)
        self.matrix.copy_(spread.new_tensor(matrix) / spread[:, None])

    def forward(self, statistics: Tensor) -> Tensor:
        """Map statistics (B, statistics, groups) to whitened values (B, groups, 2 × statistics)."""
        return (self._with_logarithms(statistics) - self.mean) @ self.matrix


class StatisticsNetwork(Regressor):
    """One network reads each group of slices, knowing its place, and a second reads the mean of their findings."""

    def __init__(
        self, statistics: int, groups: int, settings: OnStatistics, prior: Prior, floor: float = FLOOR
    ) -> None:
        super().__init__(prior, [])
        width, self.d = settings.width, len(prior)
        self.pool = nn.AdaptiveAvgPool1d(min(groups, MAX_SLICE_GROUPS))
        self.whitening, self.jitter = Whitening(statistics, floor, settings.shrinkage), settings.jitter
        self.first = nn.Linear(2 * statistics, width)
        self.places = nn.Parameter(torch.zeros(min(groups, MAX_SLICE_GROUPS), width))
        self.each, self.all = (
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()) for _ in range(2)
        )
        self.last = nn.Linear(width, self.d * (1 + self.d))

    def readable(self, inputs: Tensor) -> Tensor:
        """Turn the fixed statistics into what the layers read, by default by averaging them into few enough groups."""
        return self.pool(inputs)

    def adapt(self, inputs: Tensor) -> None:
        self.whitening.adapt(self.readable(inputs))

    def _outputs(self, statistics: Tensor) -> Tensor:
        whitened = self.whitening(self.readable(statistics))
        if self.training and self.jitter:
            whitened = whitened + self.jitter * torch.randn_like(whitened)
        findings = self.each(nn.functional.silu(self.first(whitened) + self.places))
        return self.last(self.all(findings.mean(1)))

    def head(self, features: Tensor) -> Tensor:
        return self._outputs(features)[:, : self.d]

    def loss(self, x: Tensor, theta: Tensor) -> Tensor:
        """−ln of a Student t density of θ, whose centre is the estimate and whose precision is also learned.

        So a lightcone counts by how much it can tell, and nearly blank lightcones do not drown the rest.
        """
        estimate, factor = self._outputs(x).tensor_split([self.d], 1)
        error, factor = (
            estimate - ((theta - self.centre) / self.half_width).to(x.dtype),
            factor.view(-1, self.d, self.d),
        )
        log_precisions = factor.diagonal(dim1=1, dim2=2) + FIRST_LOG_PRECISION
        standard = (error + (factor.tril(-1) @ error[..., None])[..., 0]) * log_precisions.exp()
        misfit = (DEGREES_OF_FREEDOM + self.d) / 2 * (standard.square().sum(1) / DEGREES_OF_FREEDOM).log1p()
        return (misfit - log_precisions.sum(1)).mean()
