"""Batch normalisation that gives the same result however the batch is split between the ranks that train together."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpc.devices import rank_device
from hpc.errors import JobError
from hpc.ranks import world
from hpc.team import ALONE, training_team


class TeamBatchNorm(nn.Module):
    """Batch normalisation of (N, C, ...) with moments taken over all ranks of a `Team`.

    The synchronised layers of Horovod and torch cannot be used, because they work only on GPUs.
    """

    running_mean: Tensor
    running_var: Tensor
    momentum, eps = 0.1, 1e-5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.team = ALONE
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.team.size > 1:
            return _TeamNormalise.apply(x, self.weight, self.bias, self)
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps)


class PooledBatchNorm(TeamBatchNorm):
    """Batch normalisation of (N, C, ·, ·, ·) followed by max pooling.

    On a CPU the pooling is done first, which leaves the normalisation an eighth of the cells. The two commute as long
    as no weight is negative; the mean and the variance are still those of all cells.
    """

    def __init__(self, channels: int, window: list[int]) -> None:
        super().__init__(channels)
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling() or (self.weight < 0).any():
            return functional.max_pool3d(super().forward(x), self.window)
        if self.training:
            return _PoolThenNormalise.apply(x, self.weight, self.bias, self)
        return super().forward(functional.max_pool3d(x, self.window))


def _normalise(context: Any, x: Tensor, kept: Tensor, weight: Tensor, bias: Tensor, layer: TeamBatchNorm) -> Tensor:
    """Normalise the cells `kept` by the mean and variance of all cells `x` in the team's batch, with one all-reduce."""
    count = x.numel() // x.shape[1]
    mean, variance = (moment.double() for moment in torch.batch_norm_update_stats(x, None, None, 0.0))
    # In float64, E[x²] − E[x]² loses nothing that matters.
    sums = layer.team.sum(count * torch.stack([torch.ones_like(mean), mean, variance + mean**2]))
    total, mean = sums[0], sums[1] / sums[0]
    variance = (sums[2] / total - mean**2).clamp(min=0)
    total, mean, variance = (value.to(weight.dtype) for value in (total, mean, variance))
    layer.running_mean.lerp_(mean, layer.momentum)
    layer.running_var.lerp_(variance * total / (total - 1), layer.momentum)
    context.save_for_backward(x, kept, weight, mean, variance, total)
    context.layer = layer
    return functional.batch_norm(kept, mean, variance, weight, bias, eps=layer.eps)


def _gradients(context: Any, by_output: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute the backward pass, dx = w/σ (dy − ⟨dy⟩ − x̂ ⟨dy x̂⟩), with the means taken over the team's batch.

    Returns the first term for the cells that were kept, the other two for all cells, and the gradients of the weight
    and the bias.
    """
    x, kept, weight, mean, variance, total = context.saved_tensors
    layer = context.layer
    inverse_spread = (variance + layer.eps).rsqrt()
    # CUDA's kernel insists on a saved mean and 1/σ, even where it is given the running ones.
    by_kept, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward(
        by_output, kept, weight, mean, variance, mean, inverse_spread, False, layer.eps, [True] * 3
    )
    along_x, level = layer.team.sum(torch.stack([by_weight, by_bias])) / total
    slope = weight * inverse_spread**2 * along_x
    offset = weight * inverse_spread * level - slope * mean
    per_channel = (-1, *[1] * (x.ndim - 2))
    by_moments = torch.addcmul(-offset.view(per_channel).to(x.dtype), x, -slope.view(per_channel).to(x.dtype))
    return by_kept, by_moments, by_weight, by_bias


class _TeamNormalise(torch.autograd.Function):
    """The forward and backward pass of `TeamBatchNorm` on more than one rank."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: TeamBatchNorm) -> Tensor:
        return _normalise(context, x, x, weight, bias, layer)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        by_kept, by_moments, by_weight, by_bias = _gradients(context, gradients[0])
        return by_kept.add_(by_moments), by_weight, by_bias, None


class _PoolThenNormalise(torch.autograd.Function):
    """The forward and backward pass of `PooledBatchNorm` in training on a CPU."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: PooledBatchNorm) -> Tensor:
        pooled, context.places = functional.max_pool3d(x, layer.window, return_indices=True)
        return _normalise(context, x, pooled, weight, bias, layer)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        by_pooled, by_moments, by_weight, by_bias = _gradients(context, gradients[0])
        by_x = by_moments.movedim(1, -1).contiguous()
        places, values = (pooled.movedim(1, -1).flatten(1, -2) for pooled in (context.places, by_pooled))
        by_x.flatten(1, -2).scatter_add_(1, places, values)
        return by_x.movedim(-1, 1), by_weight, by_bias, None


def try_team_on_gpus() -> str:
    """Test training on the GPUs with a forward pass, a backward pass and a sum, and name the back end. Collective."""
    device = rank_device("cuda")
    with training_team(world().size, device) as team:
        assert team is not None
        layer = TeamBatchNorm(1).to(device)
        layer.team = team
        layer(torch.full((2, 1), float(team.rank), device=device)).sum().backward()
        count = team.sum(torch.ones(1, device=device)).item()
    if count != team.size:
        raise JobError(f"a sum of 1 over {team.size} ranks gave {count}")
    return team.backend
