"""The calibrate stage on many test simulations: time, and the memory of each rank.

mpirun -n 2 python benchmarks/many_posteriors.py --out RUN [--rows 10000] [--problem six --estimator npe]
"""

import argparse
import resource
import time

import problems

import reion
from hpc.ranks import world
from reion.terminal import show_metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, help="a new folder")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--problem", default="band_powers", choices=problems.PRIORS)
    parser.add_argument("--estimator", default="bnre")
    options = parser.parse_args()
    sets = {"estimator": 20_000, "calibration": min(1000, options.rows), "test": options.rows}
    config = problems.config(options.problem, estimator={"kind": options.estimator}, sets=sets)
    reion.simulate(config, options.out)
    reion.fit(config, options.out)
    started = time.perf_counter()
    metrics = reion.calibrate(config, options.out)
    reion.report(config, options.out)
    seconds, peaks = time.perf_counter() - started, world().gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if world().is_root:
        show_metrics(metrics)
        print(f"{sets['test']} + {sets['calibration']} by {config.posterior.sampler}, with the report: {seconds:.0f} s")
        print("peak memory of each rank, GB:", [round(peak * 1024 / 1e9, 2) for peak in peaks])


if __name__ == "__main__":
    main()
