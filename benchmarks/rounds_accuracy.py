"""Rounds for a learned estimator, beside one fit to five times as many simulations over the whole prior.

The problem has three parameters and a closed-form likelihood, and its posteriors often have several modes. Accuracy is
the score of a classifier two-sample test against the exact posterior; 0.5 is perfect.

    python benchmarks/rounds_accuracy.py [--observations 4] [--first 800] [--set estimator.kind=delfi]
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from sbi.utils.metrics import c2st
from scipy.special import entr, softmax

import reion

NOISE, DRAWS, GRID = 0.038, 2000, 200
PRIOR = {name: [-1.0, 1.0] for name in "abc"}


def mean_of(theta):
    a, b, c = np.moveaxis(theta, -1, 0)
    return np.stack([a**2 + 0.3 * np.sin(4 * b), b + 0.3 * np.sin(5 * c), c + 0.3 * np.cos(6 * a * b)], -1)


def simulate(theta, rng):
    return mean_of(theta) + NOISE * rng.standard_normal(3)


def log_likelihood(theta, x):
    return -np.square((mean_of(theta) - x) / NOISE).sum(-1) / 2


def exact(x, rng):
    """Draws from a fine grid, and the prior's volume over the posterior's, which is the exponential of its entropy."""
    axis = (np.arange(GRID) + 0.5) / GRID * 2 - 1
    plane = np.stack(np.meshgrid(0.0, axis, axis, indexing="ij"), -1)
    masses = softmax(np.ravel([log_likelihood(plane + np.array([a, 0, 0]), x) for a in axis]))
    cells = np.stack(np.unravel_index(rng.choice(len(masses), DRAWS, p=masses), (GRID,) * 3), 1)
    draws = (cells + rng.random(cells.shape)) / GRID * 2 - 1
    return torch.tensor(draws).float(), len(masses) / np.exp(entr(masses).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--observations", type=int, default=4)
    parser.add_argument("--first", type=int, default=800)
    parser.add_argument("--simulations", type=int, default=400, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rng, total = np.random.default_rng(options.seed), options.first + options.rounds * options.simulations
    observations = [simulate(rng.uniform(-1, 1, 3), rng) for _ in range(options.observations)]
    simulator = {"kind": "python", "function": "rounds_accuracy:simulate", "folder": str(Path(__file__).parent)}
    config = {"seed": options.seed, "simulator": simulator, "prior": PRIOR, "posterior": {"draws": DRAWS}}
    with tempfile.TemporaryDirectory() as name:
        folder, whole = Path(name), config | {"sets": {"estimator": 5 * total, "calibration": 0, "test": 0}}
        for stage in (reion.simulate, reion.fit):
            stage(whole, folder / "whole", options.overrides)
        model, table = reion.Model.load(folder / "whole"), []
        for number, x in enumerate(observations):
            np.save(path := folder / f"{number}.npy", x)
            rounds = {"observation": path, "simulations": options.simulations, "max_rounds": options.rounds}
            sequential = config | {"sets": {"estimator": options.first}, "rounds": rounds}
            for stage in (reion.simulate, reion.fit, reion.rounds):
                stage(sequential, folder / "rounds", options.overrides)
            with h5py.File(folder / "rounds" / "posterior.h5") as file:
                estimates = [file["samples"][0], model.infer(x).samples[0]]
            reference, ratio = exact(x, rng)
            table.append([ratio, *(c2st(reference, torch.tensor(draws).float()).item() for draws in estimates)])
    print(f"prior / posterior   rounds, {total} simulations   one fit, {5 * total} simulations")
    for ratio, *scores in [*table, np.mean(table, 0)]:
        print(f"{ratio:17.0f}", *(f"{value:26.3f}" for value in scores))


if __name__ == "__main__":
    main()
