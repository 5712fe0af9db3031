"""Trains the paper's network, small and in float64: `train_on_team.py FOLDER BACKEND [STEP TO STOP AT]`."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import torch

from hpc.devices import CPU
from hpc.errors import Stopped
from hpc.signals import stop_requested
from hpc.team import training_team
from hpc.training import Data, Recipe, Trainer
from hpc.weights import save_weights
from reion.inference.prior import Prior
from reion.simulators.lightcone.compressors.zhao_cnn import ZhaoCnn


def train(folder, backend, stop_at=None, dropout=0.0, device=CPU, **recipe):
    torch.manual_seed(0)
    settings = ZhaoCnn(kind="zhao_cnn", filters=[3, 4], kernel=3, dense=[6, 4], dropout=dropout)
    network = settings.network((10, 10, 20), Prior({"a": [0, 1], "b": [0, 1]})).double().to(device)
    x, theta = torch.randn(45, 10, 10, 20).double(), torch.rand(45, 2).double()
    loads = []

    def load(rows):
        loads.append(rows)
        if len(loads) == stop_at and team.rank == team.size - 1:
            stop_requested.set()
        return x[rows].to(device), theta[rows].to(device)

    # 7 rows a batch do not divide evenly among two ranks.
    recipe = Recipe(**{"optimizer": "rmsprop", "batch_size": 7, "epochs": 3, "plateau_epochs": 1} | recipe)
    with training_team(2, device, backend) as team, contextlib.suppress(Stopped):
        data = Data(load, np.arange(36), np.arange(36, 45))
        history = Trainer(network, data, recipe, (1,), team, folder / "checkpoint").run()
        if team.rank == 0:
            facts = {"losses": history.training + history.validation, "backend": team.backend, "loads": len(loads)}
            save_weights(folder / "weights", network.state_dict(), facts)
    stop_requested.clear()


if __name__ == "__main__":
    for stop in sys.argv[3:]:
        train(Path(sys.argv[1]), sys.argv[2], int(stop))
