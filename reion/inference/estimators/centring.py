"""A Gaussian approximation of the posterior, in whose coordinates a flow has only the shape left to learn.

A flow on its own has to find a narrow posterior to a small part of its width, which takes far more simulations than
finding a mean and a covariance does. The density here is

    q₀(θ | x) = Π_i N_[0,1](θ_i | θ_<i, x),

a Gaussian that is cut off at the prior's edges one parameter at a time. A small network corrects a first guess of it:
the best fit if the inputs have one, and else a linear regression. It also learns the chance π(x) that the guess is far
out, as in the wrong one of several modes. Where that is over about 2%, the Gaussian is made as wide as the prior, and
all is left to the flow.
"""

import math

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from reion.inference.whitening import triangular_whitener

HIDDEN = 64
FIRST_LOGIT, LOGIT_GAIN = -6.0, 5.0  # of π, which has far to fall where no guess is wrong
DOUBTFUL_LOGIT, DOUBT_STEEPNESS = -3.5, 10.0
MAX_LOG_STRETCH = 12.0
MAX_SIGMAS = 1e6  # further out, the gradient of ln Φ overflows
MIN_SPREAD = 1e-6  # of the regression's residuals, in the unit cube


class Centring(nn.Module):
    """The Gaussian q₀ and the network that adjusts it.

    In every method, `unit` is (M, d) and `x` is (M, g + k): the g columns of a first guess, if there is one, and then
    the k features.
    """

    regression: Tensor
    factor: Tensor

    def __init__(self, parameters: int, features: int) -> None:
        super().__init__()
        self.features = features
        last = nn.Linear(HIDDEN, 1 + parameters * (1 + parameters))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        hidden = [layer for inputs in (features, HIDDEN, HIDDEN) for layer in (nn.Linear(inputs, HIDDEN), nn.SiLU())]
        self.network = nn.Sequential(*hidden, last)
        self.register_buffer("regression", torch.zeros(1 + features, parameters))
        self.register_buffer("factor", torch.eye(parameters))

    def adapt(self, unit: np.ndarray, x: np.ndarray) -> None:
        """Regress the parameters linearly on the features of the training simulations."""
        design = np.column_stack([np.ones(len(x)), x[:, -self.features :]])
        regression = np.linalg.lstsq(design, unit)[0]
        residuals = unit - design @ regression
        covariance = residuals.T @ residuals / max(1, len(x) - design.shape[1]) + MIN_SPREAD**2 * np.eye(unit.shape[1])
        self.regression.copy_(torch.tensor(regression))
        self.factor.copy_(torch.tensor(triangular_whitener(covariance)))

    def _first_guess(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the guess's centre (M, d), and the lower triangular T (M, d, d) whose TᵀT is its precision."""
        d = len(self.factor)
        if x.shape[1] == self.features:
            return torch.addmm(self.regression[0], x, self.regression[1:]), self.factor.expand(len(x), d, d)
        factor = x.new_zeros(len(x), d, d)
        factor[:, *torch.tril_indices(d, d, device=x.device)] = x[:, d : -self.features]
        return x[:, :d], factor

    def _conditionals(self, unit: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return (θ_i − μ_i) / σ_i and 1 / σ_i given the parameters before i, both (M, d), and logit π (M, 1)."""
        d = len(self.factor)
        centre, factor = self._first_guess(x)
        logit, shift, mixing = self.network(x[:, -self.features :]).split([1, d, d * d], 1)
        mixing = mixing.view(-1, d, d)
        stretch = mixing.diagonal(dim1=1, dim2=2).clamp(-MAX_LOG_STRETCH, MAX_LOG_STRETCH).exp()
        offset = (factor * (unit - centre)[:, None]).sum(2) - shift
        standard = (offset + (mixing.tril(-1) * offset[:, None]).sum(2)) * stretch
        return standard, stretch * factor.diagonal(dim1=1, dim2=2), FIRST_LOGIT + LOGIT_GAIN * logit

    def _widened(self, unit: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first two results of `_conditionals`, with σ as wide as the cube where the guess is doubtful."""
        standard, inverse_sigma, logit = self._conditionals(unit, x)
        added_variance = (DOUBT_STEEPNESS * (logit - DOUBTFUL_LOGIT)).clamp(min=-60).sigmoid()
        narrowing = (1 + added_variance * inverse_sigma.square()).rsqrt()
        return standard * narrowing, inverse_sigma * narrowing

    def forward(self, unit: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return log q₀ (M,) and the points' conditional quantiles (M, d), which are uniform if q₀ is exact."""
        log_each, quantiles = _truncated_normal(unit, *self._widened(unit, x))
        return log_each.sum(1).to(unit.dtype), quantiles.to(unit.dtype)

    def inverse(self, quantiles: Tensor, x: Tensor) -> Tensor:
        """Return the points (M, d) that have these conditional quantiles."""
        unit = self._first_guess(x)[0].clamp(0, 1).double()
        for axis in range(unit.shape[1]):
            standard, inverse_sigma = (values[:, axis].double() for values in self._widened(unit.to(x), x))
            low = standard - unit[:, axis] * inverse_sigma
            arrays = (values.cpu().numpy() for values in (quantiles[:, axis], low, low + inverse_sigma))
            unit[:, axis] = ((unit.new_tensor(stats.truncnorm.ppf(*arrays)) - low) / inverse_sigma).clamp(0, 1)
        return unit

    def loss(self, unit: Tensor, x: Tensor) -> Tensor:
        """Return the mean of −log((1 − π) q₀ + π), before any widening."""
        standard, inverse_sigma, logit = self._conditionals(unit, x)
        log_gaussian = _truncated_normal(unit, standard, inverse_sigma)[0].sum(1, keepdim=True).to(unit.dtype)
        return -torch.logaddexp(logsigmoid(-logit) + log_gaussian, logsigmoid(logit)).mean()


def _truncated_normal(unit: Tensor, standard: Tensor, inverse_sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log density and the CDF of a normal cut to [0, 1], given (unit − μ) / σ and 1 / σ."""
    unit, standard, inverse_sigma = (
        unit.double(),
        standard.double().clamp(-MAX_SIGMAS, MAX_SIGMAS),
        inverse_sigma.double(),
    )
    low = standard - unit * inverse_sigma
    # Φ is exact only in its lower tail, so an interval above the mean is reflected.
    reflected = 2 * low + inverse_sigma > 0
    low, point = torch.where(reflected, -low - inverse_sigma, low), torch.where(reflected, -standard, standard)
    log_low, log_point, log_high = torch.special.log_ndtr(
        torch.stack([low, point, low + inverse_sigma]).clamp(min=-2 * MAX_SIGMAS)
    )
    inside = -(log_low - log_high).expm1()
    below = (((log_point - log_high).clamp(max=0).exp() - 1) / inside + 1).clamp(0, 1)
    log_density = inverse_sigma.log() - (standard.square() + math.log(2 * math.pi)) / 2 - log_high - inside.log()
    return log_density, torch.where(reflected, 1 - below, below)
