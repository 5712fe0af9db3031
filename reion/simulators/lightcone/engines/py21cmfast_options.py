"""21cmFAST's inputs as plain data: their names through the versions, their defaults, and when each one matters.

With these, a file's options are compared with a model's where 21cmFAST is not installed. Names are those of 4.3.
"""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Options = Mapping[str, Any]

RENAMED = {
    "F_STAR10": "F_STAR10_ACG",
    "ALPHA_STAR": "ALPHA_STAR_ACG",
    "F_ESC10": "F_ESC10_ACG",
    "L_X": "LX_OVER_SFR_ACG",
    "F_STAR7_MINI": "F_STAR7_MCG",
    "ALPHA_STAR_MINI": "ALPHA_STAR_MCG",
    "F_ESC7_MINI": "F_ESC7_MCG",
    "L_X_MINI": "LX_OVER_SFR_MCG",
    "M_TURN": "M_TURN_STELLAR_FEEDBACK",
    "USE_MINI_HALOS": "USE_MCGS",
    "FIXED_VAVG": "V_CB_AVG_DEBUG",
    "INTEGRATION_METHOD_ATOMIC": "INTEGRATION_METHOD_ACGS",
    "INTEGRATION_METHOD_MINI": "INTEGRATION_METHOD_MCGS",
    "MIN_XE_FOR_FCOLL_IN_TAUX": "MIN_XE_FOR_NION_IN_TAUX",
}
PUBLISHED = {new: old for old, new in RENAMED.items()}
# Switches that became choices: the choice when off, and when on. None leaves the choice to another switch.
SWITCHES: dict[str, tuple[str, Any, Any]] = {
    "INHOMO_RECO": ("RECOMB_MODEL", "none", "inhomogeneous"),
    "USE_RELATIVE_VELOCITIES": ("V_CB_MODEL", "NONE", "FLUCTS"),
    "USE_MASS_DEPENDENT_ZETA": ("SOURCE_MODEL", "CONST-ION-EFF", "E-INTEGRAL"),
    "USE_HALO_FIELD": ("SOURCE_MODEL", None, "DEXM-ESF"),
    "PHOTON_CONS": ("PHOTON_CONS_TYPE", "no-photoncons", "z-photoncons"),
    "USE_2LPT": ("PERTURB_ALGORITHM", "ZELDOVICH", "2LPT"),
    "SECOND_ORDER_LPT_CORRECTIONS": ("PERTURB_ALGORITHM", "ZELDOVICH", "2LPT"),
    "EVOLVE_DENSITY_LINEARLY": ("PERTURB_ALGORITHM", None, "LINEAR"),
    "P_CUTOFF": ("POWER_SPECTRUM", None, "warm dark matter"),
}
FILTERS = ("spherical-tophat", "sharp-k", "gaussian")
# Version 3 numbers its choices.
NUMBERED = {
    "HMF": ("PS", "ST", "WATSON", "WATSON-Z"),
    "POWER_SPECTRUM": ("EH", "BBKS", "EFSTATHIOU", "PEEBLES", "WHITE", "CLASS"),
    **dict.fromkeys(("FILTER", "HII_FILTER", "HEAT_FILTER", "HALO_FILTER"), FILTERS),
}


def has_galaxies(options: Options) -> bool:
    return options["SOURCE_MODEL"] != "CONST-ION-EFF"


def has_haloes(options: Options) -> bool:
    return options["SOURCE_MODEL"] in ("DEXM-ESF", "CHMF-SAMPLER")


def has_scatter(options: Options) -> bool:
    """Return whether the scatter of the scaling relations matters. Around a median it raises their mean."""
    is_raised = options["SOURCE_MODEL"] == "L-INTEGRAL" and options["HALO_SCALING_RELATIONS_MEDIAN"]
    return has_haloes(options) or is_raised


def has_eulerian_sources(options: Options) -> bool:
    """Return whether the sources are a function of the evolved density in each cell."""
    return options["SOURCE_MODEL"] in ("CONST-ION-EFF", "E-INTEGRAL")


def has_memory(options: Options) -> bool:
    """Say whether a snapshot depends on earlier ones, through heating or recombinations."""
    return options["USE_TS_FLUCT"] or options["RECOMB_MODEL"] != "none"


def is_cut_by_temperature(options: Options) -> bool:
    return not options["M_MIN_in_Mass"] and not options["USE_MCGS"]


