"""A fluctuating UV background, after Davies & Furlanetto (2016). Lengths here are in cells.

    Γ(x) = Σ_s ε_s exp(−τ(x, s)) / 4πr²,    κ ∝ Δ Γ^(−2/3),    1 / ⟨κ⟩ = λ

Here Γ is the photoionization rate, ε the emissivity, κ the opacity, Δ the density and λ the mean free path.

The sum over sources is split into shells in r. In each shell, τ is taken as half a path through the surroundings
of x plus half a path through the surroundings of s, which turns the shell's sum into one convolution. The opacity
of the surroundings is weighted by Γ, because light travels where the gas is transparent.

Γ is the mean over a cell, so the cell's own opacity dims it by (1 − e^−τ) / τ, with τ taken across the cell. With the
value at the centre, e^−τ/2, a dense cell could be either lit or dark at the same λ, and Γ would jump as λ changes.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, fft

from hpc.errors import JobError
from reion.cosmology.fields import frequencies
from reion.cosmology.grids import SPHERE_PER_CUBE

SHELL_EDGES = (0.0, 1.5, 3.2, 7.0, 16.0, np.inf)
NEAR_CELLS = 3  # within this distance of a source, the kernel is averaged over each cell
SUBCELLS = 8  # points along each side of a cell for that average
TOLERANCE = 3e-3  # the iteration ends when ln Γ changes by less than this (rms)
MAX_ITERATIONS = 200
MIN_GAMMA = 1e-4  # in units of the mean Γ


def _radii(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the distance from the origin of every point of the grid with these three axes."""
    return np.sqrt(x[:, None, None] ** 2 + y[:, None] ** 2 + z**2)


