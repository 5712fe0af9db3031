"""The checks of calibration. Each gives a number, the curves of its figure, a p-value and whether it passed.

A test fails when its miss is both significant and large enough to notice, over 0.02 in coverage. The 5% chance that an
exact posterior fails a report is shared equally among the checks, and within a check among its tests (Bonferroni).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from hpc.streams import stream
from reion.inference.calibration.scores import Scores
from reion.inference.prior import Prior
from reion.verdict import UNSAFE, compute_detectable_factor, qualify_verdict

FALSE_ALARMS = 0.05
TOLERATED_MISS = 0.02
LEVELS = np.linspace(0, 1, 51)
INTERVALS = {"68": 0.68, "95": 0.95}
REGIONS = 3  # along each parameter
BOOTSTRAPS = 100
SAFETY_LEVELS = np.array([0.5, 0.68, 0.9, 0.95, 0.99])
STRAY_LOG_SCORE = -20.0

Check = dict[str, Any]


def _combined_p_value(p_values: Any) -> float:
    """Combine p-values into one for the most extreme of them (Bonferroni)."""
    return float(min(1.0, np.min(p_values) * np.size(p_values)))


def _is_significant(p_values: Any) -> np.ndarray:
    return np.asarray(p_values) * np.size(p_values) < FALSE_ALARMS / len(CHECKS)


def _judged(p_values: Any, misses: Any) -> Check:
    """Give the entries that every check of coverage has, from the p-value and the miss of each of its tests."""
    significant = _is_significant(p_values)
    return {
        "value": float(np.max(misses)),
        "p_value": _combined_p_value(p_values),
        "significant": bool(significant.any()),
        "passed": not (significant & (np.asarray(misses) > TOLERATED_MISS)).any(),
    }


def _judged_both_ways(p_values: Any, shortfalls: Any) -> Check:
    """Judge tests that know which way they miss, and say also whether one fails by covering too little."""
    return _judged(p_values, np.abs(shortfalls)) | {"undercovers": not _judged(p_values, shortfalls)["passed"]}


def _binomial_p(hits: int, count: int, level: float) -> float:
    """Return the two-sided p-value of so many hits, where each has the chance `level`."""
    return float(min(1.0, 2 * stats.binom.cdf(hits, count, level), 2 * stats.binom.sf(hits - 1, count, level)))


def _curve(mass: np.ndarray) -> np.ndarray:
    """Return the empirical distribution function of `mass` at LEVELS."""
    return np.searchsorted(np.sort(mass), LEVELS, "right") / len(mass)


def _diagonal(mass: np.ndarray) -> Check:
    """Test whether `mass` is uniform, by the Kolmogorov-Smirnov distance."""
    test = stats.ks_1samp(mass, stats.uniform.cdf)
    return _judged(test.pvalue, test.statistic) | {"curve": _curve(mass).tolist()}


def _centrality(scores: Scores) -> np.ndarray:
    """Return the level (N, d) of the smallest central interval that holds the truth."""
    return np.abs(2 * scores.rank - 1)


def sbc(scores: Scores, prior: Prior) -> Check:
    """Test whether the truth's rank among the draws is uniform (simulation-based calibration, Talts et al. 2018).

    The value is the worst parameter's χ² per degree of freedom. The band holds 99% of an exact posterior's bins.
    """
    count = len(scores.rank)
    bins = int(np.clip(count // 20, 2, 20))
    counts = np.array([np.histogram(rank, bins, (0, 1))[0] for rank in scores.rank.T])
    test = stats.chisquare(counts, axis=1)
    misses = np.abs((counts / count - 1 / bins).cumsum(1)).max(1)
    return _judged(test.pvalue, misses) | {
        "value": float(test.statistic.max() / (bins - 1)),
        "counts": dict(zip(prior.names, counts.tolist())),
        "band": stats.binom.ppf([0.005, 0.995], count, 1 / bins).tolist(),
    }


def empirical_percentage(scores: Scores, prior: Prior) -> Check:
    """Test the ranks' distribution function, as in figure 13 of Zhao et al. (2022).

    The value is its largest distance from the diagonal.
    """
    each = [_diagonal(rank) for rank in scores.rank.T]
    curves = {name: one["curve"] for name, one in zip(prior.names, each)}
    return _judged([one["p_value"] for one in each], [one["value"] for one in each]) | {"curves": curves}


def intervals(scores: Scores, prior: Prior) -> Check:
    """Test the coverage of each parameter's central 68% and 95% intervals. The value is the largest miss."""
    count, coverage, p_values, shortfalls = len(scores.rank), {}, [], []
    for label, level in INTERVALS.items():
        hits = (_centrality(scores) <= level).sum(0)
        coverage[label] = dict(zip(prior.names, (hits / count).tolist()))
        p_values += [_binomial_p(hit, count, level) for hit in hits]
        shortfalls += (level - hits / count).tolist()
    return _judged_both_ways(p_values, shortfalls) | {
        "coverage": coverage,
        "binomial_error": {label: (level * (1 - level) / count) ** 0.5 for label, level in INTERVALS.items()},
    }


