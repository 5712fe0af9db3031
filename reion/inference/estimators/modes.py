"""A posterior as a few modes that move with the observation and keep their shapes, for where a Gaussian is far off.

Each mode is a sum of Gaussians about a centre that is nearly linear in the features, and a network makes small
corrections to all of it. A flow has to learn such a shape again at every observation, and this learns it once.
Each Gaussian is cut off at the prior's edges one parameter at a time, and weighted by about its mass inside them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

MODES, GAUSSIANS_PER_MODE, HIDDEN = 4, 16, 48
FIRST_WIDTH = 0.3  # as a fraction of the unit cube
CENTRE_GAIN, SHAPE_GAIN = 0.1, 0.03  # how much less the network moves these than their constant parts do
LOGIT_GAIN, LOG_WIDTH_GAIN, FACTOR_GAIN = 3.0, 3.0, 2.0  # these have further to go than other weights
MIN_MASS = 1e-5


class _Gaussians(NamedTuple):
    """K Gaussians for each of M observations. With e = θ − mean, (e + coupling e) × inverse_sigma is N(0, I)."""

    log_weight: Tensor  # (M, K)
    mean: Tensor  # (M, K, d)
    coupling: Tensor  # (M, K, d, d), strictly lower triangular
    inverse_sigma: Tensor  # (M, K, d)


class Modes(nn.Module):
    """A mixture density network for the posterior, which reads the last `features` columns of x (M, ...)."""

    def __init__(self, parameters: int, features: int) -> None:
        super().__init__()
        self.dimensions, self.features = parameters, features
        self.hidden = nn.Sequential(nn.Linear(features, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU())
        self.centres = nn.Linear(HIDDEN + features, MODES * (1 + parameters))
        self.shapes = nn.Linear(HIDDEN, MODES * GAUSSIANS_PER_MODE * (1 + parameters + parameters**2))
        self.log_widths = nn.Parameter(torch.zeros(MODES, 1, parameters))
        with torch.no_grad():
            self.centres.weight.mul_(0.1)
            self.centres.bias.normal_(std=0.5)
            self.shapes.weight.zero_()
            self.shapes.bias.zero_().view(MODES * GAUSSIANS_PER_MODE, -1)[:, 1 : 1 + parameters].normal_(std=0.5)

    def _gaussians(self, x: Tensor) -> _Gaussians:
        d, x = self.dimensions, x[:, -self.features :]
        hidden = self.hidden(x)
        mode_logit, centre = (
            self.centres(torch.cat([CENTRE_GAIN * hidden, x], 1)).view(-1, MODES, 1, 1 + d).split([1, d], -1)
        )
        shapes = self.shapes(SHAPE_GAIN * hidden).view(len(x), MODES, GAUSSIANS_PER_MODE, -1)
        logit, offset, factor = shapes.split([1, d, d * d], -1)
        width, factor = (
            FIRST_WIDTH * (LOG_WIDTH_GAIN * self.log_widths).exp(),
            FACTOR_GAIN * factor.unflatten(-1, (d, d)),
        )
        mean, inverse_sigma = (
            0.5 + FIRST_WIDTH * centre + width * offset,
            factor.diagonal(dim1=-2, dim2=-1).exp() / width,
        )
        logit = LOGIT_GAIN * (mode_logit + logit)[..., 0] + _mass(-mean * inverse_sigma, inverse_sigma).log().sum(-1)
        return _Gaussians(
            logit.flatten(1).log_softmax(1), *(part.flatten(1, 2) for part in (mean, factor.tril(-1), inverse_sigma))
        )

    def forward(self, unit: Tensor, x: Tensor) -> Tensor:
        """Return the log density (M,) at points (M, d) of the unit cube."""
        log_weight, mean, coupling, inverse_sigma = self._gaussians(x)
        offset = unit[:, None] - mean
        standard = (offset + (coupling * offset[..., None, :]).sum(-1)) * inverse_sigma
        each = (
            inverse_sigma / _mass(standard - unit[:, None] * inverse_sigma, inverse_sigma)
        ).log() - standard.square() / 2
        return (log_weight + each.sum(-1)).logsumexp(1) - self.dimensions * math.log(2 * math.pi) / 2

    def loss(self, unit: Tensor, x: Tensor) -> Tensor:
        return -self(unit, x).mean()

    def draw(self, x: Tensor) -> Tensor:
        """Draw one point (M, d) from the posterior of each of `x`."""
        log_weight, *parts = self._gaussians(x)
        picks = torch.arange(len(x), device=x.device), torch.multinomial(log_weight.exp(), 1)[:, 0]
        mean, coupling, inverse_sigma = (part[picks].double() for part in parts)
        unit = mean.clone()
        for axis in range(self.dimensions):
            centre = mean[:, axis] - (coupling[:, axis] * (unit - mean)).sum(1)
            below, within = (
                torch.special.ndtr(-centre * inverse_sigma[:, axis]),
                _mass(-centre * inverse_sigma[:, axis], inverse_sigma[:, axis]),
            )
            standard = torch.special.ndtri((below + within * torch.rand_like(below)).clamp(1e-15, 1 - 1e-15))
            unit[:, axis] = (centre + standard / inverse_sigma[:, axis]).clamp(0, 1)
        return unit


def _mass(low: Tensor, length: Tensor) -> Tensor:
    """Return the mass of a standard normal between `low` and `low + length`."""
    return ((((low + length) * 0.5**0.5).erf() - (low * 0.5**0.5).erf()) / 2).clamp(min=MIN_MASS)
