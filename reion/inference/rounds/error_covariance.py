"""The covariance of the emulators' errors, from a number of residuals that may be smaller than the number of values."""

import numpy as np
from scipy import linalg

FOLD_COUNT = 5
MIN_RELATIVE_VARIANCE = 1e-8  # of a standardised value; it keeps the covariance invertible


def estimate_error_factor(residuals: np.ndarray, predictions: np.ndarray, direction_count: int) -> np.ndarray:
    """Return F (n, r), such that F Fᵀ estimates the second moment of the residuals. Larger components come first.

    The correlation matrix is that of probabilistic PCA (Tipping & Bishop 1999), with a cross-validated rank. It is then
    widened along the directions in which the parameters move the values, if held-out residuals require that.

    Args:
        residuals: simulated minus emulated values, (N, n). No column is all zero.
        predictions: the emulated values, (N, n).
        direction_count: how many principal directions of `predictions` count as such.

    >>> rng = np.random.default_rng(0)
    >>> shared_error = rng.normal(0, 2, (500, 1)) * np.ones(3)
    >>> np.abs(estimate_error_factor(shared_error, rng.random((500, 3)), 1)).round(1).tolist()
    [[2.0], [2.0], [2.0]]
    """
    scales = np.sqrt(np.square(residuals).mean(0, dtype=float))
    standardised, is_splittable = residuals / scales, len(residuals) >= 2 * FOLD_COUNT
    rank = _select_rank(standardised) if is_splittable else 0
    covariance = _fit_covariance(standardised, rank, scales)
    if is_splittable:
        directions = _decompose((predictions - predictions.mean(0)) / scales)[1][:direction_count]
        covariance += _compute_deficit(standardised, covariance, directions, rank, scales)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    retained = np.flatnonzero(eigenvalues > 100 * MIN_RELATIVE_VARIANCE)[::-1]
    return scales[:, None] * eigenvectors[:, retained] * np.sqrt(eigenvalues[retained])


def _fit_covariance(standardised: np.ndarray, rank: int, scales: np.ndarray) -> np.ndarray:
    """Return the covariance (n, n), with `rank` principal components, of residuals (N, n) in units of `scales`."""
    row_count, value_count = standardised.shape
    variances = np.square(standardised).mean(0).clip(min=1 / row_count)
    if rank == 0:
        return np.diag(_shrink_variances(variances * scales**2, row_count) / scales**2)
    eigenvalues, components = _decompose(standardised / np.sqrt(variances))
    noise_variance = max(eigenvalues[rank:].sum() / (value_count - rank), MIN_RELATIVE_VARIANCE)
    loadings = components[:rank].T * np.sqrt(np.maximum(eigenvalues[:rank] - noise_variance, 0))
    correlation = loadings @ loadings.T + noise_variance * np.eye(value_count)
    return correlation * np.sqrt(np.outer(variances, variances))


def _compute_deficit(
    standardised: np.ndarray, covariance: np.ndarray, directions: np.ndarray, rank: int, scales: np.ndarray
) -> np.ndarray:
    """Return what `covariance` lacks for a least-squares fit along `directions` (k, n) to have the right errors.

    An estimated covariance misses weak correlations, and the fit exploits its noise. Held-out residuals show both.
    """
    estimates = []
    for fold in np.array_split(np.arange(len(standardised)), FOLD_COUNT):
        weights = np.linalg.solve(_fit_covariance(np.delete(standardised, fold, 0), rank, scales), directions.T)
        estimates.append(np.linalg.solve(directions @ weights, (standardised[fold] @ weights).T))
    measured = np.hstack(estimates) @ np.hstack(estimates).T / len(standardised)
    modelled = np.linalg.inv(directions @ np.linalg.solve(covariance, directions.T))
    ratios, eigenvectors = linalg.eigh(measured, modelled)
    largest_by_chance = (1 + np.sqrt(len(directions) / len(standardised))) ** 2  # the Marchenko–Pastur edge
    loadings = directions.T @ modelled @ eigenvectors * np.sqrt(np.where(ratios > largest_by_chance, ratios - 1, 0))
    return loadings @ loadings.T


def _decompose(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues (k,) and eigenvectors (k, n) of the second moment of rows (N, n), with k = min(N, n)."""
    _, singular_values, components = np.linalg.svd(rows, full_matrices=False)
    return singular_values**2 / len(rows), components


def _select_rank(standardised: np.ndarray) -> int:
    """Return the number of principal components that gives held-out rows the highest likelihood."""
    row_count, value_count = standardised.shape
    folds = np.array_split(np.arange(row_count), FOLD_COUNT)
    ranks = np.arange(min(value_count, row_count - len(folds[0])))
    losses = np.zeros(len(ranks))
    for fold in folds:
        eigenvalues, components = _decompose(np.delete(standardised, fold, 0))
        eigenvalues = eigenvalues.clip(min=MIN_RELATIVE_VARIANCE)
        projected = np.square(standardised[fold] @ components.T).mean(0)
        total_variance = np.square(standardised[fold]).sum(1).mean()
        component_losses = np.log(eigenvalues) + projected / eigenvalues
        for rank in ranks:
            noise_variance = max(eigenvalues[rank:].sum() / (value_count - rank), MIN_RELATIVE_VARIANCE)
            remainder = total_variance - projected[:rank].sum()
            noise_loss = (value_count - rank) * np.log(noise_variance) + remainder / noise_variance
            losses[rank] += component_losses[:rank].sum() + noise_loss
    return int(losses.argmin())


def _shrink_variances(variances: np.ndarray, row_count: int) -> np.ndarray:
    """Shrink independent variances towards their geometric mean, as far as sampling noise explains their spread."""
    deviations = np.log(variances) - np.log(variances).mean()
    sampling_spread = (len(variances) - 1) * 2 / row_count
    total_spread = np.square(deviations).sum()
    shrinkage = 1.0 if total_spread <= sampling_spread else sampling_spread / total_spread
    return variances * np.exp(-shrinkage * deviations)
