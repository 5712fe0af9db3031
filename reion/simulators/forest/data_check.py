"""Explaining why a measurement of the forest looks unlike the simulations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reion.inference.calibration.reasons import DataCheck
from reion.simulators.forest.stretches import STATISTICS


@dataclass(frozen=True, kw_only=True)
class ForestCheck(DataCheck):
    """The data check for ξ, which recognises reversed bins, the wrong units and a mean flux outside the prior."""

    edges_kms: Sequence[float]
    mean_flux: Sequence[float]  # the prior's range

    def names(self) -> list[str]:
        """Name each entry of ξ by its bin."""
        return [f"ξ at {low:.0f}-{high:.0f} km/s" for low, high in zip(self.edges_kms, self.edges_kms[1:])]

    def repairs(self, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each common mistake, in words, with what ξ would be if that mistake were undone."""
        yield "direction: the bins are reversed, and the shortest lag has to come first", x[::-1]
        yield "units: this is ξ of the flux's contrast, not of the flux", (1 + x) * np.mean(self.mean_flux) ** 2
        yield "units: the flux is in per cent of the continuum", x / 100**2

    def cause(self, x: np.ndarray, deviations: np.ndarray) -> str:
        """Name the likely cause of a flag. At long lags ξ tends to ⟨F⟩², which shows a mean flux outside the prior."""
        low, high = self.mean_flux
        implied = np.sqrt(max(np.median(x[-3:]), 0))  # distant pixels are independent
        if not low <= implied <= high:
            return (
                f"mean flux: the longest lags give {implied:.3g}, and the prior is [{low:.3g}, {high:.3g}]; "
                "the redshift or the continuum may differ from the model's"
            )
        return super().cause(x, deviations)


@dataclass(frozen=True)
class StretchCheck(DataCheck):
    """The data check for the distribution of τ_eff."""

    def names(self) -> list[str]:
        return STATISTICS
