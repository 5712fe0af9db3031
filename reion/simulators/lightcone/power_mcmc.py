"""The `[power_mcmc]` section: the comparison of Zhao et al. (2022), an MCMC on power spectra in the manner of 21CMMC.

    ln L = −½ Σ (P(θ) − P_mock)² / σ²,    σ² = P_mock² (1/N + ε²),

over the spherical bands of every box, where a band has N modes and ε is the model's error. P(θ) is a cubic spline
through a grid around the mock, simulated on the mock's first realisation.
"""

import numpy as np
import torch
from pydantic import Field
from scipy.interpolate import NdBSpline, make_interp_spline
from torch import Tensor

from hpc.settings import Settings
from reion.inference.samplers.base import LogDensity
from reion.inference.samplers.emcee import Emcee

PROBES = 7
FAINTEST_POWER = 1e-6  # of the brightest band; a blank box has no sample variance


class PowerMcmc(Settings):
    """The [power_mcmc] table, which sets the bands, the grid of model spectra and the sampler."""

    bands: int = Field(8, ge=1, le=64)
    model_error: float = Field(0.15, ge=0, le=1)  # 21CMMC's default
    nodes: int = Field(11, ge=4, le=101)  # a side of the grid
    half_width: float = Field(0.3, gt=0, le=1)  # of the grid, as a part of the prior's range
    emcee: Emcee = Emcee(sampler="emcee", walkers=200, steps=3250, burn_in=250)


class Window:
    """The part of the prior's unit square that one mock's grid covers. Its own unit square is `local`."""

    def __init__(self, settings: PowerMcmc, centre: np.ndarray) -> None:
        self.low, self.high = ((centre + side * settings.half_width).clip(0, 1) for side in (-1, 1))
        self.axis = np.linspace(0, 1, settings.nodes)

    def to_prior(self, local: np.ndarray) -> np.ndarray:
        return self.low + local * (self.high - self.low)

    def points(self, rng: np.random.Generator) -> np.ndarray:
        """The nodes, and then random probes of the interpolation in the middle half."""
        nodes = np.stack(np.meshgrid(self.axis, self.axis, indexing="ij"), -1).reshape(-1, 2)
        return np.concatenate([nodes, rng.uniform(0.25, 0.75, (PROBES, 2))])

    def cuts_off(self, local: np.ndarray) -> bool:
        """Whether draws (n, 2) reach an edge of the grid that is not the prior's."""
        low, high = np.quantile(local, [0.01, 0.99], axis=0)
        return bool((((low < 0.02) & (self.low > 0)) | ((high > 0.98) & (self.high < 1))).any())


class SpectrumLikelihood:
    """The Gaussian likelihood of the mocks' power spectra.

    `spectra` are those at `Window.points`, `mocks` the observed ones, and `modes` their N. Bands are the last axis.
    """

    def __init__(
        self, window: Window, spectra: np.ndarray, mocks: np.ndarray, modes: np.ndarray, model_error: float
    ) -> None:
        nodes = spectra[:-PROBES].reshape(len(window.axis), len(window.axis), -1)
        along_first = make_interp_spline(window.axis, nodes)
        self.model = NdBSpline(
            (along_first.t,) * 2, make_interp_spline(window.axis, along_first.c, axis=1).c.swapaxes(0, 1), 3
        )
        self.probed, self.mocks = spectra[-PROBES:], mocks
        relative = np.sqrt(1 / modes + model_error**2)
        self.sigma = np.where(mocks > FAINTEST_POWER * mocks.max(), mocks * relative, np.inf)

    def interpolation_error(self, probes: np.ndarray) -> float:
        """Return the spline's rms error over the probes and bands, in units of σ."""
        return float(np.sqrt(np.mean(((self.model(probes) - self.probed) / self.sigma[0]) ** 2)))

    @property
    def density(self) -> LogDensity:
        def log_likelihood(local: Tensor, which: Tensor) -> Tensor:
            rows = which.numpy()
            misses = (self.model(local.numpy().clip(0, 1)) - self.mocks[rows]) / self.sigma[rows]
            return torch.from_numpy(-np.square(misses).sum(1) / 2)

        return LogDensity(log_likelihood, len(self.mocks), 2)
