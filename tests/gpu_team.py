"""Trains on two ranks with GPUs, real or mock, in each way that they can be joined: `gpu_team.py FOLDER`."""

import contextlib
import sys
from pathlib import Path

import torch
from mock_cuda import mock_collectives, mock_gpu
from train_on_team import train

from hpc.devices import rank_device
from hpc.normalisation import try_team_on_gpus
from hpc.ranks import all_or_nothing, world

# The library, whether it has NCCL, and whether each rank has its own card. Every rank sees its card as number 0.
CASES = [
    ("horovod", False, True),
    ("horovod", True, True),
    ("horovod", True, False),
    ("torch", True, True),
    ("torch", True, False),
]


@contextlib.contextmanager
def gpus(has_nccl, own_cards):
    if torch.cuda.is_available():
        yield
    else:
        with mock_gpu(uuid=world().rank if own_cards else 0), mock_collectives(has_nccl):
            yield


if __name__ == "__main__":
    with all_or_nothing():
        for number, (library, has_nccl, own_cards) in enumerate(CASES):
            with gpus(has_nccl, own_cards):
                train(Path(sys.argv[1], str(number)), library, device=rank_device("cuda"), epochs=1)
        with gpus(has_nccl=False, own_cards=True):
            print("the doctor's sum went by", try_team_on_gpus())
