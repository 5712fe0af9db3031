"""One invented luminosity function, in the formats of the AAS journals and of VizieR."""

import numpy as np
import pytest
from astropy import units
from astropy.table import MaskedColumn
from astropy.table import Table as AstropyTable

from hpc.errors import BadInput
from reion.io.measurement_errors import build_value_columns, read_measured_values
from reion.io.measurements import Table

COLUMNS = {"z": (), "M_UV": ("muv",), **build_value_columns("phi")}
RULE = "-" * 80
DESCRIPTION = f"""Byte-by-byte Description of file: table2.dat
{RULE}
   Bytes Format Units            Label  Explanations
{RULE}
   1-  4 F4.1   ---              z      Redshift
   6- 11 F6.2   mag              MUV    Absolute magnitude
      13 A1     ---              l_phi  Limit flag on phi
  15- 19 F5.1   10-5/Mpc3/mag    phi    Number density
  21- 24 F4.1   10-5/Mpc3/mag    e_phi  ? Lower uncertainty in phi
  26- 29 F4.1   10-5/Mpc3/mag    E_phi  ? Upper uncertainty in phi
{RULE}
"""
FIXED_WIDTH_ROWS = " 9.0 -18.30    74.0 29.0 41.0\n 9.0 -19.90 <   2.0       1.5\n"
VIZIER_TSV = """#
#   VizieR Astronomical Server
#RESOURCE=yCat_1
#Name: J/ApJ/0/0
#Table\tJ_ApJ_0_0_table1:
#Column\tField\t(a5)\tField name\t[ucd=meta.id]

Field\tArea
 \tarcmin+2
-----\t----
North\t 9.5

#Table\tJ_ApJ_0_0_table2:
#Column\tz\t(F4.1)\tRedshift\t[ucd=src.redshift]

recno\tz\tMUV\tl_phi\tphi\te_phi\tE_phi
 \t \tmag\t \t10-5/Mpc3/mag\t10-5/Mpc3/mag\t10-5/Mpc3/mag
--------\t----\t------\t-\t-----\t----\t----
       1\t 9.0\t-18.30\t \t 74.0\t29.0\t41.0
       2\t 9.0\t-19.90\t<\t  2.0\t    \t 1.5

"""


def read_values(path):
    table = Table(str(path), COLUMNS, "table", 0.5)
    return table.numbers("M_UV"), *read_measured_values(table, "phi", "1/Mpc3", (0, np.inf))


def assert_has_the_luminosity_function(path):
    *numbers, kinds = read_values(path)
    np.testing.assert_allclose(numbers, [[-18.3, -19.9], [74e-5, 2e-5], [41e-5, 1.5e-5], [29e-5, 1.5e-5]])
    assert kinds.tolist() == ["measurement", "upper"]


def build_astropy_table():
    unit = units.Unit(1e-5 / units.Mpc**3 / units.mag)
    columns = {"z": [9.0, 9.0], "MUV": [-18.3, -19.9], "l_phi": MaskedColumn(["", "<"], mask=[True, False])}
    columns["phi"], columns["E_phi"] = MaskedColumn([74, 2.0], unit=unit), MaskedColumn([41, 1.5], unit=unit)
    columns["e_phi"] = MaskedColumn([29.0, 0], mask=[False, True], unit=unit)
    return AstropyTable(columns)


@pytest.mark.parametrize("name", ["table2.txt", "table2.mrt"])
def test_an_aas_machine_readable_table_is_read(tmp_path, name):
    title = f"Title: Galaxies at z = 9\nAuthors: Nobody A.\nTable: The luminosity function\n{'=' * 80}\n"
    (tmp_path / name).write_text(f"{title}{DESCRIPTION}Note (1): Limits are 1 sigma.\n{RULE}\n{FIXED_WIDTH_ROWS} \n")
    assert_has_the_luminosity_function(tmp_path / name)


def test_a_cds_table_is_read_with_the_readme_beside_it(tmp_path):
    (tmp_path / "ReadMe").write_text(f"J/ApJ/0/0  Galaxies at z = 9\n{'=' * 80}\n\n{DESCRIPTION}\n(End)\n")
    (tmp_path / "table2.dat").write_text(FIXED_WIDTH_ROWS)
    assert_has_the_luminosity_function(tmp_path / "table2.dat")
    (tmp_path / "other.dat").write_text("z MUV phi sigma\n9 -17 0.1 0.01\n")
    assert read_values(tmp_path / "other.dat")[0] == [-17]


@pytest.mark.parametrize("delimiter", "\t;|")
def test_the_matching_table_of_a_vizier_result_is_read(tmp_path, delimiter):
    lines = [line if line.startswith("#") else line.replace("\t", delimiter) for line in VIZIER_TSV.splitlines()]
    (tmp_path / "asu.tsv").write_text("\n".join([*lines, "  "]))
    assert_has_the_luminosity_function(tmp_path / "asu.tsv")


@pytest.mark.parametrize(
    ("name", "table_format"),
    [("t.vot", "votable"), ("t.xml", "votable"), ("t.ecsv", None), ("t.fits", None), ("t.mrt", "ascii.mrt")],
)
def test_the_error_pair_and_the_limit_flag_are_read_as_astropy_writes_them(tmp_path, name, table_format):
    build_astropy_table().write(tmp_path / name, format=table_format)
    assert_has_the_luminosity_function(tmp_path / name)


@pytest.mark.parametrize(("unit", "offset"), [("[Mpc-3]", 0), ("[h3/cMpc3]", np.log10(0.5**3))])
def test_square_brackets_in_a_cds_unit_mean_a_logarithm(tmp_path, unit, offset):
    description = DESCRIPTION.replace("10-5/Mpc3/mag", unit)
    (tmp_path / "t.txt").write_text(description + " 9.0 -18.30    -3.0  0.3  0.2\n")
    _, (phi,), (plus,), (minus,), _ = read_values(tmp_path / "t.txt")
    assert np.log10([phi - minus, phi, phi + plus]) - offset == pytest.approx([-3.3, -3.0, -2.8])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VIZIER_TSV + "#INFO\tWarning\ttruncated result (maxtup=2)\n", "truncated VizieR result"),
        (VIZIER_TSV * 2, "2 tables that fit the expected columns equally well"),
        (DESCRIPTION + " 9.0 -18.30    many 29.0 41.0\n", "not a valid AAS or CDS machine-readable table"),
        (DESCRIPTION, "has no rows"),
        ('<?xml version="1.0"?>\n<VOTABLE><RESOURCE><TABLE>', "not a valid VOTable"),
        ('<VOTABLE><STREAM href="rows.bin"/></VOTABLE>', "with its data inline"),
    ],
    ids=["truncated", "two tables", "text for a number", "no rows", "incomplete XML", "external data"],
)
def test_an_incomplete_or_ambiguous_file_is_rejected(tmp_path, text, message):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_values(tmp_path / "t.txt")
