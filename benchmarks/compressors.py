"""Several compressors on one run's simulations, each with the config's estimator.

    mpirun -n 2 python benchmarks/compressors.py CONFIG --out RUN "{kind='zhao_cnn'}" "{kind='slice_net'}" [--set ...]

It resumes like any run, so `timeout -s USR1 570` cuts it into pieces of under ten minutes.
"""

import argparse
import sys

import reion
from hpc.errors import Stopped
from hpc.ranks import world


def show(label, metrics):
    test, entry = metrics["test"], metrics["estimators"][metrics["recommended"]]
    print(f"{label}: {test['verdict']}, gain {test['information_gain']:.2f} nats")
    for name in metrics["parameters"]:
        low, high = test["fractional_error_68"][name]
        mocks = "".join(
            f", {mock} σ {result['mean_sigma'][name]:.4f}" for mock, result in entry.get("mocks", {}).items()
        )
        print(
            f"  {name}: R² {test['r2'][name]:.4f} (alone {metrics['compressor']['r2'][name]:.4f}), "
            f"errors {low:+.1%} {high:+.1%}, mean 68% width {test['sharpness']['widths']['68'][name]:.3f}{mocks}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("compressors", nargs="+")
    parser.add_argument("--out", required=True)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    for table in options.compressors:
        config = reion.load_config(options.config, [*options.overrides, f"compressor={table}"])
        for stage in (reion.simulate, reion.train, reion.simulate, reion.fit):
            stage(config, options.out)
        metrics = reion.calibrate(config, options.out)
        if world().is_root:
            show(table, metrics)


if __name__ == "__main__":
    try:
        main()
    except Stopped as stopped:
        sys.exit(stopped.exit_status)
