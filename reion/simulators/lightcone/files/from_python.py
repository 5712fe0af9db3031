"""Reading lightcones from objects in memory: arrays of any library, dicts, FITS HDUs and 21cmFAST's own objects."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from reion.io.dataset import Dataset, Variable, flatten_attributes
from reion.io.formats.objects import extract_array
from reion.simulators.lightcone.files.from_21cmfast import INPUTS_V4, list_21cmfast_variables
from reion.simulators.lightcone.files.from_fits import list_fits_variables
from reion.simulators.lightcone.files.variables import create_variable, expand_array


def list_object_variables(source_name: str, x: Any) -> list[Variable]:
    """List the contents of an object. Its type is recognised by its attributes, so its library need not be imported."""
    if hasattr(x, "lightcones") and hasattr(x, "inputs"):
        return _from_lightcone(source_name, x)
    if hasattr(x, "is_image") or hasattr(x, "fileinfo"):
        return list_fits_variables(source_name, [x] if hasattr(x, "is_image") else x)
    if hasattr(x, "data_vars"):
        return [*flatten_attributes(x.attrs), *_list_arrays(x.variables)]
    if isinstance(x, Mapping):
        arrays = {name: value for name, value in x.items() if hasattr(value, "ndim")}
        return [
            *flatten_attributes({name: value for name, value in x.items() if name not in arrays}),
            *_list_arrays(arrays),
        ]
    return _list_arrays({x.name or "brightness": x} if hasattr(x, "coords") else {"x": x})


def _list_arrays(arrays: Mapping[Any, Any]) -> list[Variable]:
    """List arrays of any library, each with its coordinates, its mask and its attributes."""
    variables = []
    for name, array in arrays.items():
        coordinates = getattr(array, "coords", {})
        variables += _list_arrays({key: coordinates[key].variable for key in coordinates if key != name})
        variable, mask = extract_array(array, str(name))
        if mask is not None:
            variables.append(create_variable("mask", mask, "flag"))
        variables += expand_array(variable)
    return variables


def _from_lightcone(source_name: str, lightcone: Any) -> list[Variable]:
    """List the contents of 21cmFAST 4's LightCone, laid out as they would be in its file."""
    arrays = {f"lightcones/{name}": field for name, field in lightcone.lightcones.items()}
    arrays |= {f"global_quantities/{name}": means for name, means in (lightcone.global_quantities or {}).items()}
    arrays["lightcone_distances"] = lightcone.lightcone_distances.to_value("Mpc")
    arrays["node_redshifts"] = np.array(lightcone.inputs.node_redshifts or ())
    inputs: dict[str, Any] = {"21cmFAST-version": sys.modules["py21cmfast"].__version__}
    for group in INPUTS_V4:
        values = getattr(lightcone.inputs, group).asdict()
        inputs[group] = {name.lstrip("_"): value for name, value in values.items() if value is not None}
    attributes = {"InputParameters": inputs, "last_completed_lcidx": lightcone._last_completed_lcidx}
    variables = {name: create_variable(name, values) for name, values in arrays.items()}
    return list_21cmfast_variables(Dataset(source_name, variables, attributes))
