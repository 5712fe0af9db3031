"""What a box that is twice as wide, with the same cells, would change in a finished run of `hera`.

Draws from the posterior are simulated in both boxes. The median differences in τ, x_HI and log Δ² are then added to the
emulators' predictions, and the posterior is reweighted.

    python benchmarks/larger_box.py RUN [--draws 16]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax

import reion
from reion.inference.rounds.settings import LEVELS
from reion.model.likelihood import terms_of
from reion.pipeline.rounds import loop
from reion.pipeline.rounds.method import derived_of
from reion.pipeline.stages import checked_run


def observed(config, theta, realisations):
    """For each simulated term, its values (N, n), and the simulator's k."""
    builder = config.open_simulator(Path())
    with builder.while_simulating():
        groups = np.array_split(np.arange(len(theta)), realisations)
        rows = [row for group in groups for row in builder.simulate("test", group, theta[group])]
    quantities = derived_of({name: np.array([row[name] for row in rows]) for name in rows[0]})
    terms = {name: term for name, term in terms_of(config, builder).items() if hasattr(term, "observe")}
    return {name: term.observe(quantities) for name, term in terms.items()}, builder.axes["power_k"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--draws", type=int, default=16)
    options = parser.parse_args()
    torch.set_num_threads(1)
    method = loop.method_of(checked_run(options.run / "config.json", options.run, ()))
    rounds, small = loop.stored_rounds(method), method.run.config.simulator
    analysis = loop.analysis_of(method, rounds)
    # The first and the last box keep their centres.
    z_min = small.z_min - small.box_mpc / 2 / small.cosmology.distance_per_z(small.z_min)
    doubled = {"box_mpc": 2 * small.box_mpc, "cells": 2 * small.cells, "boxes": (small.boxes + 1) // 2, "z_min": z_min}
    large = reion.load_config(options.run / "config.json", [f"simulator.{k}={v}" for k, v in doubled.items()])
    theta = method.prior.from_unit(np.random.default_rng(1).choice(analysis.unit, options.draws))
    (own, k), (larger, larger_k) = observed(method.run.config, theta, options.draws), observed(large, theta, 2)
    bands = larger["power_limits"].reshape(-1, len(larger_k))
    larger["power_limits"] = np.reshape(
        [np.interp(np.log(k), np.log(larger_k), band) for band in bands], (len(theta), -1)
    )

    posterior, unit, log_weights = method.posterior(rounds, analysis.state), analysis.unit, 0
    print("k:", k.round(2))
    for name in own:
        differences = larger[name] - own[name]
        offset = np.median(differences, 0)
        print(f"{method.terms[name].quantity}: median {offset.round(4)}, scatter {differences.std(0).round(4)}")
        values, term = posterior.predict(name, unit), method.terms[name]
        log_weights += term.log_likelihood(values + offset, None) - term.log_likelihood(values, None)
    moved = np.quantile(unit, LEVELS, axis=0, weights=softmax(log_weights), method="inverted_cdf")
    shifts = np.abs(moved - analysis.quantiles).max(0) / (np.ptp(analysis.quantiles, axis=0) / 2)
    print("The largest shift of a 16, 50 or 84% point, in σ:", dict(zip(method.prior.names, shifts.round(2).tolist())))


if __name__ == "__main__":
    main()
