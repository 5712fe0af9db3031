import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from hpc.files import locked_output


def test_files_and_stacks_give_the_known_posterior_on_any_ranks(toy_run, tmp_path):
    model = shutil.copy(toy_run[1] / "model.safetensors", tmp_path)
    stack = np.random.default_rng(0).uniform([-0.5, 3], [0.5, 7], (20, 2))
    np.save(tmp_path / "one.npy", stack[0].astype(">f4"))
    np.savez(tmp_path / "many.npz", anything=stack[1:])
    files = [tmp_path / "one.npy", tmp_path / "many.npz"]
    summary = reion.infer(model, files, tmp_path / "alone.h5", chains=0)
    output = support.reion("infer", model, *files, "--out", tmp_path / "ranks.h5", "--chains=1", ranks=2)
    assert output.count("many.npz[18]") == 1
    with h5py.File(tmp_path / "ranks.h5") as file:
        assert list(file.attrs["parameters"]) == ["a", "b"]
        assert file["converged"][:].all() and not file["flagged"][:].any()
        samples = file["samples"][:]
    assert samples.shape == (20, 4000, 2)
    assert (samples == support.datasets(tmp_path / "alone.h5")["samples"]).all()
    assert (np.abs(summary.quantiles[:, 2] - stack) < [0.07, 0.35]).all()
    np.testing.assert_allclose(samples.std(1).mean(0), [0.1, 0.5], rtol=0.3)


def test_an_observation_unlike_the_simulations_is_flagged_everywhere(toy_run, tmp_path):
    np.save(tmp_path / "x.npy", [[0.0, 5.0], [30.0, 5.0]])
    output = support.reion("infer", toy_run[1], tmp_path / "x.npy", "--out", tmp_path / "out.h5", status=3)
    written = support.datasets(tmp_path / "out.h5")
    assert written["flagged"].tolist() == [False, True]
    assert written["p_value"][1] < 0.01 < written["p_value"][0]
    assert output.count("FLAGGED") == 1
    assert written["reason"][0] == b"" and written["reason"][1].decode() in output and "x[0] is too high" in output


def test_a_blank_lightcone_gets_a_posterior_that_has_converged_and_has_a_width(tiny_run):
    model, blank = reion.Model.load(tiny_run[1]), np.zeros((1, 8, 8, 24))
    density = model.ensemble.given(model.compression(blank)["summaries"])
    assert model.config.posterior.sample(density, 200, np.random.default_rng(0)).converged.all()
    assert (model.infer(blank).samples[0].std(0) > 0.01).all()


def test_a_lightcone_in_kelvin_is_flagged_even_if_it_passes_for_a_blank_one(tiny_run, monkeypatch):
    model, x = reion.Model.load(tiny_run[1]), support.datasets(tiny_run[1] / "simulations" / "test.h5")["x"]
    bright = x[x.std((1, 2, 3)).argmax()]
    faint_noise = 0.2 * np.random.default_rng(0).standard_normal(bright.shape)
    monkeypatch.setattr(
        "reion.inference.calibration.novelty.FLAG_BELOW", 0.0
    )  # as if the statistics let everything pass
    result = model.infer(np.stack([bright / 1000, bright, faint_noise]), draws=100)
    assert result.flagged.tolist() == [True, False, False] and "it is in K" in result.reason[0]


def test_a_far_outlier_costs_no_more_evaluations_than_a_few_ordinary_observations(toy_run, monkeypatch):
    model, counts = reion.Model.load(toy_run[1]), []
    (member,) = model.ensemble.members
    log_density = member.log_density
    monkeypatch.setattr(member, "log_density", lambda unit, x: counts.append(len(unit)) or log_density(unit, x))
    model.infer(np.array([0.0, 5.0]))
    ordinary = sum(counts)
    outlier = model.infer(np.array([1e6, 5.0]))
    assert sum(counts) < 3 * ordinary and outlier.flagged[0] and outlier.reason[0].startswith("x[0] is too high")


def test_each_file_is_opened_once_however_many_observations_it_has(toy_run, tmp_path, monkeypatch):
    np.savetxt(tmp_path / "x.csv", np.tile([0.0, 5.0], (50, 1)), delimiter=",")
    model, reads, read_text = reion.Model.load(toy_run[1]), [], Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path, *a, **k: reads.append(path.name) or read_text(path, *a, **k))
    assert len(reion.infer(model, tmp_path / "x.csv", tmp_path / "out.h5", draws=100, chains=0).sources) == 50
    assert reads.count("x.csv") == 1


