"""Compressor kind `slice_net`: a small network on fixed statistics of the slices. A CPU trains it at any size."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from reion.inference.calibration.reasons import DataCheck
from reion.inference.prior import Prior
from reion.simulators.lightcone.compressors.fixed import OnStatistics, StatisticsNetwork
from reion.simulators.lightcone.data_check import QuantileCheck
from reion.simulators.lightcone.profile import profile_statistics, slice_profile


class SliceNet(OnStatistics):
    """A compressor for lightcones without noise. `profile.py` describes its statistics."""

    description: ClassVar[str] = "statistics of the slices' ionized and neutral cells, then a network"
    statistics_settings = ("kind", "keep_slice_means")

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        self.require_cube(shape, least=4)
        _, statistics, groups = slice_profile(torch.zeros(1, 4, 4, shape[-1])).shape
        return _Network(statistics, groups, self, prior)

    def summarise(self, network: Any, observed: Tensor, check: DataCheck) -> tuple[Tensor, Tensor]:
        if isinstance(check, QuantileCheck):
            return super().summarise(network, observed, check)
        profile = slice_profile(observed)
        return network.estimate(profile), profile_statistics(profile)


class _Network(StatisticsNetwork):
    def network_inputs(self, x: Tensor) -> Tensor:
        return slice_profile(x)
