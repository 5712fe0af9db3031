"""Measured power spectra as observations: the estimator, the survey's noise, and tables."""

from pathlib import Path

import numpy as np
import pytest
import support
import torch
import xarray
from astropy import units
from astropy.cosmology.units import littleh
from astropy.table import QTable

import reion
from hpc.errors import BadInput
from reion.io.observations import ReadOptions
from reion.simulators.lightcone.geometry import LINE_HZ

H = 0.678
EDGES = [0.1, 0.2, 0.35, 0.6]
CYLINDERS = {"k": [], "k_par": [0.0, 0.2, 0.5], "k_perp": EDGES}


def config_of(survey=None, **bins):
    bins = {"bands_z": [[7.5, 7.8], [7.8, 8.1]], "k": EDGES, "k_unit": "1/Mpc"} | bins
    simulator = {"kind": "lightcone", "cells": 24, "box_mpc": 96.0, "boxes": 3, "snapshots": 2}
    simulator |= {"observable": "band_powers", "bins": bins}
    return {"simulator": simulator, "prior": {"log10_tvir": 4.7, "log10_zeta": [1.0, 1.8]}, "survey": survey or {}}


def observing(survey=None, **bins):
    return reion.load_config(config_of(survey, **bins)).observation_model()


def test_the_estimator_agrees_with_tools21cm():
    support.need_module("tools21cm")
    import tools21cm

    estimator, rng = observing().estimator, np.random.default_rng(0)
    lightcone = rng.standard_normal((24, 24, 72)).cumsum(0).astype(np.float32) ** 2
    lightcone -= lightcone.mean((0, 1))
    cube = lightcone[..., estimator.bands[0].slices]
    sides = [4.0 * length for length in cube.shape]
    theirs, _, modes = tools21cm.power_spectrum_1d(cube, kbins=np.array(EDGES), box_dims=sides, return_n_modes=True)
    # It counts the modes at k⊥ = 0, which are empty.
    np.testing.assert_allclose(estimator(lightcone)[0] * estimator.modes[0], theirs * modes, rtol=1e-4)
    np.testing.assert_allclose(estimator.modes[0], modes, atol=8)


def test_a_wave_falls_in_its_own_cylindrical_bin():
    estimator = observing(**CYLINDERS).estimator
    slices = estimator.bands[0].slices.stop
    wave = 3 * np.cos(2 * np.pi * (2 * np.arange(24)[:, None, None] / 24 + 5 * np.arange(72) / slices))
    expected = np.zeros((2, 3))
    expected[1, 0] = 3**2 / 2 * 96**2 * 4 * slices  # k∥ = 0.3 and k⊥ = 0.13
    np.testing.assert_allclose(estimator(wave.repeat(24, 1))[0] * estimator.modes[0], expected, rtol=1e-5, atol=1)


@pytest.mark.parametrize("taper", ["none", "blackmanharris"])
def test_white_noise_has_its_power_and_the_scatter_that_the_survey_gives_it(taper):
    model, rng = observing({"noise": 4.0**3, "noise_subtracted": False}, taper=taper), np.random.default_rng(0)
    real = np.array([model.estimator(rng.standard_normal((24, 24, 72), np.float32)) for _ in range(400)])
    mock = model.simulated(torch.zeros(real.shape), [(row,) for row in range(400)]).numpy()
    np.testing.assert_allclose(real.mean(0), mock.mean(0), rtol=0.05)
    np.testing.assert_allclose(real.std(0), mock.std(0), rtol=0.25)


def test_a_survey_smaller_than_the_box_gets_the_sample_variance_that_the_box_lacks():
    exact = {"amplitude_error": 0.0, "tilt_error": 0.0, "model_error": 0.0}
    area, power, keys = observing().estimator.area_deg2[0], torch.ones(4000, 2, 3), [(row,) for row in range(4000)]
    small, large = (observing(exact | {"area_deg2": float(factor * area)}) for factor in (0.25, 9))
    expected = 3 / small.estimator.independent_modes[0]
    np.testing.assert_allclose(small.simulated(power, keys).var(0)[0], expected, rtol=0.1)
    assert (large.simulated(power, keys) == 1).all() and "9.0" in large.assumptions()[-1]


