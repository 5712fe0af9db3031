"""The model `evolving-66` on lightcones that 21cmFAST makes by itself, from its own seeds and with its own defaults.

The parameters are drawn from the prior, the nodes start at various redshifts, and the three treatments of velocity take
turns. The paper's Faint and Bright models follow. The files are kept in FOLDER, and
go through `reion infer` as they are.

    python benchmarks/plain_lightcones.py --out FOLDER [--count 24] [--model RUN] [--only-simulate]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

import reion
from reion.simulators.lightcone.engines.py21cmfast_template import quietly

VELOCITIES = {"default": {}, "none": {"include_dvdr_in_tau21": False}, "distortions": {"apply_rsds": True}}


def save_lightcone(path, seed, log10_tvir, log10_zeta, velocities):
    import py21cmfast

    inputs = py21cmfast.InputParameters.from_template(
        "const-zeta",
        random_seed=seed,
        HII_DIM=66,
        BOX_LEN=100,
        M_MIN_in_Mass=False,
        ION_Tvir_MIN=log10_tvir,
        HII_EFF_FACTOR=10**log10_zeta,
    ).with_logspaced_redshifts(zmin=7.3 - 0.2 * np.random.default_rng(seed).random(), zmax=12.2)
    lightconer = py21cmfast.RectilinearLightconer.between_redshifts(
        min_redshift=7.51, max_redshift=11.78, resolution=inputs.simulation_options.cell_size
    )
    py21cmfast.run_lightcone(lightconer=lightconer, inputs=inputs, write=False, **velocities).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--model", default="evolving-66")
    parser.add_argument("--only-simulate", action="store_true")
    options = parser.parse_args()
    config, count = reion.load_config("evolving-66"), options.count
    prior, mocks = config.open_simulator(Path()).prior, config.design.mocks
    cases = dict(enumerate(prior.from_unit(np.random.default_rng(1).random((count, 2))))) | mocks
    options.out.mkdir(parents=True, exist_ok=True)
    paths = []
    for seed, (name, theta) in enumerate(cases.items(), 1):
        treatment = "default" if name in mocks else list(VELOCITIES)[name % len(VELOCITIES)]
        paths.append(options.out / f"{name}-{treatment}.h5")
        if not paths[-1].exists():
            with quietly():
                save_lightcone(paths[-1], seed, *map(float, theta), VELOCITIES[treatment])
    if options.only_simulate:
        return

    result = options.out / "posterior.h5"
    result.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", "reion", "infer", options.model, *paths, "--out", result], check=False)
    with h5py.File(result) as file:
        samples, flagged = file["samples"][:], file["flagged"][:]
    truth, sigma = np.array(list(cases.values())), samples.std(1)
    offsets = (samples.mean(1) - truth) / sigma
    for path, theta, width, offset in zip(paths, truth, sigma, offsets):
        print(f"{path.stem:16} truth {theta.round(3)}, σ {width.round(4)}, off by {offset.round(2)} σ")
    ranks = (samples < truth[:, None]).mean(1)[:count]
    print(f"{flagged.sum()} of {len(paths)} are flagged. Of the {count} from the prior:")
    for level in (0.68, 0.95):
        print(f"  {(np.abs(ranks - 0.5) < level / 2).sum(0)} are in their {level:.0%} intervals")
    print(f"  offsets in σ: mean {offsets[:count].mean(0).round(2)}, spread {offsets[:count].std(0).round(2)}")
    print(f"  σ has a median of {np.median(sigma[:count], 0).round(4)}, and is at most {sigma[:count].max(0).round(4)}")


if __name__ == "__main__":
    main()
