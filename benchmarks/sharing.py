"""What sharing a realisation costs in posterior width, at a fixed number of simulations, on one test set.

    mpirun -n 2 python benchmarks/sharing.py --out RUN [--shares 1,8,32] [--set KEY=VALUE ...]

The lightcones are the demo's. Overrides make them, or the sets, larger or smaller.
"""

import argparse
import time

import reion
from hpc.ranks import world


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    parser.add_argument("--shares", default="1,8,32")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    for share in options.shares.split(","):
        sharing = f"design.share={{compressor={share}, estimator={share}}}"
        config, started = reion.load_config("demo", [*options.overrides, sharing]), time.perf_counter()
        reion.simulate(config, options.out, replace=True)  # the held-out sets stay
        seconds = time.perf_counter() - started
        reion.train(config, options.out)
        reion.fit(config, options.out)
        test = reion.calibrate(config, options.out)["test"]
        if world().is_root:
            widths = ", ".join(f"{width:.4f}" for width in test["sharpness"]["widths"]["68"].values())
            gain = f"{test['information_gain']:.2f} ± {test['sharpness']['standard_error']:.2f}"
            print(
                f"share {share:>3}: simulated in {seconds:4.0f} s; 68% widths {widths}; gain {gain}; {test['verdict']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
