"""The calls on arrays, under a normal, a fixed and a log-uniform prior, against closed forms."""

import arviz
import h5py
import numpy as np
import pandas
import pytest
import support
import toys
from scipy import stats
from typer.testing import CliRunner

import reion
from hpc.errors import BadInput
from reion import cli

NOISE, X = 0.2, np.array([10.6, 1.0])
PRIOR = {"a": {"normal": [0.0, 0.4], "label": r"\alpha"}, "offset": 10.0, "scale": {"log_uniform": [0.01, 100]}}
CONFIG = {"simulator": {"kind": "python", "function": toys.with_extras}, "prior": PRIOR}


def exact_a(*terms):
    """The normal posterior of a, from its prior and measurements (value, σ)."""
    values, sigmas = np.array([(0.0, 0.4), *terms]).T
    return stats.norm(np.average(values, weights=sigmas**-2), np.sum(sigmas**-2) ** -0.5)


def assert_follows(draws, exact):
    assert abs(draws.mean() - exact.mean()) < 0.25 * exact.std()
    assert draws.std() == pytest.approx(exact.std(), rel=0.12)


@pytest.fixture(scope="module")
def simulations():
    rng = np.random.default_rng(0)
    theta = np.column_stack([rng.normal(0, 0.4, 3000), 10 ** rng.uniform(-2, 2, 3000)])
    return theta, reion.forward(CONFIG, theta)


@pytest.fixture(scope="module")
def model(simulations):
    theta, made = simulations
    return reion.Model.fit(theta, made["x"], PRIOR, derived={"growth": made["growth"]}, calibration={"draws": 200})


def test_forward_passes_fixed_values_and_returns_the_extras_without_leaving_files(simulations, tmp_path, monkeypatch):
    theta, made = simulations
    residuals = made["x"] - np.column_stack([theta[:, 0] + 10, np.log(theta[:, 1])])
    assert stats.kstest(residuals.ravel(), stats.norm(0, NOISE).cdf).pvalue > 1e-3
    np.testing.assert_allclose(made["growth"], np.exp(theta[:, 0]))
    monkeypatch.chdir(tmp_path)
    by_name = pandas.DataFrame({"scale": theta[:3, 1], "a": theta[:3, 0]})
    assert (reion.forward(CONFIG, by_name)["x"] == made["x"][:3]).all()
    assert (reion.forward(CONFIG, by_name, seed=1)["x"] != made["x"][:3]).all()
    assert not list(tmp_path.iterdir())


