"""An example of a plug-in, with one part of each kind: two amplitudes are inferred from a noisy wave."""

import numpy as np
import torch
from scipy.special import logsumexp, softmax

import reion
from reion.plugins import Draws, Member, Network, Neural, Sampler, Simulation, Statistic


def basis(points):
    phases = 2 * np.pi * np.arange(points) / points
    return np.stack([np.sin(phases), np.cos(phases)])


@reion.register("wave")
class Wave(Simulation):
    points: int = 16
    noise: float = 0.3

    def simulate(self, values, rng):
        amplitudes = np.array([values["a"], values["b"]])
        return amplitudes @ basis(self.points) + self.noise * rng.standard_normal(self.points)


@reion.register("projections")
class Projections(Statistic):
    def compute(self, x):
        return basis(len(x)) @ x


@reion.register("one_layer")
class OneLayer(Network):
    def module(self, shape, outputs):
        return torch.nn.Linear(shape[0], outputs)


@reion.register("linear_gaussian")
class LinearGaussian(Neural):
    """A Gaussian likelihood whose mean is linear in the parameters."""

    def member(self, index, parameters, summaries):
        return LinearMean(parameters, summaries)


class LinearMean(Member):
    def __init__(self, parameters, summaries):
        super().__init__()
        self.mean, self.log_sigma = torch.nn.Linear(parameters, summaries), torch.nn.Parameter(torch.zeros(summaries))

    def log_density(self, unit, x):
        return torch.distributions.Normal(self.mean(4 * unit - 2), self.log_sigma.exp()).log_prob(x).sum(1)


@reion.register("importance")
class Importance(Sampler):
    """Draws from the prior, picked by their density."""

    proposals: int = 20_000

    def sample(self, density, draws, rng):
        points = rng.random((density.count, self.proposals, density.dimensions))
        log_density = density.of_all(points)
        weights = softmax(log_density, 1)
        unit = np.stack([rng.choice(own, draws, p=chances) for own, chances in zip(points, weights)])
        effective_size = 1 / np.square(weights).sum(1)
        return Draws(
            unit=unit,
            log_density=density.of_all(unit),
            log_norm=logsumexp(log_density, 1) - np.log(self.proposals),
            converged=effective_size > 50,
            r_hat=np.ones(density.count),
            effective_size=effective_size,
        )
