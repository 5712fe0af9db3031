import sys

import numpy as np
import pytest
import support
import torch
from train_on_team import train

from hpc.errors import JobError
from hpc.normalisation import TeamBatchNorm
from hpc.training import Data, Recipe, Trainer, split_by_group
from hpc.weights import load_weights

NEVER = 10**6


def assert_same_training(folder, other, tolerance):
    (weights, facts), (expected, expected_facts) = load_weights(folder / "weights"), load_weights(other / "weights")
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(facts["losses"], expected_facts["losses"], rtol=0, atol=tolerance)
    return facts, expected_facts


@pytest.mark.parametrize(("backend", "name"), [("auto", "Horovod"), ("torch", "torch.distributed")])
def test_two_ranks_match_one_process_also_after_a_resume(tmp_path, backend, name):
    if name == "Horovod":
        support.need_module("horovod")
    train(tmp_path / "alone", "auto")
    script = support.on_ranks(2, sys.executable, support.TESTS / "train_on_team.py")
    support.call([*script, tmp_path / "team", backend, NEVER])
    facts, _ = assert_same_training(tmp_path / "team", tmp_path / "alone", 1e-7)
    assert facts["backend"] == name

    support.call([*script, tmp_path / "resumed", backend, 8])
    assert not (tmp_path / "resumed" / "weights").exists()
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved" / "checkpoint").write_bytes((tmp_path / "resumed" / "checkpoint").read_bytes())
    support.call([*script, tmp_path / "resumed", backend, NEVER])
    train(tmp_path / "moved", "auto")  # on another number of ranks
    for folder in ("resumed", "moved"):
        resumed, _ = assert_same_training(tmp_path / folder, tmp_path / "alone", 1e-7)
        assert resumed["loads"] < facts["loads"] - 5


@pytest.mark.parametrize("recipe", [{}, {"optimizer": "adam", "schedule": "cosine", "average_epochs": 1.0}])
def test_a_resumed_run_repeats_its_dropout_and_survives_a_cut_checkpoint(tmp_path, recipe):
    train(tmp_path / "whole", "auto", dropout=0.3, **recipe)
    for stop in (8, 3):
        train(tmp_path / "broken", "auto", stop, dropout=0.3, **recipe)
    newest = tmp_path / "broken" / "checkpoint"
    newest.write_bytes(newest.read_bytes()[:-100])
    train(tmp_path / "broken", "auto", dropout=0.3, **recipe)
    resumed, whole = assert_same_training(tmp_path / "broken", tmp_path / "whole", 0)
    assert resumed["loads"] == whole["loads"] - 8


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(()))

    def loss(self, target):
        return (self.value - target).square().mean()


def test_it_stops_early_and_keeps_the_best_weights():
    targets = torch.tensor([1.0] * 8 + [0.3] * 2)
    data = Data(lambda rows: (targets[rows],), np.arange(8), np.arange(8, 10), streamed=True)
    network = Constant()
    history = Trainer(network, data, Recipe(learning_rate=0.02, patience=4, schedule="constant"), (0,)).run()
    assert len(history.validation) == np.argmin(history.validation) + 1 + 4
    assert network.value.item() == pytest.approx(0.3, abs=0.011)


def test_the_rate_falls_tenfold_when_the_loss_stalls():
    trainer = Trainer(Constant(), Data(None, np.arange(8), np.arange(2)), Recipe(plateau_epochs=2), (0,))
    trainer.history.validation = [3, 2, 2.5, 2.1, 1, 1.5]
    assert trainer._learning_rate(0) == pytest.approx(1e-4)


def test_fine_tuning_switches_off_dropout_and_freezes_the_normalisation():
    network, seen = Constant(), []
    network.layers = torch.nn.Sequential(TeamBatchNorm(1), torch.nn.Dropout(0.5))

    def loss(x):
        if network.training:
            seen.append((bool((network.layers(x) == 0).any()), network.layers[0].running_mean.item()))
        return network.value.square()

    network.loss = loss
    data = Data(lambda rows: (torch.tensor(rows[:, None] + 0.25).float(),), np.arange(32), np.arange(2))
    Trainer(network, data, Recipe(epochs=4, fine_tune_fraction=0.5), (0,)).run()
    dropped, means = zip(*seen)
    assert dropped == (True, True, False, False) and means[0] < means[1] == means[2] == means[3]


def test_a_loss_that_is_not_finite_is_an_error():
    data = Data(lambda rows: (torch.full((len(rows),), torch.inf),), np.arange(4), np.arange(2))
    with pytest.raises(JobError, match="finite"):
        Trainer(Constant(), data, Recipe(), (0,)).run()


def test_alone_the_batch_norm_is_torchs():
    x, ours, theirs = torch.randn(5, 3, 2, 2, 4), TeamBatchNorm(3), torch.nn.BatchNorm3d(3)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_groups_together(seed):
    groups = np.random.default_rng(seed).integers(30, size=200)
    training, validation = split_by_group(groups, 0.2, (seed,))
    assert sorted([*training, *validation]) == list(range(200))
    assert not set(groups[training]) & set(groups[validation])
    assert len(set(groups[validation])) == 6
