"""Units and column names in tables of measurements, in each of the forms that the manual offers."""

import numpy as np
import pandas
import pytest
from astropy import units
from astropy.table import MaskedColumn, QTable
from astropy.table import Table as AstropyTable

from hpc.errors import BadInput
from reion.io.measurement_errors import build_value_columns, read_measured_values
from reion.io.measurements import Table
from reion.likelihoods.settings import Likelihoods

H = 0.5
COLUMNS = {"z": (), "M_UV": ("muv",), **build_value_columns("phi")}
ROW = "9 -18 8 2\n"  # φ = 1 ± 0.25 per Mpc³, in h³/Mpc³


def read_luminosity_function(source, **options):
    """Return z, M_UV, φ and its upper and lower errors in the first row."""
    table = Table(source, COLUMNS, "likelihoods.luminosity_function.table", H, **options)
    values, plus, minus, _ = read_measured_values(table, "phi", "1/Mpc3", (0, np.inf))
    return [column[0] for column in (table.numbers("z"), table.numbers("M_UV"), values, plus, minus)]


def write_text(tmp_path, text):
    (tmp_path / "table.txt").write_text(text)
    return str(tmp_path / "table.txt")


@pytest.mark.parametrize(
    "text",
    [
        "z M_UV phi [h3/Mpc3] sigma\n" + ROW,
        "z M_UV phi [(Mpc/h)^-3 mag^-1] sigma\n" + ROW,
        "z,M_UV,phi [10^{-5} h^{3} Mpc^{-3} mag^{-1}],sigma\n9,-18,8e5,2e5\n",
        "# z M_UV phi sigma\n# [-] [mag] [h3/Mpc3] [h3/Mpc3]\n" + ROW,
        "# z M_UV phi sigma\n#\n# ------\n# [] [AB mag] [h3 Mpc-3] [h3 Mpc-3]\n# from table 2\n" + ROW,
        "# z M_UV phi sigma\n# (-) (mag) (h3/Mpc3) (h3/Mpc3)\n" + ROW,
        "# z M_UV phi sigma\n# -- mag h3/Mpc3 h3/Mpc3\n" + ROW,
        "# z M_UV phi sigma\n[-] [mag] [h3/Mpc3] [h3/Mpc3]\n" + ROW,
        "# z M_UV phi sigma\n# units: -, mag, h3/Mpc3, h3/Mpc3\n" + ROW,
        "z M_UV phi sigma\n# [-] [mag] [h3/Mpc3] [h3/Mpc3]\n" + ROW,
        "z M_UV phi sigma\n[-] [mag] [h3/Mpc3] [h3/Mpc3]\n" + ROW,
        "z M_UV phi sigma\nnone mag h3/Mpc3 h3/Mpc3\n" + ROW,
        "# [-] [mag] [h3/Mpc3] [h3/Mpc3]\nz M_UV phi sigma\n" + ROW,
        "z,M_UV,phi,sigma\n,,h3/Mpc3,\n9,-18,8,2\n",
        "z,M_UV,phi,sigma\n#,,h3/Mpc3,\n9,-18,8,2\n",
        "# units = h3/Mpc3\nz M_UV phi sigma\n" + ROW,
        "# Units: h3/Mpc3\nz [-] M_UV [mag] phi sigma\n" + ROW,
        "# units = 1e-3 Mpc-3\nz M_UV phi sigma\n9 -18 1000 250\n",
        "# units = Mpc-3\nz M_UV phi [h3/Mpc3] sigma\n9 -18 8 0.25\n",
        "# units = h3/Mpc3\n# z M_UV phi sigma\n\t9\t\t-18\t 8\t2\t\n",
        "# units = h3/Mpc3\nz\tM_UV\tphi\tsigma\n" + "9\t\t-18\t8\t2\n" * 30,
        "# units = [h3/Mpc3]\nz M_UV phi sigma\n" + ROW,
        "z,M_UV,phi [h3/Mpc3],sigma\n-,-,-,\n9,-18,8,2\n",
        "# phi is in Mpc^-3 mag^-1, for volumes in Gpc3 (2024)\nz M_UV phi sigma\n9 -18 1 0.25\n",
        "# phi_unit = h3/Mpc3\nz M_UV phi sigma\n" + ROW,
        "z M_UV phi sigma\n" + ROW + "# phi_units: h3/Mpc3\n",
    ],
)
def test_each_way_to_declare_a_unit_in_text_is_applied(tmp_path, text):
    assert read_luminosity_function(write_text(tmp_path, text)) == pytest.approx([9, -18, 1, 0.25, 0.25])


