"""What a telescope adds to a training step of the compressor, on one core or GPU.

Runs of steps with and without it take turns, because an epoch is a run of like steps.

python benchmarks/telescope_cost.py [CONFIG] [--steps 10] [--set KEY=VALUE ...]
"""

import argparse
import collections
import time
from pathlib import Path

import numpy as np
import torch

from reion.pipeline.compress import new_compression
from reion.pipeline.stages import checked_run
from reion.pipeline.train import CompressorLoss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="ska-low")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    torch.set_num_threads(1)
    run, seconds = checked_run(options.config, Path(), options.overrides), collections.defaultdict(list)
    objective, count = (
        CompressorLoss(run, new_compression(run)).train(),
        run.config.compressor.training.rows_per_batch(10_000),
    )
    x, theta = torch.randn(count, *run.shape, device=run.device).half(), torch.zeros(count, 2, device=run.device)
    for label, response in 2 * (("without", None), ("with", run.observing.to(run.device).response.to(run.device))):
        for _ in range(options.steps):
            objective.compression.observing.response, started = response, time.perf_counter()
            loss = objective.loss(x, theta, torch.arange(count))
            loss.backward()
            loss.item()
            seconds[label].append(time.perf_counter() - started)
    without, with_it = map(np.median, seconds.values())
    print(f"{run.config.compressor.kind} on {run.shape}: {without:.3f} s; with noise {with_it / without - 1:+.0%}")


if __name__ == "__main__":
    main()
