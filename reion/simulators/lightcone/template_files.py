"""A TOML file of 21cmFAST, or its `InputParameters`, as `simulator.template`.

Either is expanded into settings when a config is read: the nearest named template, the options that differ from it, the
cosmology and the grid. A run's identity and its model then hold the contents, and never the path.
"""

import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpc.settings import brief, current_edition
from reion.cosmology.grids import REFINEMENT
from reion.simulators.lightcone.engines.ignored_inputs import explain_no_effect, find_ignored_inputs, is_switched_off
from reion.simulators.lightcone.engines.py21cmfast_options import (
    DEFAULTS,
    as_21cmfast,
    get_named_template,
    modern,
    with_defaults,
)
from reion.simulators.lightcone.evolving.inputs import all_options, check_options
from reion.simulators.lightcone.settings import STRICT_INPUTS_EDITION, LightconeSettings

MAX_FILE_BYTES = 10**6  # real files have 3 kB
TOLERANCE = 1e-3  # relative; allows for a rounded value in the config
STEP_TOLERANCE = 1e-4  # of the ratio in 1 + z between nodes
SECTIONS = ("CosmoParams", "SimulationOptions", "MatterOptions", "AstroParams", "AstroOptions")
BASE_TEMPLATES = {
    "torch": ("const-zeta", "simple", "Park19"),
    "21cmfast": ("const-zeta", "simple", "Park19", "latest", "latest-discrete", "fixed-halos", "minihalos", "defaults"),
}
# Each cosmological input's setting, and 21cmFAST's default.
COSMOLOGY = {
    "OMm": ("omega_m", (0.02242 + 0.11933) / 0.6766**2),
    "OMb": ("omega_b", 0.02242 / 0.6766**2),
    "hlittle": ("h", 0.6766),
    "POWER_INDEX": ("n_s", 0.9665),
    "SIGMA_8": ("sigma_8", 0.8102),
}
GRID = ("HII_DIM", "DIM", "HIRES_TO_LOWRES_FACTOR", "BOX_LEN", "LOWRES_CELL_SIZE_MPC", "NON_CUBIC_FACTOR")
DEFAULT_CELLS, DEFAULT_CELL_MPC = 256, 1.5
# The defaults of the inputs that are not in `DEFAULTS`. The first group changes only how 21cmFAST computes or stores.
TECHNICAL_DEFAULTS = {
    "N_THREADS": 1,
    "USE_FFTW_WISDOM": False,
    "MINIMIZE_MEMORY": False,
    "KEEP_3D_VELOCITIES": False,
    "USE_INTERPOLATION_TABLES": "hmf-interpolation",
}
OTHER_DEFAULTS = TECHNICAL_DEFAULTS | {
    "SAMPLER_BUFFER_FACTOR": 2.0,
    "N_COND_INTERP": 200,
    "N_PROB_INTERP": 400,
    "MIN_LOGPROB": -12.0,
    "MIN_XE_FOR_NION_IN_TAUX": 1e-3,
    "K_MAX_FOR_CLASS": math.nan,
    "FIX_VCB_AVG": False,
    "T_RE": 2e4,
    "MAX_DVDR": 0.2,
}

Table = dict[str, Any]


def is_input_parameters(value: Any) -> bool:
    """Return whether `value` is a `py21cmfast.InputParameters`, without importing 21cmFAST."""
    return any(cls.__name__ == "InputParameters" and "py21cmfast" in cls.__module__ for cls in type(value).__mro__)


def has_external_template(simulator: Any) -> bool:
    """Return whether the template of an unchecked [simulator] table has to be expanded."""
    if not isinstance(simulator, dict) or simulator.get("kind") != "lightcone":
        return False
    template = simulator.get("template")
    if not isinstance(template, str):
        return is_input_parameters(template)
    if current_edition.get() < STRICT_INPUTS_EDITION or get_named_template(template) is not None:
        return False
    return template.endswith(".toml") or Path(template).is_file()


def expand_template(simulator: Table, prior: Any) -> Table:
    """Return the [simulator] table with the contents of its template as settings, or raise ValueError.

    As with a named template, `simulator.options` and `prior` override the template's values. The cosmology and the
    grid must agree with any that the table states.
    """
    template = simulator["template"]
    source_name = f'"{template}"' if isinstance(template, str) else "InputParameters"
    try:
        tables = _read_file(Path(template)) if isinstance(template, str) else _serialise(template)
        inputs = _flatten_sections(tables)
        expanded = simulator | _merge_grid(inputs, simulator) | {"cosmology": _merge_cosmology(inputs, simulator)}
        physics = {name: value for name, value in inputs.items() if name not in (*COSMOLOGY, *GRID)}
        overrides = _get_table(simulator, "options")
        if "ZPRIME_STEP_FACTOR" not in overrides:
            physics |= _derive_step(tables.get("node_redshifts", []), physics)
        physics |= _derive_fine_grid(inputs, expanded)
        return expanded | _select_options(physics, simulator, prior if isinstance(prior, dict) else {})
    except ValueError as error:
        raise ValueError(f"simulator.template = {source_name}: {error}") from None


