import dataclasses
import re
import warnings

import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from reion.io.observations import ReadOptions
from reion.simulators.lightcone.engines import py21cmfast_options as options
from reion.simulators.lightcone.engines import py21cmfast_template as template

NEUTRAL = {"F_ESC10": -3.0}
SMALL = [
    "simulator.cells=8",
    "simulator.box_mpc=64",
    "simulator.boxes=2",
    "sets={compressor=0, estimator=0, calibration=0, test=1}",
]


@pytest.fixture(autouse=True)
def with_21cmfast(tmp_path, monkeypatch):
    support.need_module("py21cmfast")
    monkeypatch.setenv("HOME", str(tmp_path))


def test_a_row_is_21cmfasts_own_lightcone_and_its_file_reads_the_same(tmp_path):
    import py21cmfast
    from astropy import units

    changes = ["simulator.rsd=false", "simulator.options.ZPRIME_STEP_FACTOR=1.1", "prior={F_ESC10=[-3, 0]}"]
    simulator = reion.load_config("park2019", SMALL + changes).simulator
    geometry, physics = simulator.geometry, template.Physics("simple", {"ZPRIME_STEP_FACTOR": 1.1}, rsd=False)
    ours, x_hi = template.simulate_lightcone(geometry, physics, NEUTRAL, 5)
    with warnings.catch_warnings(action="ignore"):
        inputs = template.inputs_for(geometry, physics, NEUTRAL, 5)
        assert inputs.astro_params.F_ESC10 == -3
        cosmology = inputs.cosmo_params.cosmo
        distances = cosmology.comoving_distance(6.5) + np.r_[0:15, 15.001] * 8 * units.Mpc
        lightconer = py21cmfast.RectilinearLightconer(lc_distances=distances, cosmo=cosmology, index_offset=18)
        theirs = py21cmfast.run_lightcone(
            lightconer=lightconer, inputs=inputs, include_dvdr_in_tau21=False, write=False
        )
        theirs.save(tmp_path / "lightcone.h5")
    assert ours.std() > 1 and x_hi.min() > 0.9
    (saved,) = simulator.read([tmp_path / "lightcone.h5"], ReadOptions(), geometry.shape, {})
    np.testing.assert_allclose(saved.open()[0], ours, atol=0.01)
    np.testing.assert_array_equal(simulator.from_python(theirs, ReadOptions(), geometry.shape, {}), saved.open()[:])
    other = reion.load_config("park2019", [*SMALL, *changes, "simulator.cosmology.sigma_8=0.75"]).simulator
    with pytest.raises(BadInput, match=re.escape("sigma_8 = 0.815, but the model has 0.75")):
        other.from_python(theirs, ReadOptions(), geometry.shape, {})

    distorted, _ = template.simulate_lightcone(geometry, dataclasses.replace(physics, rsd=True), NEUTRAL, 5)
    assert distorted.std() / ours.std() == pytest.approx((28 / 15) ** 0.5, rel=0.15), "Kaiser's boost of neutral gas"


def test_options_take_the_published_names():
    geometry = reion.load_config("park2019", SMALL).simulator.geometry
    given = {"F_STAR10": -1.1, "M_TURN": 9.0, "L_X": 39.0, "INHOMO_RECO": False, "USE_MINI_HALOS": False}
    with template.quietly():
        inputs = template.inputs_for(geometry, template.Physics("Park19", given, rsd=False), NEUTRAL, 1)
    installed = inputs.astro_params.asdict() | inputs.astro_options.asdict()
    found = dict(options.modern(*item) for item in installed.items())
    assert found.items() >= dict(options.modern(*item) for item in given.items()).items()
    with pytest.raises(ValueError, match=r"options\.F_ESC10_ACG is already set by the prior"):
        template.inputs_for(geometry, template.Physics("simple", {"F_ESC10_ACG": -1.0}, rsd=False), NEUTRAL, 1)


def test_the_table_of_options_is_that_of_21cmfast():
    import py21cmfast

    groups = ("cosmo_params", "simulation_options", "matter_options", "astro_options", "astro_params")
    for entry in py21cmfast.list_templates():
        with warnings.catch_warnings(action="ignore"):
            inputs = py21cmfast.InputParameters.from_template(entry["name"], random_seed=1)
        structs = [getattr(inputs, group) for group in groups]
        theirs = {
            name: getattr(struct, name) for name in options.DEFAULTS for struct in structs if hasattr(struct, name)
        }
        for alias in entry["aliases"]:
            assert options.with_defaults(options.template_options(alias)) == pytest.approx(theirs), alias


