"""Store the runs of this folder. Run it here, with release 0.1.0 on the path: see README.md."""

import shutil
import tempfile
import tomllib
from pathlib import Path

import h5py
import numpy as np

import reion
from reion.config import parse_config

GROWTH = 4  # simulations added to the estimator set


def store(name):
    tables, run = tomllib.loads(Path(f"{name}.toml").read_text()), Path(name)
    reion.run(parse_config(tables), run)  # from tables, so that the simulator's folder stays "."
    for leftover in ("report.html", ".lock"):
        (run / leftover).unlink()
    with h5py.File(run / "simulations" / "test.h5") as file:
        samples = reion.Model.load(run).infer(file["x"][:2], add_noise="telescope" in tables).samples
    with tempfile.TemporaryDirectory() as folder:
        tables["sets"]["estimator"] += GROWTH
        reion.simulate(parse_config(tables), shutil.copytree(run, Path(folder, name)))
        with h5py.File(Path(folder, name, "simulations", "estimator.h5")) as file:
            theta, x = file["theta"][-GROWTH:], file["x"][-GROWTH:]
    np.savez(f"{name}.npz", quantiles=np.quantile(samples, [0.16, 0.5, 0.84], axis=1), added_theta=theta, added_x=x)


if __name__ == "__main__":
    for name in ("python", "lightcone", "telescope", "forest"):
        store(name)