def _read_file(path: Path) -> Table:
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise ValueError(f"the file has {size:,} bytes; allowed: up to {MAX_FILE_BYTES:,}")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot read the file: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"the file is not TOML in UTF-8: {error}") from None


def _serialise(inputs: Any) -> Table:
    """Return the tables that 21cmFAST's `write_template` would write."""
    from py21cmfast.input_serialization import prepare_inputs_for_serialization

    return prepare_inputs_for_serialization(inputs, only_structs=False, include_cosmo_tables="never")


def _flatten_sections(tables: Table) -> Table:
    """Return the inputs of all sections, under their names in 21cmFAST 4.3. `random_seed` yields to the config's."""
    known_sections = {section.lower() for section in SECTIONS}
    inputs: Table = {}
    for section, table in tables.items():
        if section in ("random_seed", "node_redshifts"):
            continue
        if section.replace("_", "").lower() not in known_sections or not isinstance(table, dict):
            raise ValueError(f"{section} is not a table of 21cmFAST's inputs; allowed: {', '.join(SECTIONS)}")
        for written, written_value in table.items():
            name, value = modern(written, written_value)
            if value is not None:
                _validate_input(name, value)
                if inputs.setdefault(name, value) != value:
                    raise ValueError(f"{written} = {written_value!r} conflicts with {name} = {inputs[name]!r}")
    if not inputs:
        raise ValueError('it states no input of 21cmFAST; for its defaults, use template = "defaults"')
    return inputs


def _validate_input(name: str, value: Any) -> None:
    if name == "A_s":
        raise ValueError(f"A_s = {value!r} is not supported; give the equivalent SIGMA_8")
    defaults = dict.fromkeys([*COSMOLOGY, *GRID], 1.0) | with_defaults(OTHER_DEFAULTS)
    if name not in defaults:
        raise ValueError(f"{name} is not an input of 21cmFAST 4.3")
    if isinstance(defaults[name], bool | str):
        if type(value) is not type(defaults[name]):
            raise ValueError(f"{name} = {brief(value)} must be a {type(defaults[name]).__name__}")
    elif not _is_number(value):
        raise ValueError(f"{name} = {brief(value)} must be a finite number")
    elif name in GRID and value <= 0:
        raise ValueError(f"{name} = {value} must be positive")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _get_table(simulator: Table, key: str) -> Table:
    table = simulator.get(key, {})
    if not isinstance(table, dict):
        raise ValueError(f"simulator.{key} = {brief(table)} must be a table")
    return table


def _require_agreement(name: str, value: float, key: str, config_value: Any) -> None:
    """Raise ValueError if the config states another number. Its own validation rejects what is not a number."""
    if _is_number(config_value) and not math.isclose(value, config_value, rel_tol=TOLERANCE):
        raise ValueError(f"it has {name} = {value:.6g}, but simulator.{key} = {config_value:.6g}; change or remove one")


def _merge_cosmology(inputs: Table, simulator: Table) -> Table:
    """Return the template's cosmology. A parameter that neither it nor the config states has 21cmFAST's default."""
    stated = _get_table(simulator, "cosmology")
    for name, (key, _) in COSMOLOGY.items():
        if name in inputs:
            _require_agreement(name, inputs[name], f"cosmology.{key}", stated.get(key))
    return {key: inputs.get(name, default) for name, (key, default) in COSMOLOGY.items()} | stated


def _merge_grid(inputs: Table, simulator: Table) -> Table:
    """Return `cells` and `box_mpc`, as far as the template or the config determines them."""
    if inputs.get("NON_CUBIC_FACTOR", 1) != 1:
        raise ValueError(f"NON_CUBIC_FACTOR = {inputs['NON_CUBIC_FACTOR']} must be 1; simulator.boxes sets the length")
    # 21cmFAST writes its default HII_DIM even if the user chose none.
    if inputs.get("HII_DIM", DEFAULT_CELLS) != DEFAULT_CELLS:
        _require_agreement("HII_DIM", inputs["HII_DIM"], "cells", simulator.get("cells"))
    if not inputs.keys() & {"HII_DIM", "BOX_LEN", "LOWRES_CELL_SIZE_MPC"}:
        return {}
    cells = simulator.get("cells", inputs.get("HII_DIM", DEFAULT_CELLS))
    if not _is_number(cells):
        return {}
    box_mpc = inputs.get("BOX_LEN", cells * inputs.get("LOWRES_CELL_SIZE_MPC", DEFAULT_CELL_MPC))
    if inputs.keys() & {"BOX_LEN", "LOWRES_CELL_SIZE_MPC"}:
        _require_agreement("BOX_LEN", box_mpc, "box_mpc", simulator.get("box_mpc"))
    return {"cells": cells, "box_mpc": simulator.get("box_mpc", box_mpc)}