# When some options change the brightness, what the model has otherwise, and their defaults. A default may follow from
# other options.
# fmt: off
GROUPS: list[tuple[Callable[[Options], bool], str, dict[str, Any]]] = [
    (lambda options: True, "", {
        "SOURCE_MODEL": "CHMF-SAMPLER", "USE_TS_FLUCT": False, "RECOMB_MODEL": "none", "USE_MCGS": False,
        "PHOTON_CONS_TYPE": "no-photoncons", "HMF": "ST", "FILTER": "spherical-tophat",
        "POWER_SPECTRUM": lambda options: "CLASS" if options["V_CB_MODEL"] == "FLUCTS" else "EH",
        "USE_REIONIZATION_PHOTOHEATING_FEEDBACK": lambda options: options["USE_MCGS"],
        "PERTURB_ALGORITHM": "2LPT", "PERTURB_ON_HIGH_RES": False, "SMOOTH_EVOLVED_DENSITY_FIELD": False,
        "INITIAL_REDSHIFT": 300.0, "HIRES_TO_LOWRES_FACTOR": 3.0, "ZPRIME_STEP_FACTOR": 1.02,
        "HII_FILTER": "spherical-tophat", "USE_EXP_FILTER": True, "IONISE_ENTIRE_SPHERE": False,
        "R_BUBBLE_MAX": 15.0, "R_BUBBLE_MIN": 0.620350491, "DELTA_R_HII_FACTOR": 1.1,
        "OMn": 0.0, "OMk": 0.0, "OMr": 8.6e-5, "OMtot": 1.0, "wl": -1.0,
    }),
    (lambda options: options["SMOOTH_EVOLVED_DENSITY_FIELD"], "an unsmoothed density", {"DENSITY_SMOOTH_RADIUS": 0.2}),
    (lambda options: options["PHOTON_CONS_TYPE"] != "no-photoncons", "no photon conservation", {
        "PHOTONCONS_CALIBRATION_END": 3.5,
    }),
    (lambda options: not has_galaxies(options), "efficiencies that depend on halo mass", {"HII_EFF_FACTOR": 30.0}),
    (lambda options: not options["USE_MCGS"], "minihaloes", {"M_MIN_in_Mass": True}),
    (lambda options: has_galaxies(options) or options["M_MIN_in_Mass"], "a minimum virial temperature", {
        "M_TURN_STELLAR_FEEDBACK": 8.7,
    }),
    (is_cut_by_temperature, "no minimum virial temperature", {"ION_Tvir_MIN": 4.69897}),
    (lambda options: is_cut_by_temperature(options) and options["USE_TS_FLUCT"], "no X-ray sources cut by T_vir", {
        "X_RAY_Tvir_MIN": lambda options: options["ION_Tvir_MIN"],
    }),
    (has_galaxies, "one constant efficiency ζ", {
        "ALPHA_STAR_ACG": 0.5, "F_ESC10_ACG": -1.0, "ALPHA_ESC": -0.5, "INTEGRATION_METHOD_ACGS": "GAUSS-LEGENDRE",
    }),
    (lambda options: has_galaxies(options) or options["USE_TS_FLUCT"], "one constant efficiency ζ", {
        "F_STAR10_ACG": -1.3, "POP2_ION": 5000.0,
    }),
    (has_memory, "no spin temperature or recombinations", {"t_STAR": 0.5, "Z_HEAT_MAX": 35.0, "Y_He": 0.24}),
    (lambda options: options["RECOMB_MODEL"] != "none", "no recombinations", {"CELL_RECOMB": True, "ALPHA_UVB": 5.0}),
    (lambda options: options["USE_TS_FLUCT"], "no spin temperature", {
        "LX_OVER_SFR_ACG": 40.5, "NU_X_THRESH": 500.0, "X_RAY_SPEC_INDEX": 1.0, "NU_X_BAND_MAX": 2000.0,
        "NU_X_MAX": 10000.0, "USE_X_RAY_HEATING": True, "USE_CMB_HEATING": True, "USE_LYA_HEATING": True,
        "LYA_MULTIPLE_SCATTERING": False, "USE_ADIABATIC_FLUCTUATIONS": True, "USE_METALLICITY": True,
        "HEAT_FILTER": "spherical-tophat", "CLUMPING_FACTOR": 2.0, "R_MAX_TS": 500.0, "N_STEP_TS": 40,
    }),
    (lambda options: options["USE_MCGS"], "no minihaloes", {
        "F_STAR7_MCG": lambda options: options["F_STAR10_ACG"] - 3 * options["ALPHA_STAR_ACG"],
        "ALPHA_STAR_MCG": lambda options: options["ALPHA_STAR_ACG"],
        "LX_OVER_SFR_MCG": lambda options: options["LX_OVER_SFR_ACG"],
        "F_ESC7_MCG": -2.0, "POP3_ION": 44021.0, "F_H2_SHIELD": 0.0, "A_LW": 2.0, "BETA_LW": 0.6,
        "V_CB_MODEL": "NONE", "A_VCB": 1.0, "BETA_VCB": 1.8, "INTEGRATION_METHOD_MCGS": "GAUSS-LEGENDRE",
    }),
    (lambda options: options["USE_MCGS"] and options["V_CB_MODEL"] == "AVG-DEBUG", "no fixed streaming velocity", {
        "V_CB_AVG_DEBUG": 27.0,
    }),
    (has_haloes, "no discrete haloes", {
        "HALO_FILTER": "spherical-tophat", "DELTA_R_FACTOR": 1.1, "DEXM_OPTIMIZE": False, "DEXM_R_OVERLAP": 2.0,
        "DEXM_OPTIMIZE_MINMASS": 1e11, "SAMPLE_METHOD": "MASS-LIMITED", "SAMPLER_MIN_MASS": 1e8,
        "HALOMASS_CORRECTION": 0.89, "PARKINSON_G0": 1.0, "PARKINSON_y1": 0.0, "PARKINSON_y2": 0.0,
        "USE_UPPER_STELLAR_TURNOVER": True, "UPPER_STELLAR_TURNOVER_MASS": 11.447,
        "UPPER_STELLAR_TURNOVER_INDEX": -0.6, "SIGMA_SFR_INDEX": -0.12,
        "CORR_STAR": 0.5, "CORR_SFR": 0.2, "CORR_LX": 0.2,
    }),
    (has_scatter, "no scatter in the properties of its galaxies", {
        "HALO_SCALING_RELATIONS_MEDIAN": False, "SIGMA_STAR": 0.25, "SIGMA_SFR_LIM": 0.19, "SIGMA_LX": 0.5,
    }),
]
DEFAULTS = {name: default for *_, group in GROUPS for name, default in group.items()}
# Changes that may give a parameter an effect, the likeliest first.
SWITCHED_ON = [
    ("M_MIN_in_Mass", False), ("M_MIN_in_Mass", True), ("SOURCE_MODEL", "E-INTEGRAL"),
    ("SOURCE_MODEL", "CONST-ION-EFF"), ("USE_TS_FLUCT", True), ("RECOMB_MODEL", "inhomogeneous"), ("USE_MCGS", True),
    ("SOURCE_MODEL", "CHMF-SAMPLER"),
]

