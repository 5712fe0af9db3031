"""The mean free path and the mean flux from the τ_eff of Bosman et al. (2018), in four bins of redshift.

Each bin is a run of `forest-tau` in FOLDER/Z. In one bin, the model then gets mocks at the fitted values whose gas or
continuum is not what it was trained for; the shifts show how much rests on those assumptions.

    python benchmarks/forest_tau.py --out FOLDER
"""

import argparse
from pathlib import Path

import numpy as np

import reion
from reion.reporting.text import interval

REDSHIFTS, TRIED_AT, MOCKS = (5.2, 5.4, 5.6, 5.8), 5.6, 200
GAS = {"t0_kelvin": 12_000.0, "gamma": 1.25}
WRONG = ["gas.contrast=0.28", "gas.contrast=0.43", "gas.smoothing_mpc=0.14", "survey.continuum_error=0.2"]


def medians_of_mocks(model, overrides, truth):
    config = reion.load_config({"extends": "forest-tau", "prior": {"mfp": [5.0, 150.0]} | GAS}, overrides)
    posteriors = model.infer(reion.forward(config, np.tile(truth, (MOCKS, 1)))["x"], draws=200)
    return np.median(posteriors.samples, 1).mean(0), posteriors.flagged.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    folder, fitted = parser.parse_args().out, {}
    for z in REDSHIFTS:
        metrics = reion.run("forest-tau", run := folder / str(z), [f"simulator.survey.redshift={z}"])
        result, model = reion.infer(run, ["bosman2018"], folder / f"{z}.h5"), reion.Model.load(run)
        fitted[z], coverage = result.quantiles[0, 2], metrics["test"]["intervals"]["coverage"]
        print(
            f"z = {z}: {len(model.axes['stretch_errors'])} stretches;",
            *(f"{name} {interval(*result.quantiles[0, 1:4, n])};" for n, name in enumerate(result.parameters)),
            f"95% of mfp {result.quantiles[0, [0, 4], 0].round()}; flux prior {model.prior.ranges['mean_flux']};",
            f"p-value {result.p_value[0]:.2f}; {result.verdict}; coverage",
            *(f"{share:.0%}" for level in ("68", "95") for share in coverage[level].values()),
        )
    model, redshift = reion.Model.load(folder / str(TRIED_AT)), f"simulator.survey.redshift={TRIED_AT}"
    right, _ = medians_of_mocks(model, [redshift], fitted[TRIED_AT])
    for change in WRONG:
        wrong, flagged = medians_of_mocks(model, [redshift, f"simulator.{change}"], fitted[TRIED_AT])
        mfp, flux = wrong / right - 1
        print(f"{change}: mfp moves by {mfp:+.0%} and the mean flux by {flux:+.1%}; {flagged:.0%} are flagged")


if __name__ == "__main__":
    main()
