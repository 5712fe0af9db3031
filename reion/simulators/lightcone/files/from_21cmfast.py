"""Reading the lightcones that 21cmFAST 3 or 4 has saved, with all their input parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.cosmology.background import redshift_at_distance
from reion.io.dataset import Dataset, Variable, decode_strings, flatten_attributes
from reion.simulators.lightcone.engines.py21cmfast_options import DEFAULTS
from reion.simulators.lightcone.files.names import parse_name
from reion.simulators.lightcone.files.variables import create_variable, list_dataset_variables

BOXES = ("InitialConditions", "PerturbedField", "IonizedBox", "TsBox", "BrightnessTemp", "HaloBox", "EmissivityFields")
INPUTS_V4 = ("cosmo_params", "simulation_options", "matter_options", "astro_options", "astro_params")
INPUTS_V3 = ("cosmo_params", "user_params", "flag_options", "astro_params", "_globals")
STANDARD_ARRAYS = (
    *("lightcones/", "lightcone_distances", "distances", "InputParameters/", "node_redshifts"),
    *("global_quantities/", "photon_nonconservation_data/", "log10_mturnovers", "cache_files/"),
)
VERSION_KEYS = ("21cmFAST-version", "__version__", "version")
STANDARD_ATTRIBUTES = ("InputParameters", "redshift", *INPUTS_V3, *VERSION_KEYS)
CANONICAL_NAMES = {"APPLY_RSDS": "include_dvdr_in_tau21", "SUBCELL_RSD": "apply_rsds"}
# Version 4 leaves these out of a file if the user did not set them.
DEFAULT_SIGMA_8, DEFAULT_CELL_MPC, DEFAULT_REFINEMENT = 0.8102, 1.5, 3


def is_21cmfast(dataset: Dataset) -> bool:
    """Return whether a file holds a lightcone of 21cmFAST. Its other outputs, such as coeval boxes, are refused."""
    attributes = dataset.attributes
    if boxes := [name for name in BOXES if isinstance(attributes.get(name), Mapping)]:
        raise BadInput(
            f"{dataset.source_name} is a coeval box or a cache file of 21cmFAST ({', '.join(boxes)}), not a lightcone; "
            "give the file that `run_lightcone(...).save` writes"
        )
    is_marked = any(name in attributes for name in ("InputParameters", "user_params", "last_completed_lcidx"))
    return is_marked and any(name.startswith("lightcones/") for name in dataset.variables)


def list_21cmfast_variables(dataset: Dataset) -> list[Variable]:
    """List the fields, redshifts and inputs of a lightcone."""
    source_name, attributes = dataset.source_name, dataset.attributes
    arrays = {name: variable.values for name, variable in dataset.variables.items()}
    fields = {name: array for name, array in arrays.items() if name.startswith("lightcones/")}
    first = fields.get("lightcones/brightness_temp", next(iter(fields.values())))
    if first.ndim == 2:
        raise BadInput(
            f"{source_name} is an angular lightcone of 21cmFAST, {first.shape} in sightlines and slices; "
            "the model takes the cubes of its RectilinearLightconer"
        )
    inputs = _inputs_v4(attributes["InputParameters"]) if "InputParameters" in attributes else _inputs_v3(attributes)
    variables = _list_inputs(inputs, arrays.get("InputParameters/node_redshifts", arrays.get("node_redshifts", ())))
    if "InputParameters" in attributes and "lightcones/brightness_temp_with_rsds" not in fields:
        variables.append(create_variable("apply_rsds", False))

    # A checkpoint keeps extra slices beyond both ends, which 21cmFAST needs for redshift-space distortions.
    near, far = (int(attributes.get(f"{end}z_buffer_pixels", 0)) for end in ("low", "high"))
    without_buffers = slice(near, -far or None)
    for name, field in fields.items():
        canonical_name, _ = parse_name(name.removeprefix("lightcones/"))
        values = field[..., without_buffers] if canonical_name.startswith("brightness") and (near or far) else field
        unit = dataset.variables[name].unit
        variables.append(Variable(name, values, unit, ("", "", "los"), canonical_name or "companion"))

    nearest = attributes.get("redshift")
    if nearest is not None:
        variables.append(create_variable("redshift", nearest, "z_min"))
    for name in {"lightcone_distances", "distances"} & arrays.keys():
        distances = np.asarray(arrays[name])[without_buffers]
        if "hlittle" in inputs and "OMm" in inputs:
            redshifts = redshift_at_distance(float(inputs["hlittle"]), float(inputs["OMm"]), True)(distances)
            variables.append(create_variable(name, redshifts, "redshift"))
            nearest = redshifts.min()
        else:
            variables.append(create_variable(name, distances, "distance"))
    _require_finished(source_name, first, arrays, attributes, nearest)

    others = {name: variable for name, variable in dataset.variables.items() if not name.startswith(STANDARD_ARRAYS)}
    added = {key: value for key, value in attributes.items() if key not in STANDARD_ATTRIBUTES}
    return variables + _list_versions(attributes) + list_dataset_variables(Dataset(source_name, others, added))


def _list_inputs(inputs: Mapping[str, Any], node_redshifts: Any) -> list[Variable]:
    """List the inputs. ZPRIME_STEP_FACTOR only gives the default of `node_redshifts`, so one of the two is compared."""
    node_steps = np.exp(np.abs(np.diff(np.log1p(node_redshifts))))
    has_default_nodes = np.allclose(node_steps, inputs.get("ZPRIME_STEP_FACTOR", np.nan))
    names = {name: name for name in (*DEFAULTS, "node_redshifts")} | CANONICAL_NAMES
    names["node_redshifts" if has_default_nodes else "ZPRIME_STEP_FACTOR"] = "companion"
    variables = [*flatten_attributes(inputs), create_variable("node_redshifts", node_redshifts)]
    variables = [dataclasses.replace(variable, canonical_name=names.get(variable.name, "")) for variable in variables]
    if "DIM" in inputs and "HII_DIM" in inputs:
        variables.append(create_variable("DIM", inputs["DIM"] / inputs["HII_DIM"], "HIRES_TO_LOWRES_FACTOR"))
    return variables


def _list_versions(attributes: Mapping[str, Any]) -> list[Variable]:
    """Return each distinct version of 21cmFAST that a file declares. Without any, the layout may imply version 3."""
    candidates = {**attributes.get("InputParameters", {}), **attributes}
    keys_by_version = {decode_strings(candidates[key])[0]: key for key in VERSION_KEYS if key in candidates}
    if not keys_by_version and "user_params" in attributes:
        keys_by_version = {"3": "version"}
    return [create_variable(key, version, "21cmfast_version") for version, key in keys_by_version.items()]


def _inputs_v4(groups: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs of version 4 as one dict, with the defaults that it leaves out of a file filled in."""
    inputs = {name: value for group in INPUTS_V4 for name, value in groups.get(group, {}).items()}
    tables = groups.get("cosmo_tables", {})
    if "ps_norm" in tables and tables.get("USE_SIGMA_8"):
        inputs.setdefault("SIGMA_8", tables["ps_norm"])
    if "21cmFAST-version" in groups:  # 21cmFAST wrote these inputs, so any that is missing is at its default
        if "A_s" not in inputs:
            inputs.setdefault("SIGMA_8", DEFAULT_SIGMA_8)
        if "BOX_LEN" not in inputs:
            inputs.setdefault("LOWRES_CELL_SIZE_MPC", DEFAULT_CELL_MPC)
        if "DIM" not in inputs:
            inputs.setdefault("HIRES_TO_LOWRES_FACTOR", DEFAULT_REFINEMENT)
    if "INHOMO_RECO" in inputs and "SIGMA_SFR_INDEX" in inputs:
        inputs["SIGMA_SFR_INDEX"] /= np.log(10)  # to dex, as from 4.2 on, which has no INHOMO_RECO
    return inputs


