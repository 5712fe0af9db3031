"""Compressor kind `power`: a small network on the spherical or cylindrical power spectrum of each box."""

from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from reion.inference.prior import Prior
from reion.simulators.lightcone.compressors.fixed import OnStatistics, StatisticsNetwork
from reion.simulators.lightcone.power import PowerSpectra


class Power(OnStatistics):
    """The settings: how the modes are averaged, and in how many `bands` of k."""

    averaging: Literal["spherical", "cylindrical"] = "spherical"
    bands: int = Field(8, ge=1, le=32)

    description: ClassVar[str] = "power spectra, then a network"
    statistics_settings = ("kind", "averaging", "bands")

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        self.require_boxes(shape)
        spectra = PowerSpectra(shape[0], self.bands, self.averaging == "cylindrical")
        return _Network(spectra, shape[2] // shape[0], self, prior)


class _Network(StatisticsNetwork):
    def __init__(self, spectra: PowerSpectra, cubes: int, settings: Power, prior: Prior) -> None:
        super().__init__(len(spectra.k), cubes, settings, prior)
        self.spectra = spectra

    def network_inputs(self, x: Tensor) -> Tensor:
        return self.spectra(x).transpose(1, 2)
