"""Every stage on a GPU: the real one where there is one, and otherwise a mock of CUDA's rules."""

import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import support
import torch
from gpu_team import CASES
from mock_cuda import GPU, CudaRuleError, any_gpu, mock_gpu
from test_manual import PAPER
from train_on_team import train

import reion
from hpc import normalisation, team
from hpc.errors import BadInput
from hpc.weights import load_weights
from reion.cosmology import fields
from reion.model.compression import VALUES_AT_ONCE
from reion.simulators.lightcone.engines.torch_engine import TorchEngine

only_on_the_mock = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU keeps its own rules")

FEW_ROWS = ["sets={compressor=40, estimator=40, calibration=10, test=10}", "calibration={draws=100, folds=0}"]
BRIEF = ["estimator.training.epochs=2", *FEW_ROWS]
SMALL = [*(f"simulator.{setting}" for setting in ("cells=12", "box_mpc=80", "boxes=2", "snapshots=2")), *BRIEF]
LIGHTCONES = """
[simulator]
kind = "lightcone"
[prior]
log10_tvir = [4.0, 6.0]
log10_zeta = [1.0, 2.398]
[design.share]
compressor = 4
estimator = 4
[compressor.training]
epochs = 2
"""
FUNCTION = support.TOY.partition("[sets]")[0]
RUNS = {
    "a function, by default": (FUNCTION, ["sets={estimator=200, calibration=10, test=10}", BRIEF[0], FEW_ROWS[1]]),
    "lightcones, by default": (LIGHTCONES, SMALL),
    "a telescope": (LIGHTCONES, [*SMALL, "telescope.wedge_degrees=20", "estimator.kind=bnre", "posterior.sampler=smc"]),
    "the paper": ("zhao2022", PAPER),
}


