"""Errors on one side, limits and logarithms in tables of measurements."""

import numpy as np
import pytest
from scipy import stats

from hpc.errors import BadInput
from reion.io.measurement_errors import build_value_columns, read_measured_values
from reion.io.measurements import Table

HEADER = "x_HI,sigma_plus,sigma_minus,kind\n"


def read_text(tmp_path, text, name="x_HI", unit="", bounds=(0, 1), **options):
    """Return the rows of a table as tuples (value, plus, minus, kind)."""
    (tmp_path / "table.csv").write_text(text)
    table = Table(str(tmp_path / "table.csv"), build_value_columns(name), "table", 0.5)
    *numbers, kinds = read_measured_values(table, name, unit, bounds, **options)
    return [(*(pytest.approx(number) for number in row), kind) for *row, kind in zip(*numbers, kinds)]


@pytest.mark.parametrize("unused", ["", "0", "None", "nan", "--", "...", "1e-12", "1", "-99", "inf"])
def test_the_error_on_the_allowed_side_of_a_limit_is_ignored(tmp_path, unused):
    rows = read_text(tmp_path, f"{HEADER}0.06,0.05,{unused},upper\n0.7,{unused},0.1,lower\n")
    assert rows == [(0.06, 0.05, 0.05, "upper"), (0.7, 0.1, 0.1, "lower")]


@pytest.mark.parametrize("blank", ["", "0", "None"])
def test_a_measurement_with_one_error_constrains_that_side_only(tmp_path, blank):
    rows = read_text(tmp_path, f"{HEADER}0,0.12,{blank},\n1,{blank},0.2,\n0.5,0.1,{blank},\n0.53,0.18,0.47,\n")
    assert rows == [
        (0, 0.12, 0.12, "upper"),
        (1, 0.2, 0.2, "lower"),
        (0.5, 0.1, 0.1, "upper"),
        (0.53, 0.18, 0.47, "measurement"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "x_HI,sigma_plus,kind\n0.06,0.05,upper\n",
        "x_HI,sigma,kind\n0.06,0.05,Upper limit\n",
        "x_HI,x_HI_err,upper_lim,lower_lim\n0.06,0.05,True,False\n",
        "x_HI,err_up,err_down,uplims\n0.06,0.05,,1\n",
        "x_HI,sigma\n< 0.06,0.05\n",
        "x_HI,e_x_HI,E_x_HI,l_x_HI\n0.06,...,0.05,<=\n",
    ],
)
def test_one_upper_limit_is_the_same_in_each_notation(tmp_path, text):
    assert read_text(tmp_path, text) == [(0.06, 0.05, 0.05, "upper")]


@pytest.mark.parametrize("delimiter", "\t;|")
def test_blank_cells_keep_their_column_with_any_delimiter(tmp_path, delimiter):
    text = f"# {HEADER}0.5,0.1,,\n".replace(",", delimiter)
    assert read_text(tmp_path, text) == [(0.5, 0.1, 0.1, "upper")]
    text = f"note,{HEADER},0.06,0.05,,upper\n,0.7,,0.1,lower\nA et al. 2024,0.53,0.18,0.47,\n".replace(",", delimiter)
    assert read_text(tmp_path, text) == [
        (0.06, 0.05, 0.05, "upper"),
        (0.7, 0.1, 0.1, "lower"),
        (0.53, 0.18, 0.47, "measurement"),
    ]


def test_lower_errors_may_have_their_sign(tmp_path):
    assert read_text(tmp_path, f"{HEADER}0.53,+0.18,−0.47,\n") == [(0.53, 0.18, 0.47, "measurement")]


def test_a_limit_without_an_error_holds_its_confidence_level(tmp_path):
    text = "x_HI,kind,limit_confidence\n0.2,upper,\n0.7,lower,0.95\n"
    upper, lower = read_text(tmp_path, text, limit_confidence=0.68)
    assert (upper[0], upper[3], lower[0], lower[3]) == (0, "upper", 1, "lower")
    assert stats.halfnorm.cdf(0.2, scale=upper[1].expected) == pytest.approx(0.68)
    assert stats.halfnorm.cdf(1 - 0.7, scale=lower[2].expected) == pytest.approx(0.95)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}0.5,0.1,0.1,\n0.5,,,\n", "row 2, but must be a positive number"),
        (f"{HEADER}0.5,,0.1,upper\n", "row 1 is a limit with no error .*limit_confidence"),
        (f"{HEADER}0.5,-0.1,0.1,\n", "`sigma_plus` is -0.1 in row 1"),
        (f"{HEADER}0.5,0.1,0.1,\n0.5,0.1,-0.1,\n", "`sigma_minus` is -0.1 in row 2"),
        (f"{HEADER},0.1,0.1,\n", "a finite number"),
        ("x_HI,sigma_plus\n0.5,0.1\n", "both `sigma_plus` and `sigma_minus`"),
        ("x_HI,sigma,sigma_plus\n0.5,0.1,0.1\n", "either a column `sigma`"),
        ("x_HI,sigma,kind,lower_limit\n0.5,0.1,upper,1\n", "not both"),
        ("x_HI,sigma,upper_limit\n0.5,0.1,0.7\n", "a flag"),
        ("x_HI,kind,limit_confidence\n0.5,upper,95\n", "below 1"),
        ("x_HI,kind,limit_confidence\n0,upper,0.95\n", "given an error"),
    ],
)
def test_invalid_errors_are_rejected_with_their_row(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read_text(tmp_path, text)


def test_random_tables_give_positive_errors_and_keep_each_usable_one(tmp_path):
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.01, 0.3, (200, 2))
    kinds = rng.choice(["measurement", "upper", "lower"], 200)
    is_used = np.stack([kinds != "lower", kinds != "upper"], 1)
    cells = np.where(is_used, errors.astype(str), rng.choice(["", "0", "None", "9"], (200, 2)))
    rows = read_text(tmp_path, HEADER + "".join(f"0.5,{a},{b},{kind}\n" for (a, b), kind in zip(cells, kinds)))
    expected = np.where(is_used, errors, errors[:, ::-1])
    assert rows == [(0.5, *pair, kind) for pair, kind in zip(expected, kinds)]
