"""Compressor kind `scattering`: a small network on power spectra and scattering covariances."""

from typing import ClassVar

from torch import Tensor, nn

from reion.inference.prior import Prior
from reion.simulators.lightcone.compressors.fixed import Jitter, OnStatistics, Shrinkage, StatisticsNetwork
from reion.simulators.lightcone.data_check import ScatteringCheck
from reion.simulators.lightcone.scattering import Scattering


class ScatteringNet(OnStatistics):
    """The default compressor for lightcones with a telescope. `lightcone/scattering.py` describes its statistics."""

    shrinkage: Shrinkage = 0.1
    jitter: Jitter = 0.2

    description: ClassVar[str] = "power spectra and scattering covariances, then a network"
    statistics_settings = ("kind", "keep_slice_means")
    data_check = ScatteringCheck

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        self.require_boxes(shape)
        return _Network(Scattering(shape[0]), shape[2] // shape[0], self, prior)


class _Network(StatisticsNetwork):
    def __init__(self, scattering: Scattering, boxes: int, settings: ScatteringNet, prior: Prior) -> None:
        super().__init__(len(scattering.names), boxes * scattering.groups_per_box, settings, prior)
        self.scattering = scattering

    def network_inputs(self, x: Tensor) -> Tensor:
        return self.scattering(x)

    def check_statistics(self, inputs: Tensor) -> Tensor:
        return ScatteringCheck.of_inputs(inputs)
