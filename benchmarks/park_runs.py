"""The torch engine against runs of 21cmFAST 3 from 21cmEMU's test set (Breitman et al. 2024), in a file runs.npz.

Those have 128³ cells in 250 Mpc, recombinations and photon conservation, and other random fields. Version 3 has
R_BUBBLE_MAX = 50 Mpc by default, and the file does not state another value.

    python benchmarks/park_runs.py runs.npz [--cells 128] [--cell-mpc 4] [--count 50] [--set KEY=VALUE]
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from hpc.devices import reusing_memory
from reion.config import load_config
from reion.simulators.lightcone.evolving.sources import Galaxies

CELL_MPC = 250 / 128
COSMOLOGY = {"sigma_8": 0.82, "h": 0.6774, "omega_m": 0.3075, "omega_b": 0.0486, "n_s": 0.97}
UVLF_REDSHIFTS = np.array([6.0, 7, 8, 10])
OBSERVED_MAGNITUDES = -20, -12
HEATING_REDSHIFT = 10.4  # that of HERA's higher band


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--cells", type=int, default=128)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--cell-mpc", type=float, default=CELL_MPC)
    parser.add_argument("--r-max", type=float, default=50.0, help="R_BUBBLE_MAX")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    torch.set_num_threads(1)
    runs = dict(np.load(options.runs))
    theta, z = runs["theta"][: options.count].astype(float), runs["redshifts"]
    simulator = {"kind": "lightcone", "template": "Park19", "cosmology": COSMOLOGY}
    simulator |= {"options": {"PHOTON_CONS": True, "R_BUBBLE_MAX": options.r_max}}
    simulator |= {"cells": options.cells, "box_mpc": options.cell_mpc * options.cells, "boxes": 1, "z_min": 6.0}
    prior = {str(name): [min(values), max(values)] for name, values in zip(runs["names"], runs["theta"].T.tolist())}
    config = load_config({"device": "cpu", "simulator": simulator, "prior": prior}, options.overrides)
    builder = config.open_simulator(Path())
    with reusing_memory():
        rows = list(builder.simulate("test", np.arange(len(theta)), theta))

    def history(name):
        return np.array([np.interp(-z, -builder.axes["history_redshifts"], row[f"derived.{name}"]) for row in rows])

    theirs = {name: values[: len(theta)] for name, values in runs.items()}
    magnitudes = runs["magnitudes"]
    observed = (OBSERVED_MAGNITUDES[0] <= magnitudes) & (magnitudes <= OBSERVED_MAGNITUDES[1])
    galaxies = [Galaxies(builder.geometry.cosmology, builder.job("test", 0, point).parameters) for point in theta]
    uvlf = np.log10([each.luminosity_function(UVLF_REDSHIFTS[:, None], magnitudes[observed]) for each in galaxies])
    has_gas = theirs["x_hi"] > 0.02
    log_spin_gap = np.log10(history("spin_temperature")) - theirs["log10_ts"]
    brightness_gap = history("mean_brightness") - theirs["mean_brightness"]
    node = np.abs(z - HEATING_REDSHIFT).argmin()
    gaps = {
        "τ_e": np.array([[row["derived.tau"]] for row in rows]) - theirs["tau"][:, None],
        "x_HI": history("neutral_fraction") - theirs["x_hi"],
        "mean T_b, mK": brightness_gap,
        f"mean T_b at z = {z[node]:.1f}, mK": brightness_gap[:, [node]],
        "log T_S while x_HI > 0.02": np.where(has_gas, log_spin_gap, 0),
        f"log T_S at z = {z[node]:.1f}": log_spin_gap[:, [node]],
        "log φ": (uvlf - theirs["log10_uvlf"][..., observed]).reshape(len(theta), -1),
    }
    print(f"Ours minus theirs, where each of {len(theta)} runs differs most: the median, and the 5% and 95% points")
    for name, gap in gaps.items():
        largest = np.take_along_axis(gap, np.nanargmax(np.abs(gap), 1)[:, None], 1)
        print(f"{name:28}", *(f"{value:+9.4f}" for value in np.quantile(largest, [0.5, 0.05, 0.95])))


if __name__ == "__main__":
    main()
