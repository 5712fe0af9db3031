"""Cases in which a run would otherwise move a user's files, mix up its results or use the wrong prior."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import reion
from hpc.errors import BadInput
from reion.pipeline.compare import varied_runs
from reion.pipeline.folder import PDF_CREATOR, Run


def test_only_the_reports_own_figures_are_put_aside(tmp_path):
    (tmp_path / "figures").mkdir()
    Figure().savefig(tmp_path / "figures" / "mine.pdf")
    run = Run(reion.load_config("demo"), tmp_path)
    run.adopt_config()
    assert not (tmp_path / "earlier").exists()
    Figure().savefig(tmp_path / "figures" / "ranks.pdf", metadata={"Creator": PDF_CREATOR})
    run.put_results_aside("change")
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.pdf")}
    assert found == {"figures/mine.pdf", "earlier/1-change/figures/ranks.pdf"}


def test_variations_whose_long_labels_differ_only_at_the_end_have_a_folder_each(tmp_path):
    training = {"learning_rate": 0.002, "weight_decay": 0.1, "batch_size": 16, "clip_norm": 2.0}
    compressors = [{"training": training, "width": width} for width in (8, 16)]
    config = reion.load_config({"extends": "demo", "campaign": {"compressors": compressors}})
    assert len({run.results for run in varied_runs(Run(config, tmp_path)).values()}) == 2


def test_a_nuisance_parameter_whose_simulations_do_not_follow_its_prior_is_refused():
    theta = np.random.default_rng(0).random((500, 2)) ** [1, 3]
    with pytest.raises(BadInput, match="b cannot be marginalised"):
        reion.Model.fit(theta, theta.sum(1, keepdims=True), {"a": [0, 1], "b": [0, 1]}, targets=["a"])


def test_values_a_decade_below_a_wide_log_uniform_prior_are_not_taken_for_rounding():
    theta = np.geomspace(1e-4, 1e5, 500)[:, None]
    with pytest.raises(BadInput, match="a lies outside"):
        reion.Model.fit(theta, np.log(theta), {"a": {"log_uniform": [1e-3, 1e5]}})