def _derive_fine_grid(inputs: Table, simulator: Table) -> Table:
    """Return the option DIM, if the template's initial conditions have another resolution than the default."""
    refinement = inputs.get("HIRES_TO_LOWRES_FACTOR", REFINEMENT)
    if "DIM" in inputs:
        refinement = inputs["DIM"] / inputs.get("HII_DIM", DEFAULT_CELLS)
    cells = simulator.get("cells", LightconeSettings.model_fields["cells"].default)
    return {"DIM": round(refinement * cells)} if refinement != REFINEMENT and _is_number(cells) else {}


def _derive_step(node_redshifts: Any, physics: Table) -> Table:
    """Return ZPRIME_STEP_FACTOR, if the nodes have another ratio in 1 + z than the default. 21cmFAST follows them."""
    if not isinstance(node_redshifts, list | tuple) or not all(_is_number(z) and z > 0 for z in node_redshifts):
        raise ValueError(f"node_redshifts = {brief(node_redshifts)} must be a list of positive numbers")
    ratios = np.exp(np.diff(np.log1p(sorted(node_redshifts))))
    default = DEFAULTS["ZPRIME_STEP_FACTOR"]
    step = physics.get("ZPRIME_STEP_FACTOR", default)
    if np.allclose(ratios, step, rtol=STEP_TOLERANCE):
        return {}
    if step == default and np.ptp(ratios) < STEP_TOLERANCE:
        return {"ZPRIME_STEP_FACTOR": round(float(ratios.mean()), 6)}
    spacing = " to ".join(dict.fromkeys(f"{ratio:.4g}" for ratio in (ratios.min(), ratios.max())))
    raise ValueError(
        f"its node_redshifts have a ratio of {spacing} in 1 + z, but ZPRIME_STEP_FACTOR = {step:g}; "
        "set simulator.options.ZPRIME_STEP_FACTOR to the constant ratio to use"
    )


def _select_options(physics: Table, simulator: Table, prior: Mapping[str, Any]) -> Table:
    """Return `template`, the nearest named one, and the `options` that give it this physics and the config's own."""
    in_torch, has_gradient = simulator.get("engine") != "21cmfast", bool(simulator.get("velocity_gradient"))
    overrides = _get_table(simulator, "options")
    overridden = dict(item for item in (modern(*item) for item in overrides.items()) if item[1] is not None)
    complete = with_defaults(OTHER_DEFAULTS | physics)
    ignored = find_ignored_inputs(with_defaults(physics | overridden), has_gradient)
    _reject_ignored_changes(physics, ignored.keys() & find_ignored_inputs(complete, has_gradient).keys())

    omitted = {*overridden, *(as_21cmfast(name, 0.0)[0] for name in prior), *(TECHNICAL_DEFAULTS if in_torch else ())}
    candidates = {}
    for template in BASE_TEMPLATES["torch" if in_torch else "21cmfast"]:
        candidates[template] = {
            name: value
            for name, value in _find_differences(physics, template).items()
            if name not in omitted and (name not in ignored or is_switched_off(value))
        }
    template = min(candidates, key=lambda name: len(candidates[name]))
    options = candidates[template] | overrides
    if in_torch:
        check_options(template, options)
    return {"template": template, "options": options}


def _find_differences(physics: Table, template: str) -> Table:
    """Return the options that turn the named `template` into 21cmFAST's defaults with `physics`."""
    base = OTHER_DEFAULTS | all_options(template, {})
    differences = {}
    for name, value in with_defaults(physics).items():
        is_derived_number = callable(DEFAULTS.get(name)) and _is_number(value)
        # A number whose default follows other parameters is fixed if it is stated, and follows the prior otherwise.
        if name in physics if is_derived_number else value != base.get(name):
            differences[name] = value
    return differences


def _reject_ignored_changes(physics: Table, ignored: set[str]) -> None:
    """Raise ValueError if an ignored input is not at its default. A complete file lists the defaults of all."""
    defaults = DEFAULTS | OTHER_DEFAULTS
    for name, value in physics.items():
        if name in ignored and not callable(defaults[name]) and value != defaults[name] and not is_switched_off(value):
            cause = explain_no_effect(name, with_defaults(physics), "remove it")
            raise ValueError(f"{name} = {value!r} has no effect{cause}")
