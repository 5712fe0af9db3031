"""Runs with few simulations: cross-validation, and the verdict `inconclusive`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from reion.pipeline import cross_validation
from reion.pipeline.folder import Run
from reion.verdict import MIN_CONCLUSIVE_SIMULATIONS, Verdicts, describe, qualify_metrics

TOY_WITH_DEFAULT_FOLDS = support.TOY.replace("folds = 0\n", "")


@pytest.mark.parametrize(
    ("sizes", "overrides", "expected"),
    [
        ((160, 20, 20), [], 5),
        ((160, 0, 20), [], 5),
        ((800, 100, 100), [], 1),
        ((160, 200, 20), [], 0),
        ((9000, 20, 20), [], 0),
        ((160, 0, 0), [], 0),
        ((160, 20, 20), ["calibration.correct=false"], 0),
        ((160, 20, 20), ["calibration.folds=0"], 0),
        ((160, 20, 20), ["defaults=2"], 0),
    ],
)
def test_only_small_sets_are_cross_validated(tmp_path, sizes, overrides, expected):
    sets = "sets={{estimator={}, calibration={}, test={}}}".format(*sizes)
    config = reion.load_config(support.write_config(tmp_path, TOY_WITH_DEFAULT_FOLDS), [sets, *overrides])
    run = SimpleNamespace(config=config, size=dict(config.sets).get)
    assert cross_validation.count_folds_to_fit(run, SimpleNamespace(estimator=config.estimator)) == expected


def test_too_few_folds_are_rejected():
    with pytest.raises(BadInput, match=r"folds.*allowed: 0, or 3"):
        reion.load_config("demo", ["calibration.folds=1"])


def test_no_fit_contains_a_realisation_that_it_is_scored_on(tmp_path, monkeypatch):
    config = reion.load_config(support.write_config(tmp_path, TOY_WITH_DEFAULT_FOLDS), ["sets.estimator=120"])
    run, rng, tasks = Run(config, tmp_path), np.random.default_rng(0), []
    groups = rng.permutation(np.arange(120) // 4)
    simulations = {"theta": run.prior.from_unit(rng.random((120, 2))), "summaries": np.arange(120), "group": groups}
    monkeypatch.setattr(run, "member_paths", lambda variant: [tmp_path / "member"])
    monkeypatch.setattr(cross_validation, "fit_members", lambda run, pending, label: tasks.extend(pending))
    monkeypatch.setattr(cross_validation, "HeldOut", lambda run, variant, name, rows, paths: (rows, paths))
    folds = cross_validation.cross_validate(run, run.variants[0], {"estimator": simulations})
    assert sorted(np.concatenate([rows["summaries"] for rows, _ in folds])) == list(range(120))
    assert len({paths[0] for _, paths in folds}) == 5
    for task, (rows, paths) in zip(tasks, folds, strict=True):
        assert task.member_paths == paths and not np.isin(rows["group"], task.simulations["group"]).any()


def test_a_small_run_is_cross_validated_and_states_what_its_test_could_detect(tmp_path):
    run_directory = tmp_path / "run"
    reion.run(support.write_config(tmp_path, TOY_WITH_DEFAULT_FOLDS), run_directory)
    metrics = json.loads((run_directory / "metrics.json").read_text())
    results = metrics["estimators"][0]["cross_validation"]
    assert results["raw"]["rows"] == 2 * 120 + 60 and results.get("corrected", results["raw"])["shortfall"] <= 0.02
    status, model = reion.status(run_directory), reion.Model.load(run_directory)
    assert metrics["verdict"] == metrics["test"]["verdict"] == status["verdict"] == model.verdict == "inconclusive"
    assert metrics["detectable_factor"] == status["detectable_factor"] == 1.66
    assert model.correction._asdict() == metrics["estimators"][0]["correction"]
    assert "up to 1.66 times too narrow" in (run_directory / "report.html").read_text()


@pytest.mark.parametrize("name", ["python", "lightcone", "telescope", "forest"])
def test_a_stored_calibrated_on_few_simulations_is_read_as_inconclusive(name):
    directory = support.TESTS / "released" / name
    stored = (directory / "metrics.json").read_text()
    assert '"calibrated"' in stored and '"calibrated"' not in json.dumps(qualify_metrics(json.loads(stored)))
    assert reion.status(directory)["verdict"] == "inconclusive"


def test_only_calibrated_depends_on_the_simulation_count():
    enough = Verdicts("calibrated", "biased", MIN_CONCLUSIVE_SIMULATIONS)
    assert enough.require_evidence() == enough
    too_few = enough._replace(simulations=enough.simulations - 1)
    assert too_few.require_evidence() == too_few._replace(delivered="inconclusive")


@pytest.mark.parametrize("verdict", ["calibrated", "underconfident"])
def test_the_description_of_a_verdict_on_ten_simulations_claims_no_safety(verdict):
    description = describe(verdict, 10)
    assert "could miss error bars up to 2.76 times too narrow" in description
    assert "right" not in description and "safe" not in description
