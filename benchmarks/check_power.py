"""The power of the calibration checks: how often they reject Gaussian posteriors that are too narrow by a known factor.

For each number of test simulations, the factor is the one that `compute_detectable_factor` states, unless --factor is
given. The scores are computed in closed form, so no sampler is involved.

    python benchmarks/check_power.py [--counts 10 20 50] [--factor 1.3] [--trials 400]
"""

import argparse

import numpy as np
from scipy import stats

from reion.inference.calibration.checks import diagnose
from reion.inference.calibration.scores import QUANTILES, Scores
from reion.inference.prior import Prior
from reion.verdict import compute_detectable_factor

SIGMA = 0.001  # of the posteriors, in the unit cube; the prior's edges then do not matter
# The number of parameters, and how many of them are too narrow.
SCENARIOS = ((1, 1), (3, 3), (3, 1))


def simulate_scores(count, factors, rng):
    """Score `count` posteriors whose errors are `factors` (d,) times their stated standard deviation."""
    centre = rng.uniform(0.05, 0.95, (count, len(factors)))
    errors = factors * rng.standard_normal(centre.shape)
    truth, squared_error = centre + SIGMA * errors, np.square(errors).sum(1)
    # A ball around a distant reference point is a half-space on the scale of a posterior.
    direction = centre - rng.random(centre.shape)
    radial_error = (errors * direction).sum(1) / np.linalg.norm(direction, axis=1)
    return Scores(
        truth=truth,
        quantiles=centre[:, None] + SIGMA * stats.norm.ppf(QUANTILES)[:, None],
        rank=stats.norm.cdf(errors),
        hpd=stats.chi2.cdf(squared_error, len(factors)),
        tarp=stats.norm.cdf(radial_error),
        log_score=stats.norm.logpdf(truth, centre, SIGMA).sum(1),
        converged=np.ones(count, bool),
    )


def measure_power(count, factors, trials, rng):
    prior = Prior({f"p{index}": [0, 1] for index in range(len(factors))})
    return np.mean([not diagnose(simulate_scores(count, factors, rng), prior)["passed"] for _ in range(trials)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 20, 50, 100, 150, 500, 5000])
    parser.add_argument("--factor", type=float)
    parser.add_argument("--trials", type=int, default=400)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    print("| Test simulations | Factor |", " | ".join(f"{narrow} of {total}" for total, narrow in SCENARIOS), "|")
    for count in options.counts:
        factor = options.factor or compute_detectable_factor(count)
        scenarios = [np.where(np.arange(total) < narrow, factor, 1.0) for total, narrow in SCENARIOS]
        powers = [measure_power(count, factors, options.trials, rng) for factors in scenarios]
        print(f"| {count} | {factor} |", " | ".join(f"{power:.0%}" for power in powers), "|", flush=True)


if __name__ == "__main__":
    main()
