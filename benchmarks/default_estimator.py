"""The default estimator on problems with exact posteriors: its widths against the exact ones, and its coverage.

Each problem goes through `reion.run` with nothing set but the sizes of the sets. A width is a posterior's standard
deviation, and the ratio is that of the mean widths over the first test observations, for the parameter where it is
largest.

    python benchmarks/default_estimator.py [NAME ...] [--seed 1] [--observations 20] [--held-out 500]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from exact_problems import PROBLEMS, exact_widths

import reion
from hpc.store import Store
from reion.config import parse_config
from reion.io.layout import set_path


def measure(name, options):
    problem = PROBLEMS[name]
    simulator = {"kind": "python", "function": f"exact_problems:{name}.simulate", "folder": str(Path(__file__).parent)}
    sets = {"estimator": problem.simulations, "calibration": options.held_out, "test": options.held_out}
    config = parse_config({"seed": options.seed, "simulator": simulator, "prior": problem.prior, "sets": sets})
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        reion.simulate(config, folder)
        reion.fit(config, folder)
        metrics = reion.calibrate(config, folder)
        seconds = time.process_time() - started
        rows = Store(set_path(Path(folder), "test")).read(np.arange(options.observations))
        samples = reion.Model.load(folder).infer(rows["x"]).samples
    rng = np.random.default_rng(options.seed)
    exact = [exact_widths(problem, *one, rng) for one in zip(rows["x"], rows["theta"], samples)]
    ratio = (samples.std(1).mean(0) / np.mean(exact, 0)).max()
    lowest = [min(shares.values()) for shares in metrics["test"]["intervals"]["coverage"].values()]
    verdict = metrics["verdict"] + (", corrected" if "corrected" in metrics["estimators"][0]["test"] else "")
    shape = " × ".join(map(str, rows["x"].shape[1:]))
    cells = f"`{name}`", shape, len(problem.prior), f"{problem.simulations:,}", f"{ratio:.2f}"
    return (
        *cells,
        ", ".join(f"{share:.0%}" for share in lowest),
        verdict,
        f"{metrics['test_rows_flagged']:.1%}",
        f"{seconds:.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROBLEMS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--observations", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=500)
    options = parser.parse_args()
    print(
        "| Problem | Values | Parameters | Simulations | Width / exact | 68%, 95% cover | Verdict | Flagged | Seconds |"
    )
    for name in options.names or PROBLEMS:
        print("|", " | ".join(map(str, measure(name, options))), "|", flush=True)


if __name__ == "__main__":
    main()
