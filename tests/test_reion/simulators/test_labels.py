"""Names, units, masks and coordinates pass from simulations to their model, and observations must match them."""

import h5py
import numpy as np
import pandas
import pytest
import support
import torch
import xarray
from astropy import units
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from astropy.utils.masked import Masked

import reion
from hpc.errors import BadInput
from reion.config import parse_config
from reion.io.observations import ReadOptions, require_finite
from reion.io.row_format import DataFormat
from reion.simulators.function import Function
from reion.simulators.reading import read_observation

SIMULATOR = Function(kind="python", function="line:simulate")
X, K = np.array([0.5, 1.5, 2.5]), np.array([0.1, 0.2, 0.4])
STACK = np.array([X, 2.1 * X])
NAMES = ["p", "q", "r"]
PLAIN = DataFormat((3,))
NAMED = DataFormat((3,), tuple(NAMES), ("mK",) * 3)
CURVE = DataFormat((3,), (), ("mK",), ("k",), {"k": (K.tolist(), "1/Mpc")})
IMAGE = DataFormat((2, 3), dimensions=("y", "z"))
FRAME = pandas.DataFrame(STACK, columns=NAMES, index=[9, 4])


def from_file(folder, name, save, model, **read_options):
    """Save a file with `save(path)`, and read it as observations for a model with this format."""
    save(folder / name)
    (observation,) = SIMULATOR.read([folder / name], ReadOptions(**read_options), model.shape, model.to_axes())
    require_finite(stack := observation.open(), name)
    return stack[:]


def from_python(x, model, **read_options):
    require_finite(stack := SIMULATOR.from_python(x, ReadOptions(**read_options), model.shape, model.to_axes()), "x")
    return stack


def npz(**arrays):
    return lambda path: np.savez_compressed(path, **arrays)


def hdf5(attributes=(), **arrays):
    def save(path):
        with h5py.File(path, "w") as file:
            file.update(arrays)
            file.attrs.update(attributes)

    return save


def curve(k=K, unit="K"):
    return xarray.DataArray(STACK.T / 1000, {"k": k, "night": [3, 8]}, ("k", "night"), "power", {"units": unit})


@pytest.mark.parametrize(
    ("name", "save", "model", "expected"),
    [
        ("x.txt", lambda p: np.savetxt(p, STACK[:, ::-1], header="the third night\nr q p"), NAMED, STACK),
        ("x.csv", FRAME[["r", "p", "q"]].assign(note="fine", flag=0).to_csv, NAMED, STACK),
        ("x.csv", FRAME.to_csv, PLAIN, STACK),
        ("x.csv", pandas.DataFrame(STACK).to_csv, NAMED, STACK),
        ("x.csv", lambda p: pandas.DataFrame(STACK).to_csv(p, header=False), NAMED, STACK),
        ("x.csv", lambda p: FRAME.to_csv(p, header=False), NAMED, STACK),
        ("x.csv", FRAME.reset_index(drop=True).T[::-1].to_csv, NAMED, STACK),
        ("x.csv", lambda p: p.write_text("name,value\nr,2.5\np,0.5\nq,1.5\n"), NAMED, [X]),
        ("x.csv", lambda p: p.write_text("0.4,0.1,0.2\n2.5,0.5,1.5\n"), DataFormat((3,), ("0.1", "0.2", "0.4")), [X]),
        ("x.csv", FRAME.iloc[0, ::-1].to_csv, NAMED, [X]),
        ("x.csv", pandas.Series(X).to_csv, PLAIN, [X]),
        ("x.csv", lambda p: pandas.Series(X).to_csv(p, index=False), PLAIN, [X]),
        ("x.csv", lambda p: pandas.Series(X).to_csv(p, header=False), PLAIN, [X]),
        ("x.csv", lambda p: p.write_text("q [K],p,r (uK)\n0.0015,0.5,2500\n"), NAMED, [X]),
        ("x.csv", pandas.DataFrame({"k": K, "x": X}).to_csv, CURVE, [X]),
        ("x.fits", lambda p: Table({"x": STACK / 1000 * units.K}).write(p), CURVE, STACK),
        ("x.fits", lambda p: fits.writeto(p, STACK[None, None]), IMAGE, [STACK]),
        ("x.npy", lambda p: np.save(p, FRAME[["r", "p", "q"]].to_records()), NAMED, STACK),
        ("x.npz", npz(x=STACK[:, ::-1], x_names=NAMES[::-1]), NAMED, STACK),
        ("x.npz", npz(x=STACK / 1000, units="K", k=K, mask=np.zeros(3, bool), theta=STACK, seed=3), CURVE, STACK),
        ("x.npz", npz(x=STACK, k=K / 1000, k_unit="1/kpc"), CURVE, STACK),
        ("x.csv", lambda p: p.write_text("# units = K\n# q_unit = uK\np,q,r [mK]\n0.0005,1500,2.5\n"), NAMED, [X]),
        ("x.h5", hdf5({"units": "K"}, x=STACK / 1000, seed=[3, 4]), NAMED, STACK),
        ("x.nc", lambda p: curve().to_netcdf(p, engine="h5netcdf"), CURVE, STACK),
        ("x.nc", lambda p: curve().to_netcdf(p, engine="scipy"), CURVE, STACK),
        ("x.nc", lambda p: xarray.DataArray(STACK[:, ::-1], {"c": NAMES[::-1]}, ("n", "c")).to_netcdf(p), NAMED, STACK),
    ],
)
def test_observations_as_users_save_them_give_the_clean_values(tmp_path, name, save, model, expected):
    np.testing.assert_allclose(from_file(tmp_path, name, save, model), expected)


