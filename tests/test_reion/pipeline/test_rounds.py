"""Rounds from end to end, on problems whose posteriors are known."""

import functools
import json
import shutil
import signal

import h5py
import numpy as np
import pytest
import support
from scipy import stats

import reion
from hpc.errors import BadInput
from reion.inference.rounds.emulator import Emulator

EXPLICIT = """
[simulator]
kind = "python"
function = "toys:squares"

[prior]
a = [-1.0, 1.0]
b = [-5.0, 5.0]

[likelihoods]
function = "toys:squares_likelihood"

[rounds]
simulations = 100
"""
LEARNED = """
[simulator]
kind = "python"
function = "toys:mirrored"

[prior]
a = [-1.0, 1.0]
b = [-1.0, 1.0]

[sets]
estimator = 400

[estimator]
training = { epochs = 20 }

[rounds]
observation = "x.npy"
simulations = 400
max_rounds = 2
"""
SMALL_GALAXIES = [
    *(f"simulator.{setting}" for setting in ("cells=8", "box_mpc=32", "options.ZPRIME_STEP_FACTOR=1.08")),
    "rounds={simulations=24, max_rounds=2}",
    "posterior.draws=1000",
]


def result_of(run):
    with h5py.File(run / "posterior.h5") as file:
        derived = {name: draws[0] for name, draws in file.get("derived", {}).items()}
        return file["samples"][0], derived, json.loads(file.attrs["rounds"])


def rounds_in(run):
    return {path.name: support.datasets(path) for path in run.glob("simulations/rounds-*/round-*.h5")}


@pytest.fixture(scope="module")
def explicit_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explicit")
    reion.rounds(config := support.write_config(folder, EXPLICIT), folder / "run")
    return config, folder / "run"


def test_explicit_rounds_find_both_modes_of_the_exact_posterior(explicit_run):
    (samples, derived, metrics), levels = result_of(explicit_run[1]), [0.16, 0.5, 0.84]
    a, b = samples.T
    assert not metrics["problems"] and abs((a > 0).mean() - 0.5) < 0.05
    grid = np.linspace(0.3, 0.7, 4001)
    exact = np.quantile(grid, levels, weights=stats.norm.pdf(grid**2, 0.25, 0.02), method="inverted_cdf")
    for mode in (a[a > 0], -a[a < 0]):
        np.testing.assert_allclose(np.quantile(mode, levels), exact, atol=0.2 * 0.02)
    np.testing.assert_allclose(np.quantile(b + a**2, levels), stats.norm.ppf(levels, 0.6, 0.03), atol=0.2 * 0.03)
    np.testing.assert_allclose(derived["sum"], b + a**2, atol=0.01)
    assert metrics["rounds"][-1]["errors"]["the derived quantities"]["rms"] < 0.005


def test_the_chains_have_the_exact_posterior_density(explicit_run):
    _, minus_log_posterior, a, b = np.loadtxt(explicit_run[1] / "posterior.h5.chains" / "observation-0.txt").T[:4]
    exact = (((a**2 - 0.25) / 0.02) ** 2 + ((b + a**2 - 0.6) / 0.03) ** 2) / 2
    assert np.std(minus_log_posterior - exact) < 0.2 * np.std(exact)


def test_scatter_in_ten_values_widens_the_posterior_to_the_exact_one(tmp_path, monkeypatch):
    monkeypatch.setattr(Emulator, "fit", functools.partial(Emulator.fit, steps=500))
    config = {
        "simulator": {"kind": "python", "function": "toys:simulate_scattered_values"},
        "prior": {"a": [-1.0, 1.0]},
        "likelihoods": {"function": "toys:compute_scattered_log_likelihood"},
    }
    metrics, sigma = reion.rounds(config, tmp_path), np.sqrt((0.1**2 + 0.05**2) / 10)
    np.testing.assert_allclose(metrics["quantiles"]["a"][1:4], 0.3 + sigma * np.array([-1, 0, 1]), atol=0.2 * sigma)
    assert len(metrics["rounds"]) <= 4 and not metrics["problems"] and not metrics["flagged"]


