"""The UV background by a direct sum along every ray: slow, and the reference for the fast one."""

import numpy as np
import torch
from torch import fft

from reion.simulators.forest.background import attenuation_kernel, mean_transmission

SAMPLES_PER_RAY = 32


class RaySums:
    """Γ(x) = Σ_s ε_s exp(−∫κ) / 4πr², with the opacity sampled along the straight line from s to x.

    Both ends of a ray are spread evenly along its way through their cells.
    """

    def __init__(self, emissivity, mfp):
        n, self.mfp = len(emissivity), mfp
        steps = np.fft.fftfreq(n, 1 / n).astype(int)
        offsets = np.stack(np.meshgrid(steps, steps, steps, indexing="ij"), -1).reshape(-1, 3)
        # The ray from a cell to itself is as long as the radius of a sphere of the cell's volume.
        lengths = torch.tensor(np.linalg.norm(offsets, axis=1).clip(min=0.62), dtype=torch.float32)[:, None]
        crossed = np.rint(offsets[:, None] * (np.arange(SAMPLES_PER_RAY)[:, None] + 0.5) / SAMPLES_PER_RAY).astype(int)
        cells = torch.tensor(np.ravel_multi_index(np.moveaxis(crossed, -1, 0), (n, n, n), mode="wrap"))
        paths = torch.zeros(n**3, n**3).scatter_add_(1, cells, lengths.expand_as(cells) / SAMPLES_PER_RAY)
        rays, last = torch.arange(n**3), cells[:, -1]
        self.ends, self.offsets = paths[1:, 0].clone(), offsets[1:]  # a ray is as long in its last cell as in its first
        paths[:, 0] = paths[rays, last] = 0
        self.paths = fft.rfftn(paths.view(-1, n, n, n)[1:], dim=(1, 2, 3))
        kernel = attenuation_kernel(n, mfp).flatten()
        dilution = (kernel * (lengths[:, 0] / mfp).exp())[1:, None, None, None]
        self.light = torch.stack([emissivity.roll(tuple(offset), (0, 1, 2)) for offset in offsets[1:]]) * dilution
        self.own_light = emissivity * kernel[0] / (mfp * np.expm1(-0.62 / mfp))

    def __call__(self, opacity):
        modes, gamma = fft.rfftn(opacity), self.own_light * (-0.62 * opacity).expm1() / opacity
        ends = {}
        for end in self.ends.unique().tolist():
            uniform = torch.tensor(end / self.mfp)
            ends[end] = mean_transmission(2 * end * opacity) / mean_transmission(2 * uniform) * (-uniform).exp()
        for start in range(0, len(self.ends), 64):
            rays = slice(start, start + 64)
            own = [ends[end] for end in self.ends[rays].tolist()]
            both = torch.stack([end * end.roll(tuple(o), (0, 1, 2)) for end, o in zip(own, self.offsets[rays])])
            depth = fft.irfftn(self.paths[rays] * modes, s=opacity.shape).clamp_(max=60)
            gamma += (self.light[rays] * both * depth.neg_().exp_()).sum(0)
        return gamma
