"""The metadata that comes with a measured ξ or with skewers is checked against the model."""

from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import xarray
from astropy import units
from astropy.table import QTable, Table

import reion
from hpc.errors import BadInput
from reion.io.observations import ReadOptions
from reion.simulators.forest.survey import Survey

SMALL = [
    "simulator.skewers=16",
    "simulator.survey={sightlines=6}",
    "simulator.background={box_mpc=64, cells=16, realisations=1, mfp_nodes=2}",
    "sets={estimator=0, calibration=0, test=4}",
]
EDGES = Survey().edges
VELOCITY, XI = (EDGES[1:] + EDGES[:-1]) / 2, np.linspace(0.01, 0.004, 22)
KMS = units.km / units.s


def open_builder(*overrides):
    config = reion.load_config("forest-demo", [*SMALL, *overrides])
    return config.open_simulator(Path("unused"))


def read_xi(x, *overrides, **read_options):
    """Return the ξ that a model reads from a file or from an object."""
    builder = open_builder(*overrides)
    if isinstance(x, Path):
        return builder.settings.read([x], ReadOptions(**read_options), (22,), builder.axes)[0].open()
    return builder.settings.from_python(x, ReadOptions(**read_options), (22,), builder.axes)


def saved(x, folder):
    if isinstance(x, dict):
        np.savez(folder / "xi.npz", **x)
    elif isinstance(x, Table):
        x.write(folder / "xi.ecsv", serialize_method="null_value")
    elif isinstance(x, pandas.DataFrame):
        x.to_csv(folder / "xi.csv")
    else:
        x.to_netcdf(folder / "xi.nc", engine="scipy")
    return next(folder.iterdir())


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    "x",
    [
        {"xi": XI[::-1], "velocity": VELOCITY[::-1], "redshift": 5.5, "xi_err": XI / 10, "mask": np.zeros(22, bool)},
        {"xi": XI, "velocity": 1000 * VELOCITY, "velocity_unit": "m/s", "sightlines": 6, "omega_m": 0.309},
        QTable({"dv": (VELOCITY * KMS).to("m/s"), "xi": 100 * XI * units.percent}, meta={"resolution": 8900}),
        pandas.DataFrame({"xi": XI, "v_min": EDGES[:-1], "v_max": EDGES[1:]}, pandas.Index(VELOCITY, name="velocity")),
        xarray.Dataset({"xi": (("velocity", "mock"), XI[::-1, None])}, {"velocity": VELOCITY[::-1]}),
    ],
    ids=["reversed", "keywords", "astropy", "pandas", "xarray"],
)
def test_every_form_of_xi_gives_the_same_values(tmp_path, x, in_file):
    np.testing.assert_allclose(read_xi(saved(x, tmp_path) if in_file else x), [XI])


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"xi": XI, "good": np.arange(22) > 1}, "`good` leaves out 2 of 22 values"),
        ({"xi": XI, "weight": XI}, "`weight`, whose meaning is not known"),
        ({"xi": XI, "n_qso": 40}, "`n_qso` in .* is 40, but the model was trained for 6"),
        ({"xi": XI, "snr": 10}, "is 10, but the model was trained for 36"),
        ({"xi": XI, "units": "mK2"}, "'mK2'"),
        ({"xi": XI, "H0": 73}, "gives h = 0.73, but the model has 0.678"),
        (QTable({"velocity": VELOCITY * units.Mpc, "xi": XI}), "`velocity` has the unit 'Mpc'"),
        (QTable({"velocity": VELOCITY, "xi": XI * KMS}), "`xi` has the unit 'km / s'"),
        (pandas.DataFrame({"velocity": VELOCITY, "xi": XI, "z": 5.8}), "redshift 5.8, but .* 5.5"),
        (xarray.DataArray(XI, {"lag": 2 * VELOCITY}, name="xi"), r"has lag \[34.1, 102.2"),
        (xarray.DataArray(XI, name="xi", attrs={"resolution": 30_000}), "R = 30000"),
    ],
)
def test_xi_that_differs_from_the_models_is_refused(tmp_path, x, message, in_file):
    with pytest.raises(BadInput, match=message):
        read_xi(saved(x, tmp_path) if in_file else x)


