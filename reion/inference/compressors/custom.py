"""The simplest bases for a user's own compressor: a summary statistic, and a torch network."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpc.errors import BadInput
from hpc.training import Recipe
from reion.inference.calibration.reasons import DataCheck
from reion.inference.compressors.base import MAX_SUMMARIES, Compressor, Regressor, Trained
from reion.inference.prior import Prior


class Statistic(Compressor):
    """A fixed summary statistic. Implement `compute`; any fields are its settings."""

    trains = False

    @abstractmethod
    def compute(self, x: np.ndarray) -> Any:
        """The statistic's values for one observation. There must always be equally many, and up to 2,048."""

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        return _OneByOne(self.compute)

    def summarise(self, network: Any, observed: Tensor, check: DataCheck) -> tuple[Tensor, Tensor]:
        summaries, statistics = super().summarise(network, observed, check)
        if (count := summaries.shape[1]) > MAX_SUMMARIES:
            raise BadInput(f'compressor.kind = "{self.kind}" gives {count} values; allowed: up to {MAX_SUMMARIES}')
        # An array of zeros is only a trial, from which the number of values is read.
        if observed.any() and not summaries.isfinite().all():
            raise BadInput(f'compressor.kind = "{self.kind}" gave a value that is not finite')
        return summaries, statistics


class _OneByOne(nn.Module):
    def __init__(self, compute: Callable[[np.ndarray], Any]) -> None:
        super().__init__()
        self.compute = compute

    def forward(self, x: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            return x.new_tensor(np.stack([np.ravel(self.compute(one.copy())) for one in x.cpu().numpy()]))


class Network(Trained):
    """A torch network that is trained, on any number of ranks, to estimate the parameters. Implement `module`."""

    training: Recipe = Recipe(learning_rate=0.003, epochs=50, schedule="cosine", clip_norm=1.0)

    @abstractmethod
    def module(self, shape: tuple[int, ...], outputs: int) -> nn.Module:
        """An untrained map from float32 batches (B, *shape) to (B, outputs), where ±1 stands for the prior's edges."""

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        module = self.module(shape, len(prior)).eval()
        with torch.no_grad():
            found = tuple(module(torch.zeros(2, *shape)).shape)
        if found != (2, len(prior)):
            raise BadInput(f'compressor.kind = "{self.kind}" must map 2 observations to (2, {len(prior)}), not {found}')
        return _UsersRegressor(module, prior)


class _UsersRegressor(Regressor):
    def __init__(self, module: nn.Module, prior: Prior) -> None:
        super().__init__(prior, list(2 / prior.width))
        self.module = module

    def head(self, features: Tensor) -> Tensor:
        return self.module(features)