def _inputs_v3(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs of version 3 as one dict, with the values that 21cmFAST actually used."""
    inputs = {name: value for group in INPUTS_V3 for name, value in attributes.get(group, {}).items()}
    inputs = {name: value for name, value in inputs.items() if str(value) != "none"}
    if inputs.get("USE_MASS_DEPENDENT_ZETA"):
        inputs["M_MIN_in_Mass"] = True  # whatever the user asked for
    if "APPLY_RSDS" in inputs:
        inputs.pop("T_USE_VELOCITIES", None)  # APPLY_RSDS replaced this option
    if "FIND_BUBBLE_ALGORITHM" in inputs:
        inputs["IONISE_ENTIRE_SPHERE"] = bool(inputs["FIND_BUBBLE_ALGORITHM"] == 1)
    if "_globals" in attributes:
        inputs.setdefault("R_BUBBLE_MAX", 50.0 if inputs.get("INHOMO_RECO") else 15.0)
    return inputs


def _require_finished(
    source_name: str, cube: Any, arrays: Mapping[str, Any], attributes: Mapping[str, Any], nearest: float | None
) -> None:
    """Refuse a checkpoint of an unfinished run, which 21cmFAST has filled only from the far end."""
    reason, index = "", attributes.get("last_completed_lcidx")
    if index is not None and index > 0:
        reason = f"last_completed_lcidx = {index}, so its nearest {index} slices are empty"
    elif index is not None and index < 0 and not cube[..., 0].any():
        # A finished lightcone that was never a checkpoint also has -1, and its near end may be ionized.
        means = [array[-1] for name, array in arrays.items() if name.startswith("global_quantities/")]
        if not np.any(means if len(means) > 3 else cube):
            reason = "its nearest slices are empty, and so is its last redshift"
    elif nearest is not None and attributes.get("current_redshift", 0) > nearest + 1e-3:
        reason = f"current_redshift = {attributes['current_redshift']:.3f}, but it goes down to {nearest:.3f}"
    if reason:
        raise BadInput(f"{source_name} is an unfinished checkpoint of 21cmFAST: {reason}; let 21cmFAST finish it")
