"""A conditional density of a few real numbers, which turns Gaussian noise into a draw in one pass of a network.

Each number r_j has its own location, scale and shape, all of which depend on the context c:

    g_j = S_j((r_j − μ_j(c)) / σ_j(c); c)

is standard normal, with S_j a monotonic spline (Durkan et al. 2019). The g_j have one correlation matrix for all
contexts, which makes this a Gaussian copula. A number may be known only to lie in an interval, and its likelihood is
then the probability of that interval.
"""

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from zuko.transforms import MonotonicRQSTransform

from reion.inference.estimators.reduction.polynomials import least_squares

HIDDEN = 64
BINS = 8
SPLINE_GAIN = 0.3  # the shape is learned more slowly than the location and the scale
LOG_SCALE_RANGE = (-8.0, 3.0)
TAIL = 4.0  # in σ; beyond it the tails are heavier than a Gaussian's, so that outliers do not steer the training
MIN_INDEPENDENT_VARIANCE = 1e-6
MIN_INTERVAL = 1e-6  # in σ


class ResidualFlow(nn.Module):
    """The density of `residuals` (M, m) given a `context` (M, c)."""

    regression: Tensor
    spread: Tensor
    correlation_factor: Tensor

    def __init__(self, values: int, context: int) -> None:
        super().__init__()
        last = nn.Linear(HIDDEN, values * (1 + 3 * BINS))
        self.skip = nn.Linear(context, values, bias=False)
        for weights in (*last.parameters(), self.skip.weight):
            nn.init.zeros_(weights)
        hidden = [layer for inputs in (context, HIDDEN, HIDDEN) for layer in (nn.Linear(inputs, HIDDEN), nn.SiLU())]
        self.network = nn.Sequential(*hidden, last)
        self.register_buffer("regression", torch.zeros(1 + context, values))
        self.register_buffer("spread", torch.ones(values))
        self.register_buffer("correlation_factor", torch.eye(values, dtype=torch.float64))

    def start_from_regression(self, residuals: np.ndarray, context: np.ndarray) -> None:
        """Fit the linear regression that the network then corrects."""
        design = np.column_stack([np.ones(len(context)), context])
        regression = least_squares(design, residuals)
        self.regression.copy_(torch.tensor(regression))
        self.spread.copy_(torch.tensor((residuals - design @ regression).std(0) + 1e-3 * residuals.std(0)))

    def _conditionals(self, context: Tensor) -> tuple[Tensor, Tensor, MonotonicRQSTransform]:
        """μ and σ, both (M, m), and the splines."""
        outputs = self.network(context).view(len(context), len(self.spread), -1)
        linear = torch.addmm(self.regression[0], context, self.regression[1:])
        location = linear + self.spread * (outputs[..., 0] + self.skip(context))
        scale = self.spread * outputs[..., 1].clamp(*LOG_SCALE_RANGE).exp()
        return location, scale, MonotonicRQSTransform(*(SPLINE_GAIN * outputs[..., 2:]).split(BINS, -1))

    def _to_gaussian(self, low: Tensor, high: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """g at both ends of the intervals, and ln dg/dr at the lower one, each (M, m)."""
        location, scale, spline = self._conditionals(context)
        standard = (torch.stack([low, high]) - location) / scale / TAIL
        gaussian, log_slope = spline.call_and_ladj(TAIL * standard.asinh())
        return gaussian[0], gaussian[1], log_slope[0] - scale.log() - standard[0].square().log1p() / 2

    def loss(self, low: Tensor, high: Tensor, context: Tensor) -> Tensor:
        """The mean negative log likelihood, up to a constant, of numbers that lie between `low` and `high` (M, m)."""
        lower, upper, log_slope = self._to_gaussian(low, high, context)
        is_interval = high > low
        of_points = (log_slope - lower.square() / 2)[~is_interval]
        return -(of_points.sum() + _log_mass(lower[is_interval], upper[is_interval]).sum()) / low.numel()

    @torch.no_grad()
    def fit_correlation(self, batch: tuple[Tensor, ...], rng: np.random.Generator) -> None:
        """Measure how the numbers vary together, from a `batch` as `loss` takes it, after the training."""
        lower, upper, _ = (part.double().numpy() for part in self._to_gaussian(*batch))
        gaussian = stats.truncnorm.ppf(rng.random(lower.shape), lower, np.maximum(upper, lower + MIN_INTERVAL))
        correlation = torch.atleast_2d(torch.tensor(gaussian).T.corrcoef())
        identity = torch.eye(len(correlation), dtype=torch.float64)
        self.correlation_factor.copy_(torch.linalg.cholesky(correlation.lerp(identity, MIN_INDEPENDENT_VARIANCE)))

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Turn independent standard normal noise (M, m) into g."""
        return noise @ self.correlation_factor.numpy().T

    @torch.inference_mode()
    def from_gaussian(self, gaussian: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The conditional medians (M, m), and how far from them the residuals with these g (M, m) lie."""
        location, scale, spline = self._conditionals(torch.tensor(context, dtype=torch.float32))
        points = torch.tensor(gaussian, dtype=torch.float32)
        median, drawn = (scale * TAIL * (spline.inv(g) / TAIL).sinh() for g in (torch.zeros_like(points), points))
        return (location + median).double().numpy(), (drawn - median).double().numpy()


def _log_mass(lower: Tensor, upper: Tensor) -> Tensor:
    """ln(Φ(upper) − Φ(lower)). Φ is exact only in its lower tail, so an interval above 0 is reflected."""
    lower, upper = torch.minimum(lower, -upper).double(), torch.minimum(upper, -lower).double()
    log_lower, log_upper = torch.special.log_ndtr(lower), torch.special.log_ndtr(upper)
    return (log_upper + (-(log_lower - log_upper).clamp(max=-MIN_INTERVAL).expm1()).log()).float()
