"""Our training against sbi's own trainer, on the same simulations and the same kind of network, on one core.

Both are scored on the same fresh simulations, in the same units, and BNRE's loss in batches of 200. "Reached at" is
the share of sbi's time at which our validation curve, pinned to that score at its best, first met sbi's score.

    python benchmarks/estimator_training.py [--problem band_powers] [--rows 20000] [--networks bnre,maf,nsf,mdn]
"""

import argparse
import contextlib
import io
import tempfile
import time

import numpy as np
import problems
import torch
from sbi.inference import BNRE, NLE, NPE
from sbi.neural_nets import likelihood_nn, posterior_nn
from sbi.utils import BoxUniform

from reion.inference.estimators.bnre import Bnre
from reion.inference.estimators.delfi import Delfi
from reion.inference.estimators.ensemble import Ensemble, fit_member
from reion.inference.estimators.npe import SBI_FLOWS, Npe

OURS = {
    "bnre": Bnre(kind="bnre"),
    "maf": Npe(kind="npe", flow="maf"),
    "nsf": Npe(kind="npe", flow="nsf"),
    "mdn": Delfi(kind="delfi", components=[4], transforms=0),
}


def train_sbi(name, unit, x):
    """A log density of (unit, x): of the ratio, the posterior or the likelihood."""
    prior = BoxUniform(torch.zeros(unit.shape[1]), torch.ones(unit.shape[1]))
    with tempfile.TemporaryDirectory() as logs, contextlib.chdir(logs), contextlib.redirect_stdout(io.StringIO()):
        if name == "bnre":
            network = BNRE(prior).append_simulations(unit, x).train(regularization_strength=100.0)
            return lambda unit, x: network(unit, x).view(-1)
        if name == "mdn":
            network = NLE(prior, likelihood_nn("mdn", num_components=4)).append_simulations(unit, x).train()
            return lambda unit, x: network.log_prob(x[None], unit)[0]
        network = NPE(prior, posterior_nn(SBI_FLOWS[name])).append_simulations(unit, x).train()
        return lambda unit, x: network.log_prob(unit[None], x)[0]


def train_ours(name, unit, x, seed):
    weights, history = fit_member(OURS[name], 0, seed, unit, x, np.arange(len(x)))
    ensemble = Ensemble(OURS[name], unit.shape[1], [weights])
    jacobian = np.linalg.slogdet(ensemble.scaler.matrix)[1] if name == "mdn" else 0
    return lambda unit, x: ensemble.given(x.numpy()).function(unit, torch.arange(len(x))) + jacobian, history


@torch.no_grad()
def batch_losses(name, log_density, unit, x):
    joint = log_density(unit, x).view(-1, 200)
    if name != "bnre":
        return -joint.mean(1).numpy()
    shuffled = log_density(unit.roll(1, 0), x).view(-1, 200)
    entropy = (torch.nn.functional.softplus(-joint) + torch.nn.functional.softplus(shuffled)).mean(1) / 2
    return (entropy + 100 * (joint.sigmoid() + shuffled.sigmoid() - 1).mean(1) ** 2).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problem", default="band_powers", choices=problems.PRIORS)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--networks", default=",".join(OURS))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    unit, x = problems.table(options.problem, options.rows, options.seed)
    fresh = [torch.tensor(values).float() for values in problems.table(options.problem, 40_000, options.seed + 1)]
    torch.optim.AdamW([torch.zeros(1)])  # torch imports much on the first optimiser; neither side should pay
    print("network  sbi s  ours s  time ratio  sbi loss  our loss  difference        reached at")
    for name in options.networks.split(","):
        start = time.process_time()
        theirs = train_sbi(name, torch.tensor(unit).float(), torch.tensor(x).float())
        middle = time.process_time()
        ours, history = train_ours(name, unit, x, options.seed)
        sbi_time, our_time = middle - start, time.process_time() - middle
        sbi_loss, our_loss = (batch_losses(name, density, *fresh) for density in (theirs, ours))
        gap = our_loss - sbi_loss
        good_enough = np.flatnonzero(np.array(history.validation) - min(history.validation) + gap.mean() <= 0)
        reached = our_time / sbi_time * (good_enough[0] + 1) / len(history.validation) if len(good_enough) else np.inf
        print(
            f"{name:7} {sbi_time:6.1f} {our_time:7.1f} {our_time / sbi_time:11.3f} {sbi_loss.mean():9.4f} "
            f"{our_loss.mean():9.4f}  {gap.mean():+.4f} ± {gap.std() / len(gap) ** 0.5:.4f} {reached:11.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
