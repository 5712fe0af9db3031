import re

import h5py
import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput, JobError

TABLE = support.TOY.replace('kind = "python"\nfunction = "toys:noisy"', 'kind = "table"\npath = "mocks.h5"')
TABLE = re.sub(r"\[sets\][^\[]*", "", TABLE)


def mocks(rows=500):
    rng = np.random.default_rng(0)
    theta = np.column_stack([np.linspace(-1, 1, rows), rng.uniform(0, 10, rows)])
    return {"theta": theta, "x": theta + rng.normal(size=theta.shape) * [0.1, 0.5]}


def save(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)


def sets(run):
    return {path.stem: support.datasets(path) for path in (run / "simulations").glob("*.h5")}


def test_a_few_failures_are_counted_and_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_LIMIT", "0.99")
    overrides = ["simulator.function=toys:fails_above", "sets.calibration=0", "sets.test=0"]
    metrics = reion.run(support.write_config(tmp_path, support.TOY), tmp_path / "run", overrides)
    rows = sets(tmp_path / "run")["estimator"]
    assert ((rows["status"] == 2) == (rows["theta"][:, 0] > 0.99)).all()
    assert metrics["sets"]["estimator"] == {"rows": 600, "failed": 3}
    assert "<td>600</td><td>3</td>" in (tmp_path / "run" / "report.html").read_text()


def test_many_failures_stop_the_run_and_are_placed_then_retried(tmp_path, monkeypatch):
    config, overrides = support.write_config(tmp_path, support.TOY), ["simulator.function=toys:fails_above"]
    monkeypatch.setenv("TOY_LIMIT", "0.6")
    with pytest.raises(JobError) as caught:
        reion.run(config, tmp_path / "run", overrides)
    for part in ("120 of 600", "[0.2, 0.6] 0%, [0.6, 1] 100%", "ArithmeticError: too steep", "x is not finite"):
        assert part in str(caught.value)
    with pytest.raises(JobError, match="120 of 600"):
        reion.fit(config, tmp_path / "run", overrides)
    monkeypatch.setenv("TOY_LIMIT", "2")
    reion.simulate(config, tmp_path / "run", overrides)
    assert support.rows_done(tmp_path / "run", "estimator") == 600


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("toys:changes_shape", JobError, r"x has shape \(3,\), where other simulations have \(2,\)"),
        ("toys:missing", BadInput, "does not load"),
        ("toys", BadInput, "module:name"),
        ("builtins:print", BadInput, "not an array of real numbers"),
        ("sys:exit", BadInput, "failed at all of 20 draws"),
    ],
)
def test_a_function_that_misbehaves_is_named(tmp_path, function, error, message):
    with pytest.raises(error, match=message):
        reion.simulate(
            support.write_config(tmp_path, support.TOY), tmp_path / "run", [f"simulator.function={function}"]
        )


def test_edited_code_is_not_mixed_with_old_rows_but_comments_are_free(tmp_path):
    config = support.write_config(tmp_path, support.TOY.replace("toys:noisy", "beside_the_config:f"))
    module, command = tmp_path / "beside_the_config.py", ("simulate", config, "--out", tmp_path / "run")
    module.write_text("def f(theta, rng):\n    return theta\n")
    reion.simulate(config, tmp_path / "run")
    module.write_text("# a remark\ndef f(theta, rng):\n    return theta\n")
    reion.simulate(config, tmp_path / "run")
    module.write_text("def f(theta, rng):\n    return 2 * theta\n")
    assert "code of the simulator's module was" in support.reion(*command, status=2)