def attenuation_kernel(cells: int, mfp: float) -> Tensor:
    """Return exp(−r/λ) / 4πr² on a periodic grid, against the offset from a source. The kernel sums to λ.

    Light from beyond the nearest periodic images is spread evenly.
    """

    def profile(r: np.ndarray) -> np.ndarray:
        return np.exp(-r / mfp) / (4 * np.pi * np.maximum(r, 1e-9) ** 2)

    steps = np.arange(cells // 2 + 1.0)
    images = itertools.product((steps, steps - cells, steps + cells), repeat=3)
    octant = sum((profile(_radii(*image)) for image in itertools.islice(images, 1, None)), np.zeros(1))
    nearest = profile(_radii(steps, steps, steps))
    near = min(NEAR_CELLS + 1, len(steps))
    fine = (np.arange(near * SUBCELLS) + 0.5) / SUBCELLS - 0.5
    inner = _radii(fine, fine, fine)
    # Inside the sphere that the source's cell holds, the integral is known exactly.
    averaged = np.where(inner > 0.5, profile(inner), 0).reshape(*(near, SUBCELLS) * 3).mean((1, 3, 5))
    averaged[0, 0, 0] -= mfp * np.expm1(-0.5 / mfp)
    nearest[:near, :near, :near] = averaged
    mirror = np.abs(frequencies(cells))
    kernel = (octant + nearest)[np.ix_(mirror, mirror, mirror)]
    missing = mfp - kernel.sum()
    kernel = kernel + missing / cells**3 if mfp > cells / 8 else kernel * mfp / kernel.sum()
    return torch.tensor(kernel, dtype=torch.float32)


class Transfer:
    """One step of radiative transfer: computes Γ from an emissivity and an opacity whose mean is 1 / `mfp`.

    The result is exact for a uniform opacity. With `cell_mean=False`, rays are attenuated from the centre of one cell
    to the centre of another.
    """

    def __init__(self, cells: int, mfp: float, cell_mean: bool = True) -> None:
        self.mfp, self.shape, self.cell_mean = mfp, (cells,) * 3, cell_mean
        kernel, offsets = attenuation_kernel(cells, mfp), frequencies(cells).astype(np.float32)
        radius = torch.from_numpy(_radii(offsets, offsets, offsets))
        dilution = (radius**-2).nan_to_num(posinf=0)
        self.own_cell = float(kernel[0, 0, 0])
        self.shells = []
        for inner, outer in itertools.pairwise(SHELL_EDGES):
            shell = kernel * ((radius > inner) & (radius <= outer))
            if shell.sum() > 1e-6 * mfp:
                half_path = float((shell * radius).sum() / shell.sum()) / 2
                surroundings = fft.rfftn(dilution * (max(half_path, 1) - radius + 0.5).clamp(0, 1)).real
                self.shells.append((half_path, fft.rfftn(shell).real.contiguous(), surroundings.contiguous()))

    def __call__(self, emissivity: Tensor, opacity: Tensor, gamma: Tensor) -> Tensor:
        """Return a new estimate of Γ. `gamma` is the previous estimate, which weights the opacity."""
        own_path = SPHERE_PER_CUBE * opacity
        result = emissivity * (-own_path).expm1() / opacity
        result *= self.own_cell / (self.mfp * np.expm1(-SPHERE_PER_CUBE / self.mfp))
        if self.cell_mean:
            uniform_path = torch.tensor(SPHERE_PER_CUBE / self.mfp)
            own_path = uniform_path - (mean_transmission(2 * own_path) / mean_transmission(2 * uniform_path)).log_()
        weighted_opacity, weights = fft.rfftn(opacity * gamma), fft.rfftn(gamma)
        for half_path, shell, surroundings in self.shells:
            nearby = self._field(weighted_opacity * surroundings).div_(
                self._field(weights * surroundings).clamp_(min=1e-9)
            )
            depth = nearby.clamp_(min=0).mul_(max(half_path - SPHERE_PER_CUBE, 0)).add_(own_path)
            correction = depth.neg_().add_(max(half_path, SPHERE_PER_CUBE) / self.mfp).clamp_(min=-30).exp_()
            result.addcmul_(correction, self._field(fft.rfftn(emissivity * correction).mul_(shell)).clamp_(min=0))
        return result

    def _field(self, modes: Tensor) -> Tensor:
        return fft.irfftn(modes, s=self.shape)


def mean_transmission(depth: Tensor) -> Tensor:
    """Return the mean of e^−τ through a slab of this optical depth."""
    return -(-depth).expm1() / depth


def opacity_of(density: Tensor, gamma: Tensor, mfp: float) -> Tensor:
    """Return the opacity κ ∝ Δ Γ^(−2/3), scaled so that its mean is 1 / `mfp`."""
    opacity = gamma.log().mul_(-2 / 3).exp_().mul_(density)
    return opacity.div_(opacity.mean() * mfp)


def normalised(gamma: Tensor) -> Tensor:
    """Return Γ / ⟨Γ⟩, with a floor that keeps the opacity finite."""
    return (gamma / gamma.mean()).clamp_(min=MIN_GAMMA)


def solve(
    density: Tensor, emissivity: Tensor, mfp: float, gamma: Tensor | None = None, cell_mean: bool = True
) -> Tensor:
    """Iterate to the Γ / ⟨Γ⟩ that is consistent with its own opacity, starting from `gamma` or from a uniform field."""
    transfer = Transfer(len(density), mfp, cell_mean)
    gamma = torch.ones_like(density) if gamma is None else gamma
    for _ in range(MAX_ITERATIONS):
        previous, gamma = gamma, normalised(transfer(emissivity, opacity_of(density, gamma, mfp), gamma))
        if (gamma / previous).log_().square_().mean() < TOLERANCE**2:
            return gamma
    raise JobError(f"the UV background did not converge for a mean free path of {mfp:.3g} cells")


def solve_series(density: Tensor, emissivity: Tensor, mfps: np.ndarray, cell_mean: bool = True) -> Iterator[Tensor]:
    """Yield ln Γ for each of a series of mean free paths that fall by a constant factor.

    Each iteration starts from an extrapolation of the two solutions before it.
    """
    last = earlier = torch.zeros_like(density)
    for step, mfp in enumerate(mfps):
        guess = normalised((2 * last - earlier if step > 1 else last).exp())
        earlier, last = last, solve(density, emissivity, float(mfp), guess, cell_mean).log()
        yield last
