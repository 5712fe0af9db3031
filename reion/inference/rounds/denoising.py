"""Removing the scatter between realisations from an emulator's training values, which its networks would overfit."""

import numpy as np
from scipy.spatial.distance import cdist

MAX_CENTRE_COUNT = 256
LENGTH_SCALES = 2.0 ** np.arange(-5, 3)  # in units of the unit cube's diagonal
SIGNAL_TO_NOISE_RATIOS = np.logspace(-3, 8, 23)  # of the variances
MIN_NOISE_FRACTION = 0.5  # of a value's standard deviation over the posterior
MAX_ERROR_RATIO, MAX_LEVERAGE = 1.05, 0.1


def denoise_values(
    unit: np.ndarray, values: np.ndarray, test_rows: np.ndarray, test_residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Smooth those columns of `values` (N, n), at the points `unit` (N, d), in which scatter dominates.

    A column is smoothed only if a Gaussian process with few degrees of freedom predicts its `test_rows` (T,) as well as
    the previous emulator did, whose residuals there are `test_residuals` (T, n).

    Returns:
        The values, and the test residuals. Those of a smoothed column are the process's leave-one-out residuals.
    """
    test_errors = np.sqrt(np.square(test_residuals).mean(0))
    spreads = values[test_rows].std(0)
    columns = np.flatnonzero((test_errors > MIN_NOISE_FRACTION * spreads) & (spreads > 0))
    if not len(columns):
        return values, test_residuals
    smoothed, leverages = _fit_gaussian_process(unit, values[:, columns])
    leave_one_out_residuals = ((values[:, columns] - smoothed) / (1 - leverages))[test_rows]
    is_accurate = np.sqrt(np.square(leave_one_out_residuals).mean(0)) <= MAX_ERROR_RATIO * test_errors[columns]
    is_accepted = is_accurate & (leverages[test_rows].mean(0) <= MAX_LEVERAGE)
    denoised, residuals = values.astype(float), test_residuals.astype(float)
    denoised[:, columns[is_accepted]] = smoothed[:, is_accepted]
    residuals[:, columns[is_accepted]] = leave_one_out_residuals[:, is_accepted]
    return denoised, residuals


def _fit_gaussian_process(unit: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted values and the leverages, both (N, n). Each column has the kernel of the highest evidence."""
    centred = values - values.mean(0, dtype=float)
    fitted, leverages, best_losses = np.zeros(values.shape), np.zeros(values.shape), np.full(values.shape[1], np.inf)
    for length_scale in LENGTH_SCALES * np.sqrt(unit.shape[1]):
        eigenvectors, eigenvalues = _decompose_kernel(unit, length_scale)
        projections = eigenvectors.T @ centred
        remainders = np.square(centred - eigenvectors @ projections).sum(0)
        noise_fractions = 1 / (1 + SIGNAL_TO_NOISE_RATIOS[:, None] * eigenvalues)
        # −2 ln evidence (ratios, n), at the most likely noise variance
        losses = len(unit) * np.log(noise_fractions @ projections**2 + remainders)
        losses -= np.log(noise_fractions).sum(1, keepdims=True)
        is_better = losses.min(0) < best_losses
        gains = 1 - noise_fractions[losses.argmin(0)[is_better]].T
        fitted[:, is_better] = eigenvectors @ (gains * projections[:, is_better])
        leverages[:, is_better] = eigenvectors**2 @ gains
        best_losses = np.minimum(best_losses, losses.min(0))
    return fitted + values.mean(0, dtype=float), leverages


def _decompose_kernel(unit: np.ndarray, length_scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvectors (N, m) and eigenvalues (m,) of the Nyström approximation of a Gaussian kernel."""
    stride = -(-len(unit) // MAX_CENTRE_COUNT)
    cross_kernel = np.exp(-cdist(unit, unit[::stride], "sqeuclidean") / (2 * length_scale**2))
    eigenvalues, eigenvectors = np.linalg.eigh(cross_kernel[::stride])
    retained = eigenvalues > 1e-12 * eigenvalues[-1]
    features = cross_kernel @ eigenvectors[:, retained] / np.sqrt(eigenvalues[retained])
    left_vectors, singular_values, _ = np.linalg.svd(features, full_matrices=False)
    return left_vectors, singular_values**2
