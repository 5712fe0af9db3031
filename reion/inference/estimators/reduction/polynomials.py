"""Sparse Legendre series in the parameters, which describe how the mean of the data depends on them.

A term is a row of degrees, one for each parameter. The terms are orthonormal on the prior's unit cube.
"""

import itertools

import numpy as np
import scipy.linalg
from numpy.polynomial.legendre import legvander
from scipy import stats

MAX_DEGREE = 120
MIN_SIMULATIONS_PER_TERM = 5
MAX_CANDIDATES = 2000
MAX_COMPONENTS = 64  # principal components of the data, on which terms are tried
FALSE_TERMS = 1e-4  # the chance that noise passes one test
DEGREE_STEPS = (1, 2, 5)
RIDGE = 1e-10
MIN_NEW_PART = 1e-3  # the rms of a term, beyond those taken, below which it may be rounding


def basis(unit: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Evaluate the terms (M, d) at points (N, d) of the unit cube, giving (N, M)."""
    values = np.ones((len(terms), len(unit)), unit.dtype)
    for coordinate, degrees in zip(unit.T, terms.T):
        if highest := degrees.max():
            table = legvander(2 * coordinate - 1, highest).T * np.sqrt(2 * np.arange(highest + 1) + 1)[:, None]
            values *= np.ascontiguousarray(table, unit.dtype)[degrees]
    return values.T


def least_squares(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit coefficients (M, p) to targets (N, p), for a design (N, M) that may be degenerate, as on a grid."""
    gram = design.T @ design
    gram[np.diag_indices_from(gram)] += RIDGE * len(design)
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), design.T @ targets)


def significant_terms(unit: np.ndarray, data: np.ndarray, max_terms: int, uniform: bool = True) -> np.ndarray:
    """Choose the constant, the linear terms, and each term that explains more of the data (N, p) than noise would.

    Terms are tried next to those already taken, so the degree grows only along the parameters that need it. If
    the points (N, d) are not `uniform`, the terms are not orthogonal, and each is judged by what it adds to the others.
    """
    count, dimensions = unit.shape
    max_terms = min(max_terms, count // MIN_SIMULATIONS_PER_TERM)
    # Beyond a degree of about √N, or the number of distinct values, a fit is wild between the simulations.
    max_degrees = [min(MAX_DEGREE, int(count**0.5), len(np.unique(values)) - 1) for values in unit.T]
    targets = _principal_components(data, min(MAX_COMPONENTS, max(1, count // 8)))
    limits = stats.chi2.isf(FALSE_TERMS, np.arange(targets.shape[1]) + 1)
    terms = np.eye(dimensions + 1, dimensions, -1, dtype=int)
    while len(terms) < max_terms and len(candidates := _neighbours(terms, max_degrees)):
        design = basis(unit, terms)
        residuals = np.linalg.qr(targets - design @ least_squares(design, targets))[0].astype(np.float32)
        trial = basis(unit.astype(np.float32), candidates)
        if not uniform:
            axes = np.linalg.qr(design)[0].astype(np.float32)
            trial = trial - axes @ (axes.T @ trial)
        sizes = np.einsum("nm,nm->m", trial, trial).clip(min=MIN_NEW_PART**2 * count)
        # For noise, the sum over the first k components is χ² with k degrees of freedom.
        explained = np.square(trial.T @ residuals).cumsum(1) * (count / sizes)[:, None]
        scores = (explained / limits).max(1)
        taken = min(int((scores > 1).sum()), max(8, len(terms) // 2), max_terms - len(terms))
        if not taken:
            break
        terms = np.concatenate([terms, candidates[np.argsort(-scores)[:taken]]])
    return terms


def _principal_components(data: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` leading principal components of the standardised data."""
    standard = (data - data.mean(0)) / data.std(0).clip(min=1e-300)
    width = standard.shape[1]
    variances, axes = scipy.linalg.eigh(standard.T @ standard, subset_by_index=(max(0, width - count), width - 1))
    return standard @ axes[:, variances >= 1e-12 * variances.max()][:, ::-1]


def _neighbours(terms: np.ndarray, max_degrees: list[int]) -> np.ndarray:
    """List the terms that are a step from one of these along one parameter, lowest degrees first."""
    axes = np.eye(terms.shape[1], dtype=int)
    steps = np.array([size * axis for size, axis in itertools.product((-1, *DEGREE_STEPS), axes)])
    near = (terms[:, None] + steps).reshape(-1, terms.shape[1])
    near = near[((near >= 0) & (near <= max_degrees)).all(1)]
    distinct, first = np.unique(np.concatenate([terms, near]), axis=0, return_index=True)
    new = distinct[first >= len(terms)]
    return new[np.argsort(new.sum(1), kind="stable")[:MAX_CANDIDATES]]
