"""What an interferometer makes of lightcones: thermal noise, its uv coverage, and the wedge cut out."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpc.streams import Key, stream
from reion.simulators.lightcone.cell_error import amplitude_factors


@dataclass(frozen=True)
class Response:
    """A telescope's noise and filter, on the sky's modes 0 ≤ u ≤ m and −m ≤ v ≤ m.

    The filter is a projection, so applying it twice is the same as applying it once.
    """

    noise: Tensor  # (m + 1, 2m + 1, slices): the rms of a mode's amplitude in mK
    kept: Tensor  # (m + 1, 2m + 1, boxes, n): 1 or 0 for each k∥ of each box

    def to(self, device: torch.device) -> Response:
        return Response(self.noise.to(device), self.kept.to(device))

    @functools.cached_property
    def _transforms(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Few of the sky's modes survive, so small matrix products beat FFTs."""
        reach, n = len(self.noise) - 1, self.kept.shape[-1]
        waves = np.exp(-2j * np.pi * np.arange(-reach, reach + 1)[:, None] * np.arange(n) / n)
        parts = np.stack([waves[reach:].real, waves[reach:].imag])
        with_mirror = np.where(np.arange(reach + 1) > 0, 2, 1)[:, None]
        real = parts.reshape(-1, n) / n, (parts * with_mirror).reshape(-1, n).T
        with torch.inference_mode(False):  # a later gradient may need them
            along_u, back_u = (self.noise.new_tensor(matrix) for matrix in real)
            along_v = torch.tensor(waves, dtype=torch.complex64, device=self.noise.device)
            return along_u, along_v / n, along_v.mH.contiguous(), back_u

    def fresh_noise(self, count: int) -> Tensor:
        """Draw standard normal values for `count` lightcones from torch's generator."""
        return torch.randn(count, *self.noise.shape, 2, device=self.noise.device)

    def fixed_noise(self, keys: list[Key]) -> Tensor:
        """Draw standard normal values for each key, which are the same on every device."""
        draws = [stream(*key).standard_normal((*self.noise.shape, 2), np.float32) for key in keys]
        return torch.from_numpy(np.stack(draws)).to(self.noise.device)

    def __call__(self, x: Tensor, normal: Tensor | None = None, cell_error: Tensor | None = None) -> Tensor:
        """Filter (B, n, n, slices) box by box, after adding the noise that standard `normal` draws stand for.

        `cell_error` (B, boxes) first raises the power of the sky's fine structure.
        """
        along_u, along_v, back_v, back_u = self._transforms
        halves = (along_u @ x.flatten(2)).unflatten(2, x.shape[2:]).chunk(2, 1)
        modes, by_box = along_v @ torch.complex(*halves), self.kept.shape[-2:]
        if cell_error is not None:
            factors = amplitude_factors(cell_error.to(x), len(self.noise) - 1, by_box[1])
            modes = torch.fft.ifft(torch.fft.fft(modes.unflatten(-1, by_box)) * factors).flatten(-2)
        if normal is not None:
            scaled = normal * self.noise[..., None]
            scaled[:, 1:] *= 0.5**0.5  # at u = 0, taking the real part below halves the variance instead
            modes = modes + torch.view_as_complex(scaled)
        boxes = torch.fft.fft(modes.unflatten(-1, by_box))
        lines = back_v @ torch.fft.ifft(boxes * self.kept).flatten(-2)
        return (back_u @ torch.cat([lines.real, lines.imag], 1).flatten(2)).view(x.shape)
