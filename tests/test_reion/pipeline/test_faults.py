"""Jobs that die. The tests marked `long` are the full campaigns."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
import support

import reion

SABOTAGE = """
import importlib, os, sys
from hpc.ranks import world
from reion import cli
module, name, action = sys.argv.pop(1).split(":")
if world().rank == 1:
    *owners, name = name.split(".")
    owner = importlib.import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    assert hasattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: exec(f"open('ended', 'w').close(); {action}"))
cli.main()
"""
IN_EACH_STAGE = {
    "simulate": "reion.simulators.lightcone.engines.torch_engine:TorchEngine._realise",
    "train": "hpc.training:Trainer._validate",
    "fit": "reion.pipeline.fit:fit_prepared",
    "calibrate": "reion.inference.samplers.grid:Grid.sample",
}
ENDINGS = {"raise": "1 / 0", "exit": "sys.exit(0)", "kill": "os.kill(os.getpid(), 9)"}
QUICK = {("simulate", "raise"), ("train", "exit")}


@pytest.mark.parametrize(
    ("stage", "ending"),
    [pytest.param(s, e, marks=() if (s, e) in QUICK else pytest.mark.long) for s in IN_EACH_STAGE for e in ENDINGS],
)
def test_one_ranks_end_is_the_jobs_end(tiny_run, tmp_path, stage, ending):
    sabotage = f"{IN_EACH_STAGE[stage]}:{ENDINGS[ending]}"
    arguments = "run", tiny_run[0], "--out", "run", "--set", "estimator.ensemble=2", "--set", "sets.test=40"
    command = support.on_ranks(2, sys.executable, "-c", SABOTAGE, sabotage, *arguments)
    output = support.call(command, status=None, cwd=tmp_path)
    assert (tmp_path / "ended").exists(), output  # a file, as an abort may lose or mix up what was printed
    assert time.time() - (tmp_path / "ended").stat().st_mtime < 30
    assert not (tmp_path / "run" / "metrics.json").exists()


def test_a_bad_config_on_many_ranks_is_one_message_and_status_two(tmp_path):
    output = support.reion("run", "demo", "--out", tmp_path, "--set", "simulator.cells=1", ranks=2, status=2)
    assert output.count("simulator.cells = 1") == 1
    assert "Traceback" not in output


@pytest.mark.parametrize("how", ["kill", "signal"])
def test_an_interrupted_run_keeps_every_finished_row(toy_run, tmp_path, monkeypatch, how):
    config, run = toy_run[0], tmp_path / "run"
    job = support.start(support.on_ranks(2, *support.REION, "run", config, "--out", run), {"TOY_SECONDS": "0.2"})
    try:
        support.wait_until(lambda: support.rows_done(run, "estimator") >= 10)
        status = reion.status(run)
        if how == "signal":
            os.kill(support.descendants(job.pid)[-1], signal.SIGUSR1)
            assert job.wait(120) == 75
    finally:
        support.kill_job(job)
    assert status["job"] and status["step"]["label"] == "simulate estimator"
    finished = support.rows_done(run, "estimator")
    assert 10 <= status["sets"]["estimator"]["done"] <= finished < 600
    monkeypatch.setenv("TOY_CALLS", str(tmp_path / "calls"))
    reion.simulate(config, run)
    assert len((tmp_path / "calls").read_text().splitlines()) == 700 - finished
    support.assert_same_simulations(run, toy_run[1])
    assert reion.status(run)["job"] is None


def test_damage_to_a_row_a_stage_or_the_model_is_mended(tiny_run, tmp_path):
    config, run = tiny_run[0], shutil.copytree(tiny_run[1], tmp_path / "run")
    with h5py.File(run / "simulations" / "compressor.h5", "r+") as file:
        file["x"][5, 1, 1, 1] += 1
    for path in [*run.glob("stages/delfi-*"), *run.glob("stages/summaries-test-*"), run / "model.safetensors"]:
        path.write_bytes(path.read_bytes()[:1000])
    reion.run(config, run)
    support.assert_same_simulations(run, tiny_run[1])
    for name in ("metrics.json", "report.html"):
        assert (run / name).read_bytes() == (tiny_run[1] / name).read_bytes()
    assert reion.Model.load(run).config == reion.load_config(config)


@pytest.mark.long
def test_a_full_disk_loses_nothing(tiny_run, tmp_path):
    """On a real file system that holds the simulations but not what follows, and then is made larger."""
    support.need(subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0, "the right to mount")
    needed = sum(path.stat().st_size + 4096 for path in (tiny_run[1] / "simulations").iterdir())
    script = """
        mount -t tmpfs -o size=$1 tmpfs disk
        "${@:2}" --out disk/run; echo "first status $?"
        mount -o remount,size=100m disk
        "${@:2}" --out disk/run > again.log 2>&1 && cp -r disk/run run
    """
    (tmp_path / "disk").mkdir()
    command = ["unshare", "-m", "bash", "-c", script, "-", needed + 60_000, *support.REION, "run", tiny_run[0]]
    output = support.call(command, cwd=tmp_path)
    assert "first status 1" in output and "no room on the disk" in output
    assert "simulate" not in (tmp_path / "again.log").read_text()
    support.assert_same_simulations(tmp_path / "run", tiny_run[1])


def has_reached(run, step):
    return (run / "progress.json").exists() and reion.status(run)["step"]["label"].startswith(step)


@pytest.mark.long
def test_twenty_kills_across_all_stages_lose_nothing(tmp_path):
    config, run, rng = (
        support.write_config(tmp_path, support.TINY_LIGHTCONES),
        tmp_path / "run",
        np.random.default_rng(0),
    )
    larger = [
        "sets={compressor=1200, estimator=900, calibration=300, test=300}",
        "compressor.training.epochs=20",
        "estimator.ensemble=8",
        "estimator.training.epochs=20",
    ]
    command = [*support.REION, "run", config, *(word for item in larger for word in ("--set", item))]
    steps = ["simulate compressor"] * 3 + ["simulate estimator"] * 2 + ["simulate calibration", "simulate test"] * 2
    steps = sorted(
        steps, key=["simulate compressor", "simulate estimator", "simulate calibration", "simulate test"].index
    )
    steps += ["train"] * 4 + ["fit"] * 3 + ["posteriors, calibration"] * 2 + ["posteriors, test"] * 2
    kept = {}
    for step in steps:
        (run / "progress.json").unlink(missing_ok=True)
        job = support.start(support.on_ranks(2, *command, "--out", run))
        try:
            support.wait_until(functools.partial(has_reached, run, step))
            time.sleep(rng.uniform(0, 0.3 if step.startswith(("posteriors", "simulate")) else 1))
        finally:
            support.kill_job(job)
        done = {name: counts["done"] for name, counts in reion.status(run)["sets"].items()}
        assert all(done[name] >= count for name, count in kept.items())
        kept = done
    for folder in (run, tmp_path / "undisturbed"):
        support.call(support.on_ranks(2, *command, "--out", folder))
    support.assert_same_simulations(run, tmp_path / "undisturbed")
    assert (run / "metrics.json").read_text() == (tmp_path / "undisturbed" / "metrics.json").read_text()


@pytest.mark.long
def test_sixteen_ranks_on_fewer_rows_than_ranks(tiny_run, tmp_path):
    assert "8 rank(s)" in support.reion("run", tiny_run[0], "--out", tmp_path, ranks=16)
    support.assert_same_simulations(tiny_run[1], tmp_path)
