"""Whether a model's posteriors survive the other engine, and float16. Shifts of the median are in posterior σ.

The first lightcones of RUN's test set are simulated again by 21cmFAST, in float32, from the same initial densities.

    mpirun -n 2 python benchmarks/engine_pairs.py RUN --out FOLDER [--pairs 12]
"""

import argparse
from pathlib import Path

import numpy as np

import reion
from hpc.ranks import world
from hpc.store import Store
from reion.io.layout import CONFIG, set_path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=12)
    options = parser.parse_args()
    sets = f"sets={{compressor=0, estimator=0, calibration=0, test={options.pairs}}}"
    reion.simulate(
        options.run / CONFIG, options.out, ["simulator.engine=21cmfast", "simulator.precision=float32", sets]
    )
    if not world().is_root:
        return
    model, rows = reion.Model.load(options.run), np.arange(options.pairs)
    ours, theirs = (Store(set_path(folder, "test")).read(rows)["x"] for folder in (options.run, options.out))
    reference = model.infer(theirs, 40_000)
    low, median, high = np.quantile(reference.samples, [0.16, 0.5, 0.84], axis=1)
    print(f"{options.pairs} lightcones from 21cmFAST, of which {reference.flagged.sum()} flagged")
    for label, x in {
        "the torch engine, as stored": ours,
        "float16": theirs.astype(np.float16),
        "float16, slice means removed first": (theirs - theirs.mean((1, 2), keepdims=True)).astype(np.float16),
    }.items():
        shifts = (np.median(model.infer(x, 40_000).samples, 1) - median) / ((high - low) / 2)
        print(f"{label:36} rms {np.sqrt(np.mean(shifts**2, 0)).round(3)}, largest {np.abs(shifts).max(0).round(3)}")


if __name__ == "__main__":
    main()
