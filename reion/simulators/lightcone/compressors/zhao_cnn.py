"""Compressor kind `zhao_cnn`: Table 1 of Zhao et al. (2022), with 2,563,974 weights at its defaults."""

import itertools
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from hpc.errors import BadInput
from hpc.normalisation import PooledBatchNorm
from hpc.settings import Added
from hpc.training import Recipe
from reion.inference.compressors.base import Regressor, Trained, Width
from reion.inference.prior import Prior
from reion.simulators.lightcone.compressors.layers import FoldedConv3d, PaddedConv3d, normalised, turned_sky


class ZhaoCnn(Trained):
    """The settings of the paper's network. With `turn_sky`, it is trained on shifted, turned and reflected skies."""

    filters: list[Width] = Field([32, 64, 128], min_length=1)
    kernel: int = Field(5, ge=3, le=9)
    dense: list[Width] = Field([64, 16, 4], min_length=1)
    dropout: float = Field(0.4, ge=0, lt=1)
    loss_weights: dict[str, Annotated[float, Field(gt=0)]] = {"log10_tvir": 0.8}
    l2: float = Field(0.001, ge=0)
    turn_sky: Annotated[bool, Added(edition=2, before=False)] = False
    training: Recipe = Recipe(optimizer="rmsprop", learning_rate=0.0085, batch_size=32, epochs=200)

    description: ClassVar[str] = "Zhao et al.'s 3D convolutional network"

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        self.require_cube(shape)
        unknown = self.loss_weights.keys() - set(prior.names)
        if unknown and self.loss_weights != type(self).model_fields["loss_weights"].default:
            raise BadInput(f"compressor.loss_weights.{min(unknown)} is not a parameter; allowed: {prior.names}")
        return _Network(self, shape, prior)


class _Network(Regressor):
    def __init__(self, settings: ZhaoCnn, shape: tuple[int, ...], prior: Prior) -> None:
        super().__init__(prior, [settings.loss_weights.get(name, 1.0) for name in prior.names])
        kernel, filters, self.l2 = settings.kernel, settings.filters, settings.l2
        self.turn_sky = settings.turn_sky
        layers: list[nn.Module] = []
        size = np.array(shape)
        for depth, channels in enumerate(filters):
            if depth == 0:
                layers.append(FoldedConv3d(channels, kernel))
                size = (size - kernel) // 2 + 1
            else:
                layers.append(PaddedConv3d(filters[depth - 1], channels, kernel))
                size = size + 3 - kernel
            if size.min() < 1:
                raise BadInput(
                    f"compressor.kernel = {kernel} with {len(filters)} filters does not fit x of shape "
                    f'{shape}; use kernel = 3, fewer filters, or kind = "pooled_cnn"'
                )
            window = np.minimum(size, 2)
            size = size // window
            # Pooling commutes with ReLU, and leaves it an eighth of the work.
            # The identity keeps the layers' numbers, which name the weights in stored models.
            layers += [PooledBatchNorm(channels, window.tolist()), nn.Identity(), nn.ReLU()]
            if depth > 0:
                layers.append(nn.Dropout3d(settings.dropout))
        self.convolutions = nn.Sequential(*layers, nn.Flatten())

        widths = [filters[-1] * int(size.prod()), *settings.dense]
        layers = []
        for inputs, outputs in itertools.pairwise(widths):
            layers += normalised(nn.Linear(inputs, outputs), outputs)
        layers.insert(3, nn.Dropout(settings.dropout))
        self.dense = nn.Sequential(*layers, nn.Linear(widths[-1], len(prior)))

    def features(self, x: Tensor) -> Tensor:
        if self.turn_sky and self.training:
            x = turned_sky(x)
            if x.shape[1] == x.shape[2]:
                half = len(x) // 2
                x = torch.cat([x[:half], x[half:].transpose(1, 2)])  # with the reflections, all eight turns
        return self.convolutions(x)

    def head(self, features: Tensor) -> Tensor:
        return self.dense(features)

    def loss(self, x: Tensor, theta: Tensor) -> Tensor:
        kernels = (layer.weight for layer in self.convolutions if isinstance(layer, nn.Conv3d))
        return super().loss(x, theta) + self.l2 * sum(kernel.square().sum() for kernel in kernels)
