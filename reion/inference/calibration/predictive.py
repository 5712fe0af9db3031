"""The posterior predictive check: whether data simulated from an observation's posterior look like that observation."""

import numpy as np

RIDGE = 1e-3  # of the mean variance; keeps statistics that move together from dividing by nearly zero


def predictive_p_value(observed: np.ndarray, replicated: np.ndarray) -> float:
    """The share of replications (n, m) that lie at least as far from the rest as the observed statistics (m,) do.

    Distances are Mahalanobis ones in the pool of all n + 1, so that an observation like the replications has a uniform
    rank among them. With more statistics than the pool can give a covariance for, it is shrunk towards its diagonal.

    >>> predictive_p_value(np.array([9.0]), np.linspace(-1, 1, 99)[:, None])
    0.01
    """
    pool = np.vstack([observed, replicated]).astype(float)
    pool -= pool.mean(0)
    pool /= np.where(pool.std(0) > 0, pool.std(0), 1)
    left, singular, _ = np.linalg.svd(pool, full_matrices=False)
    variances = singular**2 / len(pool)
    distances = np.square(left) @ (variances / (variances + RIDGE + pool.shape[1] / len(pool)))
    return float(np.mean(distances >= distances[0] * (1 - 1e-9)))