def highest_density(scores: Scores, prior: Prior) -> Check:
    """Test the coverage of the joint regions in which the posterior is highest relative to the prior."""
    return _diagonal(scores.hpd)


def tarp(scores: Scores, prior: Prior) -> Check:
    """Test the coverage of balls around random points, and give the 16-84% band of bootstrap replicates."""
    count = len(scores.tarp)
    shares = np.histogram(scores.tarp, LEVELS)[0] / count
    replicates = stream("bootstrap").multinomial(count, shares, BOOTSTRAPS).cumsum(1) / count
    band = np.pad(np.quantile(replicates, [0.16, 0.84], axis=0), ((0, 0), (1, 0)))
    return _diagonal(scores.tarp) | {"band": band.tolist()}


def regions(scores: Scores, prior: Prior) -> Check:
    """Test the coverage of the 68% highest-density region in each third of each parameter's prior mass.

    A posterior belongs where its median lies. Sorted by the truth, even exact posteriors would miscover.
    """
    level, cells = INTERVALS["68"], []
    table: dict[str, dict[str, list]] = {}
    for name, median in zip(prior.names, scores.median.T):
        region = np.minimum(median * REGIONS, REGIONS - 1).astype(int)
        counts, hits = (np.bincount(own, minlength=REGIONS).tolist() for own in (region, region[scores.hpd <= level]))
        table[name] = {
            "rows": counts,
            "coverage": [h / n if n else None for h, n in zip(hits, counts)],
        }
        cells += [(_binomial_p(h, n, level), level - h / n) for h, n in zip(hits, counts) if n]
    return _judged_both_ways(*np.transpose(cells)) | {"by_parameter": table}


def sharpness(scores: Scores, prior: Prior) -> Check:
    """Measure the information gain in nats, and the mean widths of intervals in the parameters' own units.

    Only a posterior that is worse than the prior fails.
    """
    gain, error = scores.log_score.mean(), stats.sem(scores.log_score)
    quantiles = prior.from_unit(scores.quantiles)
    widths = (quantiles[:, [3, 4]] - quantiles[:, [1, 0]]).mean(0)
    # Rounding in a posterior that equals the prior is no evidence against it.
    p_value = float(stats.norm.cdf(gain / max(error, 1e-3)))
    typical = scores.log_score.clip(min=STRAY_LOG_SCORE)
    return {
        "value": float(gain),
        "standard_error": float(error),
        "p_value": p_value,
        "significant": bool(_is_significant(p_value)),
        "passed": not _is_significant(p_value),
        "informative": bool(typical.mean() > 3 * max(stats.sem(typical), 1e-3)),
        "widths": {label: dict(zip(prior.names, width.tolist())) for label, width in zip(INTERVALS, widths)},
    }


CHECKS: dict[str, Callable[[Scores, Prior], Check]] = {
    check.__name__: check for check in (sbc, empirical_percentage, intervals, highest_density, tarp, regions, sharpness)
}


def _undercoverage(scores: Scores) -> tuple[float, bool]:
    """Return the most by which an interval or a joint region covers too little, and whether any fails for it."""
    count = len(scores.rank)
    hits = (np.column_stack([_centrality(scores), scores.hpd])[..., None] <= SAFETY_LEVELS).sum(0)
    shortfalls = SAFETY_LEVELS - hits / count
    return float(shortfalls.max()), not _judged(stats.binom.cdf(hits, count, SAFETY_LEVELS), shortfalls)["passed"]


