"""Checks of the physics that a lightcone was made with: its astrophysics, its redshift nodes and its velocities."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from reion.cosmology.grids import SPHERE_PER_CUBE
from reion.io.cosmology_check import Difference
from reion.io.dataset import Variable
from reion.simulators.lightcone.engines.py21cmfast_options import (
    DEFAULTS,
    RENAMED,
    SWITCHES,
    as_21cmfast,
    has_galaxies,
    has_memory,
    with_defaults,
    without_effect,
)
from reion.simulators.lightcone.files.trained import TrainedLightcones, simulator_options
from reion.simulators.lightcone.files.variables import select_variables
from reion.simulators.lightcone.geometry import Geometry
from reion.simulators.lightcone.settings import AS_21CMFAST

OPTION_TOLERANCE = 1e-4
NODE_STEP_TOLERANCE = 0.1  # relative, in ln(1 + z); it allows for redshifts rounded to two decimals
# Options that are compared although they are not among 21cmFAST's input parameters.
OTHER_OPTIONS = ("apply_rsds", "include_dvdr_in_tau21", "template", "snapshots", "log10_zeta")
# Other spellings of options' values. The two integration rules give the same integral.
EQUIVALENT_VALUES = {"true": True, "yes": True, "false": False, "no": False, "gsl-qag": "GAUSS-LEGENDRE"}
# For each setting, the first version of 21cmFAST that has its value AS_21CMFAST, and the value of earlier versions.
CONVENTION_CHANGES = {"emissivity_normalisation": ((4, 3), "global"), "photon_calibration": ((4,), "own-radius")}


def check_options(variables: list[Variable], trained: TrainedLightcones) -> Iterator[Difference]:
    """Yield the options that change the brightness and differ from the model's, and parameters outside its prior."""
    given = _given_options(variables)
    if not given:
        return
    ranges = dict(as_21cmfast(name, np.array(edges)) for name, edges in trained.prior.items())
    values = {option: value for _, option, value in given}
    # Some defaults depend on a parameter of the prior. If the file does not give it, they are NaN and match anything.
    of_model = with_defaults(simulator_options(trained.simulator) | {name: values.get(name, np.nan) for name in ranges})
    of_file = of_model | {option: value for option, value in values.items() if np.ndim(value) == 0}
    ignored = without_effect(of_model) | without_effect(of_file)
    if not trained.simulator.template:
        ignored.add("ZPRIME_STEP_FACTOR")
    if "ION_Tvir_MIN" in ranges and of_file["M_MIN_in_Mass"] and not has_galaxies(of_file):
        ignored.add("M_MIN_in_Mass")  # a minimum mass is another way to set the inferred T_vir
        masses = [(variable, value) for variable, option, value in given if option == "M_TURN_STELLAR_FEEDBACK"]
        given += [(variable, "log10_tvir", _log10_tvir(value, trained.geometry)) for variable, value in masses]
        ranges["log10_tvir"] = ranges["ION_Tvir_MIN"]
    for variable, option, value in given:
        if option in ignored or (option not in of_model and option not in ranges):
            continue
        shown = (
            f"is {_format_value(value)}" if option == variable.basename else f"gives {option} = {_format_value(value)}"
        )
        if option in ranges:
            low, high = ranges[option]
            margin = OPTION_TOLERANCE * (high - low)
            if isinstance(value, str) or not np.all((low - margin <= value) & (value <= high + margin)):
                yield Difference(variable.name, f"{shown}, but the model's prior is {low:.5g} to {high:.5g}")
        elif not _is_same_option(option, value, of_model, trained.geometry):
            yield Difference(variable.name, f"{shown}, but the model has {_format_value(of_model[option])}")


def _given_options(variables: list[Variable]) -> list[tuple[Variable, str, Any]]:
    """Return each variable of an option, with the option's name and value as 21cmFAST 4.3 has them."""
    found = []
    for variable in select_variables(variables, *DEFAULTS, *RENAMED, *SWITCHES, *OTHER_OPTIONS):
        value = variable.item
        if isinstance(value, str):
            value = (
                float(value)
                if re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", value)
                else EQUIVALENT_VALUES.get(value.lower(), value)
            )
        option, value = as_21cmfast(variable.canonical_name, value)
        if value is not None:
            found.append((variable, option, value))
    return found


def _log10_tvir(log10_mass: Any, geometry: Geometry) -> np.ndarray:
    """Return log₁₀ of the virial temperature of haloes of this mass, at the two ends of the lightcone."""
    reference = geometry.cosmology.virial_mass(1e4, geometry.slice_redshifts[[0, -1]])
    return 4 + np.subtract.outer(log10_mass, np.log10(reference)) / 1.5


