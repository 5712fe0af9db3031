"""The affine map from summaries to the networks' inputs."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from hpc.errors import BadInput
from reion.inference.whitening import symmetric_whitener

ROUNDING = 1e-14
MIN_NEW_PART = 1e-6  # the fraction of a column's spread that the other columns must leave unexplained


def require_variation(summaries: np.ndarray) -> np.ndarray:
    """Return the columns of summaries (N, k) that vary by more than their rounding, or raise if there are none."""
    varying = np.flatnonzero(np.ptp(summaries, axis=0) > ROUNDING * np.abs(summaries.mean(0)))
    if not len(varying):
        raise BadInput("every column of the summaries is constant, so they say nothing about the parameters")
    return varying


class Scaler(NamedTuple):
    """The map (summaries − mean) @ matrix, which gives the training simulations mean 0 and variance 1."""

    mean: np.ndarray  # (k,)
    matrix: np.ndarray  # (k, kept)

    @classmethod
    def fit(cls, summaries: np.ndarray, whiten: bool) -> Scaler:
        """Standardise summaries (N, k), and decorrelate them if `whiten`. Constant or redundant columns are dropped."""
        mean, spread = summaries.mean(0), summaries.std(0)
        varying = require_variation(summaries)
        standard = ((summaries - mean)[:, varying] / spread[varying]) / np.sqrt(len(summaries))
        triangle, order = scipy.linalg.qr(np.linalg.qr(standard, "r"), mode="r", pivoting=True)
        independent = np.sort(order[: np.sum(np.abs(np.diag(triangle)) > MIN_NEW_PART)])
        matrix = np.eye(len(mean))[:, varying[independent]] / spread[varying[independent]]
        if whiten:
            matrix = matrix @ symmetric_whitener(standard[:, independent].T @ standard[:, independent])
        return cls(mean, np.ascontiguousarray(matrix))

    def __call__(self, summaries: np.ndarray) -> np.ndarray:
        return (summaries - self.mean) @ self.matrix
