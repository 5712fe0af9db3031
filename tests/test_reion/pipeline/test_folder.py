"""What a job finds in its folder: a user's own files, and its own files damaged."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
import safetensors.numpy
import support

import reion
from hpc.errors import BadInput
from hpc.weights import load_weights

SMALL = ["sets={estimator=20, calibration=0, test=0}"]
USERS_FILES = {
    "config.json": b'{"format_version": 1, "learning_rate": 0.1}',
    "progress.json": b'{"thesis": "60%"}',
    "metrics.json": b"[0.1, 0.2]",
    "report.html": b"<html><body>My report</body></html>",
    "model.safetensors": safetensors.numpy.save({"w": np.ones(3)}),
    ".lock": b"another program's",
}


@pytest.fixture
def run(toy_run, tmp_path):
    return shutil.copytree(toy_run[1], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def write_hdf5(path):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["mine"] = [1, 2, 3]
    return path.read_bytes()


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_is_refused_by_name_and_nothing_changes(toy_run, run, tmp_path, name):
    (tmp_path / "new").mkdir()
    for folder, content in ((run, USERS_FILES[name]), (tmp_path / "new", USERS_FILES[name]), (tmp_path / "new", b"{")):
        (folder / name).write_bytes(content)
        before = contents(folder)
        with pytest.raises(BadInput, match=f"{name} is not this"):
            reion.run(toy_run[0], folder, ["seed=2"], replace=True)
        assert contents(folder) == before and (folder / name).read_bytes() == content


def test_a_users_file_under_a_sets_name_is_moved_only_on_request(toy_run, tmp_path):
    mine = write_hdf5(tmp_path / "simulations" / "estimator.h5")
    config = reion.load_config("demo", ["sets={compressor=0, estimator=1, calibration=0, test=0}"])
    with pytest.raises(BadInput, match=r"estimator\.h5 is not this run's file.*--replace-simulations"):
        reion.simulate(config, tmp_path)
    reion.simulate(config, tmp_path, replace=True)
    assert (tmp_path / "damaged" / "1-estimator.h5").read_bytes() == mine
    assert support.rows_done(tmp_path, "estimator") == 1


def test_other_hdf5_files_among_the_sets_are_left_alone(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run[1], tmp_path / "run")
    for name in ("a.h5", "mocks.h5"):
        write_hdf5(run / "simulations" / name)
    before = contents(run)
    reion.run(tiny_run[0], run)
    assert contents(run) == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]], ids=["cut", "garbled"]
)
def test_damaged_files_are_named_and_made_again(tiny_run, tmp_path, capfd, damage, monkeypatch):
    monkeypatch.setattr("reion.pipeline.report.write_report", lambda opened: None)
    run = shutil.copytree(tiny_run[1], tmp_path / "run")
    stages = [path for path in run.glob("stages/*") if not path.name.startswith(("compressor-", "fronts-"))]
    paths = [*(run / name for name in USERS_FILES if name != ".lock"), run / "simulations" / "test.h5", *stages]
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    status = reion.status(run)
    assert status["sets"]["estimator"]["done"] == 61 and str(run / "metrics.json") in status["damaged"]
    capfd.readouterr()
    reion.run(tiny_run[0], run)
    said = capfd.readouterr().err
    assert [path for path in paths if str(path) not in said] == []
    assert "simulate estimator" not in said and not reion.status(run)["damaged"]
    support.assert_same_simulations(run, tiny_run[1])
    for name in ("config.json", "metrics.json"):
        assert (run / name).read_bytes() == (tiny_run[1] / name).read_bytes()
    assert reion.Model.load(run).correction == reion.Model.load(tiny_run[1]).correction


def test_a_truncated_set_keeps_its_whole_rows(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run[1], tmp_path / "run")
    path = run / "simulations" / "estimator.h5"
    os.truncate(path, path.stat().st_size - 1)
    reion.train(tiny_run[0], run)
    assert reion.status(run)["sets"]["estimator"]["done"] == 60
    reion.simulate(tiny_run[0], run)
    support.assert_same_simulations(run, tiny_run[1])


def test_parameters_garbled_beyond_the_prior_are_not_simulated(toy_run, run):
    with h5py.File(run / "simulations" / "test.h5", "r+") as file:
        file["theta"][3, 0] = 1e200
    reion.simulate(toy_run[0], run)
    support.assert_same_simulations(run, toy_run[1])


def test_nothing_made_with_a_lost_compressor_is_used_with_its_successor(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run[1], tmp_path / "run")
    (compressor,) = run.glob("stages/compressor-*")
    compressor.write_bytes(b"")
    reion.train(tiny_run[0], run)
    assert list(run.glob("stages/*")) == [compressor] and load_weights(compressor)
    assert not (run / "model.safetensors").exists() and list(run.glob("damaged/*-summaries-estimator-*"))


def test_sets_that_a_notebook_has_open_are_still_read(toy_run, run):
    with h5py.File(run / "simulations" / "test.h5"), h5py.File(run / "simulations" / "estimator.h5"):
        assert reion.run(toy_run[0], run)["test"] == json.loads((toy_run[1] / "metrics.json").read_text())["test"]
        reion.simulate(toy_run[0], run, ["sets.test=50"])
    assert support.rows_done(run, "test") == 50


def test_a_simulator_that_changes_folder_does_not_move_the_run(tmp_path, monkeypatch):
    (tmp_path / "away").mkdir()
    away = f"import os\ndef f(theta, rng):\n    os.chdir({str(tmp_path / 'away')!r})\n    return rng.random(2)\n"
    (tmp_path / "wanders.py").write_text(away)
    monkeypatch.chdir(tmp_path)
    reion.simulate(support.write_config(tmp_path, support.TOY), "run", [*SMALL, "simulator.function=wanders:f"])
    assert support.rows_done(tmp_path / "run", "estimator") == 20 and not list((tmp_path / "away").iterdir())


def test_folders_named_in_latin_1_work(tmp_path):
    folder = tmp_path / os.fsdecode("café".encode("latin-1"))
    folder.mkdir()
    config = support.write_config(folder, support.TOY)
    reion.run(config, folder / "run", SMALL)
    before = contents(folder)
    reion.run(folder / "run" / "config.json", folder / "run")
    assert contents(folder) == before and reion.Model.load(folder / "run").prior.names == ["a", "b"]
    with pytest.raises(BadInput, match=r"missing\.npz"):
        reion.load_config(config, ["simulator={kind='table', path='caf\udce9/missing.npz'}", "sets={}"])
    with pytest.raises(BadInput, match="a job script cannot name"):
        reion.submit(config, folder / "run", dry_run=True)


def test_the_report_names_no_local_folder(toy_run):
    assert str(toy_run[0].parent) not in (toy_run[1] / "report.html").read_text()


def test_a_users_function_gets_past_stray_and_damaged_files_among_the_sets(toy_run, run):
    mine = write_hdf5(run / "simulations" / "a.h5")
    os.truncate(run / "simulations" / "estimator.h5", 1000)
    reion.simulate(toy_run[0], run)
    assert (run / "simulations" / "a.h5").read_bytes() == mine
    (run / "simulations" / "a.h5").unlink()
    support.assert_same_simulations(run, toy_run[1])
