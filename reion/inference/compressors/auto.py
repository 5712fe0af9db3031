"""Compressor kind `auto`: any array as its values and some statistics of its texture, for the estimator to reduce.

Nothing is trained here. The estimator finds in its own simulations which combinations of these depend on the
parameters: see `estimators/reduction`.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reion.inference.compressors.base import MAX_SUMMARIES, Compressor
from reion.inference.prior import Prior

MIN_VALUES_FOR_TEXTURE = 17
BANDS, PIECES, MIN_PIECE = 20, 16, 8
QUANTILES = (0.0, 0.02, 0.16, 0.5, 0.84, 0.98, 1.0)


class Auto(Compressor):
    """Passes on at most 2048 values, averaged in blocks if there are more, and then their texture's statistics."""

    trains = False

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        return _ValuesAndTexture(shape)

    def values_to_reduce(self, shape: tuple[int, ...]) -> int:
        return math.prod(-(-length // block) for length, block in zip(shape, _block_sizes(shape)))


def _block_sizes(shape: tuple[int, ...]) -> list[int]:
    """Choose how many neighbours to average along each axis, longest first, to leave at most MAX_SUMMARIES values."""
    blocks = np.ones(len(shape), int)
    while (lengths := -(-np.array(shape) // blocks)).prod() > MAX_SUMMARIES:
        blocks[lengths.argmax()] += 1
    return blocks.tolist()


class _ValuesAndTexture(nn.Module):
    rings: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.blocks = shape, _block_sizes(shape)
        frequencies = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
        k = np.sqrt(sum(along**2 for along in np.ix_(*frequencies))).ravel()
        edges = np.geomspace(0.99 / max(shape), 1.01 * max(k.max(), 1 / max(shape)), BANDS + 1)
        rings = np.unique(np.digitize(k, edges), return_inverse=True)[1]  # 0 is the mean
        self.register_buffer("rings", torch.tensor(rings), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        values = x
        for axis, block in enumerate(self.blocks, 1):
            if block > 1:
                lines = values.movedim(axis, -1)
                means = functional.avg_pool1d(lines.reshape(len(x), -1, lines.shape[-1]), block, ceil_mode=True)
                values = means.view(*lines.shape[:-1], -1).movedim(-1, axis)
        if math.prod(self.shape) < MIN_VALUES_FOR_TEXTURE:
            return values.flatten(1)
        return torch.cat([values.flatten(1), self._texture(x)], 1)

    def _texture(self, x: Tensor) -> Tensor:
        """Measure what no linear combination of the values holds: their distribution, power and local scatter."""
        flat = x.flatten(1)
        mean, spread = flat.mean(1, keepdim=True), flat.std(1, keepdim=True)
        standard = (flat - mean) / spread.clamp(min=1e-300)
        ranks = [round(level * (flat.shape[1] - 1)) for level in QUANTILES]
        shape = [standard.sort(1).values[:, ranks], *(standard.pow(n).mean(1, keepdim=True).asinh() for n in (3, 4))]

        modes = torch.fft.rfftn(standard.view(x.shape), dim=tuple(range(1, x.ndim)), norm="forward").flatten(1)
        power = flat.new_zeros(len(x), int(self.rings.max()) + 1).index_add_(1, self.rings, modes.abs().square())
        pieces = standard.tensor_split(min(PIECES, flat.shape[1] // MIN_PIECE), 1)
        scatter = torch.stack([piece.diff(dim=1).square().mean(1) for piece in pieces], 1)
        variances = torch.cat([torch.ones_like(spread), power[:, 1:], scatter], 1)
        # The floors keep a blank observation finite.
        return torch.cat([mean, *shape, (variances + 1e-20).log() + 2 * spread.clamp(min=1e-30).log()], 1)