@pytest.mark.parametrize("suffix", [".ecsv", ".fits", ".vot", None])
@pytest.mark.parametrize("is_keyword", [False, True])
def test_units_of_astropy_tables_are_applied(tmp_path, suffix, is_keyword):
    table = AstropyTable({"z": [9.0], "M_UV": [-18.0], "phi": [1e9], "sigma": [2.5e8]})
    if is_keyword and suffix != ".vot":
        table.meta["units"] = "Gpc-3"
    else:
        table["phi"].unit = units.Gpc**-3
    source = table if suffix is None else str(tmp_path / f"table{suffix}")
    if suffix:
        table.write(source, format="votable" if suffix == ".vot" else None)
    assert read_luminosity_function(source) == pytest.approx([9, -18, 1, 0.25, 0.25])


@pytest.mark.parametrize(
    "source",
    [
        {"z": 9.0, "M_UV": [-18.0], "phi [h3/Mpc3]": [8.0], "sigma": 2.0},
        {"z": 9.0, "M_UV": -18.0, "phi": 8.0, "sigma": 2.0, "units": "h3/Mpc3"},
        {"z": 9.0, "M_UV": -18.0, "phi": 8.0, "sigma": 2.0, "phi_unit": "h3/Mpc3"},
        {"z": [9], "M_UV": [-18] * units.ABmag, "phi": [1e9] / units.Gpc**3, "sigma": [0.25] / units.Mpc**3},
        pandas.DataFrame({"z": [9.0], "M_UV": -18, "phi [h3/Mpc3]": 8, "sigma": 2, "kind": None}).set_index("z"),
        QTable({"z": [9], "M_UV": [-18], "phi": [1], "sigma": [0.25], "kind": MaskedColumn(["upper"], mask=True)}),
    ],
)
def test_tables_in_memory_declare_units_like_files(source):
    assert read_luminosity_function(source) == pytest.approx([9, -18, 1, 0.25, 0.25])


@pytest.mark.parametrize(
    "header",
    [
        "z,M_UV,phi [dex(1 / (mag Mpc3))],sigma_plus [dex],sigma_minus [dex]",
        "z,M_UV,phi [log(Mpc-3)],sigma_plus,sigma_minus",
        "z,M_UV,log10phi,log10phi_err_upp,log10phi_err_low",
        "z,M_UV,logPhi [Mpc-3],E_logPhi [Mpc-3],e_logPhi [Mpc-3]",
        "# units = dex(Mpc-3)\nz,M_UV,phi,err_up,err_down",
    ],
)
def test_logarithms_become_linear_values_with_the_same_interval(tmp_path, header):
    _, _, phi, plus, minus = read_luminosity_function(write_text(tmp_path, f"{header}\n9,-18,-2.9,0.2,0.3\n"))
    assert np.log10([phi - minus, phi, phi + plus]) == pytest.approx([-3.2, -2.9, -2.7])


def test_the_unit_in_a_name_has_to_equal_that_of_its_column(tmp_path):
    columns = {"z": [9.0], "M_UV": [-18.0], "sigma": [0.25]}
    assert read_luminosity_function(QTable(columns | {"phi [Mpc^-3]": [1.0] / units.Mpc**3}))[2] == 1
    table = QTable(columns | {"phi [h3/Mpc3]": [1.0] / units.Mpc**3})
    table.write(tmp_path / "table.ecsv")
    for source in (table, str(tmp_path / "table.ecsv")):
        with pytest.raises(BadInput, match="`phi` two units"):
            read_luminosity_function(source)


class PowerPredictor:
    axes = {"power_redshifts": np.linspace(7.8, 10.5, 7), "power_k": np.geomspace(0.05, 1, 10)}
    derived_names, little_h = ["power"], H


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("# units = K2\nz,k [h/Mpc],delta2,sigma\n7.9,0.34,44e-6,206e-6\n", {}),
        (f"# units = K2\nz,k,delta2,variance\n7.9,0.34,44e-6,{206e-6**2}\n", {"k_unit": "h/Mpc"}),
        ("# units = h/Mpc\nz,k,delta2 [K2],e_delta2\n7.9,0.34,44e-6,206e-6\n", {}),
        ("z,k [h/Mpc],delta2 [(mK)^2],sigma\n7.9,0.34,44,206\n", {}),
    ],
)
def test_the_keyword_units_applies_to_the_columns_that_can_have_it(tmp_path, text, settings):
    likelihoods = Likelihoods(power_limits={"table": write_text(tmp_path, text), **settings})
    term = likelihoods.terms(PowerPredictor)["power_limits"]
    assert [*term.k, *term.power, *term.sigma] == pytest.approx([0.17, 44, 206])


