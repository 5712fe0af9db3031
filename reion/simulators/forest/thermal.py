"""Skewers whose temperature-density relation is a parameter.

The same gas is broadened at a few values of T₀ and of γ, and ln τ is a quadratic in each of ln T₀ and γ between them.
"""

import itertools
from collections.abc import Mapping

import numpy as np
from scipy.interpolate import BarycentricInterpolator

from reion.inference.prior import Ranges
from reion.simulators.forest.skewers import Gas

THERMAL_RANGES = {"t0_kelvin": (2000.0, 40_000.0), "gamma": (0.5, 2.0)}
NODES = np.array([0.067, 0.5, 0.933])  # Chebyshev's, as fractions of a range


class ThermalNodes:
    """The values of T₀ and γ at which skewers are made, for a prior that may have either, both or neither.

    >>> ThermalNodes({"gamma": (1.0, 1.6)}).weights({"gamma": 1.3}).round(3).tolist()
    [0.0, 1.0, 0.0]
    """

    def __init__(self, prior: Ranges) -> None:
        self.values = {}
        for name in THERMAL_RANGES.keys() & prior.keys():
            low, high = (_coordinate(name, edge) for edge in prior[name])
            nodes = low + (high - low) * NODES
            self.values[name] = (
                np.array(prior[name][:1]) if low == high else np.exp(nodes) if name == "t0_kelvin" else nodes
            )
        self.values = dict(sorted(self.values.items()))
        self._bases = {
            name: BarycentricInterpolator(_coordinate(name, nodes), np.eye(3), wi=np.array([1.0, -2.0, 1.0]))
            for name, nodes in self.values.items()
            if len(nodes) > 1
        }

    def gases(self, gas: Gas) -> list[Gas]:
        """Return the gas at each node."""
        points = itertools.product(*(nodes.tolist() for nodes in self.values.values()))
        return [gas.model_copy(update=dict(zip(self.values, point))) for point in points]

    def weights(self, parameters: Mapping[str, float]) -> np.ndarray:
        """Return the weight (G,) of each node at these parameters."""
        weights = np.ones(1)
        for name, basis in self._bases.items():
            weights = np.outer(weights, basis(_coordinate(name, parameters[name]))).ravel()
        return weights


def _coordinate(name: str, values: np.ndarray | float) -> np.ndarray:
    return np.log(values) if name == "t0_kelvin" else np.asarray(values)
