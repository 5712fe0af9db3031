"""Text, FITS and netCDF files, as other programs write them, are read exactly or refused with the cause."""

import numpy as np
import pandas
import pytest
import xarray
from astropy.io import fits
from astropy.table import MaskedColumn, Table

from hpc.errors import BadInput
from reion.io.formats.files import read_arrays, read_table
from reion.io.formats.fits import get_extension_name, read_fits

NAMES = ["a", "p0", "p1"]
VALUES = np.random.default_rng(0).normal(size=(5, 3))
FRAME = pandas.DataFrame(VALUES, columns=NAMES, index=[7, 3, 9, 0, 4])


def as_matrix(table, names):
    return np.stack([table.read_vector(name) for name in names], 1)


def read_as_table(tmp_path, text, wanted=()):
    (tmp_path / "t.txt").write_text(text)
    return read_table(tmp_path / "t.txt", wanted)


@pytest.mark.parametrize(
    "save",
    [
        FRAME.to_csv,
        lambda path: FRAME.to_csv(path, index=False),
        lambda path: FRAME.to_csv(path, sep="\t"),
        lambda path: FRAME.to_csv(path, sep=" "),
        lambda path: FRAME.to_csv(path, sep=";", decimal=","),
        lambda path: FRAME.set_axis(list("vwxyz")).to_csv(path),
        lambda path: FRAME.reset_index(names="Unnamed: 0").to_csv(path),
        lambda path: np.savetxt(path, VALUES, header="a p0 p1", footer="the very end"),
        lambda path: np.savetxt(path, VALUES, header="a p0 p1", delimiter=","),
        lambda path: np.savetxt(path, VALUES, header="A, P0, P1", comments="", delimiter=","),
        lambda path: np.savetxt(path, VALUES, header="the third night\na p0 p1"),
        lambda path: np.savetxt(path, VALUES, header="a p0 p1\nthe third night\nz = 3"),
        lambda path: np.savetxt(path, VALUES, header="Columns: a, p0, p1"),
        lambda path: path.write_text(
            "a p0 p1\n" + "".join(f"{a:.17E} {b:.17E} {c:.17E}\n" for a, b, c in VALUES).replace("E", "D")
        ),
    ],
)
def test_tables_as_numpy_pandas_and_fortran_save_them_are_read_exactly(tmp_path, save):
    save(tmp_path / "t.csv")
    table = read_table(tmp_path / "t.csv", NAMES)
    assert list(table.variables) == NAMES
    np.testing.assert_array_equal(as_matrix(table, NAMES), VALUES)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "save",
    [
        np.savetxt,
        lambda path, values: np.savetxt(path, values, delimiter=",", header="just a remark of mine"),
        lambda path, values: pandas.DataFrame(values).to_csv(path),
        lambda path, values: pandas.DataFrame(values).to_csv(path, index=False),
        lambda path, values: pandas.DataFrame(values, columns=[0.1, 0.2, 0.4]).to_csv(path),
    ],
)
def test_tables_without_names_keep_every_row_and_gain_none(tmp_path, save, rows):
    save(tmp_path / "t.csv", VALUES[:rows])
    table = read_table(tmp_path / "t.csv")
    np.testing.assert_array_equal(as_matrix(table, table.variables), VALUES[:rows])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n4,0,7\n", "may be column names or a row"),
        ("# p0 p1\n# p1 p0\n1.5 2.5\n", "both `p0 p1` and `p1 p0`"),
        ("# first p1 and then p0\n1.5 2.5\n", "order of the columns is not clear"),
        ("p0,p1\n1.5,2.5\n3.5\n4.5,1.5\n", "`3.5` has 1"),
        ("p0 p1\n1.5 2.5 3.5\n", "2 column name.*3 column"),
        ("p0;p1\n1,234;2\n", "must hold real numbers"),
        ("p0,P0\n1.5,2.5\n", "differ only in case"),
    ],
)
def test_an_ambiguous_table_gets_a_message(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read_as_table(tmp_path, text, NAMES).read_vector("p0")


@pytest.mark.parametrize(
    "header", ["wave [nm],x[0]\n", "# wave (nm) x[0]\n", "# wave x[0]\n# nm 1\n", "wave,x[0]\nnm,\n"]
)
def test_units_in_a_header_are_kept(tmp_path, header):
    table = read_as_table(tmp_path, header + "1.5-101,\n2.5,3\n", ["wave"])
    assert {name: table.get_unit(name) for name in table.variables} == {"wave": "nm", "x[0]": ""}
    np.testing.assert_array_equal(as_matrix(table, table.variables), [[1.5e-101, np.nan], [2.5, 3]])


@pytest.mark.parametrize("cells", [("1,921.268", "1.125"), ("1921,268", "1,125"), ("1\u00a0921,268", "1,125")])
def test_unambiguous_separators_in_numbers_are_read(tmp_path, cells):
    table = read_as_table(tmp_path, "p0;p1\n" + "".join(f"{cell};2.5\n" for cell in cells))
    assert table.read_vector("p0").tolist() == [1921.268, 1.125]


@pytest.mark.parametrize("name", ["t.ecsv", "t.fits"])
def test_masks_units_and_keywords_of_astropy_tables_are_kept(tmp_path, name):
    counts = MaskedColumn([1, 2], mask=[False, True], unit="mK")
    Table({"N": counts, "note": ["a; b", "c"]}, meta={"Z": 5.5}).write(tmp_path / name)
    table = read_table(tmp_path / name)
    np.testing.assert_array_equal(table.read_vector("n"), [1, np.nan])
    assert (table.get_unit("n"), table.attributes["z"], table.read_strings("note")) == ("mK", 5.5, ["a; b", "c"])


def test_the_wanted_table_of_a_fits_file_is_chosen_and_the_others_are_kept(tmp_path):
    tables = [fits.BinTableHDU(Table({"Z": [5.5]}), name="SPALL"), fits.BinTableHDU(Table({"flux": [1.0, 2.0]}))]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(tmp_path / "t.fits")
    table = read_table(tmp_path / "t.fits", ["flux"])
    assert list(table.variables) == ["flux"]
    _, first, _ = read_fits(tmp_path / "t.fits")
    assert (get_extension_name(first), first.read_vector("z").item()) == ("spall", 5.5)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_netcdf_is_unpacked_and_keeps_its_dimensions(tmp_path, engine):
    values = np.where(np.eye(5, 3), np.nan, VALUES + 100)
    packing = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 100.0, "_FillValue": -32768}
    data = xarray.Dataset({"x": (("night", "k"), values, {"units": "K"})}, {"k": [0.1, 0.2, 0.4]})
    data.to_netcdf(tmp_path / "x.nc", engine=engine, encoding={"x": packing})
    arrays = read_arrays(tmp_path / "x.nc").variables
    assert {name: array.dimensions for name, array in arrays.items()} == {"x": ("night", "k"), "k": ("k",)}
    assert arrays["x"].unit == "K"
    np.testing.assert_allclose(arrays["x"].values[1:4], values[1:4], atol=0.0005)
