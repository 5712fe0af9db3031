"""Options and parameters that the chosen model ignores are rejected with the reason."""

import re

import pytest

import reion
from hpc.errors import BadInput
from reion.config import stored_config
from reion.simulators.lightcone.engines.py21cmfast_options import DEFAULTS, GROUPS
from reion.simulators.lightcone.evolving.inputs import all_options


def create_config(template, options, engine="torch", prior=(), edition=3):
    simulator = {"kind": "lightcone", "engine": engine, "template": template, "options": options}
    return reion.load_config({"simulator": simulator, "prior": {"M_TURN": [8, 9], **dict(prior)}}, edition=edition)


def test_galaxies_rejects_a_scatter():
    with pytest.raises(BadInput, match=r"options\.SIGMA_STAR = 1\.0 has no effect.*this model has no scatter"):
        reion.load_config("galaxies", ["simulator.options.SIGMA_STAR=1.0"])


@pytest.mark.parametrize("engine", ["torch", "21cmfast"])
@pytest.mark.parametrize(
    ("template", "options", "prior", "reason"),
    [
        ("Park19", {"SIGMA_STAR": 0.25}, {}, "no scatter"),
        ("Park19", {"L_X_MINI": 39.0}, {}, "no minihaloes"),
        ("Park19", {"HII_EFF_FACTOR": 20.0}, {}, "efficiencies that depend on halo mass"),
        ("simple", {"L_X": 39.0}, {}, "no spin temperature; remove it, or set simulator.options.USE_TS_FLUCT = true"),
        ("simple", {"USE_LYA_HEATING": True}, {}, "no spin temperature"),
        ("simple", {}, {"NU_X_THRESH": 300.0}, "no spin temperature"),
        ("simple", {}, {"NU_X_THRESH": [200, 300]}, "no spin temperature"),
        ("const-zeta", {"F_ESC10": -1.0}, {}, "one constant efficiency"),
    ],
)
def test_an_ignored_input_is_rejected_with_the_reason(engine, template, options, prior, reason):
    with pytest.raises(BadInput, match=re.escape(f"this model has {reason}")):
        create_config(template, options, engine, prior)


@pytest.mark.parametrize(
    ("template", "options"),
    [("latest", {"T_RE": 1e4}), ("latest", {"MAX_DVDR": 0.3}), ("latest-discrete", {"PARKINSON_G0": 0.6})],
)
def test_21cmfasts_further_inputs_are_rejected_where_it_ignores_them(template, options):
    with pytest.raises(BadInput, match="has no effect"):
        create_config(template, options, "21cmfast")


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("latest-discrete", {"SIGMA_STAR": 1.0}),
        ("fixed-halos", {"HALO_SCALING_RELATIONS_MEDIAN": True, "SIGMA_STAR": 1.0}),
        ("defaults", {"SOURCE_MODEL": "L-INTEGRAL", "USE_UPPER_STELLAR_TURNOVER": False, "CELL_RECOMB": True}),
        ("simple", {"t_STAR": 0.3, "Z_HEAT_MAX": 20.0, "USE_CMB_HEATING": False}),
    ],
)
def test_an_input_that_is_used_or_only_switches_physics_off_is_accepted(template, options):
    assert create_config(template, options, "21cmfast").simulator.options == options


def test_every_option_that_the_torch_engine_ignores_is_rejected():
    park19 = all_options("Park19", {})
    ignored = [name for matters, _, group in GROUPS if not matters(park19) for name in group]
    numeric = [name for name in ignored if isinstance(DEFAULTS[name], float)]
    assert len(numeric) > 20
    for name in numeric:
        with pytest.raises(BadInput, match=f"{name} = .* has no effect"):
            create_config("Park19", {name: 1.1 * DEFAULTS[name]})


def test_a_stored_config_with_an_ignored_option_still_opens():
    tables = create_config("Park19", {"SIGMA_STAR": 1.0}, edition=2).model_dump(mode="json")
    assert stored_config(tables).simulator.options == {"SIGMA_STAR": 1.0}