def _fault(scores: Scores, checks: dict[str, Check], undercovers: bool) -> str:
    """Name the miscalibration that stands out most. Only one that is safe throughout is called underconfident."""
    bias = np.abs(scores.rank.mean(0) - 0.5).max()
    spread = max([*(_centrality(scores).mean(0) - 0.5), scores.hpd.mean() - 0.5], key=abs)
    if bias > abs(spread):
        return "biased"
    is_too_wide = spread < -2 * (12 * len(scores.rank)) ** -0.5  # by twice the error of a mean of uniform numbers
    return "underconfident" if is_too_wide and not undercovers and checks["sharpness"]["passed"] else "overconfident"


def diagnose(scores: Scores, prior: Prior) -> dict[str, Any]:
    """Run every check, and give their results by name, with the verdict on all of them together."""
    checks = {name: check(scores, prior) for name, check in CHECKS.items()}
    passed = all(check["passed"] for check in checks.values())
    shortfall, undercovers = _undercoverage(scores)
    undercovers |= checks["intervals"]["undercovers"] or checks["regions"]["undercovers"]
    row_count = len(scores.truth)
    return {
        "rows": row_count,
        "unconverged": int((~scores.converged).sum()),
        "passed": passed,
        "verdict": qualify_verdict("calibrated", row_count) if passed else _fault(scores, checks, undercovers),
        "detectable_factor": compute_detectable_factor(row_count),
        "shortfall": shortfall,
        "undercovers": undercovers,
        "p_value": _combined_p_value([check["p_value"] for check in checks.values()]),
        "information_gain": checks["sharpness"]["value"],
        **checks,
    }


def is_safe(diagnosis: dict[str, Any]) -> bool:
    """Whether the checks found neither a bias nor error bars that are too narrow."""
    return diagnosis["verdict"] not in UNSAFE


def covers_too_little(diagnosis: dict[str, Any]) -> bool:
    """Whether intervals miss the truth too often. A slightly biased posterior is not safe, and yet may cover."""
    return diagnosis["verdict"] == "overconfident" or diagnosis["undercovers"]


def leans_narrow(diagnosis: dict[str, Any]) -> bool:
    """Whether the intervals or the joint regions probably cover too little, though perhaps no check fails.

    These are the tests of `intervals` and `highest_density`, but one-sided, and without sharing FALSE_ALARMS.
    """
    count, levels = diagnosis["rows"], np.array(list(INTERVALS.values()))[:, None]
    covered = np.array([list(diagnosis["intervals"]["coverage"][label].values()) for label in INTERVALS])
    p_values = stats.binom.cdf((covered * count).round(), count, levels) * covered.size
    if ((p_values < FALSE_ALARMS / 2) & (levels - covered > TOLERATED_MISS)).any():
        return True
    shortfall = (LEVELS - np.array(diagnosis["highest_density"]["curve"])).max()
    return bool(shortfall > TOLERATED_MISS and stats.ksone.sf(shortfall, count) < FALSE_ALARMS / 2)


def may_replace(raw: dict[str, Any], corrected: dict[str, Any]) -> bool:
    """Whether a correction is safe, and covers no worse than the raw posterior or than can be noticed.

    One that only widens until it covers leaves half of the tolerance for chance.
    """
    allowed = max(raw["shortfall"], TOLERATED_MISS) if corrected["passed"] else TOLERATED_MISS / 2
    return is_safe(corrected) and corrected["shortfall"] <= allowed


def preference(diagnosis: dict[str, Any]) -> tuple[bool, bool, bool, float]:
    """Return a key that is largest for the best estimator.

    Best is the sharpest of the calibrated, then of the underconfident, and then the one that misses least. One that
    says no more than the prior comes last, although it covers.
    """
    miss = sum(diagnosis[name]["value"] for name in ("empirical_percentage", "highest_density", "tarp"))
    safe = is_safe(diagnosis)
    merit = diagnosis["information_gain"] if safe else -miss
    return diagnosis["sharpness"]["informative"], safe, diagnosis["passed"], merit