def test_a_dimensionless_keyword_units_does_not_scale_the_redshift(tmp_path):
    table = Table(write_text(tmp_path, "# units = %\nz x_HI\n7 50\n"), {"z": (), "x_HI": ()}, "table")
    assert [*table.numbers("z"), *table.numbers("x_HI")] == pytest.approx([7, 0.5])


def test_mapping_a_column_also_maps_its_error_columns(tmp_path):
    path = write_text(tmp_path, "z,M_UV,Dens [vol],E_Dens,e_Dens,width\n9,-18,8,4,2,0.5\n")
    values = read_luminosity_function(path, mapped={"Dens": "phi", "vol": "h3/Mpc3"}, dropped=["width"])
    assert values == pytest.approx([9, -18, 1, 0.5, 0.25])
    with pytest.raises(BadInput, match=r"likelihoods.luminosity_function.drop = \[\"width\"\]"):
        read_luminosity_function(path, mapped={"Dens": "phi"})
    with pytest.raises(BadInput, match="`widht`"):
        read_luminosity_function(path, mapped={"Dens": "phi"}, dropped=["widht"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# units = K2\nz M_UV phi sigma\n" + ROW, "keyword `units = K2`.*cannot be converted"),
        ("# units = Mpc-3\n# units = Gpc-3\nz M_UV phi sigma\n" + ROW, "both `units = Mpc-3` and `units = Gpc-3`"),
        ("# phi_unit = Gpc-3\nz M_UV phi [Mpc-3] sigma\n" + ROW, "two units"),
        ("z M_UV phi [Mpc-3] sigma\n# [-] [mag] [Gpc-3] [Gpc-3]\n" + ROW, "two units"),
        ("# z M_UV phi sigma\n#  [mag] [h3/Mpc3] [h3/Mpc3]\n" + ROW, "not one for each of the 4 columns"),
        ("# z M_UV phi sigma\n# - mag h3/Mpc3/foo h3/Mpc3/foo\n" + ROW, "not a known unit"),
        ("# z M_UV phi sigma\n#  mag h3/Mpc3 h3/Mpc3\n" + ROW, "not one for each of the 4 columns"),
        ("# Column 3: phi [10^-6 Mpc^-3]\nz M_UV phi sigma\n" + ROW, "a comment suggests.*# phi_unit ="),
        ("# Phi is in units of (Mpc/h)^-3, as published.\nz M_UV phi sigma\n" + ROW, "a comment suggests"),
        ("# unit of phi: h3/Mpc3\nz M_UV phi sigma\n" + ROW, "a comment suggests"),
        ("z M_UV phi [Mpc-3 dex-1] sigma\n" + ROW, "cannot be converted"),
        ("z [dex] M_UV phi sigma\n" + ROW, "`z` is logarithmic"),
        ("z M_UV log_phi sigma\n9 -18 400 1\n", "a finite number"),
        ("about -1.01,-0.21\n0.5,0.25\n", "a row with a mistyped value"),
        ("z M_UV phi sigma e_z\n9 -18 8 2 0.1\n", "`e_z`, which is unknown"),
        ("z M_UV phi sigma e_phi\n9 -18 8 2 2\n", "both `sigma` and `e_phi`"),
    ],
)
def test_a_unit_or_a_column_that_cannot_be_used_is_rejected(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read_luminosity_function(write_text(tmp_path, text))


@pytest.mark.parametrize("length", [10_001, 200_000])
@pytest.mark.parametrize("delimiter", [",", " "])
@pytest.mark.parametrize("rows_before", [0, 50])
def test_a_cell_past_the_limit_is_rejected_with_that_limit(tmp_path, length, delimiter, rows_before):
    rows = "9 -18 8 2 short\n" * rows_before
    text = f"z M_UV phi sigma note\n{rows}9 -18 8 2 {'x' * length}\n{rows}".replace(" ", delimiter)
    with pytest.raises(BadInput, match=r"table.txt has a cell that is too long; allowed: up to 10,000"):
        read_luminosity_function(write_text(tmp_path, text))