_SMOOTH = {"USE_UPPER_STELLAR_TURNOVER": False, "USE_METALLICITY": False}
_SIMPLE = _SMOOTH | {
    "SOURCE_MODEL": "E-INTEGRAL", "HII_FILTER": "sharp-k", "USE_EXP_FILTER": False, "CELL_RECOMB": False,
}
_HEATED = {"USE_TS_FLUCT": True, "RECOMB_MODEL": "inhomogeneous", "R_BUBBLE_MAX": 50.0}
_MINIHALOES = _HEATED | {"USE_MCGS": True, "V_CB_MODEL": "FLUCTS", "M_TURN_STELLAR_FEEDBACK": 5.0}
_PARK19 = _SIMPLE | _HEATED | {"USE_CMB_HEATING": False, "USE_LYA_HEATING": False}
# How each template differs from the defaults, under all its names.
TEMPLATES: dict[tuple[str, ...], Options] = {
    ("defaults", "default", "size-medium", "medium"): {},
    ("simple",): _SIMPLE,
    ("const-zeta",): _SIMPLE | {"SOURCE_MODEL": "CONST-ION-EFF"},
    ("latest",): _SIMPLE | _HEATED,
    ("latest-discrete", "latest-dhalos"): _HEATED,
    ("fixed-halos",): _SMOOTH | _HEATED | {"SOURCE_MODEL": "L-INTEGRAL"},
    ("minihalos", "mini"): _SIMPLE | _MINIHALOES,
    ("minihalos-discrete", "mini-dhalos"): _MINIHALOES,
    ("park19",): _PARK19,
    ("qin20",): _PARK19 | _MINIHALOES | {
        "V_CB_MODEL": "NONE", "F_STAR10_ACG": -1.25, "F_STAR7_MCG": -1.75, "F_ESC10_ACG": -1.22,
        "F_ESC7_MCG": -2.22, "ALPHA_ESC": 0.0,
    },
    ("munoz21", "eos21"): _PARK19 | _MINIHALOES | {
        "F_STAR10_ACG": -1.25, "F_STAR7_MCG": -2.5, "F_ESC10_ACG": -1.35, "F_ESC7_MCG": -1.35,
        "ALPHA_STAR_MCG": 0.0, "ALPHA_ESC": -0.3, "INTEGRATION_METHOD_MCGS": "GAMMA-APPROX",
    },
    ("size-tiny", "tiny"): {
        "HIRES_TO_LOWRES_FACTOR": 2.0, "ZPRIME_STEP_FACTOR": 1.2, "Z_HEAT_MAX": 20.0, "R_BUBBLE_MAX": 16.0,
    },
    ("size-small", "small"): {"ZPRIME_STEP_FACTOR": 1.1, "R_BUBBLE_MAX": 32.0},
    ("size-gpc", "gpc", "large"): {"HIRES_TO_LOWRES_FACTOR": 4.0},
}
# fmt: on