@pytest.mark.parametrize("name", ["latest", "Park19", "minihalos", "latest-discrete"])
def test_a_template_with_a_large_radius_has_valid_inputs_in_the_full_box_and_the_trial_box(name):
    overrides = [f"simulator.template={name}", "simulator.cells=64", "simulator.box_mpc=128"]
    full = reion.load_config("park2019", overrides).simulator.geometry
    for geometry, expected_radius in (full, 50), (dataclasses.replace(full, cells=10, box_mpc=20.0), 20):
        with template.quietly():
            inputs = template.inputs_for(geometry, template.Physics(name, {}, rsd=False), NEUTRAL, 1)
        assert expected_radius == inputs.astro_params.R_BUBBLE_MAX


@pytest.mark.parametrize("name", ["minihalos", "latest-discrete"])
def test_a_slow_template_is_accepted_without_a_trial(tmp_path, name):
    overrides = [f"simulator.template={name}", "simulator.cells=64", "simulator.box_mpc=128"]
    builder = reion.load_config("park2019", overrides).open_simulator(tmp_path)
    builder.prepare("test")
    assert not builder.checked.exists()


@pytest.mark.long
def test_the_trial_box_accepts_a_template_with_a_large_radius(tmp_path):
    overrides = ["simulator.template=latest", "simulator.cells=64", "simulator.box_mpc=128", "prior={L_X=[39, 41]}"]
    builder = reion.load_config("park2019", overrides).open_simulator(tmp_path)
    builder.prepare("test")
    assert builder.checked.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["prior={L_X=[39, 41]}"], "take it out of the prior, or set simulator.options.USE_TS_FLUCT = true"),
        (["prior={F_STAR=[0, 1]}"], "prior.F_STAR is not an astrophysical parameter"),
        (["simulator.engine=torch", "simulator.template=Munoz21"], "physics that the torch engine lacks"),
        (["simulator.snapshots=3"], "snapshots = 3 has no effect with a template"),
        pytest.param(["simulator.template=Park91"], 'cannot run simulator.template = "Park91"', marks=pytest.mark.long),
        pytest.param(["simulator.options.USE_TS=true"], "USE_TS", marks=pytest.mark.long),
    ],
)
def test_what_would_be_ignored_is_refused(tmp_path, overrides, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        reion.simulate("park2019", tmp_path / "run", [*SMALL, "simulator.rsd=false", *overrides])
    assert not support.rows_done(tmp_path / "run", "test")


@pytest.mark.long
def test_with_the_spin_temperature_x_rays_count_and_cold_gas_absorbs(tmp_path):
    physics = ["simulator.template=Park19", "simulator.options.ZPRIME_STEP_FACTOR=1.15", "simulator.z_min=14"]
    reion.simulate("park2019", tmp_path, [*SMALL, *physics, "prior={L_X=[38, 39]}"])
    assert support.datasets(tmp_path / "simulations" / "test.h5")["x"].mean() < -10


@pytest.mark.long
def test_haloes_that_a_group_shares_give_the_same_lightcones(tmp_path):
    support.need_module("py21cmfast")
    options = {"SOURCE_MODEL": "CHMF-SAMPLER", "SAMPLER_MIN_MASS": 3e9, "ZPRIME_STEP_FACTOR": 1.2, "Z_HEAT_MAX": 10.0}
    simulator = {"kind": "lightcone", "engine": "21cmfast", "template": "simple", "options": options}
    tables = {"simulator": simulator | {"cells": 10, "box_mpc": 40.0, "boxes": 1}, "prior": {"M_TURN": [8.5, 10.0]}}
    builder, theta = reion.load_config(tables).open_simulator(tmp_path), np.array([[9.8], [8.6]])
    first, second = builder.simulate("estimator", np.arange(2), theta)
    [alone] = builder.simulate("estimator", np.arange(1), theta[1:])
    np.testing.assert_allclose(second["x"], alone["x"], atol=1e-3)
    assert second["x_hi"].mean() < first["x_hi"].mean() - 0.01
