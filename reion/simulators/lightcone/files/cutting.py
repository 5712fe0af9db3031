"""Cutting a lightcone that is longer than the model's down to the model's range of redshift."""

import dataclasses

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Variable
from reion.simulators.lightcone.files.cubes import ALONG_LINE_OF_SIGHT
from reion.simulators.lightcone.files.grid import (
    BAND_ENDS,
    find_redshift_lists,
    line_of_sight_values,
    model_span,
    redshift_tolerances,
)
from reion.simulators.lightcone.geometry import Geometry


def cut_to_band(
    source_name: str, cube: Variable, variables: list[Variable], geometry: Geometry
) -> tuple[Variable, list[Variable]]:
    """Return the cube and the other variables for the model's slices alone.

    Only one lightcone that lists the redshifts along its last axis is cut. Any other is returned as it is.
    """
    slices = geometry.shape[-1]
    if cube.values.ndim != 3 or cube.values.shape[:2] != geometry.shape[:2] or cube.values.shape[-1] == slices:
        return cube, variables
    length = cube.values.shape[-1]
    z = next(iter(find_redshift_lists(source_name, variables, length, geometry).values()), None)
    if z is None or length == geometry.cells:
        return cube, variables

    nearest, tolerance = np.abs(z - geometry.z_min).argmin(), redshift_tolerances(geometry).max()
    start = int(np.clip(nearest if z[0] < z[-1] else nearest + 1 - slices, 0, length - slices))
    if length < slices or abs(z[start : start + slices].min() - geometry.z_min) > tolerance:
        raise BadInput(
            f"{source_name} has {length} slices from z = {z.min():.3f} to {z.max():.3f}, but {model_span(geometry)} in "
            f"{slices} slices of {geometry.cell_mpc:.4g} Mpc; give a lightcone that covers all of that"
        )

    def describes_the_whole(variable: Variable) -> bool:
        if variable.canonical_name not in (*BAND_ENDS, *ALONG_LINE_OF_SIGHT) or variable.values.size > 2:
            return False
        kind, values = line_of_sight_values(source_name, variable, geometry)
        gaps = np.abs(np.subtract.outer(np.ravel(values), z[[0, -1]])) / np.abs(np.gradient(z)[[0, -1]])
        return kind == "redshift" and bool((gaps.min(1) <= 2).all())

    def cut(variable: Variable) -> Variable:
        extra = variable.values.shape[-1] - length if variable.values.ndim else -1  # 1 for the slices' edges
        if extra not in (0, 1):
            return variable
        return dataclasses.replace(variable, values=variable.values[..., start : start + slices + extra])

    return cut(cube), [cut(variable) for variable in variables if not describes_the_whole(variable)]
