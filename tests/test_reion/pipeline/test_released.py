"""Runs that release 0.1.0 stored, from tests/released."""

import shutil

import numpy as np
import pytest
import support

import reion

pytestmark = pytest.mark.parametrize("name", ["python", "lightcone", "telescope", "forest"])


@pytest.fixture
def stored(tmp_path, name):
    """A copy of the user's config file and of the run's folder, and what the release gave."""
    if name == "telescope":
        support.need_module("tools21cm")
    copy = shutil.copytree(support.TESTS / "released", tmp_path / "released")
    return copy / f"{name}.toml", copy / name, np.load(copy / f"{name}.npz")


def simulations_and_weights(run):
    paths = [*run.glob("simulations/*"), *run.glob("stages/*.safetensors"), *run.glob("forest/*")]
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_same_posteriors(run, released):
    x = support.datasets(run / "simulations" / "test.h5")["x"][:2]
    samples = reion.Model.load(run).infer(x, add_noise=run.name == "telescope").samples
    low, _, high = released["quantiles"]
    # Another processor's rounding may refine the grid otherwise, and so give other draws. With 4,000 of them,
    # two estimates of a quantile differ by 1.7% of the 68% interval, rms.
    gap = np.quantile(samples, [0.16, 0.5, 0.84], axis=1) - released["quantiles"]
    assert (np.abs(gap) < 0.06 * (high - low)).all()


def test_the_users_config_redoes_no_simulation_or_training_and_gives_the_same_posteriors(stored, monkeypatch):
    config, run, released = stored
    monkeypatch.setattr("reion.pipeline.report.write_report", lambda opened: None)
    assert reion.status(run)["results"] == ["model.safetensors", "metrics.json"]
    assert_same_posteriors(run, released)
    before = simulations_and_weights(run)
    reion.run(config, run)
    assert simulations_and_weights(run) == before and not (run / "damaged").exists()
    assert_same_posteriors(run, released)


def test_a_set_grows_as_it_did_even_without_its_config_json(stored):
    config, run, released = stored
    (run / "config.json").write_text("{")
    old = support.datasets(run / "simulations" / "estimator.h5")
    reion.simulate(reion.load_config(config, [f"sets.estimator={len(old['x']) + 4}"]), run)
    new = support.datasets(run / "simulations" / "estimator.h5")
    assert (new["x"][:-4] == old["x"]).all() and (new["theta"][-4:] == released["added_theta"]).all()
    np.testing.assert_allclose(new["x"][-4:], released["added_x"], rtol=2e-3, atol=1e-3 * np.abs(old["x"]).mean())