def _is_same_option(option: str, value: Any, of_model: dict[str, Any], geometry: Geometry) -> bool:
    """Return whether an option's value has the same effect as its value in the model."""
    expected = of_model[option]
    if isinstance(value, str) or isinstance(expected, str):
        return str(value).lower() == str(EQUIVALENT_VALUES.get(str(expected).lower(), expected)).lower()
    if option in ("R_BUBBLE_MIN", "R_BUBBLE_MAX") and np.ndim(value) == 0:
        return np.allclose(
            _filter_radii(of_model | {option: value}, geometry), _filter_radii(of_model, geometry), OPTION_TOLERANCE
        )
    return bool(np.all(np.isclose(value, expected, OPTION_TOLERANCE) | np.isnan(expected)))


def _filter_radii(options: dict[str, Any], geometry: Geometry) -> tuple[float, float]:
    """Return all that matters of the excursion set's radii: the smallest, and the number of steps to the largest."""
    smallest = max(options["R_BUBBLE_MIN"], SPHERE_PER_CUBE * geometry.cell_mpc)
    largest = min(options["R_BUBBLE_MAX"], SPHERE_PER_CUBE * geometry.box_mpc)
    steps = np.log(max(largest, smallest) / smallest) / np.log(options["DELTA_R_HII_FACTOR"])
    return smallest, np.nan_to_num(np.floor(steps))


def _format_value(value: Any) -> str:
    """Format a value, or the range of an array, for a message."""
    if isinstance(value, str | bool):
        return str(value)
    return " to ".join(dict.fromkeys(f"{limit:.6g}" for limit in (np.min(value), np.max(value))))


def check_conventions(variables: list[Variable], trained: TrainedLightcones) -> Iterator[Difference]:
    """Yield a difference for each convention of the model that a set or a version of 21cmFAST does not share."""
    versions = select_variables(variables, "21cmfast_version")
    if not versions and not select_variables(variables, *CONVENTION_CHANGES):
        return
    for setting, expected in trained.simulator.effective_conventions.items():
        first_version, previous_value = CONVENTION_CHANGES[setting]
        expected_text = f'the model has simulator.{setting} = "{expected}"'
        for variable in select_variables(variables, setting):
            if variable.text != expected:
                yield Difference(variable.name, f'is "{variable.text}", but {expected_text}')
        for variable in versions:
            version = tuple(map(int, re.findall(r"\d+", variable.text)[:2]))
            value = AS_21CMFAST if version >= first_version else previous_value
            if not version:
                yield Difference(variable.name, f"is {variable.text!r}, which is not a version, and {expected_text}")
            elif value != expected:
                text = f'is {variable.text}, and that 21cmFAST has {setting} = "{value}", but {expected_text}'
                yield Difference(variable.name, text)


def check_node_steps(variables: list[Variable], trained: TrainedLightcones) -> Iterator[Difference]:
    """Yield a difference if the redshift nodes that affect the model's band are not spaced as the model's are."""
    if not trained.simulator.template:
        return
    for variable in select_variables(variables, "node_redshifts"):
        options = with_defaults(simulator_options(trained.simulator))
        z_min, z_max = trained.geometry.slice_redshifts[[0, -1]]
        if has_memory(options):
            z_max = max(z_max, options["Z_HEAT_MAX"])
        nodes = np.unique(np.asarray(variable.values, float))
        log_steps = np.diff(np.log1p(nodes))[(nodes[1:] > z_min) & (nodes[:-1] < z_max)]
        expected_step = options["ZPRIME_STEP_FACTOR"]
        if not np.allclose(log_steps, np.log(expected_step), NODE_STEP_TOLERANCE):
            yield Difference(
                variable.name,
                f"has steps of {_format_value(np.exp(log_steps).round(3))} in 1 + z, but the model has "
                f"ZPRIME_STEP_FACTOR = {expected_step:g}",
            )


def check_velocities(cube: Variable, variables: list[Variable], trained: TrainedLightcones) -> Iterator[Difference]:
    """Yield signs that the file treats peculiar velocities differently from the model.

    21cmFAST does not record what it did with velocities, but the fields that it saves give it away.
    """
    if cube.canonical_name == "brightness_temp_with_rsds" and not trained.simulator.rsd:
        yield Difference(cube.name, "has redshift-space distortions, but the model has rsd = false")
    # With the spin temperature, 21cmFAST would also have saved tau_21 if it had applied the velocity gradient.
    is_heated = any(variable.item is True for variable in select_variables(variables, "USE_TS_FLUCT"))
    gradient, velocities = trained.simulator.velocity_gradient, select_variables(variables, "los_velocity")
    if gradient == "random" or select_variables(variables, "include_dvdr_in_tau21"):
        return
    may_have_gradient = velocities and not (is_heated and not select_variables(variables, "tau_21"))
    if gradient and not may_have_gradient and cube.name.startswith("lightcones/"):
        yield Difference(
            cube.name, "was made with include_dvdr_in_tau21=False, but the model has velocity_gradient = true"
        )
    if may_have_gradient and not gradient:
        yield Difference(
            velocities[0].name,
            "shows that 21cmFAST used velocities. With its default, include_dvdr_in_tau21=True, their gradient is in "
            "the brightness, but the model has include_dvdr_in_tau21=False. Waive it only if the run had that too",
        )
