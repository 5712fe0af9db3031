"""Seconds a posterior on one core: a run's own sampler against emcee, or NUTS for BNRE, at the papers' settings.

    python benchmarks/posterior_speed.py RUN [--sampler emcee|nuts] [--chains 2]

RUN is a finished run, such as one of `demo`, of `forest-demo --set estimator.kind=bnre` or of `park2019-ska`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from hpc.store import Store
from reion.api.model import Model
from reion.inference.calibration.agreement import quantile_gap
from reion.inference.samplers.emcee import Emcee
from reion.inference.samplers.nuts import Nuts
from reion.io.layout import set_path

# Without extensions, so that the baseline does exactly the papers' work.
BASELINES = {"emcee": Emcee(sampler="emcee", extensions=0), "nuts": Nuts(sampler="nuts", extensions=0)}
DRAWS = 4000


def timed(sampler, density, rng):
    started = time.process_time()
    draws = sampler.sample(density, DRAWS, rng)
    return draws, (time.process_time() - started) / density.count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--sampler", choices=BASELINES)
    parser.add_argument("--chains", type=int, default=2, help="observations for the baseline")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, rng = Model.load(options.run), np.random.default_rng(0)
    kind, own = model.ensemble.estimator.kind, model.config.posterior
    name = options.sampler or ("nuts" if kind == "bnre" else "emcee")
    x = Store(set_path(options.run, "test")).read(np.arange(10 * min(own.batch, 16)))["x"]
    density = model.ensemble.given(model.compression.of_simulations(x, [(row,) for row in range(len(x))])["summaries"])

    batches = [timed(own, density.select(rows), rng) for rows in np.split(np.arange(density.count), 10)]
    own_seconds, few = np.mean([seconds for _, seconds in batches]), density.select(np.arange(options.chains))
    chains, seconds = timed(BASELINES[name], few, rng)
    print(f"{kind}, {DRAWS} draws a posterior")
    print(f"{own.sampler:6}{1000 * own_seconds:9.1f} ms, converged {np.mean([d.converged for d, _ in batches]):.0%}")
    print(f"{name:5} {1000 * seconds:9.1f} ms, converged {chains.converged.mean():.0%}, R̂ {chains.r_hat.round(3)}")
    print(
        f"largest gaps in a quantile, in Monte Carlo errors: {quantile_gap(timed(own, few, rng)[0], chains).round(1)}"
    )
    print(f"{seconds / own_seconds:.0f}× as fast")
    own_size = np.mean([draws.effective_size.mean() for draws, _ in batches])
    ratio = (seconds / chains.effective_size.mean()) / (own_seconds / own_size)
    print(f"effective sizes {own_size:.0f} and {chains.effective_size.mean():.0f}: {ratio:.0f}× for the same size")


if __name__ == "__main__":
    main()