def test_rounds_that_are_stopped_resume_on_other_ranks_with_the_same_result(explicit_run, tmp_path):
    (config, whole), run = explicit_run, tmp_path / "run"
    job = support.start([*support.REION, "rounds", config, "--out", run])
    support.wait_until(lambda: list(run.glob("simulations/rounds-*/round-1.h5")))
    job.send_signal(signal.SIGUSR1)
    assert job.wait() == 75
    status = reion.status(run)
    assert status["remaining"] == ["rounds", "report"] and status["sets"]["round-1"]["rows"] == 100
    assert "median and 68% interval" in support.reion("run", config, "--out", run, ranks=2)
    np.testing.assert_array_equal(result_of(run)[0], result_of(whole)[0])
    assert not reion.status(run)["remaining"]


def test_submit_queues_one_job_for_rounds_and_plan_counts_them(tmp_path, capsys, monkeypatch):
    reion.submit("galaxies", tmp_path / "run", dry_run=True)
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines() if "=====" in line] == ["rounds:"]
    monkeypatch.setattr("reion.pipeline.plan.SECONDS_PER_MEASUREMENT", 0.0)
    assert [cost.step for cost in reion.plan("galaxies", SMALL_GALAXIES)] == ["simulate 2 rounds"]


def test_a_users_file_is_not_overwritten_by_the_result(explicit_run, tmp_path):
    shutil.copytree(explicit_run[1], run := tmp_path / "run")
    (run / "posterior.h5").write_text("mine")
    with pytest.raises(BadInput, match="would be overwritten"):
        reion.rounds(explicit_run[0], run)


def test_the_galaxies_preset_runs_in_small_and_new_data_keep_its_simulations(tmp_path, monkeypatch):
    monkeypatch.setattr("reion.pipeline.rounds.method.MIN_DRAWS", 1000)
    monkeypatch.setattr(Emulator, "fit", functools.partial(Emulator.fit, steps=400))
    metrics = reion.run("galaxies", tmp_path, SMALL_GALAXIES)
    samples, derived, _ = result_of(tmp_path)
    assert samples.shape == (1000, 6) and derived["neutral_fraction"].ndim == 2
    # Park et al. (2019) find 0.50 ± 0.07 from these luminosity functions.
    assert np.median(samples[:, 1]) == pytest.approx(0.5, abs=0.05)
    assert samples[:, 1].std() == pytest.approx(0.07, abs=0.02)
    assert metrics["quantiles"]["tau"][2] == pytest.approx(0.0569, abs=0.008)
    assert "What each data set adds" in (tmp_path / "report.html").read_text()

    before = rounds_in(tmp_path)
    higher = reion.rounds("galaxies", tmp_path, [*SMALL_GALAXIES, "likelihoods.tau.table={tau=0.08, sigma=0.003}"])
    assert higher["quantiles"]["tau"][2] == pytest.approx(0.08, abs=0.003)
    after = rounds_in(tmp_path)
    assert len(after) > len(before) and list(tmp_path.glob("earlier/*/posterior.h5"))
    for name, stored in before.items():
        np.testing.assert_array_equal(after[name]["derived.tau"], stored["derived.tau"])


def test_learned_rounds_find_both_modes_of_the_exact_posterior(tmp_path):
    np.save(tmp_path / "x.npy", [0.5, -0.3])
    reion.run(support.write_config(tmp_path, LEARNED), run := tmp_path / "run")
    a, b = result_of(run)[0].T
    assert abs((a > 0).mean() - 0.5) < 0.15
    for draws, truth in ((a[a > 0], 0.5), (a[a < 0], -0.5), (b, -0.3)):
        assert np.median(draws) == pytest.approx(truth, abs=0.4 * 0.02)
        assert np.diff(np.quantile(draws, [0.16, 0.84]))[0] / 2 == pytest.approx(0.02, rel=0.25)
    last = rounds_in(run)["round-2.h5"]["theta"]
    assert np.abs(last[:, 1] + 0.3).max() < 0.25 and min((last[:, 0] > 0).sum(), (last[:, 0] < 0).sum()) > 50
