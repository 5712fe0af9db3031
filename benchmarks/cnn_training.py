"""An epoch of the paper's CNN through `reion train`, beside plain torch with its data already on the device.

Ours includes loading. Each side's time is that of its last epoch, validation included, on the same lightcones
and split; both start from the same weights, and print the validation loss that they reach.

    python benchmarks/cnn_training.py [--device cuda] [--rows 36] [--epochs 2] [--set simulator.boxes=2 ...]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from plain_cnn import plain_cnn

import reion
from hpc.devices import cores_of_rank
from hpc.training import split_by_group
from hpc.weights import load_weights
from reion.pipeline.compress import new_compression
from reion.pipeline.stages import checked_run


def train_plain(run, epochs):
    """Seconds of the last epoch, and the best validation loss."""
    settings, device, recipe = run.config.compressor, run.device, run.config.compressor.training
    store, rows = run.finished_set("compressor")
    x = torch.cat([torch.tensor(store.read(block)["x"], device=device) for block in store.blocks(rows)]).float()
    x = x.sub_(x.mean((1, 2), keepdim=True))[:, None]
    theta = torch.tensor(store.given["theta"], dtype=torch.float32, device=device)
    training, validation = split_by_group(
        store.given["group"], recipe.validation_fraction, (run.config.seed, "compressor")
    )
    ours = new_compression(run).network
    network = plain_cnn(ours.dense[0].in_features, settings.filters, settings.kernel, settings.dropout).to(device)
    for target, source in zip(network.parameters(), ours.parameters()):
        target.data.copy_(source)
    optimizer = torch.optim.RMSprop(network.parameters(), recipe.learning_rate, alpha=0.9, eps=1e-7)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=recipe.plateau_epochs - 1)

    def loss(batch):
        error = (ours.centre + ours.half_width * network(x[batch]) - theta[batch]).abs() @ ours.loss_weights
        return error.mean() + settings.l2 * sum(p.square().sum() for p in network.parameters() if p.ndim == 5)

    losses, rng = [], np.random.default_rng(0)
    for _ in range(epochs):
        started = time.perf_counter()
        network.train()
        for batch in np.array_split(rng.permutation(training), max(1, len(training) // recipe.batch_size)):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            batches = np.array_split(validation, max(1, len(validation) // recipe.batch_size))
            losses.append(sum(loss(batch).item() * len(batch) for batch in batches) / len(validation))
        schedule.step(losses[-1])
    return time.perf_counter() - started, min(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--plain-epochs", type=int, help="if plain torch is to stop sooner")
    parser.add_argument("--json", type=Path, help="a file for both sides' seconds an epoch")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    overrides = [
        f"device={options.device}",
        "simulator.precision=float16",
        "compressor.turn_sky=false",  # the plain network has no augmentation
        f"sets={{compressor={options.rows}, estimator=0, calibration=0, test=0}}",
        f"design.share.compressor={min(32, options.rows // 10)}",
        f"compressor.training={{epochs={options.epochs}, patience={options.epochs}}}",
        *options.overrides,
    ]
    with tempfile.TemporaryDirectory() as folder:
        reion.simulate("zhao2022", folder, overrides)
        run = checked_run("zhao2022", Path(folder), overrides)
        torch.set_num_threads(cores_of_rank())
        epochs = options.plain_epochs or options.epochs
        plain_seconds, plain_loss = train_plain(run, epochs)  # first, while cuDNN's settings are torch's defaults
        reion.train("zhao2022", folder, overrides)
        history = load_weights(run.compressor_path)[1]["history"]
    print(f"{options.rows} lightcones of {run.shape} on {run.device.type}, {torch.get_num_threads()} thread(s)")
    print(f"plain torch  {plain_seconds:8.2f} s an epoch, validation loss {plain_loss:.4f}")
    print(f"reion train  {history['seconds'][-1]:8.2f} s an epoch, validation loss {min(history['validation']):.4f}")
    print(f"{plain_seconds / history['seconds'][-1]:.2f}× as fast")
    if options.json:
        options.json.write_text(json.dumps({"plain": plain_seconds, "reion": history["seconds"][-1]}))


if __name__ == "__main__":
    main()
