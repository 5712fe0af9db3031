"""Layers that the 3D networks share. Activations are (B, C, n, n, slices), stored channels-last."""

import functools
from collections import Counter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hpc.normalisation import TeamBatchNorm

MIN_SLICES_FOR_FOURIER = 300  # in a batch, to repay transforming the kernels
MAX_SKY_FOR_FOURIER = 32  # cells a side; the transform is a matrix, whose size grows as the fourth power


class FoldedConv3d(nn.Conv3d):
    """An unpadded stride-2 convolution of (B, n, n, slices) with one input channel.

    It is computed at stride 1 on 2×2×2 blocks folded into 8 channels, with the kernel folded likewise:
    the same function, in a form that convolution libraries are much faster at. An odd kernel has to be padded
    for that, so a CPU folds one of 5 or more cells along the line of sight only.
    """

    def __init__(self, filters: int, kernel: int) -> None:
        super().__init__(1, filters, kernel, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.kernel_size[0]
        folds = [1, 1, 2] if x.is_cpu and kernel % 2 and kernel >= 5 else [2, 2, 2]
        taps = [-(-kernel // fold) for fold in folds]
        blocks = [(length - kernel) // 2 * 2 // fold + tap for length, fold, tap in zip(x.shape[1:], folds, taps)]
        stride = [2 // fold for fold in folds]
        return functional.conv3d(_fold(x, blocks, folds), _fold(self.weight[:, 0], taps, folds), self.bias, stride)


def _fold(cubes: Tensor, blocks: list[int], folds: list[int]) -> Tensor:
    """Cut or zero-pad cubes (B, ·, ·, ·) to folds × blocks, and return them as (B, cells of a block, *blocks)."""
    missing = [count * fold - length for count, fold, length in zip(blocks, folds, cubes.shape[1:])]
    if any(missing):
        cubes = functional.pad(cubes, [side for cells in missing[::-1] for side in (0, cells)])
    split = cubes.reshape(len(cubes), blocks[0], folds[0], blocks[1], folds[1], blocks[2], folds[2])
    return split.permute(0, 1, 3, 5, 2, 4, 6).reshape(len(cubes), *blocks, -1).permute(0, 4, 1, 2, 3)


class PaddedConv3d(nn.Conv3d):
    """A convolution with one cell of zero padding. On a CPU, a large one is done in the Fourier modes of the sky."""

    def __init__(self, inputs: int, filters: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, filters, kernel, stride, padding=1)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        suits = self.stride[0] == 1 and self.kernel_size[0] >= 5 and max(x.shape[2:4]) <= MAX_SKY_FOR_FOURIER
        if x.is_cpu and suits and len(x) * x.shape[-1] >= MIN_SLICES_FOR_FOURIER:
            return self.by_fourier(x)
        return super().forward(x)

    def by_fourier(self, x: Tensor) -> Tensor:
        """Each mode of the sky has its own convolution along the line of sight, which saves a factor of k²/2.

        A complex product is written as a real 2 × 2 matrix. Every step is a convolution, because torch has
        fast kernels for those on every make of processor.
        """
        count, inputs, *sky, slices = x.shape
        kernel, filters = self.kernel_size[0], self.out_channels
        to_modes, kernel_to_modes, from_modes = (m.to(x.dtype) for m in _sky_transforms(*sky, kernel))
        modes = len(to_modes) // 2
        taps = self.weight.permute(2, 3, 0, 4, 1).reshape(kernel**2, -1)
        real, imaginary = (kernel_to_modes @ taps).view(modes, 2, filters, kernel, inputs).unbind(1)
        blocks = torch.stack([torch.cat([real, imaginary], -1), torch.cat([-imaginary, real], -1)], 1)
        weight = blocks.view(-1, 1, kernel, 2 * inputs).permute(0, 3, 1, 2)

        spectra = _mix(to_modes, x.permute(0, 4, 2, 3, 1).reshape(count * slices, -1, inputs))
        spectra = spectra.reshape(count, 1, slices, -1).permute(0, 3, 1, 2)
        products = functional.conv2d(spectra, weight, padding=(0, 1), groups=modes)
        y = _mix(from_modes, products.permute(0, 2, 3, 1).reshape(-1, 2 * modes, filters))
        y = y.view(count, -1, *[side + 3 - kernel for side in sky], filters).permute(0, 4, 2, 3, 1)
        return y.contiguous(memory_format=torch.channels_last_3d) + self.bias.view(-1, 1, 1, 1)  # type: ignore[union-attr]


def _mix(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply a matrix (m, n) to values (slices, n, channels)."""
    return functional.conv1d(values.contiguous(), matrix[:, :, None])


@functools.cache
@torch.inference_mode(False)
def _sky_transforms(rows: int, columns: int, kernel: int) -> tuple[Tensor, Tensor, Tensor]:
    """Real matrices: from a padded sky to its modes, from a kernel to its modes, and from modes to the output.

    The transform is periodic, so one cell of padding serves both sides of the sky. Of each pair ±k only one is
    kept, as its real and its imaginary part.
    """
    period = np.array([rows + 1, columns + 1])
    pairs = Counter(min(k, tuple(-np.array(k) % period)) for k in np.ndindex(*period))
    wavevectors = 2 * np.pi * np.array(list(pairs)) / period

    def waves(*shape: int, first: int = 0) -> np.ndarray:
        phases = wavevectors @ (np.indices(shape).reshape(2, -1) + first)
        return np.stack([np.cos(phases), -np.sin(phases)], 1).reshape(2 * len(pairs), -1)

    weights = np.repeat(list(pairs.values()), 2) / period.prod()
    from_modes = np.ascontiguousarray(waves(rows + 3 - kernel, columns + 3 - kernel).T * weights)
    return torch.tensor(waves(rows, columns, first=1)), torch.tensor(waves(kernel, kernel)), torch.tensor(from_modes)


def normalised(layer: nn.Module, channels: int) -> list[nn.Module]:
    """Follow a layer with batch normalisation and a ReLU."""
    return [layer, TeamBatchNorm(channels), nn.ReLU(inplace=True)]


def turned_sky(x: Tensor) -> Tensor:
    """Shift and reflect the periodic sky of lightcones (B, n, n, slices) at random."""
    for axis in (1, 2):
        length = x.shape[axis]
        direction, shift = (
            2 * torch.randint(2, (), device=x.device) - 1,
            torch.randint(length, (), device=x.device),
        )
        x = x.index_select(axis, (direction * torch.arange(length, device=x.device) + shift) % length)
    return x
