"""Estimator kind `npe`: the posterior p(θ | x) itself, from a normalising flow."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from zuko.flows import Flow

from hpc.settings import Added
from hpc.streams import Key, stream
from hpc.training import Data, Recipe, Trainer
from reion.inference.estimators.base import UNSCALED, Member, Neural, example_batch, standardised
from reion.inference.estimators.centring import Centring
from reion.inference.estimators.modes import Modes
from reion.inference.estimators.spline_draws import draw_from_spline_flow

EDGE_MARGIN = 1e-3
SBI_FLOWS = {"nsf": "zuko_nsf", "maf": "maf"}  # zuko's is the faster of sbi's two spline flows

CENTRING_RECIPE = Recipe(
    learning_rate=0.006, batch_size="auto", epochs=60, patience=60, schedule="cosine", clip_norm=2.0
)
MODES_RECIPE = Recipe(learning_rate=0.01, batch_size="auto", epochs=80, patience=80, schedule="cosine", clip_norm=5.0)
MAX_PARAMETERS_FOR_MODES, MAX_SIMULATIONS_FOR_MODES = 4, 20_000
MIN_GAIN_OVER_GAUSSIAN = 0.5  # in nats, for `Modes` to be worth a try
MIN_SHARE = 0.05  # a part with less weight is not worth its time, nor the stray draws that it may add
STACKING_STEPS = 200


class Npe(Neural):
    """Neural posterior estimation: a normalising flow that is trained on the likelihood of the true parameters.

    Appendix C of González-Hernández et al. (2025) is flow = "maf" with bounded = false.

    Attributes:
        flow: a neural spline flow, or a masked autoregressive flow.
        transforms: the number of layers of the flow.
        bounded: model Φ⁻¹ of the unit cube, so that no mass leaks out of the prior and its edges stay sharp.
        centred: if also bounded, first replace θ by its quantiles under a Gaussian approximation of the posterior.
        mixtures: how many networks of `Modes` may be tried beside a centred flow that is far from that Gaussian.
    """

    flow: Literal["nsf", "maf"] = "nsf"
    transforms: int = Field(5, ge=1, le=100)
    bounded: bool = True
    centred: Annotated[bool, Added(edition=2, before=False)] = True
    mixtures: Annotated[int, Added(edition=2, before=0), Field(ge=0, le=10)] = 2

    learns_the_prior = True
    linear_in_normal_parameters = True

    @property
    def draws_directly(self) -> bool:
        return self.bounded

    @property
    def first_stage_recipe(self) -> Recipe | None:
        return self._shortened(CENTRING_RECIPE) if self.bounded and self.centred else None

    def _shortened(self, recipe: Recipe) -> Recipe:
        """Cut a recipe's epochs in the proportion in which the user has cut the flow's."""
        share = min(1, self.training.epochs / type(self).model_fields["training"].default.epochs)
        return recipe.model_copy(update={"epochs": max(1, round(share * recipe.epochs))})

    def member(self, index: int, parameters: int, summaries: int) -> Member:
        from sbi.neural_nets import posterior_nn

        build = posterior_nn(
            SBI_FLOWS[self.flow], hidden_features=self.hidden, num_transforms=self.transforms, **UNSCALED
        )
        flow = build(*example_batch(parameters, summaries))
        if not self.first_stage_recipe:
            return _Posterior(flow, summaries, self.bounded)
        _start_as_identity(flow)
        mixtures = self.mixtures if parameters <= MAX_PARAMETERS_FOR_MODES else 0
        return _CentredPosterior(flow, parameters, summaries, mixtures, self._shortened(MODES_RECIPE))


def _start_as_identity(flow: nn.Module) -> None:
    """Make a spline flow the identity, so that with few simulations it stays near the Gaussian approximation."""
    for transform in flow.modules():
        if hasattr(transform, "hyper"):  # zuko's network for the knots
            for weights in transform.hyper[-1].parameters():  # type: ignore[index,union-attr]
                nn.init.zeros_(weights)


class _Posterior(Member):
    """A flow that is conditioned on the last `features` columns of x."""

    def __init__(self, network: nn.Module, features: int, bounded: bool) -> None:
        super().__init__()
        self.network, self.features, self.bounded = network, features, bounded

    def draw(self, x: Tensor) -> tuple[Tensor, float]:
        features = x[:, -self.features :]
        if isinstance(self.network.net, Flow):
            normal = draw_from_spline_flow(self.network.net, features)
        else:
            normal = self.network.sample((1,), features)[0]  # type: ignore[operator]
        unit = (torch.special.ndtr(normal.double()) - EDGE_MARGIN) / (1 - 2 * EDGE_MARGIN)
        inside = ((unit > 0) & (unit < 1)).all(1, keepdim=True)
        return unit.where(inside, torch.nan), -unit.shape[1] * math.log1p(-2 * EDGE_MARGIN)

    def log_density(self, unit: Tensor, x: Tensor) -> Tensor:
        log_prob, features = self.network.log_prob, x[:, -self.features :]
        if not self.bounded:
            return log_prob(standardised(unit)[None], features)[0] + unit.shape[1] * math.log(12) / 2  # type: ignore[operator]
        # The margin keeps Φ⁻¹, and the density, finite on the cube's faces.
        normal = torch.special.ndtri(EDGE_MARGIN + (1 - 2 * EDGE_MARGIN) * unit)
        log_jacobian = (normal.square() + math.log(2 * math.pi)).sum(1) / 2
        return log_prob(normal[None], features)[0] + log_jacobian  # type: ignore[operator]


class _CentredPosterior(_Posterior):
    """A flow on the quantiles of a Gaussian approximation, mixed with any `Modes` that improve on it."""

    first_stage: Centring
    shares: Tensor  # the weight of the flow, and then that of each mixture

    def __init__(self, network: nn.Module, parameters: int, features: int, mixtures: int, recipe: Recipe) -> None:
        super().__init__(network, features, bounded=True)
        self.first_stage, self.recipe = Centring(parameters, features), recipe
        self.mixtures = nn.ModuleList(Modes(parameters, features) for _ in range(mixtures))
        self.register_buffer("shares", torch.eye(1 + mixtures)[0])

    def adapt(self, unit: np.ndarray, x: np.ndarray) -> None:
        self.first_stage.adapt(unit, x)

    def _log_density_of_part(self, part: int, unit: Tensor, x: Tensor) -> Tensor:
        """Return the log density (M,) of the flow for part 0, and otherwise that of one of the mixtures."""
        if part:
            return self.mixtures[part - 1](unit, x)
        log_gaussian, quantiles = self.first_stage(unit, x)
        return log_gaussian + super().log_density(quantiles, x)

    def loss(self, unit: Tensor, x: Tensor) -> Tensor:
        return -self._log_density_of_part(0, unit, x).mean()

    def log_density(self, unit: Tensor, x: Tensor) -> Tensor:
        parts = [(part, share) for part, share in enumerate(self.shares.tolist()) if share]
        return torch.stack(
            [self._log_density_of_part(part, unit, x) + math.log(share) for part, share in parts]
        ).logsumexp(0)

    def draw(self, x: Tensor) -> tuple[Tensor, float]:
        drawn_by = torch.multinomial(self.shares, len(x), replacement=True)
        unit, log_integral = x.new_empty(len(x), len(self.first_stage.factor), dtype=torch.float64), 0.0
        for part in drawn_by.unique().tolist():
            own = drawn_by == part
            if part:
                unit[own] = self.mixtures[part - 1].draw(x[own])  # type: ignore[operator]
            else:
                quantiles, log_integral = super().draw(x[own])
                points = self.first_stage.inverse(quantiles.nan_to_num(0.5), x[own])
                unit[own] = points.where(quantiles.isfinite(), torch.nan)
        return unit, float(self.shares[0]) * log_integral

    def finish(self, data: Data, key: Key) -> None:
        """Train mixtures for as long as they help, and weight the parts by the validation simulations."""
        held_out = data.load(data.validation_rows[:MAX_SIMULATIONS_FOR_MODES])
        with torch.no_grad():
            scores = [self._log_density_of_part(0, *held_out)]
            if (scores[0] - self.first_stage(*held_out)[0]).mean() < MIN_GAIN_OVER_GAUSSIAN:
                return
        subset = stream(*key, "modes").permutation(data.training_rows)[:MAX_SIMULATIONS_FOR_MODES]
        for part, mixture in enumerate(self.mixtures, 1):
            Trainer(
                mixture, Data(data.load, subset, data.validation_rows[: len(subset) // 8]), self.recipe, (*key, part)
            ).run()
            with torch.no_grad():
                scores.append(mixture(*held_out))
            self.shares[: part + 1] = _stacking_weights(torch.stack(scores, 1))
            if self.shares[0] > 0.5:
                return


def _stacking_weights(log_densities: Tensor) -> Tensor:
    """Find by EM the weights (K,) of the most likely mixture, from K log densities at N held-out points (N, K)."""
    shares = log_densities.new_ones(log_densities.shape[1])
    for _ in range(STACKING_STEPS):
        shares = (log_densities + shares.log()).softmax(1).mean(0)
    shares = shares * (shares >= MIN_SHARE)
    return shares / shares.sum()
