"""The SKA's Science Data Challenge 3b: x_HI in three bands, from the challenge's cylindrical power spectra.

1. sdc3b.toml is trained for the challenge's noise, over broad and smooth errors of the simulator.
2. That model is given runs of 21cmFAST with discrete haloes and recombinations, which it has not seen.
3. Its posteriors are shifted by their mean error on those runs, and widened until they cover on them. Each realisation
   of the haloes is also left out in turn, to test that correction.

Draws (N, 3) of x_HI, from 151 MHz up, go to RUN/PS1.npy and RUN/PS2.npy.

    mpirun -n 2 python benchmarks/sdc3b.py DATA --out RUN [--only PS1]
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pandas as pd

import reion
from hpc.ranks import world

CONFIG = Path(__file__).with_suffix(".toml")
BANDS = {"151.0_165.9": 158.5, "166.0_180.9": 173.5, "181.0_195.9": 188.5}  # the files' names, and the middles in MHz
PS1_RANGES = np.array([[0.572, 0.828], [0.231, 0.572], [0.020, 0.231]])  # x_HI at the two ends of each band
UNIT, DRAWS, X_HI = "[K2 Mpc3 / h3]", 10_000, "band_neutral_fraction"
WITH_HALOES = [
    "targets=[]",
    "simulator.engine=21cmfast",
    "simulator.options={SOURCE_MODEL='CHMF-SAMPLER', SAMPLER_MIN_MASS=3e9, RECOMB_MODEL='inhomogeneous', "
    "HII_FILTER='spherical-tophat', USE_EXP_FILTER=true, CELL_RECOMB=true, ZPRIME_STEP_FACTOR=1.05, Z_HEAT_MAX=12.0}",
    "prior={F_ESC10=[-1.0, -0.55], ALPHA_ESC=[-0.4, 0.4], M_TURN=[8.7, 10.0], R_BUBBLE_MAX=40.0}",
    "sets={estimator=32, calibration=0, test=0}",
    "design.share.estimator=8",
]
NOISE_DRAWS = 2  # for each run with haloes
LEVELS = [0.025, 0.16, 0.5, 0.84, 0.975]


def band_power_table(data, universe=None):
    """One row for each bin. The noise does not depend on k∥, so its mean over k∥ is the better estimate."""
    k_par, k_perp = np.meshgrid(*(np.loadtxt(data / f"bins_{name}.txt") for name in ("kpar", "kper")), indexing="ij")
    tables = []
    for band, megahertz in BANDS.items():
        noise = np.loadtxt(data / f"Pk_PS_averaged_noise_{band}.txt").mean(0) * np.ones_like(k_par)
        columns = {"k_par [h/Mpc]": k_par, "k_perp [h/Mpc]": k_perp, f"noise {UNIT}": noise}
        if universe:
            columns[f"power {UNIT}"] = np.loadtxt(data / f"Pk_{universe}_{band}.txt") - noise
        flat = {name: values.ravel() for name, values in columns.items()}
        tables.append(pd.DataFrame({"frequency [MHz]": megahertz} | flat))
    return pd.concat(tables, ignore_index=True)


def as_angle(x_hi):
    """Errors of a fraction are about even in arcsin √x."""
    return np.arcsin(np.sqrt(x_hi.clip(0, 1)))


class Correction(NamedTuple):
    """A shift (3,) of each band's posterior, as an angle, and the scatter (3, 3) that is added to it."""

    shift: np.ndarray
    covariance: np.ndarray

    @classmethod
    def fit(cls, draws, truth, realisations):
        """Fit to posteriors (B, n, 3). The scatter is any that they lack, and the uncertainty of the shift itself."""
        errors = as_angle(truth) - np.median(as_angle(draws), 1)
        stated = np.mean([np.cov(as_angle(each).T) for each in draws], 0)
        variances, axes = np.linalg.eigh(np.cov(errors.T) - stated)
        means = np.array([errors[realisations == each].mean(0) for each in np.unique(realisations)])
        return cls(errors.mean(0), axes * variances.clip(min=0) @ axes.T + np.cov(means.T) / len(means))

    def __call__(self, draws):
        scatter = np.random.default_rng(0).multivariate_normal(self.shift, self.covariance, draws.shape[:-1])
        return np.sin((as_angle(draws) + scatter).clip(0, np.pi / 2)) ** 2


def show_coverage(label, draws, truth):
    lowest, low, median, high, highest = np.quantile(draws, LEVELS, axis=1)
    results = {
        "68% intervals cover": (low <= truth) & (truth <= high),
        "95%": (lowest <= truth) & (truth <= highest),
        "mean error": median - truth,
        "mean σ": (high - low) / 2,
    }
    print(f"  {label}:", "; ".join(f"{name} {values.mean(0).round(3)}" for name, values in results.items()))


def correction_from_haloes(model, path):
    with h5py.File(path) as file:
        x, truth, groups = (file[name][:].repeat(NOISE_DRAWS, 0) for name in ("x", f"derived.{X_HI}", "group"))
    posteriors = model.infer(x, add_noise=True, draws=1000)
    draws, corrected = posteriors.derived[X_HI], np.empty_like(posteriors.derived[X_HI])
    for left_out in (groups == each for each in np.unique(groups)):
        corrected[left_out] = Correction.fit(draws[~left_out], truth[~left_out], groups[~left_out])(draws[left_out])
    print(
        f"21cmFAST with haloes: {len(x) // NOISE_DRAWS} runs, with x_HI from {truth.min(0).round(2)} to "
        f"{truth.max(0).round(2)}; {posteriors.flagged.mean():.0%} are flagged"
    )
    show_coverage("as trained", draws, truth)
    show_coverage("corrected by the other realisations", corrected, truth)
    return Correction.fit(draws, truth, groups)


def infer(model, correction, data, universe, out):
    posterior = model.infer(band_power_table(data, universe), draws=DRAWS)
    np.save(out / f"{universe}.npy", draws := correction(posterior.derived[X_HI][0]))
    print(f"{universe}: the data check's p-value is {posterior.p_value[0]:.2f} {posterior.reason[0]}")
    for megahertz, points in zip(BANDS.values(), np.quantile(draws, LEVELS, axis=0).T):
        print(f"  x_HI at {megahertz} MHz: 2.5, 16, 50, 84 and 97.5% points {points.round(3)}")
    if universe == "PS1":
        for label, own in (("before the correction", posterior.derived[X_HI][0]), ("as delivered", draws)):
            inside = (PS1_RANGES[:, 0] <= own) & (own <= PS1_RANGES[:, 1])
            print(f"  score {label}, not blind: {inside.all(1).mean():.3f}; by band {inside.mean(0).round(3)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", choices=["PS1", "PS2"])
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    out, noise = options.out, options.out.absolute() / "noise.csv"
    world().on_root(lambda: out.mkdir(parents=True, exist_ok=True))
    world().on_root(lambda: band_power_table(options.data).to_csv(noise, index=False))
    config = reion.load_config({"extends": str(CONFIG), "survey": {"table": str(noise)}}, options.overrides)
    metrics = reion.run(config, out / "run")
    reion.simulate(CONFIG, out / "haloes", WITH_HALOES)
    if world().is_root:
        print(f"on its own test set: {metrics.get('derived', 'unchecked')}")
        model = reion.Model.load(out / "run")
        correction = correction_from_haloes(model, out / "haloes" / "simulations" / "estimator.h5")
        for universe in [options.only] if options.only else ["PS1", "PS2"]:
            infer(model, correction, options.data, universe, out)


if __name__ == "__main__":
    main()