@pytest.mark.parametrize(
    ("name", "save", "model", "message", "remedy"),
    [
        ("x.npz", npz(x=X, mask=[0, 1, 0]), PLAIN, "`mask` is not 0 for 1 of", {"dropped": ("mask",)}),
        ("x.h5", hdf5(x=X, **{"meta/weights": K}), PLAIN, "`meta/weights`", {"dropped": ("meta/weights",)}),
        ("x.npz", npz(x=X, Sigma=K), PLAIN, "`sigma`.*--drop sigma", {"dropped": ("Sigma",)}),
        ("x.npz", npz(x=X, wavenumber=K), CURVE, "--map wavenumber=k", {"mapped": {"wavenumber": "k"}}),
        ("x.npz", npz(x=X, units="K"), PLAIN, "in 'K', but .* no unit", {"dropped": ("K",)}),
        ("x.npz", npz(x=X, units="mkelv"), NAMED, "'mkelv', which does not convert", {"mapped": {"mkelv": "mK"}}),
        ("x.npz", npz(x=X / 1000, units="K", k=2 * K), CURVE, "k = 0.2", {"dropped": ("k",)}),
        ("x.npz", npz(x=1000 * X, units="MK"), PLAIN._replace(units=("K",)), "--map MK=mK", {"mapped": {"MK": "mK"}}),
        ("x.npz", npz(x=X, k=K, k_unit="h/Mpc"), CURVE, "'h/Mpc', which does not convert", {"dropped": ("k_unit",)}),
        ("x.npz", npz(x=X, k=K[::-1]), CURVE, r"k = 0.4 at index \(0,\), but the model has 0.1", None),
        ("x.csv", FRAME[:1].rename(columns={"q": "s"}).to_csv, NAMED, "no column `q`", {"mapped": {"s": "q"}}),
        ("x.csv", FRAME[:1].assign(quality=3).to_csv, NAMED, "`quality`", {"dropped": ("quality",)}),
        ("x.csv", pandas.DataFrame(STACK)[[2, 0, 1]].to_csv, PLAIN, "in the order 2, 0, 1", None),
        ("x.csv", pandas.DataFrame({"p": X}).to_csv, NAMED, "no column `q`", None),
        ("x.csv", pandas.DataFrame({"k": K, "y": X}).to_csv, CURVE, "NAME=x", {"mapped": {"y": "x"}}),
        ("x.csv", pandas.Series(X, K).to_csv, PLAIN, "`index`", {"dropped": ("index",)}),
        ("x.csv", lambda p: pandas.Series(X).to_csv(p, index=False), DataFormat((1,)), "pandas's name", None),
        ("x.ecsv", Table([MaskedColumn(X, mask=[0, 1, 0])]).write, PLAIN, "masked", None),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, name, save, model, message, remedy):
    with pytest.raises(BadInput, match=message):
        from_file(tmp_path, name, save, model)
    if remedy:
        np.testing.assert_allclose(from_file(tmp_path, name, save, model, **remedy), [X])


def test_units_with_h_are_converted_with_the_models_value():
    x = {"x": STACK / 1000, "units": "K", "k": 2 * K, "k_unit": "h/Mpc"}
    np.testing.assert_allclose(read_observation(x, ReadOptions(), CURVE._replace(little_h=0.5)), STACK)


def test_a_name_to_drop_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(BadInput, match="--drop names `sgima`, which no file has"):
        from_file(tmp_path, "x.npz", npz(x=X), PLAIN, dropped=("sgima",))


@pytest.mark.parametrize(
    ("x", "model"),
    [
        (STACK.tolist(), NAMED),
        (torch.tensor(STACK, requires_grad=True), NAMED),
        (np.ma.masked_invalid(STACK), NAMED),
        (STACK / 1000 * units.K, NAMED),
        ([X * units.mK, 2.1 * X * units.mK], CURVE),
        (FRAME[["r", "p", "q"]], NAMED),
        (FRAME.reset_index(drop=True).T[::-1], NAMED),
        (FRAME.astype("Float64"), PLAIN),
        ([row for _, row in FRAME[["r", "p", "q"]].assign(note="fine").iterrows()], NAMED),
        (FRAME[["r", "p", "q"]].to_dict("list"), NAMED),
        (FRAME[["r", "p", "q"]].to_dict("records"), NAMED),
        (FRAME[["r", "p", "q"]].to_records(), NAMED),
        (FRAME[["r", "p", "q"]].to_xarray(), NAMED),
        (QTable({"R": STACK[:, 2] * 1000 * units.uK, "p": STACK[:, 0], "q": STACK[:, 1]}), NAMED),
        (list(Table({"r": STACK[:, 2] * 1000 * units.uK, "p": STACK[:, 0], "q": STACK[:, 1]})), NAMED),
        (curve(), CURVE),
        (xarray.DataArray(2 * STACK, attrs={"scale_factor": 0.5}), PLAIN),
        (xarray.DataArray(STACK.T, dims=("z", "y")), IMAGE),
    ],
)
def test_objects_in_python_give_the_clean_values(x, model):
    np.testing.assert_allclose(from_python(x, model), STACK.reshape(-1, *model.shape))


@pytest.mark.parametrize(
    ("x", "model", "message"),
    [
        (np.ma.masked_greater(X, 2), PLAIN, r"index \(2,\), or is masked"),
        (list(np.ma.masked_greater(X, 2)), PLAIN, "masked"),
        (Masked(X * units.mK, X > 2), NAMED, "masked"),
        (Table([MaskedColumn([x], name, mask=[x > 2]) for x, name in zip(X, NAMES)])[0], NAMED, "masked"),
        (pandas.Series([1, None, 2], dtype="Int64"), PLAIN, "masked"),
        (X * units.K, PLAIN, r"drop=\['K'\]"),
        (X * units.Jy, NAMED, "'Jy', which does not convert to the model's 'mK'"),
        (pandas.Series(X, list("pqs")), NAMED, "no column `r`"),
        (curve(2 * K), CURVE, "k = 0.2 .* model has 0.1"),
        (xarray.DataArray(STACK, dims=("u", "v")), IMAGE, "dimensions"),
        (X * units.MK, NAMED, "differ only in case"),
        (X * 1j, PLAIN, "real numbers"),
        (["1", "2", "3"], PLAIN, "real numbers"),
    ],
)
def test_unsuitable_objects_are_refused_with_the_cause(x, model, message):
    with pytest.raises(BadInput, match=message):
        from_python(x, model)


A = np.linspace(0, 1, 200)
MOCKS = pandas.DataFrame({"a": A} | {name: A + np.sin(100 * A + n) for n, name in enumerate(NAMES)})
VALUES = MOCKS[NAMES].to_numpy()


def table_config(path, prior=(0.0, 1.0), defaults=2, **simulator):
    simulator = {"kind": "table", "path": str(path), **simulator}
    return parse_config({"simulator": simulator, "prior": {"a": list(prior)}, "defaults": defaults})


def table_builder(path, save, **settings):
    save(path)
    config = table_config(path, **settings)
    return config.open_simulator(path.parent)


def mocks_in_xarray(path):
    x = xarray.DataArray(VALUES.T, {"k": ("k", K, {"units": "1/Mpc"})}, ("k", "n"), attrs={"units": "mK"})
    xarray.Dataset({"x": x, "theta": xarray.DataArray([A], {"name": ["a"]}, ("name", "n"))}).to_netcdf(path)


@pytest.mark.parametrize(
    ("name", "save", "settings", "expected"),
    [
        ("m.csv", MOCKS.sample(frac=1, random_state=0).to_csv, {}, NAMED._replace(units=())),
        (
            "m.csv",
            MOCKS.assign(id=range(200), note="ok", flag=0).to_csv,
            {"drop": ["id", "note"]},
            NAMED._replace(units=()),
        ),
        ("m.csv", pandas.DataFrame(VALUES).assign(A=A).to_csv, {}, PLAIN),
        ("m.csv", MOCKS.rename(columns={"a": "slope"}).to_csv, {"map": {"slope": "a"}}, NAMED._replace(units=())),
        ("m.ecsv", Table.from_pandas(MOCKS, units=dict.fromkeys(NAMES, units.mK)).write, {}, NAMED),
        ("m.fits", Table({"a": A, "x": VALUES}).write, {}, PLAIN),
        ("m.npy", lambda p: np.save(p, MOCKS.to_records(index=False)), {}, NAMED._replace(units=())),
        ("m.npz", npz(theta=A, x=VALUES, x_names=NAMES, units="mK", seed=np.arange(200)), {}, NAMED),
        ("m.nc", mocks_in_xarray, {}, CURVE),
    ],
)
def test_a_table_gives_its_simulations_and_its_labels_to_the_model(tmp_path, name, save, settings, expected):
    builder = table_builder(tmp_path / name, save, **settings)
    assert DataFormat.from_axes(builder.columns["x"].shape, builder.axes) == expected
    theta = builder.design("test", [20])["theta"]
    x = [row["x"] for row in builder.simulate("test", np.arange(20), theta)]
    np.testing.assert_allclose(x, VALUES[np.rint(199 * theta[:, 0]).astype(int)])


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("m.csv", MOCKS.reset_index().to_csv, r'`index` numbers the rows.*simulator.drop = \["index"\]'),
        ("m.csv", MOCKS.assign(converged=A < 0.9).to_csv, "`converged` is not 1 for 20"),
        ("m.npz", npz(theta=A, x=VALUES, mask=VALUES > 1), "`mask` is not 0"),
        ("m.npz", npz(theta=A, x=VALUES, sigma=VALUES), "`sigma`, with a value for each"),
    ],
)
def test_unknown_arrays_beside_x_are_refused_except_in_runs_of_the_first_edition(tmp_path, name, save, message):
    with pytest.raises(BadInput, match=message):
        table_builder(tmp_path / name, save)
    table_builder(tmp_path / name, save, defaults=1)


