"""A finished run of `galaxies` or `hera`, beside the same likelihoods on 21cmEMU (Breitman et al. 2024).

21cmEMU's posterior is importance-sampled from a wide proposal: our likelihood without the 21-cm limits, to the power
1/3. Swapping one term at a time between the two models then shows where a difference comes from. Parameters that the
run lacks are marginalised over 21cmEMU's range. It needs `pip install py21cmemu==3.0.0`.

    python benchmarks/against_21cmemu.py RUN [--draws 30000]
"""

import argparse
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import torch
from evolving_agreement import PRIORS
from py21cmemu import Emulator
from scipy.interpolate import CubicSpline
from scipy.special import softmax

from reion.inference.rounds.settings import LEVELS
from reion.pipeline.rounds import loop
from reion.pipeline.stages import checked_run

BATCH = 200
BANDS = 7.9, 10.4  # HERA's redshifts
LIMITS = 0.025, 0.975


def by_21cmemu(method, parameters):
    """Its ln L (N,) for each term, its τ, and its log T_S in HERA's bands."""
    emulator, parts = Emulator(emulator="acg"), []
    for start in range(0, len(parameters), BATCH):
        output = emulator.predict(parameters[start : start + BATCH])[1]
        z = output.redshifts.value.round(2)
        quantities = {"tau": output.tau.value, "neutral_fraction": output.xHI.value[:, ::-1], "power": output.PS.value}
        axes = {"history_redshifts": z[::-1], "power_redshifts": output.PS_redshifts.value, "power_k": output.k.value}
        predictor = SimpleNamespace(axes=axes, derived_names=list(quantities), little_h=None)
        part = {"tau": quantities["tau"]}
        part |= {f"log T_S({band})": np.log10(output.Ts.value[:, np.abs(z - band).argmin()]) for band in BANDS}
        for name, ours in method.terms.items():
            if name == "luminosity_function":
                curves = CubicSpline(output.Muv.value, output.UVLFs.value, axis=2)(ours.magnitudes)
                rows = np.searchsorted(output.UVLF_redshifts.value, ours.redshifts)
                part[f"ln L {name}"] = ours.log_likelihood(10 ** curves[:, rows, np.arange(len(rows))], None)
            else:
                term = getattr(method.run.config.likelihoods, name).term(name, predictor)
                part[f"ln L {name}"] = term.log_likelihood(term.observe(quantities), None)
        parts.append(part)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def quantiles(values, weights=None, levels=LEVELS):
    known = np.isfinite(values)
    return np.quantile(
        values[known], levels, weights=None if weights is None else weights[known], method="inverted_cdf"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--draws", type=int, default=30_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    method = loop.method_of(checked_run(options.run / "config.json", options.run, ()))
    rounds, prior, rng = loop.stored_rounds(method), method.prior, np.random.default_rng(1)
    state = loop.analysis_of(method, rounds).state
    wide = method.posterior(rounds, state, [name for name in method.terms if name != "power_limits"])
    unit = method.sample(wide.density(exploring=True), options.draws, "21cmEMU").unit[0]
    theta = {name: rng.uniform(*edges, len(unit)) for name, edges in PRIORS["Park19"].items()}
    theta |= dict(zip(prior.names, prior.from_unit(unit).T))
    theirs = by_21cmemu(method, [dict(zip(theta, point)) for point in zip(*theta.values())])

    def weights(swapped):
        kept = [name for name in method.terms if name not in swapped]
        ours = method.posterior(rounds, state, kept).log_likelihood(unit) if kept else 0
        return softmax(ours + sum(theirs[f"ln L {name}"] for name in swapped) - wide.log_likelihood(unit, True))

    with h5py.File(options.run / "posterior.h5") as file:
        ours = dict(zip(prior.names, file["samples"][0].T)) | {"tau": file["derived/tau"][0]}
        for band in BANDS if "spin_temperature" in file["derived"] else ():
            histories, z = np.log10(file["derived/spin_temperature"][0]), file["history_redshifts"][:]
            ours[f"log T_S({band})"] = CubicSpline(-z, histories, axis=1)(-band)
    cases = {"all": weights(list(method.terms))} | {name: weights([name]) for name in method.terms}
    print(f"Effective size {1 / np.square(cases['all']).sum():.0f}")
    print("The 16, 50 and 84% points, ours and 21cmEMU's; then")
    print(f"the largest gap in σ, with these terms from 21cmEMU: {', '.join(cases)}")
    for name, draws in ours.items():
        own, values = quantiles(draws), (theta | theirs)[name]
        shown = cases if name in theta else {"all": cases["all"]}
        gaps = [np.abs(quantiles(values, each) - own).max() / ((own[2] - own[0]) / 2) for each in shown.values()]
        points = (f"{value:9.4f}" for value in (*own, *quantiles(values, cases["all"])))
        print(f"{name:17}", *points, *(f"{gap:5.2f}" for gap in gaps))
    for name in ours.keys() & {"L_X", *(f"log T_S({band})" for band in BANDS)}:
        limits = quantiles(ours[name], None, LIMITS), quantiles((theta | theirs)[name], cases["all"], LIMITS)
        print(f"95% of {name}: ours {limits[0].round(2)}, 21cmEMU's {limits[1].round(2)}")


if __name__ == "__main__":
    main()
