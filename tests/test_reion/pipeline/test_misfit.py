"""Data that the model cannot fit, from the command line to the files."""

import json

import h5py
import numpy as np
import pytest
import support
from typer.testing import CliRunner

import reion
from reion import cli

CONFIG = """
[simulator]
kind = "lightcone"
template = "simple"
options = { ZPRIME_STEP_FACTOR = 1.3 }
box_mpc = 40.0
cells = 8
boxes = 1
observable = "mean_brightness"

[prior]
F_STAR10 = [-3.0, 0.0]
"""
ROWS = "9,-20.5,1,1,1\n9,-19.1,19,14,9\n9,-18.3,74,41,29\n9,-17.8,170,85,65\n9,-17.3,520,250,200\n"
# Without its unit, every prediction is negligible beside the data.
UNREACHABLE_CHI_SQUARED = np.square([19 / 9, 74 / 29, 170 / 65, 520 / 200]).sum()


@pytest.fixture(autouse=True)
def write_tables(tmp_path):
    (tmp_path / "with-unit.csv").write_text(f"z,M_UV,phi [1e-5 Mpc-3 mag-1],sigma_plus,sigma_minus\n{ROWS}")
    (tmp_path / "without-unit.csv").write_text(f"z,M_UV,phi,sigma_plus,sigma_minus\n{ROWS}")


def run_command(command, directory, settings, expected_status):
    config = support.write_config(directory, CONFIG + settings)
    result = CliRunner().invoke(
        cli.app, [command, str(config), "--out", str(directory / "run")], catch_exceptions=False
    )
    assert result.exit_code == expected_status, result.output
    return result.output


def test_the_table_that_does_not_fit_is_named_on_the_screen_in_the_report_and_in_the_file(tmp_path):
    settings = '[likelihoods]\nluminosity_function.table = ["with-unit.csv", "without-unit.csv"]'
    output = run_command("run", tmp_path, settings, cli.FLAGGED)
    for text in (output, (tmp_path / "run" / "report.html").read_text()):
        assert "fits `luminosity_function_2` (luminosity functions, table 2: without-unit.csv" in text
        assert "`luminosity_function_1`" not in text and "stopped moving" not in text
    with h5py.File(tmp_path / "run" / "posterior.h5") as file:
        assert file["flagged"][0] and file.attrs["fit_p_value_luminosity_function_1"] > 0.05
        assert file.attrs["fit_p_value"] == file.attrs["fit_p_value_luminosity_function_2"] < 0.001
        result = json.loads(file.attrs["rounds"])["fit"][1]
    assert result["chi_squared"] == pytest.approx(UNREACHABLE_CHI_SQUARED, abs=0.1) and result["excluded_rows"] == 1


def test_a_result_without_a_test_of_the_fit_is_reported_and_then_computed_again(tmp_path):
    settings, path = '[likelihoods]\nluminosity_function.table = "with-unit.csv"', tmp_path / "run" / "posterior.h5"
    run_command("rounds", tmp_path, settings, 0)
    with h5py.File(path, "r+") as file:
        metrics = json.loads(file.attrs["rounds"])
        del metrics["fit"], metrics["analysis_version"], file.attrs["fit_p_value"]
        file.attrs["rounds"] = json.dumps(metrics)
    run_command("report", tmp_path, settings, 0)
    assert "An earlier release" in (tmp_path / "run" / "report.html").read_text()
    run_command("rounds", tmp_path, settings, 0)
    with h5py.File(path) as file:
        assert file.attrs["fit_p_value"] > 0.05 and not file["flagged"][0]
    assert list(tmp_path.glob("run/earlier/*/posterior.h5"))


def test_prior_likelihoods_that_do_not_fit_flag_the_run_and_every_posterior(tmp_path):
    settings = """
    [prior_likelihoods]
    luminosity_function.table = "without-unit.csv"
    [sets]
    estimator = 20
    calibration = 0
    test = 0
    [design.share]
    estimator = 2
    [estimator.training]
    epochs = 2
    """
    for command in ("simulate", "run"):
        assert "fits `luminosity_function`" in run_command(command, tmp_path, settings, cli.FLAGGED)
    assert "The model does not fit" in (tmp_path / "run" / "report.html").read_text()
    np.save(tmp_path / "x.npy", support.datasets(tmp_path / "run" / "simulations" / "estimator.h5")["x"][0])
    assert reion.infer(tmp_path / "run", tmp_path / "x.npy", tmp_path / "x.h5", chains=0).flagged[0]
    with h5py.File(tmp_path / "x.h5") as file:
        assert file.attrs["fit_p_value"] < 0.001
