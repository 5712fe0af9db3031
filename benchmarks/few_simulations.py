"""A table of few simulations, as in `Model.fit`: coverage and width on fresh simulations, by `calibration.folds`.

Coverage is that of the central intervals, as the mean and the lowest over the parameters. The width is that of the 68%
intervals with cross-validation over that without, averaged over the parameters. Times are CPU seconds.

    python benchmarks/few_simulations.py NAME ... [--simulations 200] [--seed 1] [--fresh 500] [--folds 5]
"""

import argparse
import tempfile
import time
from pathlib import Path

import exact_problems
import numpy as np
import problems

import reion
from reion.pipeline.stages import run_stages

DRAWS = 199  # the ends of the 68% and 95% intervals are then order statistics
INTERVAL_INDICES = {0.68: 31, 0.95: 4}
PROBLEMS = {name: (prior, getattr(problems, name)) for name, prior in problems.PRIORS.items()}
PROBLEMS |= {name: (problem.prior, problem.simulate) for name, problem in exact_problems.PROBLEMS.items()}


def simulate_table(name, count, rng):
    prior, simulate = PROBLEMS[name]
    theta = rng.uniform(*np.array(list(prior.values())).T, (count, len(prior)))
    return theta, np.array([simulate(point, rng) for point in theta])


def measure_intervals(model, theta, x):
    """Return the coverage of each interval as text, and the mean width (d,) of the 68% intervals."""
    samples, cells, widths = np.sort(model.infer(x, draws=DRAWS).samples, axis=1), [], {}
    for level, index in INTERVAL_INDICES.items():
        low, high = samples[:, index], samples[:, -1 - index]
        coverage = ((low <= theta) & (theta <= high)).mean(0)
        cells.append(f"{coverage.mean():.0%} ({coverage.min():.0%})")
        widths[level] = (high - low).mean(0)
    return ", ".join(cells), widths[0.68]


def compare_fits(name, options, directory):
    rng = np.random.default_rng(options.seed)
    (theta, x), fresh = simulate_table(name, options.simulations, rng), simulate_table(name, options.fresh, rng)
    np.savez(directory / "table.npz", theta=theta, x=x)
    simulator = {"kind": "table", "path": str(directory / "table.npz")}
    config = {"seed": options.seed, "simulator": simulator, "prior": PROBLEMS[name][0]}
    coverages, widths, seconds = [], [], [0.0]
    # The second run reuses the estimator and the draws of the first, so its time is added to that of the first.
    for fold_count in (0, options.folds):
        started = time.process_time()
        run_stages(config, directory / "run", [f"calibration.folds={fold_count}"], skip=["report"])
        seconds.append(seconds[-1] + time.process_time() - started)
        model = reion.Model.load(directory / "run")
        coverage, width = measure_intervals(model, *fresh)
        coverages.append(coverage)
        widths.append(width)
    ratio = np.mean(widths[1] / widths[0])
    return (
        f"`{name}`",
        len(model.prior),
        *coverages,
        f"{ratio:.2f}",
        model.verdict,
        f"{seconds[1]:.0f}, {seconds[2]:.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", choices=PROBLEMS)
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fresh", type=int, default=500)
    parser.add_argument("--folds", type=int, default=5)
    options = parser.parse_args()
    print("| Problem | Parameters | Without: 68%, 95% cover | With: 68%, 95% cover | Width | Verdict | Seconds |")
    for name in options.names:
        with tempfile.TemporaryDirectory() as directory:
            print("|", " | ".join(map(str, compare_fits(name, options, Path(directory)))), "|", flush=True)


if __name__ == "__main__":
    main()