def test_the_models_errors_have_their_stated_covariance():
    errors = {"amplitude_error": 0.2, "tilt_error": 0.3, "model_error": 0.1, "band_correlation": 0.6}
    model = observing(errors | {"area_deg2": 100.0})
    logs = model.simulated(torch.ones(6000, 2, 3), [(row,) for row in range(6000)]).log().flatten(1).numpy()
    edges = model.estimator.edges["k"]
    log_k = np.log(edges[1:] + edges[:-1]) - np.log(edges[1:] + edges[:-1]).mean()
    expected = np.kron([[1, 0.6], [0.6, 1]], 0.2**2 + 0.3**2 * np.outer(log_k, log_k)) + 0.1**2 * np.eye(6)
    np.testing.assert_allclose(np.cov(logs.T), expected, atol=0.005)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose survey has left out the highest k of the second band, and a table of one of its simulations."""
    folder = tmp_path_factory.mktemp("band-powers")
    rows = {"z": [7.65] * 3 + [7.95] * 2, "k [1/Mpc]": [0.15, 0.3, 0.5, 0.15, 0.3], "sigma [mK2 Mpc3]": [100.0] * 5}
    QTable(rows).write(folder / "survey.csv")
    config = config_of({"table": str(folder / "survey.csv")}) | {"targets": ["band_neutral_fraction"]}
    config |= {"sets": {"estimator": 320, "calibration": 0, "test": 0}, "design": {"share": {"estimator": 32}}}
    config |= {"estimator": {"components": [1], "transforms": 0, "training": {"epochs": 20}}}
    for stage in (reion.simulate, reion.fit):
        stage(config, folder / "run")
    (folder / "survey.csv").unlink()  # the model does without it
    truth = reion.forward(config, [1.4], seed=1)
    return reion.Model.load(folder / "run"), rows | {"power [mK2 Mpc3]": truth["x"].ravel()[:5]}, truth


def test_a_table_in_any_units_gives_the_posterior_of_the_array(trained, tmp_path):
    model, rows, truth = trained
    z, k, sigma, power = map(np.array, rows.values())
    expected = model.infer(truth["x"])
    draws = expected.derived["band_neutral_fraction"][0]
    assert (np.abs(draws.mean(0) - truth["band_neutral_fraction"][0]) < 3 * draws.std(0)).all()
    in_h = {"frequency [GHz]": LINE_HZ / (1 + z) / 1e9, "k [h/Mpc]": k / H, "Pk [K2 Mpc3 / h3]": power * H**3 / 1e6}
    as_delta2 = {"z": z, "k": k / units.Mpc, "delta2": power * k**3 / (2 * np.pi**2) * units.mK**2}
    as_delta2["sigma"] = sigma * k**3 / (2 * np.pi**2)
    in_capitals = {name.upper(): values for name, values in rows.items()}  # MK2 is no megakelvin
    for table in (rows, in_capitals, QTable(in_h)[::-1], QTable(as_delta2)):
        np.testing.assert_allclose(model.infer(table).samples, expected.samples, atol=1e-4)
    QTable(in_h).write(tmp_path / "measured.csv")
    summary = reion.infer(model, [tmp_path / "measured.csv"], tmp_path / "posterior.h5")
    np.testing.assert_allclose(summary.quantiles, expected.summary().quantiles, atol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: {name: values[1:] for name, values in rows.items()}, "lacks 1 of the model's bins"),
        (lambda rows: rows | {"sigma [mK2 Mpc3]": [100, 100, 100, 100, 300]}, "`sigma` = 300 .* model has 100"),
        (lambda rows: rows | {"k [1/Mpc]": [0.15, 0.17, 0.5, 0.15, 0.3]}, "row 2, .* no earlier row"),
        (lambda rows: rows | {"k [1/Mpc]": [0.15, 0.3, 0.7, 0.15, 0.3]}, "row 3, but must be within the bins"),
        (lambda rows: rows | {"z": [7.65, 7.65, 7.79, 7.95, 7.95]}, "row 3, but must be near the middle"),
        (lambda rows: {name.replace(" [1/Mpc]", ""): values for name, values in rows.items()}, "unit of `k`"),
        (lambda rows: {name.replace(" [mK2 Mpc3]", ""): values for name, values in rows.items()}, "state the unit"),
    ],
)
def test_a_table_that_is_not_the_models_survey_is_refused(trained, change, message):
    with pytest.raises(BadInput, match=message):
        trained[0].infer(change(trained[1]))


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ({"k": [0.1, 1.0]}, "simulator.bins.k reaches 1/Mpc"),
        ({"k": [0.01, 0.02, 0.3]}, "no mode at k = 0.01-0.02/Mpc in band 1"),
        ({"k": [0.3, 0.1]}, "rising edges"),
        ({"k_par": EDGES}, "or else both k_par and k_perp"),
        ({"bands_z": [], "bands_mhz": [[100, 110]]}, "bands_mhz has a band at z = 11.913-13.204"),
    ],
)
def test_bins_that_the_box_cannot_fill_are_refused_before_any_work(tmp_path, bins, message):
    with pytest.raises(BadInput, match=message):
        reion.run(config_of(**bins), tmp_path / "run")
    assert not (tmp_path / "run").exists()


POWER = np.array([[900.0, 500.0, 200.0], [800.0, 400.0, 100.0]])  # in mK² Mpc³
CENTRES = np.array([0.15, 0.275, 0.475])
DELTA2 = POWER * CENTRES**3 / (2 * np.pi**2)


def read_power(source, bins=None, **options):
    """Return the stack of band powers that a model with no noise reads from a path or from an object."""
    config = reion.load_config(config_of(**bins or {}))
    arguments = ReadOptions(**options), POWER.shape, config.observation_model().axes()
    if isinstance(source, Path):
        return config.simulator.read([source], *arguments)[0].open()[:]
    return config.simulator.from_python(source, *arguments)


def write_rows(path, header, values):
    rows = np.c_[np.repeat([7.65, 7.95], 3), np.tile(CENTRES, 2), values.ravel()]
    np.savetxt(path, rows, delimiter=",", header=header, comments="")
    return path


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("z,k [1/Mpc],power [(mK)^2 h^-3 Mpc^3]", POWER * H**3),
        ("z,k [1/Mpc],P(k) [K^2 (Mpc/h)^3]", POWER * H**3 / 1e6),
        ("z,k [1/Mpc],delta2 [(mK)^2]", DELTA2),
        ("# units = K2\nz,k [1/Mpc],delta2", DELTA2 / 1e6),
        ("# k_unit = 1/Mpc\n# delta2_unit = K2\nz,k,delta2", DELTA2 / 1e6),
        ("# z,k,delta2\n# [-] [1/Mpc] [K2]", DELTA2 / 1e6),
    ],
)
def test_each_way_to_declare_a_unit_gives_the_same_band_powers(tmp_path, header, values):
    np.testing.assert_allclose(read_power(write_rows(tmp_path / "rows.csv", header, values)), POWER[None])


def test_map_and_drop_apply_to_a_table_as_observation_and_as_survey(tmp_path):
    path = write_rows(tmp_path / "rows.csv", "z,kmid [1/Mpc],signal [odd]", POWER)
    mapped = {"kmid": "k", "signal": "power", "odd": "mK2 Mpc3"}
    np.testing.assert_allclose(read_power(path, mapped=mapped), POWER[None])
    with pytest.raises(BadInput, match=r"`kmid`, which is unknown.*--map kmid=NAME"):
        read_power(path)
    survey = observing({"table": str(path), "map": {"kmid": "k"}, "drop": ["signal"]})
    assert survey.noise.is_measured.all()
    assert survey.instrument.identity() == observing().instrument.identity()
    assert "map" not in survey.instrument.identity()  # so the stages of earlier runs keep their names


@pytest.mark.parametrize(
    "arrays",
    [
        {"anything": POWER},
        {"x": POWER * H**3 / 1e6, "units": "K2 Mpc3 / h3"},
        {"power": POWER, "k": CENTRES / H, "k_unit": "h/Mpc"},
        {"delta2": DELTA2},
        {"Delta_squared": DELTA2[None] / 1e6, "units": "K2"},
        {"delta2": DELTA2, "k": CENTRES, "z": [7.65, 7.95]},
        {"z": np.repeat([7.65, 7.95], 3), "k": np.tile(CENTRES, 2), "k_unit": "1/Mpc", "delta2": DELTA2.ravel()}
        | {"delta2_unit": "mK2"},
    ],
)
def test_the_name_and_the_unit_of_an_array_are_applied(tmp_path, arrays):
    np.savez(tmp_path / "x.npz", **arrays)
    np.testing.assert_allclose(read_power(tmp_path / "x.npz"), POWER[None])
    np.testing.assert_allclose(read_power(arrays), POWER[None])


@pytest.mark.parametrize(
    "x",
    [
        POWER * H**3 * units.mK**2 * (units.Mpc / littleh) ** 3,
        {"delta2": DELTA2 / 1e6 * units.K**2},
        xarray.DataArray(DELTA2.T, {"k": CENTRES, "z": [7.65, 7.95]}, name="delta2"),
    ],
    ids=["quantity", "dict", "xarray"],
)
def test_the_name_and_the_unit_of_an_object_are_applied(x):
    np.testing.assert_allclose(read_power(x), POWER[None])


def test_cylindrical_delta2_is_converted_with_the_length_of_k():
    k = np.hypot(np.array([[0.1], [0.35]]), CENTRES)
    power = np.random.default_rng(0).uniform(1, 9, (4, 2, 2, 3))
    np.testing.assert_allclose(read_power({"delta2": power * k**3 / (2 * np.pi**2)}, CYLINDERS), power)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"delta_21": DELTA2}, "P or Δ²; give map="),
        ({"sigma": POWER}, "P or Δ²"),
        ({"delta2": DELTA2, "power": POWER}, "both `delta2` and `power`"),
        ({"delta2": DELTA2, "units": "mK2 Mpc3"}, "cannot be converted to mK2"),
        ({"delta2": DELTA2[:, :2]}, "has shape"),
        ({"delta2": DELTA2, "k": CENTRES * 1.2}, "but the model has 0.15"),
    ],
)
def test_an_array_whose_meaning_is_unclear_is_rejected(arrays, message):
    with pytest.raises(BadInput, match=message):
        read_power(arrays)
