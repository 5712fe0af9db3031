"""Compressor kind `quantile_net`: a small network on robust statistics of the slices. A CPU trains it at any size."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from hpc.training import Recipe
from reion.inference.prior import Prior
from reion.simulators.lightcone.compressors.fixed import OnStatistics, StatisticsNetwork
from reion.simulators.lightcone.data_check import QuantileCheck
from reion.simulators.lightcone.quantiles import (
    MAX_SLICE_GROUPS,
    ONLY_FOR_THE_CHECK,
    RANGE,
    quantile_profile,
    statistic_names,
)

LOG_FLOOR = 0.02  # of a statistic's mean; well above the level at which a trace of noise would change a logarithm
MIN_SCALE_MK = 3.0  # so that a trace of noise leaves a blank lightcone nearly blank


class QuantileNet(OnStatistics):
    """The default compressor for lightcones without a telescope. `quantiles.py` describes its statistics."""

    training: Recipe = Recipe(
        learning_rate=0.003, weight_decay=0.15, epochs=100, patience=100, schedule="cosine", clip_norm=1.0
    )

    description: ClassVar[str] = "quantiles and power spectra of the slices, then a network"
    statistics_settings = ("kind", "keep_slice_means")
    data_check = QuantileCheck

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        self.require_cube(shape, least=4)
        return _Network(statistic_names(shape[0] * shape[1]), min(MAX_SLICE_GROUPS, shape[2]), self, prior)


class _Network(StatisticsNetwork):
    def __init__(self, names: list[str], groups: int, settings: QuantileNet, prior: Prior) -> None:
        count = len(names) - len(ONLY_FOR_THE_CHECK)
        super().__init__(count + 1, groups, settings, prior, LOG_FLOOR)
        self.count, self.range_index = count, names.index(RANGE)

    def network_inputs(self, x: Tensor) -> Tensor:
        return quantile_profile(x)

    def check_statistics(self, inputs: Tensor) -> Tensor:
        """The data check's statistics, which need no second pass over the lightcone."""
        return QuantileCheck.of_profile(inputs)

    def readable(self, inputs: Tensor) -> Tensor:
        """The statistics in units of the slices' mean range, and that range, which is then all that a gain changes."""
        scale = inputs[:, self.range_index, None].mean(-1, keepdim=True).clamp(min=MIN_SCALE_MK)
        return torch.cat([inputs[:, : self.count] / scale, scale.expand(-1, -1, inputs.shape[-1])], 1)
