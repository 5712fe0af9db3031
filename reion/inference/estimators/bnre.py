"""Estimator kind `bnre`: the ratio p(x | θ) / p(x), by balanced neural ratio estimation.

A classifier d = σ(log r) tells joint pairs from shuffled ones, with the loss of Delaunoy et al. (2022):

    −½ ⟨log d⟩_joint − ½ ⟨log (1 − d)⟩_shuffled + γ (⟨d⟩_joint + ⟨d⟩_shuffled − 1)²
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import softplus

from hpc.training import Recipe
from reion.inference.estimators.base import UNSCALED, Member, Neural, example_batch, standardised


class Bnre(Neural):
    """A ResNet classifier. `gamma` is the weight γ of the balance term, which makes posteriors conservative."""

    gamma: float = Field(100.0, ge=0)
    # The balance term makes the loss noisy and slow to fall, so this trains longer and more gently.
    training: Recipe = Recipe(
        learning_rate=0.006, weight_decay=0.03, batch_size="auto", epochs=50, schedule="cosine", clip_norm=5.0
    )

    linear_in_normal_parameters = True

    def member(self, index: int, parameters: int, summaries: int) -> Member:
        from sbi.neural_nets import classifier_nn

        build = classifier_nn("resnet", hidden_features=self.hidden, **UNSCALED)
        return _Ratio(build(*example_batch(parameters, summaries)), self.gamma)


class _Ratio(Member):
    """A classifier whose logit is the log of the likelihood-to-evidence ratio."""

    def __init__(self, network: nn.Module, gamma: float) -> None:
        super().__init__()
        self.network, self.gamma = network, gamma

    def log_density(self, unit: Tensor, x: Tensor) -> Tensor:
        return self.network(standardised(unit), x).view(-1)

    def loss(self, unit: Tensor, x: Tensor) -> Tensor:
        # A batch is in random order, so its neighbour's θ is a draw from the marginal.
        joint, shuffled = self.log_density(torch.cat([unit, unit.roll(1, 0)]), x.repeat(2, 1)).chunk(2)
        cross_entropy = (softplus(-joint) + softplus(shuffled)).mean() / 2
        return cross_entropy + self.gamma * (joint.sigmoid() + shuffled.sigmoid() - 1).mean().square()
