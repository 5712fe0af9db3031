"""Ordinary problems whose likelihood is known, so that a learned posterior can be held against the exact one.

Each has a uniform prior, `simulate(theta, rng)` as simulator kind `python` wants it, and `log_likelihood(theta, x)` for
points (M, d) and one observation.
"""

import numpy as np
from scipy import stats
from scipy.signal import lfilter
from scipy.special import softmax


class GaussianNoise:
    """x = mean(θ) + noise. With `correlation`, neighbouring points of the noise are correlated by that much."""

    def __init__(self, prior, simulations, mean, noise, correlation=0.0):
        self.prior, self.simulations, self.mean, self.noise, self.rho = prior, simulations, mean, noise, correlation

    def simulate(self, theta, rng):
        mean = self.mean(*theta)
        noise = rng.standard_normal(mean.shape)
        if self.rho:
            noise[1:] *= np.sqrt(1 - self.rho**2)
            noise = lfilter([1], [1, -self.rho], noise)
        return mean + self._sigma(theta) * noise

    def _sigma(self, theta):
        return self.noise(*theta) if callable(self.noise) else self.noise

    def log_likelihood(self, theta, x):
        columns = theta.T.reshape(-1, len(theta), *[1] * x.ndim)
        sigma = self._sigma(columns) * np.ones((len(theta), *x.shape))
        residuals = ((x - self.mean(*columns)) / sigma).reshape(len(theta), -1)
        if self.rho:
            residuals[:, 1:] = (residuals[:, 1:] - self.rho * residuals[:, :-1]) / np.sqrt(1 - self.rho**2)
        return -np.square(residuals).sum(1) / 2 - np.log(sigma).reshape(len(theta), -1).sum(1)


class Counts:
    """Poisson counts of a falling spectrum."""

    prior, simulations = {"log10_amplitude": [0.0, 4.0], "index": [0.5, 2.5]}, 10_000

    def _rates(self, log10_amplitude, index):
        return 10**log10_amplitude * np.linspace(1, 10, 100) ** -index

    def simulate(self, theta, rng):
        return rng.poisson(self._rates(*theta))

    def log_likelihood(self, theta, x):
        return stats.poisson.logpmf(x, self._rates(*theta.T[..., None])).sum(1)


class RandomField:
    """A periodic 64 × 64 Gaussian field with a power-law spectrum. Its mean says nothing."""

    prior, simulations = {"amplitude": [0.5, 2.0], "slope": [0.0, 3.0]}, 5000
    k = np.hypot(*np.ix_(*[np.fft.fftfreq(64)] * 2)).clip(min=1 / 64) / 0.2

    def simulate(self, theta, rng):
        modes = np.fft.fft2(rng.standard_normal(self.k.shape))
        return np.fft.ifft2(modes * theta[0] * self.k ** (-theta[1] / 2)).real

    def log_likelihood(self, theta, x):
        k, ring = np.unique(self.k, return_inverse=True)
        seen = np.bincount(ring.ravel(), np.abs(np.fft.fft2(x, norm="ortho")).ravel() ** 2)
        power = theta[:, :1] ** 2 * k ** -theta[:, 1:]
        return -(seen / power + np.bincount(ring.ravel()) * np.log(power)).sum(1) / 2


def exact_widths(problem, x, truth, draws, rng, points=1500):
    """The exact posterior's standard deviations (d,), by adaptive importance sampling.

    The first proposal lies around the truth and is as wide as some `draws` (n, d); the result does not depend on them.
    """
    low, high = np.array(list(problem.prior.values())).T
    mean, covariance = truth, np.atleast_2d(np.cov(draws.T))
    for attempt in range(12):
        proposal = stats.multivariate_t(mean, 1.5 * covariance, df=5, seed=rng)
        theta = proposal.rvs(points).reshape(points, -1)
        theta = theta[((theta > low) & (theta < high)).all(1)]
        weights = softmax(problem.log_likelihood(theta, x) - proposal.logpdf(theta))
        mean, effective_size = weights @ theta, 1 / (weights @ weights)
        found = ((theta - mean).T * weights) @ (theta - mean)
        if attempt and effective_size > points / 5:
            return np.sqrt(np.diag(found))
        covariance = found + (0.2 * covariance if effective_size < 30 else 0)
    raise RuntimeError(f"importance sampling did not settle at {truth}")


