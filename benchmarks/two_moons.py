"""C2ST against the exact posterior of two moons, with 10,000 simulations; 0.5 is perfect.

The observations are the five of sbibm's reference file, or else fresh ones. Our estimators are at their defaults,
through the pipeline, without a calibration set. The classifier is sbibm's.

    python benchmarks/two_moons.py [reference.npz] [--fresh 10] [--methods npe,delfi,bnre,sbi-npe] [--draws 10000]
"""

import argparse
import contextlib
import io
import tempfile

import numpy as np
import problems
import torch
from sbi import inference
from sbi.utils import BoxUniform
from sbi.utils.metrics import c2st

import reion

SIMULATIONS = 10_000


def ours(kind, observations, draws, seed):
    sets = {"estimator": SIMULATIONS, "calibration": 0, "test": 0}
    config = problems.config("two_moons", seed=seed, estimator={"kind": kind}, sets=sets)
    with tempfile.TemporaryDirectory() as folder:
        reion.simulate(config, folder)
        reion.fit(config, folder)
        return reion.Model.load(folder).infer(observations, draws).samples


def sbi_npe(observations, draws, seed):
    torch.manual_seed(seed)
    unit, x = (torch.tensor(values).float() for values in problems.table("two_moons", SIMULATIONS, seed))
    with tempfile.TemporaryDirectory() as logs, contextlib.chdir(logs), contextlib.redirect_stdout(io.StringIO()):
        trainer = inference.NPE(BoxUniform(-torch.ones(2), torch.ones(2)))
        trainer.append_simulations(2 * unit - 1, x).train()
        posterior = trainer.build_posterior()
    return [posterior.sample((draws,), torch.tensor(x).float(), show_progress_bars=False) for x in observations]


def exact_draws(x, count, rng):
    """The simulator run backwards: each point of the moon leaves two parameter sets, which the prior may exclude."""
    along, across = (x - np.array([problems.two_moons(np.zeros(2), rng) for _ in range(8 * count)])).T
    along = np.where(along < 0, rng.choice([-1, 1], len(along)) * along, np.inf)
    theta = np.column_stack([along - across, along + across]) / np.sqrt(2)
    return rng.permutation(theta[(np.abs(theta) < 1).all(1)])[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", nargs="?")
    parser.add_argument("--fresh", type=int, default=0)
    parser.add_argument("--methods", default="npe,delfi,bnre,sbi-npe")
    parser.add_argument("--draws", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rng = np.random.default_rng([options.seed, 2])
    observations = [problems.two_moons(theta, rng) for theta in rng.uniform(-1, 1, (options.fresh, 2))]
    groups = {"fresh": slice(0, options.fresh)} if options.fresh else {}
    references = [exact_draws(x, options.draws, rng) for x in observations]
    if options.reference:
        data, groups["sbibm's"] = np.load(options.reference), slice(options.fresh, None)
        observations += list(data["observation"])
        references += list(data["reference"][:, : options.draws])
    for method in options.methods.split(","):
        arguments = np.array(observations), options.draws, options.seed
        posteriors = sbi_npe(*arguments) if method == "sbi-npe" else ours(method, *arguments)
        pairs = [(exact, learned[: len(exact)]) for exact, learned in zip(references, posteriors)]
        scores = [c2st(*(torch.as_tensor(draws).float() for draws in pair), classifier="mlp").item() for pair in pairs]
        for name, rows in groups.items():
            print(f"{method:8} {name:8} mean C2ST {np.mean(scores[rows]):.3f}  {np.round(scores[rows], 3)}", flush=True)


if __name__ == "__main__":
    main()
