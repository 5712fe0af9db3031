import json
import re
import shutil
import sys

import h5py
import numpy as np
import pytest
import support
import torch

import reion
from hpc.errors import BadInput
from hpc.weights import load_weights
from reion.pipeline import train

WITHOUT_MPI = """
import sys, h5py
for name in ("mpi4py", "mpi4py.MPI", "horovod", "py21cmfast"):
    sys.modules[name] = None
import reion
reion.run(sys.argv[1], sys.argv[2])
"""


def copy_of(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def ages(run):
    return {path: path.stat().st_mtime_ns for folder in ("simulations", "stages") for path in (run / folder).iterdir()}


def test_the_files_are_those_of_the_manual(tiny_run):
    _, run = tiny_run
    with h5py.File(run / "simulations" / "estimator.h5") as file:
        shapes = {name: dataset.shape for name, dataset in file.items()}
        assert json.loads(file.attrs["config"])["simulator"]["cells"] == 8
        assert json.loads(file.attrs["versions"])["h5py"] == h5py.__version__
        assert file["group"][:7].tolist() == [0, 0, 0, 3, 3, 3, 6]
        assert file["x"][:].mean() > 5, "slice means are kept"
    per_row = dict.fromkeys(("status", "group", "checksum"), (61,))
    assert shapes == {"theta": (61, 2), "x": (61, 8, 8, 24), "x_hi": (61, 24), "redshifts": (24,), **per_row}
    page = (run / "report.html").read_text()
    assert page.count('src="data:image/png') >= 10
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert f"{json.loads((run / 'metrics.json').read_text())['test']['r2']['log10_zeta']:.4f}" in page


def test_three_ranks_run_every_stage_in_one_job_and_simulate_the_same(tiny_run, tmp_path):
    support.need_module("horovod")
    config, run = tiny_run
    output = support.reion("run", config, "--out", tmp_path, ranks=3)
    assert "3 rank(s) on cpu (Horovod)" in output
    assert output.count("report: wrote") == 1
    assert "\x1b" not in output
    support.assert_same_simulations(run, tmp_path)


def test_one_process_needs_no_mpi_horovod_or_21cmfast(tiny_run, tmp_path):
    config, run = tiny_run
    support.call([sys.executable, "-c", WITHOUT_MPI, config, tmp_path], environment={"MPI4PY_RC_INITIALIZE": "0"})
    support.assert_same_simulations(run, tmp_path)


def test_a_finished_run_does_nothing_and_changed_settings_redo_only_what_follows(tiny_run, tmp_path):
    config, run = tiny_run[0], copy_of(tiny_run[1], tmp_path)
    before, metrics = ages(run), json.loads((run / "metrics.json").read_text())
    assert reion.run(config, run)["test"] == metrics["test"]
    assert ages(run) == before

    reion.fit(config, run, ["estimator.training.epochs=2"])
    assert ages(run).items() > before.items()
    assert [path.name.split("-")[0] for path in ages(run).keys() - before.keys()] == ["delfi"]
    assert not (run / "metrics.json").exists() and not (run / "report.html").exists()
    assert json.loads(next(run.glob("earlier/*/metrics.json")).read_text()) == metrics
    with pytest.raises(BadInput, match="run `reion calibrate` first"):
        reion.report(config, run, ["estimator.training.epochs=2"])
    assert reion.calibrate(config, run)["test"] == metrics["test"]


def test_simulations_are_replaced_only_on_request(tiny_run, tmp_path):
    config, run = tiny_run[0], copy_of(tiny_run[1], tmp_path)
    before = ages(run)
    for override, difference in [("seed=2", "seed was 1, now 2"), ("simulator.z_min=8", "z_min was 7.51, now 8.0")]:
        with pytest.raises(BadInput, match=f"{difference}.*--replace-simulations"):
            reion.run(config, run, [override])
    assert ages(run) == before and (run / "report.html").exists()
    reion.simulate(config, run, ["seed=2"], replace=True)
    old, new = (support.datasets(folder / "simulations" / "test.h5")["x"] for folder in (tiny_run[1], run))
    assert not np.allclose(old, new)
    with pytest.raises(BadInput, match="run `reion train` first"):
        reion.fit(config, run, ["seed=2"])


def test_a_set_grows_and_shrinks_without_redoing_rows(toy_run, tmp_path, monkeypatch):
    config, run = toy_run[0], copy_of(toy_run[1], tmp_path)
    old = support.datasets(run / "simulations" / "estimator.h5")
    monkeypatch.setenv("TOY_CALLS", str(tmp_path / "calls"))
    for size in (650, 100):
        reion.simulate(config, run, [f"sets.estimator={size}"])
    new = support.datasets(run / "simulations" / "estimator.h5")
    assert len((tmp_path / "calls").read_text().splitlines()) == 50
    assert (new["x"][:600] == old["x"]).all() and (new["status"] == 1).sum() == 650


def test_streaming_from_disk_trains_the_same_network(tiny_run, tmp_path, monkeypatch, capfd):
    config, run = tiny_run[0], copy_of(tiny_run[1], tmp_path)
    (path,) = run.glob("stages/compressor-*")
    held = load_weights(path)[0]
    path.unlink()
    monkeypatch.setattr(train, "free_memory", lambda device: 0)
    reion.train(config, run)
    assert "streamed from disk" in capfd.readouterr().err
    torch.testing.assert_close(load_weights(path)[0], held)


def test_sets_kept_as_summaries_give_the_same_summaries_and_belong_to_their_compressor(tiny_run, tmp_path):
    config, run = tiny_run
    only = "design.summaries_only=['estimator', 'test']"
    reion.run(config, tmp_path, [only])
    kept = support.datasets(tmp_path / "simulations" / "estimator.h5")
    whole = support.datasets(next(run.glob("stages/summaries-estimator-*")))
    assert "x" not in kept
    np.testing.assert_allclose(kept["summaries"], whole["summaries"], atol=1e-4)
    with pytest.raises(BadInput, match="compressor was"):
        reion.run(config, tmp_path, [only, "compressor.width=4"])


def test_a_miscovering_estimator_is_corrected_and_infer_follows(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "reion.inference.estimators.delfi.MAX_RESIDUAL_VARIANCE", 0
    )  # its straight line alone would solve the toy
    config = support.write_config(tmp_path, support.TOY)
    overrides = ["estimator.training.epochs=1", "sets.estimator=2000", "sets.calibration=500", "sets.test=200"]
    for stage in (reion.simulate, reion.fit):
        stage(config, tmp_path / "run", overrides)
    test = reion.calibrate(config, tmp_path / "run", overrides)["estimators"][0]["test"]
    assert not test["raw"]["passed"]
    assert test["corrected"]["highest_density"]["value"] < test["raw"]["highest_density"]["value"] / 2
    np.save(tmp_path / "x.npy", [0.0, 5.0])
    spreads = {}
    for raw in (False, True):
        reion.infer(tmp_path / "run", tmp_path / "x.npy", tmp_path / "out.h5", raw=raw)
        with h5py.File(tmp_path / "out.h5") as file:
            spreads[bool(file.attrs["corrected"])] = file["samples"][0].std(0)
    assert np.abs(np.log(spreads[True] / [0.1, 0.5])).sum() < np.abs(np.log(spreads[False] / [0.1, 0.5])).sum()


CAMPAIGN = """
[campaign]
seeds = [1, 2]
estimators = [
    { kind = "bnre", gamma = [1.0, 100.0], training = { epochs = 2 } },
    { kind = "delfi", components = [1], transforms = 0, training = { epochs = 15 } },
]
"""


def test_a_campaign_is_the_same_on_any_ranks_and_chooses_without_the_test_set(tmp_path):
    config = support.write_config(tmp_path, support.TOY + CAMPAIGN)
    alone = reion.run(config, tmp_path / "alone")
    output = support.reion("run", config, "--out", tmp_path / "ranks", ranks=3)
    ranks = json.loads((tmp_path / "ranks" / "metrics.json").read_text())
    assert ranks["estimators"] == alone["estimators"]
    assert [entry["label"] for entry in alone["estimators"]][2:5] == [
        "bnre gamma=100 seed=1",
        "bnre gamma=100 seed=2",
        "delfi seed=1",
    ]
    chosen = alone["estimators"][alone["recommended"]]
    assert chosen["calibration"]["raw"]["information_gain"] > 2  # two epochs leave gamma = 100 at the prior
    assert re.search(rf"^{chosen['label']} .* recommended", output, re.MULTILINE)
    assert reion.calibrate(config, tmp_path / "alone", ["sets.test=0"])["recommended"] == alone["recommended"]


def test_names_stay_text_in_the_report(tmp_path):
    prior = 'prior={"<script>alert(1)</script>"=[-1, 1], "$\\\\bad{$"=[0, 10]}'
    reion.run(support.write_config(tmp_path, support.TOY), tmp_path / "run", [prior])
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_the_plan_predicts_the_disk(tiny_run):
    config, run = tiny_run
    costs = {cost.step: cost for cost in reion.plan(config)}
    assert costs["simulate estimator"].disk_bytes == pytest.approx(
        (run / "simulations" / "estimator.h5").stat().st_size, rel=0.05
    )
    assert list(costs)[-4:] == ["train", "compress", "fit", "calibrate"]