def test_a_table_is_shuffled_into_sets_whatever_its_container_and_column_order(tmp_path):
    config, arrays = support.write_config(tmp_path, TABLE), mocks()
    save(tmp_path / "mocks.h5", arrays)
    np.savez(tmp_path / "m.npz", theta=arrays["theta"][:, ::-1].astype(">f8"), x=arrays["x"], theta_names=["b", "a"])
    assert min(reion.run(config, tmp_path / "a")["test"]["r2"].values()) > 0.9
    reion.simulate(config, tmp_path / "b", [f"simulator.path={tmp_path / 'm.npz'}"])
    support.assert_same_simulations(tmp_path / "a", tmp_path / "b")
    dealt = sets(tmp_path / "a")
    assert sorted(np.concatenate([rows["x"][:, 0] for rows in dealt.values()])) == sorted(arrays["x"][:, 0])
    assert np.ptp(dealt["test"]["theta"][:, 0]) > 1.5


def test_the_split_layout_keeps_its_test_rows_and_groups_stay_together(tmp_path):
    arrays = mocks() | {"group": np.arange(500) // 5}
    parts = {"_train": slice(0, 350), "_val": slice(350, 430), "_test": slice(430, 500)}
    save(
        tmp_path / "mocks.h5",
        {k + s: v[rows] for k, v in arrays.items() for s, rows in parts.items()},
        theta_names=["a", "b"],
    )
    reion.simulate(support.write_config(tmp_path, TABLE), tmp_path / "run", ["sets.calibration=42"])
    dealt = sets(tmp_path / "run")
    assert sorted(dealt["test"]["x"][:, 0]) == sorted(arrays["x"][430:, 0])
    assert not set(dealt["calibration"]["group"]) & set(dealt["estimator"]["group"])


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda a: {"theta": a["theta"]}, [], "no array `x`; it has: theta"),
        (lambda a: a | {"x": a["x"][1:]}, [], r"theta has shape \(500, 2\) and x has \(499, 2\)"),
        (lambda a: a | {"theta": a["theta"][:, :1]}, [], "theta has 1 column"),
        (lambda a: a | {"x": a["x"] * 0}, [], "constant"),
        (lambda a: a, ["prior.b=[0, 9]"], r"b lies outside prior.b = \[0, 9\]"),
        (lambda a: a, ["prior.b=[0, 20]"], "b only spans"),
        (lambda a: a, ["sets.estimator=450"], "sets.estimator = 450, but .* only 400"),
        (lambda a: a | {"theta": a["theta"] ** [5, 1]}, ["estimator.kind=npe"], "a is not uniform"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, change, overrides, message):
    save(tmp_path / "mocks.h5", change(mocks()))
    with pytest.raises(BadInput, match=message):
        reion.run(support.write_config(tmp_path, TABLE), tmp_path / "run", overrides)


@pytest.mark.parametrize("prior", ["{a=[0, 2]}", "{a=[0, 2], b=[0, 1], c=[5, 6]}"])
def test_one_number_serves_as_an_observation_of_one_or_three_parameters(tmp_path, prior):
    overrides = ["simulator.function=toys:first_alone", f"prior={prior}", "sets.calibration=0", "sets.test=16"]
    reion.run(support.write_config(tmp_path, support.TOY), tmp_path / "run", overrides)
    samples = reion.Model.load(tmp_path / "run").infer(np.array(1.2)).samples[0]
    assert samples[:, 0].mean() == pytest.approx(1.2, abs=0.06)
    np.testing.assert_allclose(samples[:, 1:].std(0), 12**-0.5, rtol=0.15)


def test_six_parameters_use_the_batched_sampler_and_are_recovered(tmp_path):
    prior = ", ".join(f"p{index}=[-1, 1]" for index in range(6))
    overrides = ["simulator.function=toys:six", f"prior={{{prior}}}", "sets={estimator=4000, calibration=0, test=32}"]
    config = reion.load_config(support.write_config(tmp_path, support.TOY), overrides)
    for stage in (reion.simulate, reion.fit):
        stage(config, tmp_path / "run")
    test = reion.calibrate(config, tmp_path / "run")["test"]
    assert config.posterior.sampler == "smc"
    assert test["unconverged"] == 0
    assert min(test["r2"].values()) > 0.8
