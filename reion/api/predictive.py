"""The result of a posterior predictive check."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from reion.inference.calibration.predictive import predictive_p_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FAILS_BELOW = 0.01


@dataclass(frozen=True, kw_only=True, repr=False)
class PredictiveCheck:
    """An observation beside n simulations at draws from its posterior.

    Attributes:
        theta: (n, d) the draws.
        names: of the m statistics that are compared. For short arrays, they are the values themselves.
        observed: (m,) the observation's statistics.
        replicated: (n, m) those of the simulations.
    """

    theta: np.ndarray
    names: list[str]
    observed: np.ndarray
    replicated: np.ndarray

    @property
    def p_value(self) -> float:
        """How often a simulation is as unusual as the observation; at least 1/(n + 1).

        The posterior was fitted to the same observation, so a right model gives small values less often than stated.
        """
        return predictive_p_value(self.observed, self.replicated)

    @property
    def deviations(self) -> np.ndarray:
        """(m,) how far each observed statistic lies from the simulations' mean, in their standard deviations."""
        replicated = self.replicated.astype(float)
        return (self.observed - replicated.mean(0)) / replicated.std(0).clip(min=1e-100)

    def __repr__(self) -> str:
        worst = int(np.abs(self.deviations).argmax())
        finding = "does not reproduce" if self.p_value <= FAILS_BELOW else "reproduces"
        return (
            f"The posterior {finding} the observation: p = {self.p_value:.2g} on {len(self.theta)} simulations. "
            f"Farthest out is {self.names[worst].strip(',')}, at {self.deviations[worst]:+.2g}σ."
        )

    def plot(self) -> Figure:
        """The observed statistics over the 68% and 95% bands of the simulations, and their deviations."""
        from reion.reporting.calibration_figures import predictive_bands

        return predictive_bands(self.observed, self.replicated, self.deviations, f"p = {self.p_value:.2g}")