def _grid(count):
    return np.linspace(0, 1, count)


def _blob(brightness, x, y):
    return brightness * np.exp(-((_grid(64)[:, None] - x) ** 2 + (_grid(64) - y) ** 2) / (2 * 0.1**2))


PROBLEMS = {
    "decay": GaussianNoise({"rate": [0.1, 4.0]}, 10_000, lambda rate: 3 * np.exp(-5 * rate * _grid(500)), 0.15),
    "decay_and_level": GaussianNoise(
        {"height": [1.0, 5.0], "rate": [0.5, 4.0], "level": [-1.0, 1.0]},
        10_000,
        lambda height, rate, level: height * np.exp(-5 * rate * _grid(1000)) + level,
        0.2,
    ),
    "wave": GaussianNoise(
        {"height": [0.5, 2.0], "cycles": [2.0, 8.0], "phase": [0.0, 3.0]},
        10_000,
        lambda height, cycles, phase: height * np.sin(2 * np.pi * cycles * _grid(1000) + phase),
        0.5,
    ),
    "emission_line": GaussianNoise(
        {"height": [1.0, 3.0], "centre": [0.2, 0.8], "width": [0.02, 0.08]},
        10_000,
        lambda height, centre, width: height * np.exp(-(((_grid(1000) - centre) / width) ** 2) / 2),
        0.3,
    ),
    "correlated_noise": GaussianNoise(
        {"height": [1.0, 3.0], "cycles": [1.0, 3.0]},
        10_000,
        lambda height, cycles: height * np.cos(2 * np.pi * cycles * _grid(500)),
        0.3,
        correlation=0.9,
    ),
    "unknown_noise": GaussianNoise(
        {"slope": [-1.0, 1.0], "offset": [0.0, 2.0], "sigma": [0.1, 1.0]},
        10_000,
        lambda slope, offset, sigma: slope * _grid(300) + offset,
        lambda slope, offset, sigma: sigma,
    ),
    "wave_in_unknown_noise": GaussianNoise(
        {"cycles": [2.0, 8.0], "phase": [0.0, 3.0], "sigma": [0.1, 1.0]},
        10_000,
        lambda cycles, phase, sigma: np.sin(2 * np.pi * cycles * _grid(400) + phase),
        lambda cycles, phase, sigma: sigma,
    ),
    "ten_decades": GaussianNoise(
        {"log10_flux": [0.0, 10.0]}, 10_000, lambda log: 10**log * np.ones(1), lambda log: 0.1 * 10**log
    ),
    "power_law": GaussianNoise(
        {"log10_amplitude": [-5.0, 5.0], "index": [-3.0, 1.0]},
        10_000,
        lambda log, index: 10**log * np.geomspace(0.1, 10, 50) ** index,
        lambda log, index: 0.2 * 10**log * np.geomspace(0.1, 10, 50) ** index,
    ),
    "counts": Counts(),
    "few_repeats": GaussianNoise({"level": [0.0, 1.0]}, 400, lambda level: level * np.ones(300), 1.0),
    "few_curves": GaussianNoise(
        {"height": [1.0, 3.0], "rate": [0.5, 3.0]},
        500,
        lambda height, rate: height * np.exp(-3 * rate * _grid(200)),
        0.2,
    ),
    "long_curve": GaussianNoise(
        {"height": [1.0, 3.0], "rate": [0.5, 3.0]},
        3000,
        lambda height, rate: height * np.exp(-3 * rate * _grid(20_000)),
        2.0,
    ),
    "image": GaussianNoise({"brightness": [0.5, 2.0], "x": [0.2, 0.8], "y": [0.2, 0.8]}, 5000, _blob, 0.5),
    "random_field": RandomField(),
}

globals().update(PROBLEMS)  # so that a config can name "exact_problems:decay.simulate"