def test_a_parameter_with_a_large_offset_is_checked_at_its_own_precision(tmp_path):
    prior, theta = (1234567891.3, 1234567891.5), 1234567891.3 + 0.2 * A
    table_builder(tmp_path / "m.npz", npz(theta=theta, x=VALUES), prior=prior)
    with pytest.raises(BadInput, match=r"\[1234567891.3, 1234567891.5\] in 50 row.* 1234567891.50"):
        table_builder(tmp_path / "m.npz", npz(theta=theta + 0.05, x=VALUES), prior=prior)


def test_a_set_as_observations_keeps_its_labels_and_names_its_simulator(tmp_path, toy_run):
    Table.from_pandas(MOCKS, units=dict.fromkeys(NAMES, units.K)).write(tmp_path / "m.ecsv")
    reion.simulate(table_config(tmp_path / "m.ecsv"), tmp_path / "run")
    sets = tmp_path / "run" / "simulations"
    with h5py.File(sets / "test.h5") as file:
        x = from_file(sets, "test.h5", lambda path: None, NAMED._replace(names=("r", "q", "p")))
        np.testing.assert_allclose(x, 1000 * file["x"][:][:, ::-1])
    toys = toy_run[1] / "simulations", "test.h5", lambda path: None, DataFormat((2,))
    with pytest.raises(BadInput, match="'toys:noisy', but the model with 'line:simulate'"):
        from_file(*toys)
    np.testing.assert_array_equal(from_file(*toys, dropped=("config",)), support.datasets(toys[0] / "test.h5")["x"])
