"""The torch engine against 21cmFAST, cell by cell, on one box from one initial density.

The parameters are the prior's corners and a Latin hypercube. Power spectra are compared in shells one
fundamental mode wide, wherever the mean neutral fraction is above 0.05.

    python benchmarks/engine_agreement.py [--points 12] [--set simulator.box_mpc=200 ...]
"""

import argparse
import importlib.metadata
import itertools
from pathlib import Path

import numpy as np
import torch

from reion.config import load_config


def binned_power(cube):
    frequency = np.fft.fftfreq(len(cube), 1 / len(cube))
    k = np.sqrt(frequency[:, None, None] ** 2 + frequency[:, None] ** 2 + frequency**2).round().astype(int)
    return np.bincount(k.ravel(), np.abs(np.fft.fftn(cube)).ravel() ** 2)[1 : len(cube) // 2 + 1]


def differences(row, reference):
    """In the ionized flags, in the mean neutral fraction, and at worst in a bin of the power spectrum."""
    power = 0.0
    if reference["x_hi"].mean() > 0.05:
        power = np.abs(binned_power(row["x"]) / binned_power(reference["x"]) - 1).max()
    return np.mean((row["x"] == 0) != (reference["x"] == 0)), abs(row["x_hi"].mean() - reference["x_hi"].mean()), power


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=12)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for engine in ("torch", "21cmfast"):
        config = load_config(
            "zhao2022",
            ["device=cpu", "design={}", "simulator.boxes=1", f"simulator.engine={engine}", *options.overrides],
        )
        builder = config.open_simulator(Path())
        corners = list(itertools.product(*config.prior.values()))
        theta = np.concatenate([corners, builder.design("estimator", [options.points])["theta"]])
        rows.append(list(builder.simulate("test", np.arange(len(theta)), theta)))
    table = np.array([differences(*pair) for pair in zip(*rows)])
    print(f"21cmFAST {importlib.metadata.version('21cmFAST')}\nlog Tvir   log ζ    x_HI     flags    Δ x_HI     power")
    for point, reference, (flags, neutral, power) in zip(theta, rows[1], table):
        print(
            f"{point[0]:8.3f} {point[1]:7.3f} {reference['x_hi'].mean():7.4f} {flags:9.4%} {neutral:9.1e} {power:9.3%}"
        )
    print("{:24} {:9.4%} {:9.1e} {:9.3%}".format("worst", *table.max(0)))


if __name__ == "__main__":
    main()
