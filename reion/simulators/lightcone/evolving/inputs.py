"""21cmFAST's options and parameters, as the torch engine reads and checks them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reion.simulators.lightcone.engines.ignored_inputs import explain_no_effect, find_ignored_inputs, is_switched_off
from reion.simulators.lightcone.engines.py21cmfast_options import (
    DEFAULTS,
    PUBLISHED,
    Options,
    as_21cmfast,
    get_named_template,
    has_galaxies,
    modern,
    template_options,
    with_defaults,
    without_effect,
)

TEMPLATES = ("const-zeta", "simple", "park19")
# Each parameter's field below, and the range in which the engine's tables hold.
PARAMETERS = {
    "F_STAR10_ACG": ("log10_f_star", -5.0, 0.0),
    "ALPHA_STAR_ACG": ("alpha_star", -0.9, 2.0),
    "F_ESC10_ACG": ("log10_f_esc", -5.0, 1.0),
    "ALPHA_ESC": ("alpha_esc", -2.0, 2.0),
    "M_TURN_STELLAR_FEEDBACK": ("log10_m_turn", 5.0, 11.0),
    "t_STAR": ("t_star", 0.001, 1.0),
    "LX_OVER_SFR_ACG": ("log10_l_x", 30.0, 44.0),
    "NU_X_THRESH": ("x_ray_threshold", 50.0, 1900.0),
    "X_RAY_SPEC_INDEX": ("x_ray_index", -3.0, 5.0),
    "HII_EFF_FACTOR": ("zeta", 1.0, 3200.0),
    "ION_Tvir_MIN": ("log10_tvir", 3.0, 7.0),
    "R_BUBBLE_MAX": ("r_max_mpc", 1.0, 100.0),
}
NUMERICAL_OPTIONS = {"ZPRIME_STEP_FACTOR": (1.002, 1.3), "Z_HEAT_MAX": (10.0, 45.0)}
CHOICES = {
    "SOURCE_MODEL": ("E-INTEGRAL", "CONST-ION-EFF"),
    "USE_TS_FLUCT": (False, True),
    "RECOMB_MODEL": ("none", "inhomogeneous"),
    "PHOTON_CONS_TYPE": ("no-photoncons", "z-photoncons"),
    "M_MIN_in_Mass": (True, False),
}
ONLY_WITH_GALAXIES = ("USE_TS_FLUCT", "RECOMB_MODEL", "PHOTON_CONS_TYPE")
LACKING = 'is physics that the torch engine lacks; it needs engine = "21cmfast"'


@dataclasses.dataclass(frozen=True, kw_only=True)
class Processes:
    """The physics that is switched on. It is the same for all parameter sets of a run."""

    galaxies: bool  # efficiencies depend on halo mass; otherwise there is one constant ζ
    cut_by_temperature: bool  # without galaxies: the lightest source is set by T_vir, and not by M_turn
    spin_temperature: bool
    recombinations: bool
    photon_conservation: bool
    step: float  # between redshift nodes, as a ratio of 1 + z
    z_first_light: float
    global_emissivity: bool  # the box mean of the X-ray and Lyα emissivity is the global one, unlike in 21cmFAST 4.3
    exact_calibration: bool  # photon conservation inverts the history of a box with the run's own R_BUBBLE_MAX


@dataclasses.dataclass(frozen=True, kw_only=True)
class Astrophysics:
    """One parameter set. Masses are in M☉, L_X in erg/s for each M☉/yr, and the X-ray threshold in eV.

    For a closed form, the fields may be arrays of many sets.
    """

    log10_f_star: float
    alpha_star: float
    log10_f_esc: float
    alpha_esc: float
    log10_m_turn: float
    t_star: float
    log10_l_x: float
    x_ray_threshold: float
    x_ray_index: float
    zeta: float
    log10_tvir: float
    r_max_mpc: float


def all_options(template: str, given: Options) -> dict[str, Any]:
    """Return every input of a template with some changed, under the names of 21cmFAST 4.3."""
    changed = {name: value for name, value in (modern(*item) for item in given.items()) if value is not None}
    return with_defaults({**(template_options(template) or {}), **changed})


def processes_of(options: Options, *, global_emissivity: bool, exact_calibration: bool) -> Processes:
    return Processes(
        galaxies=has_galaxies(options),
        cut_by_temperature=not options["M_MIN_in_Mass"],
        spin_temperature=options["USE_TS_FLUCT"],
        recombinations=options["RECOMB_MODEL"] != "none",
        photon_conservation=options["PHOTON_CONS_TYPE"] != "no-photoncons",
        step=options["ZPRIME_STEP_FACTOR"],
        z_first_light=options["Z_HEAT_MAX"],
        global_emissivity=global_emissivity,
        exact_calibration=exact_calibration,
    )


def astrophysics_of(options: Options) -> Astrophysics:
    return Astrophysics(**{field: 1.0 * options[name] for name, (field, _, _) in PARAMETERS.items()})


def check_options(template: str, given: Options) -> None:
    """Raise ValueError, starting with the setting at fault, if the engine lacks this physics."""
    if template.casefold() not in TEMPLATES:
        raise ValueError(f'template = {template!r} {LACKING}. The torch engine has "const-zeta", "simple" and "Park19"')
    options, implemented = all_options(template, given), all_options("park19", {})
    named: dict[str, str] = {}
    for written, written_value in given.items():
        name, value = modern(written, written_value)
        setting = f"options.{written} = {written_value!r}"
        if value is None:
            continue
        if named.setdefault(name, written) != written:
            raise ValueError(f"{setting} is also set as {named[name]}")
        if name in PARAMETERS or name in NUMERICAL_OPTIONS:
            low, high = NUMERICAL_OPTIONS.get(name) or PARAMETERS[name][1:]
            if isinstance(value, str | bool) or not low <= value <= high:
                raise ValueError(f"{setting} must be a number within [{low:g}, {high:g}]")
        elif name in CHOICES:
            if value not in CHOICES[name]:
                allowed = " and ".join(map(repr, CHOICES[name]))
                raise ValueError(f"{setting} {LACKING}. The torch engine has {allowed}")
        elif name not in DEFAULTS:
            raise ValueError(f'{setting} is not an option of the torch engine; any other needs engine = "21cmfast"')
        elif value != implemented[name] and name not in without_effect(options):
            raise ValueError(f"{setting} {LACKING}. The torch engine has {implemented[name]!r}")
    _check_combination(options, implemented)


def _check_combination(options: Options, implemented: Options) -> None:
    """Refuse options that the engine has, but not together, or that bring in defaults which it lacks."""
    if has_galaxies(options) and not options["M_MIN_in_Mass"]:
        raise ValueError(f"options.M_MIN_in_Mass = false, with efficiencies that depend on mass, {LACKING}")
    for name in () if has_galaxies(options) else ONLY_WITH_GALAXIES:
        if options[name] != CHOICES[name][0]:
            raise ValueError(f"options.{name} = {options[name]!r}, with a constant ζ, {LACKING}")
    for name in ("USE_CMB_HEATING", "USE_LYA_HEATING") if options["USE_TS_FLUCT"] else ():
        if options[name] != implemented[name]:
            raise ValueError(
                f"options.USE_TS_FLUCT = true brings this template's {name} = true, which the torch engine lacks; "
                'set that to false, or start from template = "Park19"'
            )


def check_prior(
    template: str, given: Options, ranges: Mapping[str, Sequence[float]], free: list[str], in_torch: bool
) -> None:
    """Raise ValueError if a parameter is set twice or, `in_torch`, if the engine lacks it or would ignore it.

    `ranges` has the limits of all the prior's parameters, and `free` names those that vary.
    """
    options, named = (
        all_options(template, given),
        {modern(*item)[0]: f"simulator.options.{item[0]}" for item in given.items()},
    )
    for written, limits in ranges.items():
        name, (low, high) = as_21cmfast(written, np.array(limits))
        if name in named:
            raise ValueError(f"prior.{written} is also set as {named[name]}")
        named[name] = f"prior.{written}"
        if not in_torch:
            continue
        if name not in PARAMETERS:
            allowed = ", ".join(PUBLISHED.get(each, each) for each in PARAMETERS)
            raise ValueError(f"prior.{written} is not a parameter of the torch engine; allowed: {allowed}")
        _, lowest, highest = PARAMETERS[name]
        if low < lowest or high > highest:
            raise ValueError(
                f"prior.{written} gives {PUBLISHED.get(name, name)} from {low:g} to {high:g}, "
                f"which must lie within [{lowest:g}, {highest:g}]"
            )
        if written in free and name in find_ignored_inputs(options):
            raise ValueError(has_no_effect(written, template, given))


def has_no_effect(parameter: str, template: str, given: Options) -> str:
    """Return the refusal of a parameter that changes nothing, with the option to change if that is known."""
    cause = explain_no_effect(as_21cmfast(parameter, 0.0)[0], all_options(template, given), "take it out of the prior")
    return (
        f'prior.{parameter} has no effect on the lightcone under simulator.template = "{template}" and options = '
        f"{dict(given)}{cause}"
    )


def reject_ignored_inputs(template: str, given: Options, parameters: Iterable[str], has_gradient: bool) -> None:
    """Raise ValueError if the model ignores one of the options `given`, or a free or fixed parameter of the prior."""
    if get_named_template(template) is None:
        return  # the engine reports the unknown name
    options = all_options(template, given)
    ignored = find_ignored_inputs(options, has_gradient)
    for written, written_value in given.items():
        name, value = modern(written, written_value)
        if name in ignored and not is_switched_off(value):
            raise ValueError(
                f'simulator.options.{written} = {written_value!r} has no effect under simulator.template = "{template}"'
                f"{explain_no_effect(name, options, 'remove it')}"
            )
    for written in parameters:
        if as_21cmfast(written, 0.0)[0] in ignored:
            raise ValueError(has_no_effect(written, template, given))
