"""Mixtures of Gaussians, fitted to draws."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp


class Mixture(NamedTuple):
    """K Gaussians in d dimensions, each the image centre + factor @ z of a standard normal z."""

    weights: np.ndarray  # (K,)
    centres: np.ndarray  # (K, d)
    factors: np.ndarray  # (K, d, d)

    @classmethod
    def fit(cls, draws: np.ndarray, counts: list[int], rng: np.random.Generator) -> Mixture:
        """Fit draws (n, d), with whichever of these numbers of components has the best information criterion.

        >>> rng = np.random.default_rng(0)
        >>> Mixture.fit(rng.normal(size=(400, 1)) + rng.choice([0, 20], (400, 1)), [1, 2, 3], rng).weights.round(1)
        array([0.5, 0.5])
        """
        from sklearn.mixture import GaussianMixture

        mean, spread = draws.mean(0), np.maximum(draws.std(0), 1e-15)
        scaled, seed = (draws - mean) / spread, int(rng.integers(2**31))
        with warnings.catch_warnings(action="ignore"):  # about convergence, which a rough fit does without
            fits = [GaussianMixture(count, tol=0.005, random_state=seed).fit(scaled) for count in counts]
        best = min(fits, key=lambda fit: fit.bic(scaled))
        return cls(best.weights_, mean + spread * best.means_, spread[:, None] * np.linalg.cholesky(best.covariances_))

    def radii(self, points: np.ndarray) -> np.ndarray:
        """Return the distance (K, M) of points (M, d) from each centre, in units of that component's σ."""
        return np.linalg.norm((points - self.centres[:, None]) @ np.linalg.inv(self.factors).mT, axis=-1)

    @property
    def log_heights(self) -> np.ndarray:
        """The log density (K,) of each component at its centre, up to a constant."""
        return np.log(self.weights) - np.linalg.slogdet(self.factors)[1]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return it (M,), up to a constant."""
        return logsumexp(self.log_heights[:, None] - self.radii(points) ** 2 / 2, 0)

    def place(self, standard: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Map each of some vectors z (M, d) through a component, chosen by weight."""
        own = rng.choice(len(self.weights), len(standard), p=self.weights)
        return self.centres[own] + np.einsum("mij,mj->mi", self.factors[own], standard)
