"""A model's verdict, from the search for a correction to the exit status."""

import json
import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import support
import torch
from scipy import stats
from typer.testing import CliRunner

import reion
from reion import cli
from reion.inference.calibration.checks import diagnose, is_safe, leans_narrow
from reion.inference.calibration.correction import Correction
from reion.inference.calibration.scores import score
from reion.inference.prior import Prior
from reion.inference.samplers.base import Draws, LogDensity
from reion.inference.samplers.grid import Grid
from reion.pipeline import calibrate
from reion.pipeline.correct import best_correction, widen_until_covering

PRIOR = Prior({"a": [0, 1]})


class KnownPosteriors:
    """Stands for a held-out set, for x = mean(θ) + noise and an estimator that takes the noise to be `assumed`."""

    def __init__(self, seed, rows, mean, noise, assumed):
        self.run, self.rng, self.stored = SimpleNamespace(prior=PRIOR), np.random.default_rng(seed), {}
        self.truth = self.rng.random((rows, 1))
        x = mean(torch.tensor(self.truth[:, 0])) + torch.tensor(noise(self.rng, rows))
        self.density = LogDensity(lambda u, which: -((mean(u[:, 0]) - x[which]) / assumed).square() / 2, rows, 1, 2**20)

    def sample(self, power, label):
        self.stored[power] = Grid(sampler="grid").sample(self.density.tempered(power), 200, self.rng)

    def draws(self, power, rows):
        return Draws(*(field[rows] for field in self.stored[power]))

    def scores(self, correction):
        return score(self.stored[correction.power], self.density, self.truth, correction, np.random.default_rng(0))


def gaussian(rng, rows):
    return 0.02 * rng.standard_normal(rows)


def with_outliers(rng, rows):
    return gaussian(rng, rows) * np.where(rng.random(rows) < 0.15, 8, 1)


def six_modes(unit):
    return torch.sin(6 * torch.pi * unit)


@pytest.mark.parametrize(
    ("rows", "mean", "noise", "assumed"),
    [
        (600, lambda unit: unit, with_outliers, 0.02),
        (600, six_modes, gaussian, 0.004),
        (60, lambda unit: unit, gaussian, 0.004),
        (300, six_modes, gaussian, 0.06),
    ],
    ids=["outliers", "narrow modes", "few rows", "wide modes"],
)
def test_what_is_delivered_covers_on_fresh_rows_whatever_was_wrong(rows, mean, noise, assumed):
    correction, results = best_correction(KnownPosteriors(0, rows, mean, noise, assumed), "", may_correct=True)
    assert not results["raw"]["passed"] and is_safe(results.get("corrected", results["raw"]))
    fresh = KnownPosteriors(1, rows, mean, noise, assumed)
    fresh.sample(correction.power, "")
    test = diagnose(fresh.scores(correction), PRIOR)
    assert is_safe(test) and test["sharpness"]["informative"]


def evenly_spread(rng, rows):
    """Gaussian noise without chance: its quantiles, in random order."""
    return 0.002 * stats.norm.ppf(rng.permutation(np.arange(rows) + 0.5) / rows)


@pytest.mark.parametrize(("assumed", "is_widened"), [(0.002, False), (0.002 * 0.92, True)], ids=["exact", "narrow"])
def test_a_posterior_that_passes_but_leans_narrow_is_widened(assumed, is_widened):
    held_out = KnownPosteriors(0, 500, lambda unit: unit, evenly_spread, assumed)
    correction, results = best_correction(held_out, "", may_correct=True)
    assert results["raw"]["passed"] and leans_narrow(results["raw"]) == correction.changes == is_widened
    assert not leans_narrow(results.get("corrected", results["raw"]))
    assert not best_correction(held_out, "", may_correct=False)[0].changes


def diagnose_independent_sample(correction, *problem):
    fresh = KnownPosteriors(100, 1000, *problem)
    fresh.sample(correction.power, "")
    return diagnose(fresh.scores(correction), PRIOR)


def test_pooled_folds_widen_error_bars_whose_miss_a_small_calibration_set_cannot_detect():
    problem = (lambda unit: unit, evenly_spread, 0.002 / 1.3)
    assert not best_correction(KnownPosteriors(0, 20, *problem), "", may_correct=True)[0].changes
    folds = [KnownPosteriors(seed, 60, *problem) for seed in range(3)]
    correction, results = widen_until_covering(folds, Correction(), "")
    assert results["raw"]["rows"] == 180 and correction.scale[0][0] == pytest.approx(1.3, rel=0.1)
    assert diagnose_independent_sample(correction, *problem)["intervals"]["coverage"]["95"]["a"] > 0.93


def test_pooled_folds_temper_separate_modes_and_do_not_scale_them():
    problem = (six_modes, gaussian, 0.01)
    correction, _ = widen_until_covering([KnownPosteriors(0, 180, *problem)], Correction(), "")
    assert correction.scale is None and 0.1 < correction.power < 0.5  # the exact power is 0.25
    assert is_safe(diagnose_independent_sample(correction, *problem))


def command(*words):
    result = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.output


def infer(model, folder, *options):
    np.save(folder / "x.npy", [0.0, 5.0])
    status, output = command("infer", model, folder / "x.npy", "--out", folder / "out.h5", "--chains=0", *options)
    with h5py.File(folder / "out.h5") as file:
        assert f"verdict: {file.attrs['verdict']}" in output
        return status, file.attrs["verdict"]


def test_the_verdict_travels_with_the_model_and_sets_the_exit_status(tmp_path, monkeypatch):
    config, run = support.write_config(tmp_path, support.TOY), tmp_path / "run"
    for stage in (reion.simulate, reion.fit):
        stage(config, run)
    assert infer(run, tmp_path) == (0, "unchecked") and "verdict: unchecked" in command("status", run)[1]

    # The estimator now makes its posteriors a third as wide as it has learned.
    given = reion.inference.estimators.ensemble.Ensemble.given
    monkeypatch.setattr("reion.inference.estimators.ensemble.Ensemble.given", lambda *both: given(*both).tempered(9))
    status, output = command("calibrate", config, "--out", run, "--set", "calibration.correct=false")
    assert status == 3 and "verdict: overconfident" in output and "`highest_density` (p = " in output
    assert infer(shutil.copy(run / "model.safetensors", tmp_path / "passed-on.safetensors"), tmp_path) == (
        3,
        "overconfident",
    )
    assert reion.status(run)["verdict"] == reion.Model.load(run).infer(np.array([0.0, 5.0])).verdict == "overconfident"

    assert command("calibrate", config, "--out", run)[0] == 0
    assert infer(run, tmp_path)[0] == 0 and infer(run, tmp_path, "--raw") == (3, "overconfident")


def test_a_correction_that_fails_where_the_raw_posterior_is_safe_is_withdrawn(toy_run, tmp_path, monkeypatch):
    def too_narrow(held_out, label, may_correct):
        results = best_correction(held_out, label, False)[1]
        return Correction().widened(0.2, 2), results | {"corrected": results["raw"]}

    run = shutil.copytree(toy_run[1], tmp_path / "run")
    (run / "metrics.json").unlink()
    monkeypatch.setattr(calibrate, "best_correction", too_narrow)
    metrics = reion.calibrate(toy_run[0], run, ["calibration.folds=0"])
    assert metrics["test"] == json.loads((toy_run[1] / "metrics.json").read_text())["estimators"][0]["test"]["raw"]
    assert "was overconfident on the test set" in metrics["notes"][-1] and not reion.Model.load(run).correction.changes
