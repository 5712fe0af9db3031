"""The distribution of τ_eff, and T₀ and γ as parameters."""

import numpy as np
import pandas
import pytest

import reion
from hpc.errors import BadInput
from reion.simulators.forest.stretches import PUBLISHED, RANK_BINS, Stretches
from reion.simulators.forest.survey import Survey

SMALL = ["simulator.skewers=128", "simulator.background={box_mpc=128, cells=16, realisations=1, mfp_nodes=3}"]
BIN = Survey(redshift=5.6, redshift_width=0.2)


def mock_survey(folder, *overrides, prior=None):
    config = {"extends": "forest-tau"} | ({"prior": {"mfp": [5.0, 150.0]} | prior} if prior is not None else {})
    builder = reion.load_config(config, [*SMALL, *overrides]).open_simulator(folder)
    builder.prepare("test")
    return builder, builder.mock_survey("test")


def test_a_non_detection_counts_at_its_limit():
    z, error = np.full(16, 5.6), np.full(16, 0.005)
    statistics = Stretches(z, error, np.r_[-0.003, 0.009, np.exp(-np.repeat(np.linspace(2, 3.2, 7), 2))]).statistics(
        5.6
    )
    np.testing.assert_allclose(statistics[:RANK_BINS], [*np.linspace(2, 3.2, 7), -np.log(0.01)])
    np.testing.assert_allclose(statistics[RANK_BINS : RANK_BINS + 2], [-np.log(0.01), 2 / 16])


def test_the_published_bins_share_no_stretch_and_darken_with_redshift():
    bins = [Stretches.read("", Survey(redshift=z, redshift_width=0.2)) for z in (5.2, 5.4, 5.6, 5.8)]
    every = np.sort(pandas.read_csv(PUBLISHED, comment="#")["z"])
    np.testing.assert_allclose(np.concatenate([each.z for each in bins]), every[(every >= 5.1) & (every < 5.9)])
    assert (np.diff([each.flux.mean() for each in bins]) < 0).all()


def test_each_mock_stretch_has_its_own_noise_and_the_mean_flux_of_its_redshift(tmp_path):
    z, error = np.repeat([5.51, 5.6, 5.69], 6), np.tile([1e-4, 0.2], 9)
    np.savetxt(tmp_path / "own.csv", np.c_[z, 0 * z, error], delimiter=",", header="z,flux,flux_err", comments="")
    _, survey = mock_survey(tmp_path, f"simulator.stretches={tmp_path / 'own.csv'}", prior={})
    rng = np.random.default_rng(0)
    flux, is_deep = np.array([survey.measured(60.0, 0.05, rng).flux for _ in range(300)]), survey.sample.error < 0.1
    low, middle, high = (flux[:, is_deep & (survey.sample.z == each)].mean() for each in (5.51, 5.6, 5.69))
    assert middle == pytest.approx(0.05, rel=0.05) and low > 1.15 * middle > 1.15**2 * high
    assert flux[:, ~is_deep].std() == pytest.approx(0.2, rel=0.05)


def test_interpolated_temperatures_give_the_flux_of_gas_that_has_them(tmp_path):
    gas = {"t0_kelvin": 15_500.0, "gamma": 1.07}
    builder, between = mock_survey(tmp_path)
    _, direct = mock_survey(tmp_path, *(f"simulator.gas.{name}={value}" for name, value in gas.items()), prior={})
    _, cold = mock_survey(tmp_path, prior={})

    def flux(survey, weights):
        return survey.transmitted(20, 40.0, 0.05, np.random.default_rng(0), weights)

    exact = flux(direct, np.ones(1))
    error = (flux(between, builder.thermal.weights(gas)) - exact).std()
    assert error < 0.01 * exact.std() and error < 0.1 * (flux(cold, np.ones(1)) - exact).std()


def test_a_model_takes_the_published_sample_and_refuses_another(tmp_path):
    overrides = [*SMALL, "sets={estimator=300, calibration=0, test=0}", "estimator.training.epochs=3"]
    for stage in (reion.simulate, reion.fit):
        stage("forest-tau", tmp_path / "run", overrides)
    summary = reion.infer(tmp_path / "run", ["bosman2018"], tmp_path / "posterior.h5")
    assert summary.parameters == ["mfp", "mean_flux"]
    sample = Stretches.read("", BIN)
    columns = {"z": sample.z, "flux": sample.flux, "flux_err": sample.error}
    model = reion.Model.load(tmp_path / "run")
    assert model.infer(columns).p_value == summary.p_value
    with pytest.raises(BadInput, match="other errors"):
        model.infer(columns | {"flux_err": 2 * sample.error})
    lines = PUBLISHED.read_text().splitlines()
    (tmp_path / "fewer.csv").write_text("\n".join(line for line in lines if not line.startswith("5.67")))
    with pytest.raises(BadInput, match=f"stretches in the model's window, and not {len(sample.z)}"):
        reion.infer(tmp_path / "run", [tmp_path / "fewer.csv"], tmp_path / "other.h5")


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("forest-tau", "simulator.survey.sightlines=10", "survey.sightlines has no effect"),
        ("forest-demo", "simulator.stretch_mpc_over_h=30", "stretch_mpc_over_h has no effect"),
        ("forest-tau", "simulator.gas.gamma=1.1", "also set as simulator.gas.gamma"),
        ("forest-tau", "prior.gamma=[0.1, 1.5]", "gamma"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(preset, override, message):
    with pytest.raises(BadInput, match=message):
        reion.load_config(preset, [override])
