"""The coordinates in which an estimator's members see the parameters.

Samplers work in the prior's quantiles u. For a uniform or log-uniform prior, u is linear in θ or in log θ, which suits
a network. For a normal prior it does not: all beyond 2σ is squeezed into 2% of the cube at each face, where the data
change steeply with u and no posterior is near a Gaussian. So members see such a parameter as

    v = (θ − low) / (high − low),

which again lies in [0, 1], but is not uniform. A likelihood is the same function in either coordinate, and a
posterior's density gains the factor dv/du.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from reion.inference.prior import Prior

MIN_RANGE = 1e-3  # in σ; over less, a normal prior is as good as uniform
MAX_RANGE_DISTANCE = 3.0  # in σ from the mean; further out, nearly all of the prior's mass is in a sliver of v


class Coordinates(NamedTuple):
    """The map from quantiles u (N, d) to the members' coordinates v. The default leaves every parameter as it is."""

    axes: np.ndarray = np.empty(0, int)  # (n,): the parameters for which v differs from u
    # (2, n): (θ − mean) / σ at v = 0 and at v = 1, negated for a range above the mean, where Φ loses its digits.
    ends: np.ndarray = np.empty((2, 0))

    @classmethod
    def of(cls, prior: Prior) -> Coordinates:
        """Choose coordinates that are linear in every parameter with a normal prior."""
        axes, ends = [], []
        for axis, name in enumerate(prior.names):
            if normal := prior.distributions[name].normal:
                low, high = (np.array(prior.distributions[name].support) - normal[0]) / normal[1]
                if high - low > MIN_RANGE and max(low, -high) < MAX_RANGE_DISTANCE:
                    axes.append(axis)
                    ends.append((-low, -high) if low + high > 0 else (low, high))
        return cls(np.array(axes), np.array(ends).T.copy()) if axes else cls()

    @property
    def are_quantiles(self) -> bool:
        """Whether v = u for all parameters, so that the prior is uniform in v."""
        return not len(self.axes)

    def suited_to(self, unit: np.ndarray, estimates: np.ndarray) -> Coordinates:
        """Go back to u for each parameter whose quantile the summaries (N, k) clearly follow more closely than its v.

        The summaries of a trained compressor do, since they are estimates of the quantiles.
        """
        design = np.column_stack([np.ones(len(unit)), estimates - estimates.mean(0)])

        def unexplained_variance(points: np.ndarray) -> np.ndarray:
            residuals = points - design @ np.linalg.lstsq(design, points)[0]
            return (residuals.var(0) / points.var(0).clip(min=1e-300))[self.axes]

        kept = unexplained_variance(unit) > unexplained_variance(self.from_unit(unit)) / 2
        return Coordinates(self.axes[kept], self.ends[:, kept].copy())

    def with_log_jacobian(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Return v (N, d) and log |dv/du| (N,), in float64 and with gradients."""
        unit, axes = unit.double(), torch.as_tensor(self.axes, device=unit.device)
        (start, end), (start_mass, end_mass) = unit.new_tensor(self.ends), unit.new_tensor(ndtr(self.ends))
        normal = torch.special.ndtri(torch.lerp(start_mass, end_mass, unit[:, axes].clamp(0, 1)))
        log_slopes = ((end_mass - start_mass) / (end - start)).log() + (normal.square() + math.log(2 * math.pi)) / 2
        return unit.index_copy(1, axes, ((normal - start) / (end - start)).clamp(0, 1)), log_slopes.sum(1)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """Return v for the quantiles u."""
        return unit if self.are_quantiles else self.with_log_jacobian(torch.tensor(unit))[0].numpy()

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        """Return the quantiles u of points v. NaN stays NaN."""
        (start, end), (start_mass, end_mass), unit = self.ends, ndtr(self.ends), points.copy()
        mass = ndtr(start + points[:, self.axes] * (end - start))
        unit[:, self.axes] = ((mass - start_mass) / (end_mass - start_mass)).clip(0, 1)
        return unit
