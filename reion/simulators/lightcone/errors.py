"""Small errors that no file states. A model is trained over them, so its posteriors are marginalised over them.

A lightcone x is taken to arrive as g (x + n): the gain g is one number, and n is white noise of unknown rms.

A compressor that has seen only those errors reads the slightest blur as a change of the parameters, long before the
data check can see it. So it is also shown harsher ones, up to the sizes that the check flags. The estimator is not.
"""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hpc.settings import Added, Settings
from hpc.streams import Key, stream

NOISELESS_SHARE = 0.1  # a clean simulation is the commonest input, so it must not lie at the edge of the training set
NO_ERRORS = {"gain_rms": 0.0, "max_noise_mk": 0.0, "draws": 1}

# Harsh errors. Each of the four is present in half of the draws.
HARSH_GAIN, HARSH_NOISE = 10.0, 2.0  # in units of `gain_rms` and of `max_noise_mk`
MAX_BLUR = 0.06  # the weight of each neighbour on the sky, as in a Gaussian of 0.43 cells
MAX_INTERPOLATION = 0.2  # the weight of the next slice


class Errors(Settings):
    """The [errors] table, which gives the sizes of the errors of gain and of the white noise."""

    gain_rms: Annotated[float, Added(edition=2, before=0.0), Field(ge=0, le=0.5)] = 0.03  # of ln g
    max_noise_mk: Annotated[float, Added(edition=2, before=0.0), Field(ge=0, le=1000)] = 1.0  # rms in a cell
    draws: Annotated[int, Added(edition=2, before=1), Field(ge=1, le=100)] = 3  # where statistics are cached

    @property
    def are_on(self) -> bool:
        return self.gain_rms > 0 or self.max_noise_mk > 0

    def fresh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Add noise from torch's generator to lightcones (B, n, n, slices), and draw a gain (B, 1, 1, 1) for each."""
        one_each = x[:, :1, :1, :1]
        rms = self._noise_rms(torch.rand_like(one_each))
        return x.addcmul(torch.randn_like(x), rms), (self.gain_rms * torch.randn_like(one_each)).exp()

    def fixed(self, x: Tensor, keys: list[Key]) -> tuple[Tensor, Tensor]:
        """Do as `fresh`, but give each lightcone the errors of its key, which are the same on every device."""
        noisy, gains = torch.empty_like(x), []
        for clean, target, key in zip(x, noisy, keys, strict=True):
            rng = stream(*key, "errors")
            gains.append(np.exp(self.gain_rms * rng.standard_normal()))
            if rms := float(self._noise_rms(torch.tensor(rng.random()))):
                torch.add(clean, _white_noise(rng, clean), alpha=rms, out=target)
            else:
                target.copy_(clean)
        return noisy, x.new_tensor(gains).view(-1, 1, 1, 1)

    def harsh(self, x: Tensor, keys: list[Key]) -> tuple[Tensor, Tensor]:
        """Do as `fixed`, with larger gains and noise, blur on the sky and interpolation along the line of sight."""
        spoilt, gains = [], []
        for cube, key in zip(x, keys, strict=True):
            rng = stream(*key, "harsh errors")
            gain, noise, blur, interpolation = rng.random(4) * rng.integers(2, size=4)
            gains.append(np.exp(self.gain_rms * (HARSH_GAIN * gain + 1) * rng.standard_normal()))
            for axis in (0, 1) if blur else ():
                neighbours = cube.roll(1, axis).add_(cube.roll(-1, axis)).mul_(0.5)
                cube = neighbours.lerp_(cube, 1 - 2 * MAX_BLUR * blur**2)
            if interpolation:
                following = torch.cat([cube[..., 1:], cube[..., -1:]], -1)
                cube = following.lerp_(cube, 1 - MAX_INTERPOLATION * interpolation**2)
            if noise:
                cube = _white_noise(rng, cube).mul_(HARSH_NOISE * self.max_noise_mk * noise).add_(cube)
            spoilt.append(cube)
        return torch.stack(spoilt), x.new_tensor(gains).view(-1, 1, 1, 1)

    def _noise_rms(self, uniform: Tensor) -> Tensor:
        return self.max_noise_mk * (uniform - NOISELESS_SHARE).clamp(min=0) / (1 - NOISELESS_SHARE)


def _white_noise(rng: np.random.Generator, like: Tensor) -> Tensor:
    """Draw standard normal values of 16 bits each, which cost a third as much as numpy's. They reach 4.3σ."""
    bits = rng.bit_generator.random_raw(-(-like.numel() // 4)).view(np.int16)[: like.numel()]
    uniform = torch.from_numpy(bits).to(like.device).to(like.dtype).add_(0.5).mul_(2.0**-15)
    return uniform.erfinv_().mul_(2**0.5).view(like.shape)
