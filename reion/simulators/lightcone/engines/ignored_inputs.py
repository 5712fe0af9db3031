"""The inputs of 21cmFAST that a model ignores, and the reason for each."""

from collections.abc import Callable
from typing import Any

from reion.simulators.lightcone.engines.py21cmfast_options import (
    GROUPS,
    Options,
    has_galaxies,
    has_haloes,
    how_to_switch_on,
)

# Inputs that are ignored under further conditions than those of `GROUPS`: when they matter, and what the model has
# otherwise.
FURTHER_CONDITIONS: list[tuple[Callable[[Options], bool], str, tuple[str, ...]]] = [
    (lambda options: False, "no use for the temperature of ionized gas", ("T_RE",)),
    (
        lambda options: options["USE_TS_FLUCT"],
        "no spin temperature",
        ("SIGMA_LX", "CORR_LX", "MIN_XE_FOR_NION_IN_TAUX"),
    ),
    (lambda options: options["POWER_SPECTRUM"] == "CLASS", "no power spectrum from CLASS", ("K_MAX_FOR_CLASS",)),
    (lambda options: options["V_CB_MODEL"] != "NONE", "no streaming velocities", ("A_VCB", "BETA_VCB")),
    (has_haloes, "no discrete haloes", ("SAMPLER_BUFFER_FACTOR", "N_COND_INTERP", "N_PROB_INTERP", "MIN_LOGPROB")),
    (lambda options: options["DEXM_OPTIMIZE"], "DEXM_OPTIMIZE = false", ("DEXM_OPTIMIZE_MINMASS", "DEXM_R_OVERLAP")),
    (
        lambda options: options["SAMPLE_METHOD"] == "BINARY-SPLIT",
        'another SAMPLE_METHOD than "BINARY-SPLIT"',
        ("PARKINSON_G0", "PARKINSON_y1", "PARKINSON_y2"),
    ),
    (
        lambda options: options["USE_UPPER_STELLAR_TURNOVER"],
        "USE_UPPER_STELLAR_TURNOVER = false",
        ("UPPER_STELLAR_TURNOVER_MASS", "UPPER_STELLAR_TURNOVER_INDEX"),
    ),
]


def find_ignored_inputs(options: Options, has_gradient: bool = False) -> dict[str, str]:
    """Return the inputs that change no result of a model with all these `options`, and what the model has instead.

    `has_gradient` says whether the velocity gradient enters the brightness.
    """
    ignored: dict[str, str] = {}
    for matters, reason, names in [*GROUPS, *FURTHER_CONDITIONS]:
        if not matters(options):
            ignored = dict.fromkeys(names, reason) | ignored
    if options["USE_TS_FLUCT"] or not has_gradient:
        ignored["MAX_DVDR"] = "no clipped velocity gradient"
    # These leave the brightness unchanged, but are used.
    ignored.pop("Z_HEAT_MAX", None)  # the first redshift of the histories
    if has_galaxies(options):
        ignored.pop("t_STAR", None)  # in the luminosity function
    if options["USE_EXP_FILTER"]:
        ignored.pop("CELL_RECOMB", None)  # required by that filter
    return ignored


def is_switched_off(value: Any) -> bool:
    """Return whether an ignored option only confirms that its physics is absent. 21cmFAST requires that of some."""
    return value is None or value is False or value == "NONE"


def explain_no_effect(name: str, options: Options, remedy: str) -> str:
    """Return the end of an error message about the input `name`: the reason if it is known, `remedy` and advice."""
    reason, option = find_ignored_inputs(options).get(name), how_to_switch_on(name, options)
    cause = f": this model has {reason}" if reason else ""
    advice = f"set {option}" if option else "switch on the physics that uses it"
    return f"{cause}; {remedy}, or {advice}"
