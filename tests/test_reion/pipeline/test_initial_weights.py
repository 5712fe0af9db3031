"""`compressor.initial_weights`: training that starts from the network of another run or model."""

import shutil

import pytest
import support
import torch

import reion
from hpc.errors import BadInput
from hpc.weights import load_weights, under_prefix
from reion.pipeline.compress import new_compression
from reion.pipeline.stages import checked_run
from reion.presets import shipped_models

TRAINING_ONLY = ["sets={compressor=40, estimator=30, calibration=0, test=0}", "compressor={kind='slice_net', width=8}"]
NEGLIGIBLE_TRAINING = "compressor.training={epochs=1, learning_rate=1e-9}"


def train_network(config, run_directory, *overrides):
    """Return the tensors of the trained compressor."""
    overrides = [*TRAINING_ONLY, *overrides]
    reion.simulate(config, run_directory, overrides)
    reion.train(config, run_directory, overrides)
    return load_weights(checked_run(config, run_directory, overrides).compressor_path)[0]


@pytest.fixture(scope="module")
def source_run(tmp_path_factory):
    """A run that stopped after `train`: its config file, its directory and its compressor's tensors."""
    directory = tmp_path_factory.mktemp("source")
    config = support.write_config(directory, support.TINY_LIGHTCONES)
    return config, directory / "run", train_network(config, directory / "run", "compressor.training.epochs=2")


def test_training_on_new_simulations_starts_from_the_weights_and_the_input_scaling(source_run, tmp_path):
    config, source, expected = source_run
    tensors = train_network(config, tmp_path, "seed=2", NEGLIGIBLE_TRAINING, f"compressor.initial_weights={source}")
    torch.testing.assert_close(tensors, expected, atol=1e-6, rtol=0)


def test_a_changed_source_is_trained_from_again_and_a_deleted_one_is_not_needed(source_run, tmp_path, monkeypatch):
    config, source, original = source_run
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source, "source")
    overrides = [NEGLIGIBLE_TRAINING, "compressor.initial_weights=source"]
    train_network(config, "tuned", *overrides)
    retrained = train_network(config, "source", "compressor.training.epochs=3")
    assert not torch.allclose(retrained["last.weight"], original["last.weight"], atol=1e-5)
    torch.testing.assert_close(train_network(config, "tuned", *overrides), retrained, atol=1e-6, rtol=0)
    shutil.rmtree("source")
    torch.testing.assert_close(train_network(config, "tuned", *overrides), retrained, atol=1e-6, rtol=0)
    assert reion.load_config(config, overrides).compressor.initial_weights == str(tmp_path / "source")


@pytest.mark.parametrize("source", ["lightcone-66", shipped_models()["lightcone-66"]])
def test_a_model_is_found_by_its_name_or_its_file(source, tmp_path):
    run = checked_run("lightcone-66", tmp_path, [f"compressor.initial_weights={source}"])
    expected = under_prefix("compressor", load_weights(shipped_models()["lightcone-66"])[0])
    torch.testing.assert_close(dict(new_compression(run).network.state_dict()), expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("compressor.width=9", r"another architecture: the shape of tensor \S+ is \(.*8.*\) there and \(.*9.*\) here"),
        ("compressor.initial_weights=lightcone-66", 'kind "quantile_net", but compressor.kind = "slice_net"'),
        ("compressor.initial_weights=missing", "is not a run with a trained compressor, a model file or a shipped"),
        ("compressor.initial_weights=run", "is this run's own model"),
    ],
)
def test_unsuitable_weights_are_rejected_before_any_simulation(source_run, tmp_path, monkeypatch, override, message):
    config, source, _ = source_run
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=message):
        reion.simulate(config, "run", [*TRAINING_ONLY, f"compressor.initial_weights={source}", override])
    assert not list(tmp_path.iterdir())