def test_a_second_writer_of_one_output_is_refused_and_any_file_name_will_do(toy_run, tmp_path):
    observation, out = tmp_path / os.fsdecode(b"nuit \xe9t\xe9.npy"), tmp_path / "new" / "out.h5"
    np.save(observation, [0.0, 5.0])
    assert reion.infer(toy_run[1], observation, out, chains=0).sources[0].endswith(r"nuit \xe9t\xe9.npy")
    with locked_output(out), pytest.raises(BadInput, match="being written by another job"):
        reion.infer(toy_run[1], observation, out)
    with h5py.File(out):  # as in a notebook
        reion.infer(toy_run[1], observation, out, chains=0)


def test_the_model_and_the_report_hold_no_local_path(toy_run):
    for name in ("model.safetensors", "report.html"):
        assert str(toy_run[0].parent).encode() not in (toy_run[1] / name).read_bytes()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros(3), r"shape \(3,\), but the model was trained on \(2,\)"),
        (np.array([[0, 1], [np.nan, 1]]), "observation 1 is NaN"),
        (np.array(["a", "b"]), "real numbers"),
        (np.array([{}, {}]), "not a whole .npy"),
    ],
)
def test_a_bad_observation_is_refused_and_nothing_is_written(toy_run, tmp_path, x, message):
    np.save(tmp_path / "x.npy", x)
    with pytest.raises(BadInput, match=message):
        reion.infer(toy_run[1], tmp_path / "x.npy", tmp_path / "out.h5")
    assert not (tmp_path / "out.h5").exists()


def test_it_overwrites_nothing_but_its_own_output(toy_run, tmp_path):
    observations = shutil.copy(toy_run[1] / "simulations" / "test.h5", tmp_path)
    with pytest.raises(BadInput, match="is not an output"):
        reion.infer(toy_run[1], observations, observations)


def test_a_lightcones_history_and_chains_open_in_getdist_and_arviz(tiny_run, tmp_path, capsys):
    import arviz
    import getdist

    out, folder = tmp_path / "out.h5", tmp_path / "out.h5.chains"
    x = support.datasets(tiny_run[1] / "simulations" / "estimator.h5")["x"][:3]
    x[0] *= 1000
    np.save(tmp_path / "x.npy", x)
    print(reion.infer(tiny_run[1], tmp_path / "x.npy", out))
    assert re.search(r"z at x_HI = 0.5.*FLAGGED.*x_HI at +z = 7.51", capsys.readouterr().out, re.DOTALL)
    written = support.datasets(out)
    assert written["x_hi"].shape == (3, 5, len(written["redshifts"])) and written["midpoint"].shape == (3, 4000)
    assert sorted(path.name for path in folder.glob("*.png")) == ["observation-1.png", "observation-2.png"]
    chain = getdist.loadMCSamples(str(folder / "observation-2"), no_cache=True)
    np.testing.assert_allclose(chain.samples, written["samples"][2], rtol=1e-8)
    assert chain.getUpper("log10_zeta") == 2.398
    zeta = arviz.from_netcdf(folder / "observation-2.nc").posterior["log10_zeta"]
    np.testing.assert_array_equal(zeta[0], written["samples"][2, :, 1])

    (folder / "notes.txt").write_text("mine")
    reion.infer(tiny_run[1], tmp_path / "x.npy", out, chains=0)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_text_table_of_simulations_and_its_observations_go_by_column_name(tmp_path):
    rng = np.random.default_rng(0)
    theta = rng.random(600)
    rows = np.column_stack([theta + 0.05 * rng.normal(size=600), theta, 5 + rng.normal(size=600)])
    np.savetxt(tmp_path / "mocks.csv", rows, delimiter=";", newline="\r\n", header="Signal;A;Junk", comments="")
    config = support.write_config(tmp_path, '[simulator]\nkind = "table"\npath = "mocks.csv"\n[prior]\na = [0, 1]')
    for stage in (reion.simulate, reion.fit):
        stage(config, tmp_path / "run", ["estimator={kind='delfi', components=[1], transforms=0}"])
    forms = "signal,junk\n0.3,5\n", "# a remark\nJUNK\tSIGNAL\tname\n\n5\t0.3\tq1\n", "0.3 5\n", "0.3\n5\n"
    for number, text in enumerate(forms):
        (tmp_path / f"{number}.txt").write_text(text)
    summary = reion.infer(tmp_path / "run", sorted(tmp_path.glob("?.txt")), tmp_path / "out.h5", chains=0)
    np.testing.assert_allclose(summary.quantiles[:, 1:4, 0], [[0.25, 0.3, 0.35]] * 4, atol=0.02)
    (tmp_path / "bad.csv").write_text("signal,other\n0.3,5\n")
    with pytest.raises(BadInput, match="has no column `junk`"):
        reion.infer(tmp_path / "run", tmp_path / "bad.csv", tmp_path / "out.h5")
    (tmp_path / "bad.csv").write_text("signal,junk\n#N/A,5\n0.3,5\n")
    with pytest.raises(BadInput, match="observation 0 is NaN"):
        reion.infer(tmp_path / "run", tmp_path / "bad.csv", tmp_path / "out.h5")