def test_a_model_fitted_to_arrays_gives_the_exact_posterior_and_that_of_a_derived_quantity(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    posteriors, exact = reion.Model.load(tmp_path).infer(X), exact_a((0.6, NOISE))
    assert posteriors.verdict == "calibrated" and posteriors.parameters == ["a", "scale"]
    assert_follows(posteriors.samples[0, :, 0], exact)
    assert_follows(np.log(posteriors.samples[0, :, 1]), stats.norm(1.0, NOISE))
    assert_follows(posteriors.derived["growth"][0], stats.lognorm(exact.std(), scale=np.exp(exact.mean())))


def test_log_prob_is_the_normalised_density_in_the_priors_units(model):
    a, scale = np.linspace(-0.5, 1.5, 80), np.linspace(0.8, 7, 120)
    points = np.stack(np.meshgrid(a, scale, indexing="ij"), -1).reshape(-1, 2)
    found = model.log_prob(points, X)
    exact = exact_a((0.6, NOISE)).logpdf(points[:, 0]) + stats.lognorm(NOISE, scale=np.e).logpdf(points[:, 1])
    assert np.exp(found).sum() * (a[1] - a[0]) * (scale[1] - scale[0]) == pytest.approx(1, abs=0.02)
    assert np.average(exact - found, weights=np.exp(exact)) < 0.05  # the Kullback-Leibler divergence
    assert (model.log_prob([[0.0, 101.0], [0.0, -1.0]], X) == -np.inf).all()


@pytest.mark.parametrize("of_a", [lambda values: values["a"], lambda values: np.log(values["growth"])])
def test_a_likelihood_multiplies_the_posterior_with_the_prior_counted_once(model, of_a):
    posteriors = model.infer(X, likelihood=lambda values: stats.norm(0.3, 0.15).logpdf(of_a(values)))
    assert posteriors.converged.all() and not posteriors.flagged.any()
    assert_follows(posteriors.samples[0, :, 0], exact_a((0.6, NOISE), (0.3, 0.15)))


def test_the_command_joins_observations_and_a_likelihood_and_writes_derived_quantities(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.safetensors")
    np.save("x.npy", [X, X - [0.3, 0.1], X - [0.1, -0.1]])
    (tmp_path / "other.py").write_text("def log_l(values):\n    return -0.5 * ((values['a'] - 0.4) / 0.3) ** 2")
    for options in (["--out=each.h5"], ["--out=joint.h5", "--joint", "--likelihood=other.py:log_l"]):
        result = CliRunner().invoke(cli.app, ["infer", ".", "x.npy", "--chains=1", *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    with h5py.File("each.h5") as each, h5py.File("joint.h5") as joint:
        assert each["derived/growth"].shape == (3, 4000) and joint["samples"].shape == (1, 4000, 2)
        assert_follows(joint["samples"][0, :, 0], exact_a((0.6, NOISE), (0.3, NOISE), (0.5, NOISE), (0.4, 0.3)))
    names = (tmp_path / "each.h5.chains/observation-0.paramnames").read_text()
    assert "a\t\\alpha" in names and "growth*" in names


def test_a_likelihood_that_contradicts_the_observation_is_flagged(model):
    posteriors = model.infer(X, likelihood=lambda values: stats.norm(-0.8, 0.02).logpdf(values["a"]))
    assert posteriors.flagged.all() and "disagree" in posteriors.reason[0]


def test_results_print_and_convert(model):
    posteriors = model.infer([X, X], draws=500)
    assert "growth" in repr(posteriors) and "verdict: calibrated" in repr(posteriors) and "a, scale" in repr(model)
    mean, table = posteriors.samples[1].mean(0), posteriors.to_pandas()
    assert list(table) == ["a", "scale", "growth"]
    np.testing.assert_allclose(table.loc[1].mean()[:2], mean)
    np.testing.assert_allclose(posteriors.to_getdist(1).getMeans()[:2], mean)
    np.testing.assert_allclose(arviz.summary(posteriors.to_arviz(1), kind="stats", round_to=9)["mean"][:2], mean)
    assert r"$\alpha$" in [axes.get_xlabel() for axes in posteriors.plot(truth=[0.5, 2.7]).axes]


def test_a_predictive_check_passes_the_right_simulator_and_fails_a_wrong_one(model):
    right = model.predictive_check(X, CONFIG, draws=199)
    wrong = model.predictive_check(X, lambda theta, rng: toys.with_extras(theta, rng)["x"] + [0, 2], draws=199)
    assert right.p_value > 0.1 and wrong.p_value < 0.01 and "does not reproduce" in repr(wrong)
    assert wrong.deviations[1] == pytest.approx(-2 / (NOISE * 2**0.5), rel=0.2)
    assert len(right.plot().axes) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.infer(X, likelihood=lambda values: values["tau"]), "each of: a, scale, growth, offset"),
        (lambda model: model.infer(X, likelihood=lambda values: np.nan * values["a"]), "is nan at a = "),
        (lambda model: model.infer(X, likelihood=lambda values: 0.0), "one value for each point"),
        (lambda model: model.infer([X] * 11, joint=True), "would add up to a wrong result"),
        (lambda model: model.log_prob([[0.0, 10.0, 1.0]], X), r"must be \(N, 2\)"),
        (lambda model: model.log_prob([[0.0, 1.0]], [X, X]), "takes one"),
        (lambda model: model.predictive_check(X), "pass the run's config"),
        (lambda model: reion.forward(CONFIG, [[0.0, 1000.0]]), "scale = 1000.0 in row 0 lies outside"),
        (lambda model: reion.Model.fit(np.zeros((5, 1)), np.zeros(5), {"a": {"normal": [0, -1]}}), "σ > 0"),
        (lambda model: reion.Model.fit(np.zeros((5, 1)), np.zeros(4), {"a": [0, 1]}), "but theta has 5 simulations"),
        (lambda model: reion.load_config(CONFIG | {"prior": {"a": 1.0}}), "nothing is left to infer"),
        (lambda model: reion.load_config(CONFIG | {"targets": ["offset"]}), "which the prior fixes"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises(BadInput, match=message):
        call(model)


def test_a_run_marginalises_a_nuisance_reports_it_and_names_earlier_results(tmp_path):
    sets = {"estimator": 2000, "calibration": 0, "test": 40}
    config = CONFIG | {
        "targets": ["a", "growth"],
        "sets": sets,
        "estimator": {"kind": "delfi"},
        "calibration": {"draws": 200},
    }
    metrics = reion.run(config, tmp_path)
    stored = support.datasets(tmp_path / "simulations" / "test.h5")
    assert stored["theta"].shape == (40, 2) and metrics["parameters"] == ["a"]
    assert_follows(reion.Model.load(tmp_path).infer(X).samples[0, :, 0], exact_a((0.6, NOISE)))
    assert "Derived quantities" in (tmp_path / "report.html").read_text()
    reion.report(config, tmp_path, pdf=True)
    assert (tmp_path / "figures" / "recovery.pdf").read_bytes().startswith(b"%PDF")

    relabelled = config | {"prior": PRIOR | {"a": {"normal": [0, 0.4], "label": "A"}}}
    reion.simulate(relabelled, tmp_path)  # a label is no reason to simulate again
    assert [path.name for path in (tmp_path / "earlier").iterdir()] == ["1-prior.a.label=,alpha"]
    with pytest.raises(BadInput, match="other settings"):
        reion.simulate(config | {"prior": PRIOR | {"offset": 11.0}}, tmp_path)
    with pytest.raises(BadInput, match="neither a parameter nor a derived quantity; allowed: a, scale, growth"):
        reion.run(config | {"targets": ["tau"]}, tmp_path)


def test_a_statistic_that_never_varies_is_not_the_farthest_out():
    replicated = np.column_stack([np.zeros(50), np.linspace(-1, 1, 50)]).astype(np.float32)
    check = reion.PredictiveCheck(theta=replicated, names=["u", "v"], observed=replicated[-1], replicated=replicated)
    assert check.deviations[0] == 0 and "Farthest out is v" in repr(check)


def test_a_lightcone_parameter_can_be_fixed():
    config = {"extends": "demo", "simulator": {"cells": 8, "boxes": 2, "snapshots": 2}}
    fixed = config | {"prior": {"log10_zeta": 1.5, "log10_tvir": {"normal": [5, 0.3], "range": [4, 6]}}}
    assert (reion.forward(fixed, [4.7])["x"] == reion.forward(config, [4.7, 1.5])["x"]).all()


def test_the_version_is_shown():
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"reion {reion.__version__}\n"
