"""The torch engine's evolving box against 21cmFAST, cell by cell, from one initial density.

The cases are corners of the usual prior, and a Latin hypercube over it. 21cmFAST's results are kept in FOLDER, so a run
can be stopped and resumed. The columns are the worst over the redshift nodes, leaving out gas under 0.5 K:

    x_HI, T_b   the difference in the box's mean; T_b in mK
    flags       the share of cells that are ionized in one engine only
    T_S         the relative difference in the box's mean
    power       relative differences in six bands of each box length of the lightcone, while x_HI > 0.02
    cells       the lightcone's rms difference, over its spread about the slices' means

With --effects, each parameter in turn is moved from the fiducial model by a tenth of its prior, and the change in our
lightcone is regressed on the change in 21cmFAST's.

    python benchmarks/evolving_agreement.py --out FOLDER [--template simple] [--cells 64] [--set simulator.rsd=true]
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np
import torch
from scipy.stats import qmc

from hpc.settings import fingerprint
from reion.config import load_config
from reion.simulators.lightcone.engines.py21cmfast_template import simulate_lightcone
from reion.simulators.lightcone.evolving.realisation import Realisation
from reion.simulators.lightcone.power import PowerSpectra

GALAXIES = {
    "F_STAR10": [-3.0, 0.0],
    "ALPHA_STAR": [-0.5, 1.0],
    "F_ESC10": [-3.0, 0.0],
    "ALPHA_ESC": [-1.0, 0.5],
    "M_TURN": [8.0, 10.0],
}
HEATING = {"t_STAR": [0.01, 1.0], "L_X": [38.0, 42.0], "NU_X_THRESH": [100.0, 1500.0], "X_RAY_SPEC_INDEX": [-1.0, 3.0]}
PRIORS = {
    "const-zeta": {"log10_tvir": [4.0, 6.0], "log10_zeta": [1.0, 2.398]},
    "simple": GALAXIES,
    "Park19": GALAXIES | HEATING,
}
FIDUCIAL = dict(zip(PRIORS["Park19"], [-1.3, 0.5, -1.0, -0.5, 8.7, 0.5, 40.5, 500.0, 1.0]))
CELL_MPC, Z_MIN = 2.0, 5.6
LENGTH_MPC = {"const-zeta": 2300, "simple": 2300, "Park19": 2900}  # to z = 19 and 30
COLDEST = 0.5
LIMITS = {"x_HI": 0.003, "flags": 0.006, "T_S": 0.005, "T_b": 0.3, "power": 0.003, "95%": 0.02, "cells": 0.05}


def config_for(template, cells, overrides=()):
    """A config for the template over the usual prior, in cells of 2 Mpc."""
    simulator = {
        "kind": "lightcone",
        "template": template,
        "cells": cells,
        "box_mpc": CELL_MPC * cells,
        "boxes": round(LENGTH_MPC[template] / (CELL_MPC * cells)),
        "z_min": Z_MIN,
        "options": {"M_MIN_in_Mass": False} if template == "const-zeta" else {},
    }
    return load_config({"seed": 1, "device": "cpu", "simulator": simulator, "prior": PRIORS[template]}, overrides)


def both_builders(template, cells, overrides=()):
    overrides = ["simulator.emissivity_normalisation=21cmfast-4.3", *overrides]
    configs = (config_for(template, cells, [*overrides, f"simulator.engine={name}"]) for name in ("torch", "21cmfast"))
    return [config.open_simulator(Path()) for config in configs]


def by_21cmfast(builder, row, theta):
    """The lightcone, and the fields (nodes, n³) at the nodes."""
    nodes = {}

    def keep(coeval):
        names = ["neutral_fraction", "brightness_temp"]
        if coeval.inputs.astro_options.USE_TS_FLUCT:
            names += ["spin_temperature", "kinetic_temp_neutral"]
        nodes.setdefault("redshifts", []).append(coeval.redshift)
        for name in names:
            nodes.setdefault(name, []).append(np.moveaxis(getattr(coeval, name), -1, 0).ravel())

    physics = dataclasses.replace(builder.physics("test", row), node_shift=builder.node_shift("test", [row]))
    arguments = physics, builder.parameters(theta), 1, builder.initial_density("test", [row])
    start = time.process_time()
    x, x_hi = simulate_lightcone(builder.geometry, *arguments, keep)
    return {"x": x, "x_hi": x_hi, "seconds": time.process_time() - start} | {k: np.array(v) for k, v in nodes.items()}


def kept_reference(folder, builder, row, theta):
    """The result of `by_21cmfast`, which is computed once."""
    path = folder / f"{fingerprint(builder.identity('test'), row, theta.tolist())}.npz"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".part.npz"), **by_21cmfast(builder, row, theta))
        path.with_suffix(".part.npz").rename(path)
    return dict(np.load(path))


def differences(builder, row, theta, reference):
    """The columns of the table, and the relative differences of all the bands of power."""
    (simulated,) = builder.simulate("test", np.array([row]), theta[None])
    realisation = Realisation(builder.engine.box, builder.density_key("test", [row]))
    (universe,) = builder.engine.universes([builder.job("test", row, theta).parameters], realisation)
    worst, has_been_cold = dict.fromkeys(LIMITS, 0.0), np.zeros(builder.geometry.cells**3, bool)
    for snapshot in realisation.snapshots(len(builder.engine.redshifts)):
        ours = universe.advance(snapshot)
        for node in np.flatnonzero(np.isclose(reference["redshifts"], snapshot.redshift)):
            neutral, theirs = ours.neutral_fraction.numpy(), reference["neutral_fraction"][node]
            found = {"x_HI": neutral.mean() - theirs.mean(), "flags": np.mean((neutral == 0) != (theirs == 0))}
            warm = np.ones_like(has_been_cold)
            if ours.spin_temperature is not None:
                warm = reference["kinetic_temp_neutral"][node] > COLDEST
                has_been_cold |= ~warm & (theirs > 0)
                found["T_S"] = (
                    ours.spin_temperature.numpy()[warm].mean() / reference["spin_temperature"][node, warm].mean() - 1
                )
            found["T_b"] = (ours.brightness.numpy() - reference["brightness_temp"][node])[warm].mean()
            worst |= {name: max(worst[name], abs(value)) for name, value in found.items()}

    ours, theirs = simulated["x"].copy(), reference["x"].astype(np.float32)
    cells, margin = len(ours), builder.engine.box.timeline.margin
    cold = np.moveaxis(has_been_cold.reshape(cells, cells, cells)[(margin + np.arange(ours.shape[-1])) % cells], 0, -1)
    ours[cold] = theirs[cold]
    worst["cells"] = np.sqrt(np.mean((ours - theirs) ** 2) / max(theirs.var((0, 1)).mean(), 1e-12))
    spectra = PowerSpectra(cells, 6)(torch.from_numpy(np.stack([ours, theirs]))).numpy()
    has_gas = reference["x_hi"].reshape(-1, cells).mean(1) > 0.02
    bands = np.abs(spectra[0, has_gas] / spectra[1, has_gas] - 1).ravel()
    if len(bands):
        worst["power"], worst["95%"] = np.quantile(bands, [0.5, 0.95])
    return worst, bands


def show(label, values):
    marked = (f"{value:8.4f}{'*' if value > LIMITS[name] else ' '}" for name, value in values.items())
    print(*marked, label, flush=True)


def show_effects(folder, ours, theirs):
    centre = np.array([FIDUCIAL[name] for name in ours.prior.names])
    theta = np.vstack([centre, centre + np.diag(ours.prior.width / 10)])
    own = np.array([row["x"] for row in ours.simulate("test", np.arange(len(theta)), theta)])
    reference = np.array([kept_reference(folder, theirs, 0, point)["x"] for point in theta])
    for name, change, expected in zip(ours.prior.names, own[1:] - own[0], reference[1:] - reference[0]):
        slope, correlation = np.polyfit(expected.ravel(), change.ravel(), 1)[0], np.corrcoef(expected.flat, change.flat)
        print(f"{name:17} rms change {expected.std():5.2f} mK, slope {slope:.4f}, correlation {correlation[0, 1]:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--template", default="Park19", choices=PRIORS)
    parser.add_argument("--cells", type=int, default=32)
    parser.add_argument("--corners", type=int, default=6)
    parser.add_argument("--points", type=int, default=14)
    parser.add_argument("--seed", type=int, default=1, help="of the parameters and of the densities")
    parser.add_argument("--effects", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ours, theirs = both_builders(options.template, options.cells, [f"seed={options.seed}", *options.overrides])
    if options.effects:
        show_effects(options.out, ours, theirs)
        return
    dimensions, rng = len(ours.prior), np.random.default_rng(options.seed)
    hypercube = qmc.LatinHypercube(dimensions, seed=options.seed).random(options.points)
    theta = ours.prior.from_unit(np.vstack([rng.integers(2, size=(options.corners, dimensions)), hypercube]))

    print(*(f"{name:>8} " for name in LIMITS), *ours.prior.names)
    table, bands = [], []
    for row, point in enumerate(theta):
        worst, own_bands = differences(ours, row, point, kept_reference(options.out, theirs, row, point))
        show(" ".join(f"{value:.4g}" for value in point), worst)
        table.append(worst)
        bands.extend(own_bands)
    overall = {name: max(each[name] for each in table) for name in LIMITS}
    overall["power"], overall["95%"] = np.quantile(bands, [0.5, 0.95])
    show("the worst, with the bands of all cases together; * is beyond the limit", overall)


if __name__ == "__main__":
    main()
