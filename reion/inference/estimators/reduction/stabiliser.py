"""A transform of each column that makes its noise about the same over the whole prior.

    g(x) = sinh(λ asinh((x − c) / s)) / λ

This is x itself for λ = 1, a square root for λ = ½, which suits counts, and a logarithm as λ → 0, which suits data that
span many decades. Unlike those, it takes either sign. As in Box & Cox (1964), each column gets the transform under
which a smooth mean with Gaussian noise is most likely.
"""

from typing import NamedTuple

import numpy as np

from reion.inference.estimators.reduction.polynomials import basis, significant_terms

LOGARITHM = 1e-6  # the λ that stands for a logarithm
MAX_TERMS = 300
MAX_VALUES = 4_000_000  # beyond this many, only some of the simulations choose the transforms
MIN_GAIN, MIN_GAIN_PER_SIMULATION = 10.0, 0.03  # in ln L, for a column to be transformed at all


class Stabiliser(NamedTuple):
    """The constants c, s and λ of each column's transform, each (p,)."""

    centre: np.ndarray
    scale: np.ndarray
    power: np.ndarray

    @classmethod
    def fit(cls, unit: np.ndarray, data: np.ndarray, uniform: bool = True) -> Stabiliser:
        """Choose the transforms from simulations: points (N, d) of the cube, `uniform` or not, and data (N, p)."""
        plain, logarithm, *_ = candidates = _candidates(data)
        stride = -(-data.size // MAX_VALUES)
        unit, data = unit[::stride], data[::stride]
        # The mean has to be fitted well in either form, or its own misfit would decide.
        terms = [significant_terms(unit, form(data), MAX_TERMS, uniform) for form in (plain, logarithm)]
        design = np.linalg.qr(basis(unit, np.unique(np.concatenate(terms), axis=0)))[0]
        scores = np.array([form._log_likelihood(data, design) for form in candidates])
        scores[0] += MIN_GAIN + MIN_GAIN_PER_SIMULATION * len(data)
        return cls(*np.take_along_axis(np.array(candidates), scores.argmax(0)[None, None], 0)[0])

    def __call__(self, data: np.ndarray) -> np.ndarray:
        values, changed = (data - self.centre) / self.scale, self.power != 1
        values[:, changed] = np.sinh(self.power[changed] * np.arcsinh(values[:, changed])) / self.power[changed]
        return values

    def _log_likelihood(self, data: np.ndarray, design: np.ndarray) -> np.ndarray:
        """Return each column's ln L about its fit by an orthonormal design (N, M), with the transform's Jacobian."""
        values, angle = self(data), np.arcsinh((data - self.centre) / self.scale)
        noise = (values - design @ (design.T @ values)).std(0) + 1e-7 * values.std(0) + 1e-300
        log_slopes = np.log(np.cosh(self.power * angle) / np.cosh(angle)).sum(0)
        return log_slopes - len(data) * (np.log(noise) + np.log(self.scale))


def _candidates(data: np.ndarray) -> list[Stabiliser]:
    """List the transforms to try: none, the logarithm, and milder forms, the last for noise with outliers."""
    median, zero, one = np.median(data, 0), np.zeros(data.shape[1]), np.ones(data.shape[1])
    smallest, small, typical = _sizes(data, [0, 0.1, 0.5])
    forms = [
        (median, np.ptp(data, axis=0) + (np.ptp(data, axis=0) == 0), one),
        (zero, smallest / 2, LOGARITHM * one),
        (zero, smallest / 2, one / 2),
        (zero, small, LOGARITHM * one),
        (zero, typical, LOGARITHM * one),
        (median, 2 * _sizes(data - median, [0.5])[0], LOGARITHM * one),
    ]
    return [Stabiliser(*form) for form in forms]


def _sizes(data: np.ndarray, levels: list[float]) -> np.ndarray:
    """Return quantiles of each column's absolute values that are not zero, or 1 for a column of zeros."""
    ordered, zeros = np.sort(np.abs(data), 0), (data == 0).sum(0)
    ranks = (zeros + np.array(levels)[:, None] * (len(data) - 1 - zeros)).astype(int).clip(max=len(data) - 1)
    sizes = np.maximum(np.take_along_axis(ordered, ranks, 0), 1e-100 * ordered[-1])
    return np.where(sizes > 0, sizes, 1.0)
