"""21cmFAST's TOML files and `InputParameters` as the template, in both engines."""

import re
import warnings

import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from reion.config import stored_config
from reion.simulators.lightcone.engines.ignored_inputs import find_ignored_inputs
from reion.simulators.lightcone.engines.py21cmfast_options import with_defaults
from reion.simulators.lightcone.engines.py21cmfast_template import Physics, inputs_for, quietly

ENGINES = ["torch", "21cmfast"]
SMALL = {"HII_DIM": 8, "BOX_LEN": 64.0, "ZPRIME_STEP_FACTOR": 1.2}
SIMPLE = """
[MatterOptions]
SOURCE_MODEL = "E-INTEGRAL"
[AstroOptions]
USE_EXP_FILTER = false
CELL_RECOMB = false
USE_UPPER_STELLAR_TURNOVER = false
HII_FILTER = "sharp-k"
"""


@pytest.fixture
def py21cmfast(tmp_path, monkeypatch):
    support.need_module("py21cmfast")
    monkeypatch.setenv("HOME", str(tmp_path))
    import py21cmfast

    with quietly():
        yield py21cmfast


def create_config(template, engine="torch", **settings):
    simulator = {"kind": "lightcone", "engine": engine, "template": template, "boxes": 1} | settings
    return reion.load_config({"simulator": simulator, "prior": {"M_TURN": [8, 9]}})


def write_file(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "template.toml"
    path.write_text(text, encoding)
    return path


def get_inputs(inputs):
    """Return the value of every input that 21cmFAST's C code is given, directly or in its tables."""
    structs = inputs.asdict(only_structs=True, include_cosmo_tables="never")
    values = {name: value for struct in structs.values() for name, value in struct.items()}
    return values | {"SIGMA_8": inputs.cosmo_params.SIGMA_8}


@pytest.mark.parametrize("mode", ["full", "minimal", "object"])
def test_each_of_21cmfasts_templates_reaches_it_unchanged(py21cmfast, tmp_path, mode):
    names = [entry["name"] for entry in py21cmfast.list_templates() if not entry["name"].startswith("size")]
    for name in names:
        changes = {"SIGMA_8": 0.7, "OMm": 0.28, "HII_DIM": 40, "DIM": 80, "BOX_LEN": 160.0, "R_BUBBLE_MAX": 22.0}
        template = inputs = py21cmfast.InputParameters.from_template(name, random_seed=1, **changes)
        if mode != "object":
            py21cmfast.write_template(inputs, template := tmp_path / "template.toml", mode)
        simulator = create_config(template, "21cmfast").simulator
        expected = get_inputs(inputs)
        parameters = {"M_TURN": expected["M_TURN_STELLAR_FEEDBACK"]}
        physics = Physics(simulator.template, simulator.options, rsd=False)
        found = get_inputs(inputs_for(simulator.geometry, physics, parameters, 1))
        ignored = find_ignored_inputs(with_defaults(expected))
        assert {key: (value, found[key]) for key, value in expected.items() if found[key] != value}.keys() <= set(
            ignored
        )
        assert found["SIGMA_8"] == 0.7 and found["DIM"] == 80


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["const-zeta", "simple", "Park19"])
def test_a_complete_file_of_a_named_template_is_that_template(py21cmfast, tmp_path, name, engine):
    inputs = py21cmfast.InputParameters.from_template(name, random_seed=1, SIGMA_8=0.95)
    py21cmfast.write_template(inputs, tmp_path / "template.toml")
    simulator = create_config(tmp_path / "template.toml", engine, cells=16, box_mpc=64.0).simulator
    assert (simulator.template, simulator.options, simulator.cells, simulator.box_mpc) == (name, {}, 16, 64)
    assert simulator.cosmology.sigma_8 == 0.95 and simulator.cosmology.omega_m == inputs.cosmo_params.OMm


@pytest.mark.parametrize("engine", ENGINES)
def test_an_edited_file_changes_the_identity_and_a_stored_config_needs_no_file(tmp_path, engine):
    identities = []
    for sigma_8, escape_slope in (0.7, 0.1), (0.95, 0.1), (0.95, 0.2):
        text = f"{SIMPLE}[CosmoParams]\nSIGMA_8 = {sigma_8}\n[AstroParams]\nALPHA_ESC = {escape_slope}"
        config = create_config(path := write_file(tmp_path, text, "utf-8-sig"), engine)
        assert (config.simulator.cosmology.sigma_8, config.simulator.options["ALPHA_ESC"]) == (sigma_8, escape_slope)
        identities.append(config.open_simulator(tmp_path).identity("test"))
    assert identities[0] != identities[1] != identities[2]
    path.unlink()
    assert stored_config(config.shareable()) == config


def test_the_options_and_the_prior_override_a_file(tmp_path):
    path = write_file(tmp_path, f"{SIMPLE}[AstroParams]\nM_TURN = 9.5\nF_STAR10 = -1.1\nALPHA_STAR = 0.3")
    options = create_config(path, options={"F_STAR10": -2.0}).simulator.options
    assert {name: value for name, value in options.items() if value} == {"ALPHA_STAR_ACG": 0.3, "F_STAR10": -2.0}


