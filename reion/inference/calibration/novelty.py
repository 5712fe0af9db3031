"""Whether an observation looks like the simulations at all.

In statistics of the data itself, its distance from the nearest simulations is divided by their own spacing. That
score is ranked among those of simulations from other realisations, and the rank is a conformal p-value.
Distances count in units of the scatter at fixed parameters, so that leaving the prior shows as much as bad data.
Where the statistics' response to a gain is known, the score is at least that of the fitted gain.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from reion.inference.calibration.gain import NEIGHBOUR_COUNT, estimate_log_gain
from reion.inference.whitening import symmetric_whitener

FLAG_BELOW = 0.01
MAX_REFERENCES, MAX_RANKED = 2000, 20_000
NEIGHBOURS = 5
SHRINKAGE = 0.01  # keeps directions in which the simulations hardly vary from deciding everything
MIN_SPACING = 0.1  # as a fraction of the median spacing, for clumps of equal simulations
SAME_SCORE = 1e-3
TAIL_SHARE, MIN_TAIL_SCALE = 0.1, 0.05  # of the scores, whose logarithms fall off exponentially with this scale or more


class Novelty(NamedTuple):
    """The fitted check: whitened statistics of reference simulations, and the scores that other simulations get."""

    mean: np.ndarray  # (m,)
    matrix: np.ndarray  # (m, m)
    references: np.ndarray  # (n, m), whitened
    spacings: np.ndarray  # (n,): each reference's mean distance to its nearest others
    scores: np.ndarray  # sorted, as many as independent simulations would give
    gain_exponents: np.ndarray = np.empty(0)  # (m,): a gain g multiplies each statistic by g to this power
    gain_weight: np.ndarray = np.zeros(())  # puts the gain's score on the scale of the distance's; 0 leaves it out

    @classmethod
    def fit(
        cls,
        statistics: np.ndarray,
        unit: np.ndarray,
        groups: np.ndarray,
        rng: np.random.Generator,
        independent: np.ndarray | None = None,
        gain_exponents: np.ndarray | None = None,
    ) -> Novelty:
        """Fit the check to simulations.

        Half of the realisations give the references and the others are scored, and then the halves change places.

        Args:
            statistics: (N, m) the simulations' statistics.
            unit: (N, d) their parameters, as points of the prior's unit cube.
            groups: (N,) their realisations.
            rng: decides the halves.
            independent: the statistics of further simulations, each on its own realisation, which are only scored.
            gain_exponents: (m,) with these, the gain is tested too. The two tests share the false alarms equally.
        """
        names = rng.permutation(np.unique(groups))
        first = np.isin(groups, names[len(names) // 2 :])
        checks, scored, realisations = [], [], []
        for half in (first, ~first):
            chosen, others = (rng.permutation(np.flatnonzero(side)) for side in (half, ~half))
            chosen, others = chosen[:MAX_REFERENCES], others[: MAX_RANKED // 2]
            checks.append(cls._of_references(statistics[chosen].astype(float), unit[chosen], groups[chosen]))
            scored.append(statistics[others])
            realisations.append(groups[others])
        if independent is not None:
            checks.append(checks[0])
            scored.append(independent[:MAX_RANKED])
        fitted = checks[0]
        scores = np.concatenate([check.score_distance(rows) for check, rows in zip(checks, scored)])
        if gain_exponents is not None:
            checks = [check._replace(gain_exponents=gain_exponents) for check in checks]
            gain_scores = np.concatenate([check.score_gain(rows) for check, rows in zip(checks, scored)])
            distance_limit, gain_limit = np.quantile([scores, gain_scores], 1 - FLAG_BELOW / 2, axis=1)
            fitted = checks[0]._replace(gain_weight=np.array(distance_limit / max(gain_limit, 1.0)))
            scores = np.maximum(scores, fitted.gain_weight * gain_scores)
        shared = np.concatenate(realisations)
        weights = np.ones(len(scores))
        weights[: len(shared)] = _independent_share(scores[: len(shared)], shared)
        count = round(weights.sum())
        levels = (np.arange(count) + 1) / (count + 1)
        return fitted._replace(scores=np.quantile(scores, levels, weights=weights, method="inverted_cdf"))

    @classmethod
    def _of_references(cls, statistics: np.ndarray, unit: np.ndarray, groups: np.ndarray) -> Novelty:
        """Whiten the references by the scatter between simulations that are neighbours in their parameters."""
        related, mean = groups[:, None] == groups, statistics.mean(0)
        spread = np.maximum(statistics.std(0), np.finfo(np.float32).eps * np.abs(mean) * ~_varies(statistics) + 1e-100)
        neighbours = np.where(related, np.inf, cdist(unit, unit)).argmin(1)
        scatter = (statistics - statistics[neighbours]) / spread
        covariance = scatter.T @ scatter / len(scatter)
        covariance += (SHRINKAGE * covariance.diagonal().mean() + 1e-9) * np.eye(len(covariance))
        matrix = symmetric_whitener(covariance) / spread[:, None]
        references = (statistics - mean) @ matrix
        distances, _ = _to_nearest(np.where(related, np.inf, _distances(references, references)))
        return cls(mean, matrix, references, distances + MIN_SPACING * np.median(distances) + 1e-9, np.empty(0))

    def score(self, statistics: np.ndarray) -> np.ndarray:
        """Score statistics (N, m): about 1 for an observation like the simulations, and more for one that is not."""
        scores = self.score_distance(statistics)
        return np.maximum(scores, self.gain_weight * self.score_gain(statistics)) if self.gain_weight else scores

    def score_distance(self, statistics: np.ndarray) -> np.ndarray:
        """Return the distances (N,) from the nearest references, in units of those references' own spacing."""
        blocks = np.array_split((statistics - self.mean) @ self.matrix, len(statistics) // 1000 + 1)
        found = (_to_nearest(_distances(block, self.references)) for block in blocks)
        scores = np.concatenate([distances / self.spacings[nearest].mean(1) for distances, nearest in found])
        return np.nan_to_num(scores, nan=np.inf, posinf=np.inf)

    def estimate_gain(self, statistics: np.ndarray) -> tuple[float, float]:
        """Return ln g and its standard error, for the statistics (m,) of one observation."""
        point, direction = (statistics - self.mean) @ self.matrix, (statistics * self.gain_exponents) @ self.matrix
        nearest = np.square(self.references - point).sum(1).argsort()[:NEIGHBOUR_COUNT]
        return estimate_log_gain(point, direction, self.references[nearest])

    def score_gain(self, statistics: np.ndarray) -> np.ndarray:
        """Return √(|ln g| / σ) for statistics (N, m). The root gives it a tail like that of the distance's score."""
        log_gains, errors = np.transpose([self.estimate_gain(row) for row in statistics])
        return np.sqrt(np.abs(log_gains) / errors)

    def p_values(self, statistics: np.ndarray) -> np.ndarray:
        """Return, for statistics (N, m), the chance (N,) that a simulation scores as high.

        Beyond the highest ranked score the p-values go on falling, so that a few dozen simulations can flag too.
        """
        scores = self.score(statistics) - SAME_SCORE
        as_far = np.interp(scores, self.scores, np.arange(len(self.scores), 0, -1), left=len(self.scores) + 1)
        tail = np.log(self.scores[-max(2, int(TAIL_SHARE * len(self.scores))) :] + SAME_SCORE)
        beyond = np.log(scores.clip(min=np.exp(tail[-1]))) - tail[-1]
        return as_far / (len(self.scores) + 1) * np.exp(-beyond / max(tail.mean() - tail[0], MIN_TAIL_SCALE))

    def flags(self, p_values: np.ndarray) -> np.ndarray:
        """Say which observations are too unlike the simulations for their posteriors to be trusted."""
        return p_values <= FLAG_BELOW

    def excess(self, statistics: np.ndarray) -> np.ndarray:
        """Return the scores in units of the score from which observations are flagged."""
        return self.score(statistics) / (np.quantile(self.scores, 1 - FLAG_BELOW) + SAME_SCORE)

    def deviations(self, statistics: np.ndarray) -> np.ndarray:
        """Return by how many σ each of one observation's statistics (m,) lies above its nearest simulations'."""
        whitened, colouring = (statistics - self.mean) @ self.matrix, np.linalg.inv(self.matrix)
        nearest = _to_nearest(_distances(whitened[None], self.references))[1][0]
        # The matrix whitens the difference of two simulations, which has twice the variance of one.
        return (whitened - self.references[nearest].mean(0)) @ colouring / np.linalg.norm(colouring, axis=0) * 2**0.5


def _varies(statistics: np.ndarray) -> np.ndarray:
    return np.ptp(statistics, axis=0) > 1e-14 * np.abs(statistics).max(0)


def _distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Compute scipy's `cdist` by a matrix product, which is ten times as fast for hundreds of statistics."""
    squares = np.square(points).sum(1)[:, None] - 2 * points @ references.T + np.square(references).sum(1)
    return np.sqrt(squares.clip(min=0))


def _to_nearest(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's mean distance to its nearest few references, and their indices."""
    count = min(NEIGHBOURS, distances.shape[1] // 2)
    nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
    return np.take_along_axis(distances, nearest, 1).mean(1), nearest


def _independent_share(scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each score's worth in independent scores: 1 / (1 + (n − 1) ρ), where n of them share a realisation.

    ρ is their correlation. An odd realisation raises all of its scores, so a few dozen say little of the top 1%.
    """
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    normal = stats.norm.ppf(stats.rankdata(scores) / (len(scores) + 1))
    products = np.square(np.bincount(group, normal)).sum() - np.square(normal).sum()
    correlation = np.clip(products / max(1, (sizes * (sizes - 1)).sum()), 0, 1)
    return 1 / (1 + (sizes[group] - 1) * correlation)
