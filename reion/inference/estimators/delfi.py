"""Estimator kind `delfi`: the likelihood p(x | θ), from the stack of Zhao et al. (2022), section 2.3.3."""

import math
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from reion.inference.estimators.base import UNSCALED, Member, Neural, example_batch, standardised
from reion.inference.whitening import symmetric_whitener

CLUMP_SIZE = 1e-3  # this and the spread are in units of the summaries' standard deviation
CLUMP_SPREAD = 0.02
MAX_RESIDUAL_VARIANCE = 0.05  # as a fraction of the summaries' variance


class Delfi(Neural):
    """Density-estimation likelihood-free inference: an ensemble of networks that model the summaries given θ.

    Attributes:
        components: one mixture density network is trained for each entry, with that many Gaussians.
        transforms: the number of layers of a masked autoregressive flow that is trained too, or 0 for none.
    """

    components: list[Annotated[int, Field(ge=1, le=100)]] = [1, 4, 6, 8]
    transforms: int = Field(8, ge=0, le=100)

    linear_in_normal_parameters = True

    @model_validator(mode="after")
    def _has_a_member(self) -> Self:
        if not self.members:
            raise ValueError("transforms = 0 with no components leaves no network")
        return self

    @property
    def members(self) -> int:
        return self.ensemble * (len(self.components) + bool(self.transforms))

    def member(self, index: int, parameters: int, summaries: int) -> Member:
        from sbi.neural_nets import likelihood_nn

        position = index % (self.members // self.ensemble)
        if position < len(self.components):
            count = self.components[position]
            build = likelihood_nn("mdn", hidden_features=self.hidden, num_components=count, **UNSCALED)
            return _Mixture(build(*example_batch(parameters, summaries)), parameters, summaries)
        build = likelihood_nn("maf", hidden_features=self.hidden, num_transforms=self.transforms, **UNSCALED)
        return _Likelihood(build(*example_batch(parameters, summaries)), parameters, summaries)

    def training_summaries(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Spread out clumps of equal or nearly equal summaries, such as those of observations without a signal.

        A clump is a spike in p(x | θ). A network could lower its loss without end on that spike, at
        the cost of everything else.
        """
        _, cell, counts = np.unique(np.round(x / CLUMP_SIZE), axis=0, return_inverse=True, return_counts=True)
        _, value, repeats = np.unique(x, axis=0, return_inverse=True, return_counts=True)
        clumped = (counts[cell] > 5 * np.median(counts)) | (repeats[value] > 2)
        return x + CLUMP_SPREAD * clumped[:, None] * rng.standard_normal(x.shape)


class _Likelihood(Member):
    """A network for p(x | θ).

    Where x is a close estimate of θ, the network models its whitened residual from a straight line, (x − a − Bθ) W.
    Otherwise it would have to learn that line to a small part of the posterior's width.
    """

    trend: Tensor
    scaling: Tensor
    log_jacobian: Tensor

    def __init__(self, network: nn.Module, parameters: int, summaries: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("trend", torch.zeros(1 + parameters, summaries))
        self.register_buffer("scaling", torch.eye(summaries))
        self.register_buffer("log_jacobian", torch.zeros(()))

    def adapt(self, unit: np.ndarray, x: np.ndarray) -> None:
        if x.shape != unit.shape:
            return
        design, typical = np.column_stack([np.ones(len(x)), unit]), np.ones(len(x), bool)
        for _ in range(3):  # outliers, such as observations without a signal, are left out
            trend = np.linalg.lstsq(design[typical], x[typical])[0]
            residuals = x - design @ trend
            sizes = np.linalg.norm(residuals, axis=1)
            typical = sizes <= np.quantile(sizes, 0.95)
        covariance = np.atleast_2d(np.cov(residuals[typical].T))
        if np.linalg.eigvalsh(covariance).max() < MAX_RESIDUAL_VARIANCE:
            scaling = symmetric_whitener(covariance, min_variance=1e-8)
            self.trend.copy_(torch.tensor(trend))
            self.scaling.copy_(torch.tensor(scaling))
            self.log_jacobian.fill_(np.linalg.slogdet(scaling)[1])

    def log_density(self, unit: Tensor, x: Tensor) -> Tensor:
        residual = (x - self.trend[0]).addmm(unit, self.trend[1:], alpha=-1) @ self.scaling
        return self._log_density_of_residual(unit, residual) + self.log_jacobian

    def _log_density_of_residual(self, unit: Tensor, x: Tensor) -> Tensor:
        return self.network.log_prob(x[None], standardised(unit))[0]  # type: ignore[operator]


class _Mixture(_Likelihood):
    """sbi's mixture density network, evaluated without forming a precision matrix for every point.

    With the precision UᵀU + εI, the exponent needs only U (x − μ), and U is triangular. This reads sbi's private
    layers, because its public `log_prob` is 4 times as slow for 2 summaries and 7 times for 10. A test compares the
    two.
    """

    def _log_density_of_residual(self, unit: Tensor, x: Tensor) -> Tensor:
        mdn: Any = self.network.net
        hidden, summaries = mdn._hidden_net(standardised(unit)), x.shape[1]

        def output(layer: nn.Linear) -> Tensor:
            """Apply a layer, giving (components, entries, M). With the points last, each step is one long loop."""
            return torch.addmm(layer.bias[:, None], layer.weight, hidden.T).view(mdn._num_components, -1, len(x))

        offset = x.T - output(mdn._means_layer)
        diagonal = nn.functional.softplus(output(mdn._unconstrained_diagonal_layer))
        scaled = diagonal * offset
        if summaries > 1:
            rows, columns = torch.triu_indices(summaries, summaries, 1, device=x.device)
            scaled = scaled.index_add(1, rows, output(mdn._upper_layer) * offset.index_select(1, columns))
        each = (diagonal.log() - (scaled.square() + mdn._epsilon * offset.square()) / 2).sum(1)
        log_shares = output(mdn._logits_layer)[:, 0].log_softmax(0)
        return (each + log_shares).logsumexp(0) - summaries * math.log(2 * math.pi) / 2