def test_pandas_objects_without_names_keep_their_bins_and_rows():
    np.testing.assert_allclose(read_xi(pandas.Series(XI[::-1], VELOCITY[::-1])), [XI])
    np.testing.assert_allclose(read_xi(pandas.DataFrame([XI, 2 * XI])), [XI, 2 * XI])


def test_a_masked_bin_is_not_used_as_if_it_were_measured():
    table = Table({"velocity": VELOCITY, "xi": np.ma.masked_greater(XI, 0.0099)})
    assert np.isnan(read_xi(table)[0, 0])


@pytest.fixture(scope="module")
def own_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    reion.simulate("forest-demo", folder, SMALL)
    return folder / "simulations" / "test.h5"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("gas.t0_kelvin=20000", "gas.t0_kelvin is 10000.0 there and 20000.0 in the model"),
        ("cosmology.sigma_8=0.7", "cosmology.sigma_8 is 0.815 there and 0.7 in the model"),
        ("survey.continuum_error=0.1", "continuum_error is 0.0 there and 0.1 in the model"),
        ("survey.signal_to_noise=10", "rms noise in a pixel is 0.02778, but the model was trained for 0.1"),
        ("survey.sightlines=8", "path length Δz is 0.6, but the model was trained for 0.8"),
        ("survey.resolution=9600", "R = 8800, but simulator.survey.resolution is 9600"),
    ],
)
def test_a_set_of_other_settings_is_refused_with_both_values(own_set, model, message):
    with pytest.raises(BadInput, match=message):
        read_xi(own_set, f"simulator.{model}")


def test_a_set_of_the_same_physics_is_read_and_another_on_request(own_set):
    assert read_xi(own_set, "seed=5", "simulator.skewers=99", "simulator.background.realisations=3").shape == (4, 22)
    assert read_xi(own_set, "simulator.gas.gamma=1.0", dropped=("config",)).shape == (4, 22)


def skewers(path, arrays=(), tau_unit=None, **attributes):
    with h5py.File(path, "w") as file:
        file.update({"tau": np.ones((60, 2000), "f4"), "temperature": np.ones((60, 2000), "f2"), "z": np.arange(60)})
        file["velocity"] = 2700.0 * np.arange(2000)
        file["velocity"].attrs["units"] = "m/s"
        file["tau"].attrs["units"] = tau_unit or ""
        file.update(arrays)
        file.create_group("Header").attrs.update({"Redshift": 5.5, "HubbleParam": 0.678} | attributes)
    return f"simulator.skewer_file={path}"


def test_skewers_take_their_pixel_from_their_velocities(tmp_path):
    assert open_builder(skewers(tmp_path / "tau.h5")).hydro.pixel_kms == pytest.approx(2.7)
    dropped = open_builder(skewers(tmp_path / "boosted.h5", {"boost": np.ones(60)}), "simulator.drop=['boost']")
    assert dropped.hydro.tau.shape == (60, 2000)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"Omega0": 0.27}, "`omega0` in .* gives omega_m = 0.27, but the model has 0.308"),
        ({"cosmology": '{"sigma8": 0.9}'}, "gives sigma_8 = 0.9, but the model has 0.815"),
        ({"cosmology": "WMAP7"}, "gives h = 0.704, but the model has 0.678"),
        ({"pixel_kms": 5.0}, "is 5, but the step of `velocity` is 2.7"),
        ({"tau_unit": "log10"}, "`tau` has the unit 'log10'"),
        ({"arrays": {"mask": np.arange(60) < 3}}, "`mask` leaves out 3 of 60 values"),
        ({"arrays": {"boost": np.ones((60, 2000), "f2")}}, "`boost`, whose meaning is not known"),
    ],
)
def test_skewers_whose_metadata_differs_are_refused(tmp_path, stated, message):
    with pytest.raises(BadInput, match=message):
        open_builder(skewers(tmp_path / "tau.h5", **stated))
