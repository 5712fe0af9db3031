"""Derived quantities of any distribution as standard normal variables, and a first guess of those from θ alone.

The normal score of a value q is Φ⁻¹(F(q)), where F is its distribution function over the simulations. A value that
many simulations share, such as a neutral fraction of exactly 0, has all the scores that the step of F spans there.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from reion.inference.estimators.reduction.polynomials import basis, least_squares, significant_terms

KNOTS = 1025
MAX_SCORE = 30.0  # stands for ∞
MAX_CATEGORIES = 32  # a value with no more distinct outcomes is discrete, even if they are not whole numbers
MAX_TERMS = 200
MAX_SIMULATIONS_FOR_TERMS = 5000
MAX_LEVERAGE = 0.999
MAX_EXPONENT = 700.0  # sinh overflows beyond it


class NormalScores(NamedTuple):
    """The map between m values and their normal scores. It never leaves the range that the simulations span."""

    knots: np.ndarray  # (K,): equally spaced scores
    quantiles: np.ndarray  # (m, K): the values that have those scores
    discrete: np.ndarray  # (m,): whether a value may only take outcomes that were simulated

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Tabulate the quantiles of simulated values (N, m)."""
        count = len(values)
        knots = np.linspace(1, -1, KNOTS) * ndtri(0.5 / count)
        levels = ((ndtr(knots) * count - 0.5) / (count - 1)).clip(0, 1)
        outcomes = np.array([len(np.unique(column)) for column in values.T])
        are_counts = (values == values.round()).all(0) & (outcomes <= count / 2)
        discrete = are_counts | (outcomes <= min(MAX_CATEGORIES, count / 2))
        nearest, between = (np.quantile(values, levels, axis=0, method=method) for method in ("nearest", "linear"))
        return cls(knots, np.ascontiguousarray(np.where(discrete, nearest, between).T), discrete)

    def intervals(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest score of values (N, m). The two are equal unless a value is a shared one."""
        borders = np.concatenate([[-MAX_SCORE], (self.knots[1:] + self.knots[:-1]) / 2, [MAX_SCORE]])
        low, high = np.empty(values.shape), np.empty(values.shape)
        for index, (column, quantiles) in enumerate(zip(values.T, self.quantiles)):
            column = column.clip(quantiles[0], quantiles[-1])
            first, last = quantiles.searchsorted(column, "left"), quantiles.searchsorted(column, "right")
            is_shared, score = last - first > 1, np.interp(column, quantiles, self.knots)
            low[:, index], high[:, index] = (np.where(is_shared, borders[end], score) for end in (first, last))
        return low, high

    def from_values(self, values: np.ndarray) -> np.ndarray:
        """The scores of values (N, m). A shared value gets the median of its interval."""
        low, high = self.intervals(values)
        return ndtri((ndtr(low) + ndtr(high)) / 2)

    def to_values(self, scores: np.ndarray) -> np.ndarray:
        """The values that have these scores (..., m)."""
        position = (scores - self.knots[0]) / (self.knots[1] - self.knots[0])
        position = np.where(self.discrete, position.round(), position).clip(0, len(self.knots) - 1)
        columns, below = np.arange(len(self.quantiles)), position.astype(int)
        low, high = self.quantiles[columns, below], self.quantiles[columns, np.minimum(below + 1, len(self.knots) - 1)]
        return low + (position - below) * (high - low)


class Trend(NamedTuple):
    """A first guess of each normal score, from a Legendre series in the parameters.

    The series describes the value itself, its logarithm or its score, whichever predicts best. So a smooth function of
    the parameters is reproduced far more precisely than a network would learn it.
    """

    terms: np.ndarray  # (T, d)
    series: np.ndarray  # (T, m)
    form: np.ndarray  # (m,): "score", "value" or "logarithm", as 0, 1 or 2
    size: np.ndarray  # (m,): the logarithm is asinh(q / size), which takes either sign

    @classmethod
    def fit(
        cls, unit: np.ndarray, values: np.ndarray, scores: np.ndarray, normal: NormalScores, uniform: bool
    ) -> tuple[Self, np.ndarray]:
        """Fit to points (N, d) of the unit cube, `uniform` or not, and their values and scores (N, m).

        Also returns each simulation's guess (N, m) from a fit without it, whose errors are those of a new simulation.
        """
        largest = np.abs(values).max(0) + ~values.any(0)
        size = np.where(values != 0, np.abs(values), largest).min(0).clip(min=1e-100 * largest)
        forms = [scores, values / size, np.arcsinh(values / size)]
        some = slice(None, None, -(-len(unit) // MAX_SIMULATIONS_FOR_TERMS))
        fits, guesses = [], []
        for form, target in enumerate(forms):
            terms = significant_terms(unit[some], target[some], MAX_TERMS, uniform)
            design = basis(unit, terms)
            fit = cls(terms, least_squares(design, target), np.full(len(size), form), size)
            leverage = np.square(np.linalg.qr(design)[0]).sum(1, keepdims=True).clip(max=MAX_LEVERAGE)
            fits.append(fit)
            guesses.append(fit._as_scores(target - (target - design @ fit.series) / (1 - leverage), normal))
        best = np.abs(np.array(guesses) - scores).mean(1).argmin(0)
        used = np.unique(best)
        terms = np.concatenate([fits[form].terms for form in used])
        series = np.concatenate([fits[form].series * (best == form) for form in used])
        return cls(terms, series, best, size), np.choose(best, guesses)

    def __call__(self, unit: np.ndarray, normal: NormalScores) -> np.ndarray:
        """The guessed scores (M, m) at points (M, d) of the unit cube."""
        return self._as_scores(basis(unit, self.terms) @ self.series, normal)

    def _as_scores(self, predicted: np.ndarray, normal: NormalScores) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = self.size * np.where(
                self.form == 2, np.sinh(predicted.clip(-MAX_EXPONENT, MAX_EXPONENT)), predicted
            )
        scores = np.where(self.form == 0, predicted, normal.from_values(values))
        return scores.clip(normal.knots[0], normal.knots[-1])