def modern(name: str, value: Any) -> tuple[str, Any]:
    """Translate an input of any version to that of 4.3. The value is None if the input says nothing by itself.

    >>> modern("F_STAR10", -1.0), modern("INHOMO_RECO", True), modern("HMF", 1)
    (('F_STAR10_ACG', -1.0), ('RECOMB_MODEL', 'inhomogeneous'), ('HMF', 'ST'))
    """
    if name in SWITCHES:
        choice, off, on = SWITCHES[name]
        return choice, on if value else off
    if name in NUMBERED and isinstance(value, int):
        return name, dict(enumerate(NUMBERED[name])).get(value, value)
    return RENAMED.get(name, name), value


def get_named_template(name: str) -> Options | None:
    """Return how one of 21cmFAST's own templates differs from the defaults; None if `name` is not one."""
    return next((options for names, options in TEMPLATES.items() if name.casefold() in names), None)


def template_options(template: str) -> Options | None:
    """Return how a template differs from the defaults; None if it is neither a name nor a file.

    Only configs of editions 1 and 2 keep the path of a file.
    """
    if get_named_template(template) is None and Path(template).is_file():
        tables = tomllib.loads(Path(template).read_text(encoding="utf-8")).values()
        return dict(modern(*item) for table in tables if isinstance(table, dict) for item in table.items())
    return get_named_template(template)


def with_defaults(options: Options) -> dict[str, Any]:
    """Complete some options with 21cmFAST's defaults."""
    given = DEFAULTS | dict(options)
    return {name: value(given) if callable(value) else value for name, value in given.items()}


def without_effect(options: Options) -> set[str]:
    """Return the inputs that cannot change the brightness under these options."""
    return {name for matters, _, group in GROUPS if not matters(options) for name in group}


def as_21cmfast(name: str, values: Any) -> tuple[str, Any]:
    """Convert a parameter's name and values from those of a prior to those of 21cmFAST 4.3."""
    if name == "log10_zeta":
        return "HII_EFF_FACTOR", 10.0**values
    return modern({"log10_tvir": "ION_Tvir_MIN", "zeta": "HII_EFF_FACTOR"}.get(name, name), values)


def how_to_switch_on(parameter: str, options: Options) -> str:
    """Return the option under which a parameter would have an effect, as advice; or "" if none is known.

    >>> how_to_switch_on("LX_OVER_SFR_ACG", with_defaults(TEMPLATES["simple",]))
    'simulator.options.USE_TS_FLUCT = true'
    """
    if parameter in without_effect(options):
        for name, value in SWITCHED_ON:
            if parameter not in without_effect({**options, name: value}):
                return f"simulator.options.{PUBLISHED.get(name, name)} = {json.dumps(value)}"
    return ""
