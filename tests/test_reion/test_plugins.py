"""The example package in tests/example_plugin, as its user would run it."""

import json
import shutil
import sys

import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from hpc.weights import load_weights, save_weights

CONFIG = """
plugins = ["waves/__init__.py"]
simulator = { kind = "wave", noise = 0.3 }
prior = { a = [-1.0, 1.0], b = [-1.0, 1.0] }
sets = { compressor = 600, estimator = 1500, calibration = 0, test = 20 }
compressor = { kind = "one_layer", training = { epochs = 8, learning_rate = 0.02 } }
estimator = { kind = "linear_gaussian", training = { learning_rate = 0.05 } }
posterior = { sampler = "importance" }
calibration = { draws = 100 }
campaign = { compressors = [{ kind = "projections" }] }
"""
PHASES = 2 * np.pi * np.arange(16) / 16
# The second wave is orthogonal to both of the model's, and stands for noise of the usual size.
X = 0.4 * np.sin(PHASES) - 0.2 * np.cos(PHASES) + 0.3 * np.sqrt(2) * np.sin(3 * PHASES + 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(support.TESTS / "example_plugin", tmp_path_factory.mktemp("plugin") / "mine")
    np.save(folder / "x.npy", X)
    output = support.reion("calibrate", support.write_config(folder, CONFIG), "--out", folder / "run", status=2)
    assert "run `reion simulate` first" in output
    (folder / "output").write_text(support.reion("run", folder / "config.toml", "--out", folder / "run", ranks=2))
    return folder


def assert_is_the_exact_posterior(path):
    samples, sigma = support.datasets(path)["samples"][0], 0.3 / np.sqrt(8)
    np.testing.assert_allclose(samples.mean(0), [0.4, -0.2], atol=0.4 * sigma)
    np.testing.assert_allclose(samples.std(0), sigma, rtol=0.2)


def test_parts_in_a_users_file_work_under_mpi_and_a_campaign_ends_in_one_table(folder):
    table = json.loads((folder / "run" / "metrics.json").read_text())["campaign"]
    assert [line["folder"] for line in table] == [".", "campaign/compressor.kind=projections"]
    assert abs(table[0]["information_gain"] - table[1]["information_gain"]) < 0.3
    for text in ("output", "run/report.html"):
        assert "compressor.kind=projections" in (folder / text).read_text()
    assert len(list(folder.rglob("test.h5"))) == 1
    support.reion("infer", "run", "x.npy", "--out=named.h5", "--chains=0", "--plugin=waves/__init__.py", cwd=folder)
    assert_is_the_exact_posterior(folder / "named.h5")


def test_an_installed_package_is_found_by_its_entry_point(folder, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    support.call([*install, "--target", tmp_path, folder])
    environment = {"PYTHONPATH": f"{support.ENVIRONMENT['PYTHONPATH']}:{tmp_path}"}
    model, out = folder / "run/campaign/compressor.kind=projections", tmp_path / "installed.h5"
    support.reion("infer", model, folder / "x.npy", "--out", out, "--chains=0", environment=environment)
    assert_is_the_exact_posterior(out)


def test_loading_a_model_imports_nothing_that_its_file_names(folder, tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    tensors, settings = load_weights(folder / "run" / "model.safetensors")
    assert settings["config"]["plugins"] == ["__init__.py"]
    settings["config"]["plugins"] = ["stranger", str(tmp_path / "stranger.py")]
    settings["config"]["compressor"]["kind"] = "stranger:Network"
    save_weights(tmp_path / "model.safetensors", tensors, settings)
    with pytest.raises(BadInput, match="--plugin"):
        reion.Model.load(tmp_path)
    assert not (tmp_path / "imported").exists()


def test_a_part_is_refused_if_it_is_unfinished_or_takes_a_built_in_name():
    class Mean(reion.plugins.Statistic):
        def compute(self, x):
            return x.mean()

    with pytest.raises(BadInput, match="still lacks compute"):
        reion.register("unfinished")(type("Unfinished", (reion.plugins.Statistic,), {}))
    with pytest.raises(BadInput, match="another compressor's name"):
        reion.register("power")(Mean)


def test_a_change_of_a_plug_ins_code_changes_its_identity_and_a_comment_does_not():
    def identity(function):
        statistic = type("Edited", (reion.plugins.Statistic,), {"compute": function, "__module__": "__main__"})
        return reion.register("edited")(statistic)(kind="edited").identity()

    def compute(self, x):
        return x.mean()

    first = identity(compute)

    def compute(self, x):
        return x.mean()  # the same

    second = identity(compute)

    def compute(self, x):
        return x.std()

    assert first == second != identity(compute)