def test_the_nodes_of_a_file_set_the_step(tmp_path):
    nodes = (6.5 * 1.05 ** np.arange(30) - 1).tolist()
    config = create_config(write_file(tmp_path, f"node_redshifts = {nodes}{SIMPLE}"))
    assert config.simulator.options["ZPRIME_STEP_FACTOR"] == 1.05


def test_a_path_is_relative_to_the_config_file(tmp_path):
    write_file(tmp_path, f"{SIMPLE}[CosmoParams]\nhlittle = 0.7")
    (tmp_path / "run.toml").write_text('extends = "park2019"\n[simulator]\ntemplate = "template.toml"')
    assert reion.load_config(tmp_path / "run.toml").simulator.cosmology.h == 0.7


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (
            f"{SIMPLE}[CosmoParams]\nSIGMA_8 = 0.7",
            {"cosmology": {"sigma_8": 0.82}},
            "SIGMA_8 = 0.7, but simulator.cosmology.sigma_8 = 0.82",
        ),
        (f"{SIMPLE}[SimulationOptions]\nHII_DIM = 32", {"cells": 16}, "HII_DIM = 32, but simulator.cells = 16"),
        (f"{SIMPLE}[SimulationOptions]\nBOX_LEN = 96", {"box_mpc": 64}, "BOX_LEN = 96, but simulator.box_mpc = 64"),
        (f"{SIMPLE}[SimulationOptions]\nNON_CUBIC_FACTOR = 2", {}, "NON_CUBIC_FACTOR = 2 must be 1"),
        (f"{SIMPLE}[SimulationOptions]\nHII_DIM = 0", {}, "HII_DIM = 0 must be positive"),
        (f"{SIMPLE}[CosmoParams]\nA_s = 2e-9", {}, "give the equivalent SIGMA_8"),
        (f"{SIMPLE}[CosmoParams]\nOMm = nan", {}, "OMm = nan must be a finite number"),
        (f"{SIMPLE}[CosmoParams]\nwl = -0.9", {}, "wl = -0.9 is physics that the torch engine lacks"),
        (f"{SIMPLE}[AstroParams]\nSIGMA_STAR = 1.0", {}, "SIGMA_STAR = 1.0 has no effect: this model has no scatter"),
        (f"{SIMPLE}[AstroParams]\nF_STAR = 1.0", {}, "F_STAR is not an input of 21cmFAST"),
        (f"{SIMPLE}USE_TS_FLUCT = 'yes'", {}, "USE_TS_FLUCT = 'yes' must be a bool"),
        (f"node_redshifts = [6, 7, 8]{SIMPLE}", {}, "ratio of 1.125 to 1.143 in 1 + z, but ZPRIME_STEP_FACTOR = 1.02"),
        ("[AstroParams]\nF_ESC10 = -1.2", {}, "'CHMF-SAMPLER' is physics that the torch engine lacks"),
        ("[simulator]\ncells = 8", {}, "simulator is not a table of 21cmFAST's inputs"),
        ("", {}, "it states no input"),
        ("[AstroParams", {}, "is not TOML"),
    ],
)
def test_a_conflict_or_a_bad_file_is_rejected_with_its_name(tmp_path, text, settings, message):
    with pytest.raises(BadInput, match=f'template.toml": .*{re.escape(message)}'):
        create_config(write_file(tmp_path, text), **settings)


def test_a_missing_file_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="there is no such file"):
        create_config(tmp_path / "missing.toml")


def test_forward_takes_input_parameters_as_the_template(py21cmfast):
    inputs = py21cmfast.InputParameters.from_template("simple", random_seed=1, SIGMA_8=0.7, F_ESC10_ACG=-1.2, **SMALL)
    cosmology = {"omega_m": inputs.cosmo_params.OMm, "omega_b": inputs.cosmo_params.OMb, "h": 0.6766, "n_s": 0.9665}
    simulator = {"kind": "lightcone", "template": "simple", "cells": 8, "box_mpc": 64.0}
    simulator |= {"cosmology": cosmology | {"sigma_8": 0.7}, "options": {"ZPRIME_STEP_FACTOR": 1.2}}
    expected = reion.forward({"simulator": simulator, "prior": {"F_ESC10": [-2, 0]}}, [-1.2, -0.5])["x"]
    np.testing.assert_allclose(reion.forward(inputs, {"F_ESC10": [-1.2, -0.5]})["x"], expected, atol=1e-4)
    np.testing.assert_allclose(reion.forward(inputs)["x"], expected[:1], atol=1e-4)
    with pytest.raises(BadInput, match="theta must name its parameters"):
        reion.forward(inputs, [[-1.2]])


@pytest.mark.long
def test_forward_gives_21cmfast_the_input_parameters_that_the_torch_engine_lacks(py21cmfast):
    neutral_fractions = []
    for sigma_8 in 0.7, 0.95:
        with warnings.catch_warnings(action="ignore"):
            inputs = py21cmfast.InputParameters.from_template(
                "simple", random_seed=1, HMF="PS", SIGMA_8=sigma_8, **SMALL
            )
        neutral_fractions.append(reion.forward(inputs)["x_hi"].mean())
    assert neutral_fractions[1] < neutral_fractions[0] - 0.05