@pytest.mark.parametrize("name", RUNS)
def test_every_stage_runs_on_a_gpu_and_its_model_serves_on_a_cpu(name, tmp_path, monkeypatch):
    (config, overrides), run = RUNS[name], tmp_path / "run"
    if name == "a telescope":
        support.need_module("tools21cm")
    if config != "zhao2022":
        config = support.write_config(tmp_path, config)
    overrides = [*overrides, "device=cuda"]
    with any_gpu():
        # The report draws from stored results, and takes long, so once is enough.
        for stage in [reion.run] if name == "the paper" else (reion.simulate, reion.train, reion.fit, reion.calibrate):
            stage(config, run, overrides)
        x = support.datasets(run / "simulations" / "test.h5")["x"][:2]
        model = reion.Model.load(run)
        assert model.compression.device.type == "cuda"
        assert np.isfinite(model.infer(x, draws=100).samples).all()
        summaries = model.compression(x)["summaries"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    np.testing.assert_allclose(reion.Model.load(run).compression(x)["summaries"], summaries, rtol=1e-3, atol=1e-3)


def lightcones(device, folder, first_rows=(0, 1, 7)):
    config = reion.load_config("demo", [f"device={device}", "simulator.precision=float32", "simulator.boxes=3"])
    source, theta = config.open_simulator(folder), np.array([[5.0, 1.699]])
    return np.stack([next(iter(source.simulate("test", np.array([row]), theta)))["x"] for row in first_rows])


def share_of_cells_that_differ(folder):
    on_cpu = lightcones("cpu", folder)
    with any_gpu():
        return np.mean(np.abs(lightcones("cuda", folder) - on_cpu) > 0.01)


def test_one_key_gives_one_realisation_on_every_device_however_a_box_is_split(tmp_path, monkeypatch):
    """Rounding may move a cell across the threshold of ionization."""
    assert share_of_cells_that_differ(tmp_path) < 1e-3
    monkeypatch.setitem(fields.CELLS_PER_SLAB, "cuda", 2**15)
    assert share_of_cells_that_differ(tmp_path) < 1e-3


@pytest.mark.parametrize("template", ["const-zeta", "Park19"])
def test_an_evolving_box_is_the_same_on_a_gpu(template):
    options = {"ZPRIME_STEP_FACTOR": 1.2} | ({"PHOTON_CONS": True} if template == "Park19" else {})
    simulator = {"kind": "lightcone", "template": template, "options": options, "cells": 12, "box_mpc": 36.0}
    simulator |= {"boxes": 20, "rsd": True, "velocity_gradient": True, "power_bands": 3}
    config = {"simulator": simulator, "prior": {"M_TURN": [8.0, 10.0]}}
    on_cpu = reion.forward(config | {"device": "cpu"}, [9.0])
    with any_gpu():
        on_gpu = reion.forward(config | {"device": "cuda"}, [9.0])
    assert np.std(on_gpu["x"] - on_cpu["x"]) < 0.02 * np.std(on_cpu["x"])
    np.testing.assert_allclose(on_gpu["neutral_fraction"], on_cpu["neutral_fraction"], atol=2e-3)


def test_a_gpu_finds_the_next_rows_noise_drawn(tmp_path, monkeypatch):
    drawn, fill = [], fields._fill
    monkeypatch.setattr(fields, "_fill", lambda noise, key: drawn.append(key[2:]) or fill(noise, key))
    with any_gpu():
        lightcones("cuda", tmp_path, first_rows=[0])
        support.wait_until(lambda: len(drawn) == 6)
        assert sorted(drawn) == [(row, box) for row in (0, 1) for box in range(3)]
        drawn.clear()
        lightcones("cuda", tmp_path, first_rows=[0, 1])
    assert len(drawn) == len(set(drawn))


def test_the_plan_gives_the_gpus_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("reion.pipeline.plan.SECONDS_PER_MEASUREMENT", 0.0)
    monkeypatch.setitem(VALUES_AT_ONCE, "cuda", 2**14)  # a GPU's batch would take the mock minutes
    with any_gpu(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "max_memory_allocated", lambda device: 7)
        costs = reion.plan(support.write_config(tmp_path, LIGHTCONES), SMALL)
    assert {cost.gpu_bytes for cost in costs} == {7}


def test_a_box_that_outgrows_the_gpu_is_refused():
    geometry = reion.load_config("zhao2022", ["simulator.cells=256"]).simulator.geometry
    with mock_gpu(free_bytes=10**10), pytest.raises(BadInput, match=r"13\.1 GB of GPU memory, and 10\.0 GB are free"):
        TorchEngine(geometry, GPU)


def test_two_ranks_on_gpus_train_as_one_process_on_a_cpu(tmp_path):
    support.need_module("horovod")
    train(tmp_path / "alone", "auto", epochs=1)
    output = support.call(support.on_ranks(2, sys.executable, support.TESTS / "gpu_team.py", tmp_path), timeout=300)
    assert "the doctor's sum went by Horovod, " in output
    for number, (library, has_nccl, own_cards) in enumerate(CASES):
        weights, facts = load_weights(tmp_path / str(number) / "weights")
        torch.testing.assert_close(weights, load_weights(tmp_path / "alone" / "weights")[0], rtol=0, atol=1e-7)
        assert facts["backend"].lower().startswith(library)
        if not torch.cuda.is_available():
            assert facts["backend"].endswith("with NCCL" if has_nccl and own_cards else "through host memory")


def test_training_that_stops_on_a_gpu_resumes_there(tmp_path):
    with any_gpu():
        train(tmp_path / "whole", "auto", dropout=0.3, device=GPU, optimizer="adam", epochs=2)
        for stop in (3, None):
            train(tmp_path / "broken", "auto", stop, dropout=0.3, device=GPU, optimizer="adam", epochs=2)
    resumed, whole = (load_weights(tmp_path / name / "weights")[0] for name in ("broken", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-7)


def plant(monkeypatch, module, name, right, wrong):
    """Replace a module's function or class by one with a changed line."""
    source = inspect.getsource(getattr(module, name))
    assert right in source
    monkeypatch.setattr(module, name, getattr(module, name))  # so that it is put back
    exec(source.replace(right, wrong), vars(module))


@only_on_the_mock
@pytest.mark.parametrize(
    ("function", "right", "wrong", "message"),
    [
        ("_gradients", "variance, mean, inverse_spread,", "variance, None, None,", "needs a saved mean"),
        ("_normalise", "torch.ones_like(mean)", "torch.ones(len(mean))", "stack mixes"),
        ("_gradients", "- slope * mean", "- slope * mean.cpu()", "mul mixes"),
    ],
)
def test_the_mock_finds_a_fault_planted_in_a_teams_normalisation(monkeypatch, function, right, wrong, message):
    def step():
        layer = normalisation.TeamBatchNorm(3).to(GPU)
        layer.team = team.Team(size=2, sum=lambda tensor: 2 * tensor)
        layer(torch.randn(4, 3, device=GPU)).sum().backward()

    with mock_gpu():
        step()
        plant(monkeypatch, normalisation, function, right, wrong)
        with pytest.raises(CudaRuleError, match=message):
            step()


@only_on_the_mock
def test_the_mock_finds_faults_planted_in_the_simulator(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fields.WhiteNoise, "__call__", lambda noise, key: torch.randn(noise.shape, device=noise.device))
        assert share_of_cells_that_differ(tmp_path) > 0.1
    plant(monkeypatch, fields, "WhiteNoise", "noise.to(self.device, non_blocking=True)", "noise")
    with pytest.raises(CudaRuleError, match="mul_ mixes"):
        share_of_cells_that_differ(tmp_path)


@only_on_the_mock
@pytest.mark.parametrize(
    "mistake",
    [
        lambda gpu: gpu.numpy(),
        lambda gpu: torch.ones(2)[gpu.long()],
        lambda gpu: torch.nn.Linear(2, 1)(gpu),
        lambda gpu: torch.randn(2, device=gpu.device, generator=torch.Generator()),
        lambda gpu: gpu.long() @ gpu.long(),
    ],
)
def test_the_mock_refuses_what_cuda_does_in_other_threads_too(mistake):
    mistake(torch.ones(2))
    with mock_gpu(), ThreadPoolExecutor(1) as thread, pytest.raises(CudaRuleError):
        thread.submit(mistake, torch.ones(2, device=GPU)).result()
