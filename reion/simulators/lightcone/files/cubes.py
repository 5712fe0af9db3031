"""Finding the brightness temperature among a file's arrays, and working out which of its axes is which."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Variable
from reion.io.formats.packing import Unpacked
from reion.io.name_mapping import NameMapping
from reion.io.observations import wrong_shape
from reion.io.units import UnitConversionError, compute_conversion_factor, parse_unit
from reion.simulators.lightcone.files.names import find_mapped_name, parse_name
from reion.simulators.lightcone.files.variables import create_unit_error, select_variables

# The canonical names of coordinates that run along the line of sight, and across it.
ALONG_LINE_OF_SIGHT = ("redshift", "frequency", "wavelength", "distance", "line_of_sight", "channel")
ON_SKY = ("sky", "longitude", "latitude")
LINE_OF_SIGHT_PREFIXES = ("los", "z", "red", "freq", "nu_", "dist")  # how else that axis's name may start
MAX_READ_AHEAD_BYTES = 2**27
PACKING = {"fill_value": "_FillValue", "scale_factor": "scale_factor", "add_offset": "add_offset"}


@dataclasses.dataclass
class Cubes:
    """A stack of lightcones that is read from its file as it is indexed.

    Indexing gives (N, n, n, slices) in mK with the nearest slice first, whatever the order and the unit in the file.
    """

    source_name: str
    values: Any
    planes: dict[int, int]  # for some axes of `values`, the one index to take, such as that of Stokes I
    axes: list[int]  # the other axes: the stack's if there is one, the two on the sky, and the line of sight
    millikelvins: float = 1.0  # the file's unit, in mK
    farthest_first: bool = False
    _read_ahead: tuple[range, np.ndarray] | None = None  # the lightcones of the last chunk that was read

    def __len__(self) -> int:
        return self.values.shape[self.axes[0]] if len(self.axes) == 4 else 1

    def __getitem__(self, index: int | slice) -> np.ndarray:
        if not isinstance(index, slice):
            position = range(len(self))[index]
            return self[position : position + 1][0]
        wanted, per_chunk = range(len(self))[index], self._lightcones_per_chunk
        if not 0 < len(wanted) < per_chunk or wanted.step != 1:
            return self._read(index)
        if self._read_ahead is None or wanted[0] not in self._read_ahead[0] or wanted[-1] not in self._read_ahead[0]:
            start, stop = wanted.start // per_chunk * per_chunk, math.ceil(wanted.stop / per_chunk) * per_chunk
            self._read_ahead = range(start, stop), self._read(slice(start, stop))
        cached, cubes = self._read_ahead
        return cubes[wanted.start - cached.start : wanted.stop - cached.start].copy()

    @property
    def _lightcones_per_chunk(self) -> int:
        """How many lightcones to read at once, since HDF5 decompresses a whole chunk to give any part of it."""
        chunks = getattr(getattr(self.values, "stored", self.values), "chunks", None)
        if chunks is None or len(self.axes) < 4:
            return 1
        lightcone_bytes = 4 * math.prod(self.values.shape[axis] for axis in self.axes[1:])
        return min(chunks[self.axes[0]], MAX_READ_AHEAD_BYTES // lightcone_bytes)

    def _read(self, selection: slice) -> np.ndarray:
        """Read some lightcones, and convert them to the model's order of axes, direction and unit."""
        index: list[Any] = [self.planes.get(axis, slice(None)) for axis in range(self.values.ndim)]
        if len(self.axes) == 4:
            index[self.axes[0]] = selection
        try:
            raw = np.asarray(self.values[tuple(index)]).transpose(np.argsort(np.argsort(self.axes)))
        except OSError as error:
            raise BadInput(f"{self.source_name} is damaged ({error})") from None
        cubes = (raw if len(self.axes) == 4 else raw[None][selection])[..., :: -1 if self.farthest_first else 1]
        with np.errstate(over="ignore"):
            scaled = np.multiply(cubes, self.millikelvins, dtype=np.promote_types(cubes.dtype, np.float32))
            return np.ascontiguousarray(scaled, np.float32)


def find_brightness(source_name: str, variables: list[Variable], mapping: NameMapping, rsd: bool) -> Variable:
    """Return the array that holds the brightness temperature.

    That is the one whose name the user has mapped, or else one with a usual name, or else the only cube. A model with
    redshift-space distortions (`rsd`) prefers 21cmFAST's cube that has them.
    """
    arrays = [variable for variable in variables if variable.values.ndim]
    if len(arrays) == 1 and arrays[0].values.ndim < 3:
        return arrays[0]  # to be refused for its shape
    arrays = [variable for variable in arrays if variable.values.ndim >= 3]
    named = select_variables(arrays, "brightness")
    with_rsds = select_variables(arrays, "brightness_temp_with_rsds")
    picked = [variable for variable in named if find_mapped_name(variable, mapping)]
    found = picked or (with_rsds if rsd else []) or named or with_rsds or select_variables(arrays, "")
    if len(found) == 1:
        if not found[0].is_numeric:
            raise BadInput(
                f"`{found[0].name}` in {source_name} has type {found[0].values.dtype}; it must hold real numbers"
            )
        return found[0]
    listed = ", ".join(f"`{variable.name}` {variable.values.shape}" for variable in variables if variable.values.ndim)
    problem = "several arrays that could be" if found else "no array of three or more axes that is"
    raise BadInput(
        f"{source_name} has {problem} the brightness temperature; it has: {listed or 'no arrays'}"
        + (". Choose one with --map NAME=brightness" if arrays else "")
    )


def arrange_axes(source_name: str, cube: Variable, variables: list[Variable], shape: tuple[int, ...]) -> Cubes:
    """Wrap the cube as a stack of the model's shape. Its direction is set later."""
    planes, axes = axes_of(source_name, cube, variables, shape)
    if tuple(cube.values.shape[axis] for axis in axes[-3:]) != shape:
        raise wrong_shape(source_name, cube.values.shape, shape)
    values = unpacked(source_name, cube, variables)
    return Cubes(source_name, values, planes, axes, unit_in_mk(source_name, cube, variables))


def axes_of(
    source_name: str, cube: Variable, variables: list[Variable], shape: tuple[int, ...]
) -> tuple[dict[int, int], list[int]]:
    """Identify the cube's axes, as the `planes` and the `axes` of `Cubes`."""
    lengths = cube.values.shape
    dimensions = _dimensions(source_name, cube, variables)
    roles = [_axis_role(dim, variables) for dim in dimensions]
    # Axes of polarisation and axes of length one are reduced to a single plane.
    stokes_i_plane = _stokes_i(source_name, variables)
    planes = {axis: stokes_i_plane for axis, role in enumerate(roles) if role == "stokes"}
    planes |= {axis: 0 for axis, length in enumerate(lengths) if length == 1 and axis not in planes}
    free = [axis for axis in range(len(lengths)) if axis not in planes]
    if len(free) not in (3, 4) or 0 in lengths or any(lengths[axis] <= plane for axis, plane in planes.items()):
        raise wrong_shape(source_name, lengths, shape)

    along = [axis for axis in free if roles[axis] == "along"]
    along += [
        int(variable.item) % len(lengths)
        for variable in select_variables(variables, "los_axis")
        if isinstance(variable.item, int)
    ]
    if len(set(along)) > 1 or not set(along) <= set(free):
        raise BadInput(f"{source_name}: it is unclear which of the axes {dimensions} is the line of sight")
    stack_axes = []
    if len(free) == 4:
        unnamed = [axis for axis in free if not roles[axis] and axis not in along]
        named = [axis for axis in free if roles[axis] == "row"]
        stack_axes = (named or unnamed or free)[:1]
    spatial = [axis for axis in free if axis not in stack_axes]
    if not along:  # nothing names the line of sight, so go by its length, or else take the last axis
        coordinate_lengths = {variable.values.size for variable in select_variables(variables, *ALONG_LINE_OF_SIGHT)}
        off_sky = [axis for axis in spatial if roles[axis] != "across"]
        along = (
            [axis for axis in off_sky if lengths[axis] in coordinate_lengths or len(off_sky) == 1] or off_sky or spatial
        )
    sky = [axis for axis in spatial if axis != along[-1]]
    if [dimensions[axis].lower() for axis in sky] == ["y", "x"]:
        sky.reverse()
    return planes, [*stack_axes, *sky, along[-1]]


def _dimensions(source_name: str, cube: Variable, variables: list[Variable]) -> list[str]:
    """Return the name of each axis. A list of three names for a stack is taken to leave out its first axis."""
    dimensions = list(cube.dimensions or [""] * cube.values.ndim)
    for variable in select_variables(variables, "axes"):
        if not isinstance(variable.item, str):
            continue  # it gives the shape, and not names
        names = variable.text.translate(str.maketrans(",;()[]'\"", " " * 8)).split()
        names = list(names[0]) if len(names) == 1 and len(names[0]) == 3 else names  # as in "zyx"
        names = [""] * (len(dimensions) - len(names)) + names
        if len(names) != len(dimensions) or any(
            len({_axis_role(old, variables), _axis_role(new, variables)} - {""}) > 1
            for old, new in zip(dimensions, names)
        ):
            raise BadInput(
                f"{source_name} contradicts itself: `{variable.name}` is {variable.text!r}, "
                f"but its axes are {dimensions}"
            )
        dimensions = [old if _axis_role(old, variables) else new or old for old, new in zip(dimensions, names)]
    return dimensions


def _axis_role(dim: str, variables: list[Variable]) -> str:
    """Classify an axis as "along" or "across" the line of sight, "stokes", "row" (the stack's), or "" if unknown."""
    coordinates = [variable.canonical_name for variable in variables if dim and variable.dimensions == (dim,)]
    for canonical_name in (*coordinates, parse_name(dim)[0]):
        if canonical_name in ALONG_LINE_OF_SIGHT + ON_SKY:
            return "along" if canonical_name in ALONG_LINE_OF_SIGHT else "across"
        if canonical_name in ("stokes", "row"):
            return canonical_name
    return "along" if dim.lower().startswith(LINE_OF_SIGHT_PREFIXES) else ""


def _stokes_i(source_name: str, variables: list[Variable]) -> int:
    """Return the index of the total intensity: the plane labelled I (or 1, as in FITS), or without labels the first."""
    coordinates = select_variables(variables, "stokes")
    if not coordinates:
        return 0
    text = coordinates[0].text.upper().replace(".0", "")
    labels = list(text) if text == "IQUV" else text.split(",")
    if labels[0] == "0":  # the planes are only numbered
        return 0
    if not {"I", "1"} & set(labels):
        raise BadInput(f"`{coordinates[0].name}` in {source_name} is {text}, but the model takes Stokes I")
    return labels.index("I" if "I" in labels else "1")


def unit_in_mk(source_name: str, cube: Variable, variables: list[Variable]) -> float:
    """Return the size of the cube's unit in mK. A cube without a unit is taken to be in mK."""
    texts = {cube.unit, parse_name(cube.basename)[1], *re.findall("_([mu]?K)$", cube.basename)}
    texts |= {unit.text for unit in select_variables(variables, "units") if _is_unit_of_cube(unit, cube, variables)}
    texts.discard("")
    scales = set()
    for text in texts:
        try:
            scales.add(compute_conversion_factor(text, "mK"))
        except UnitConversionError:
            expected = "a brightness temperature, as in mK, K or uK"
            raise create_unit_error(source_name, cube.name, text, expected) from None
    if len(scales) > 1:
        raise BadInput(f"{source_name} contradicts itself: it gives the brightness in {' and in '.join(sorted(texts))}")
    return scales.pop() if scales else 1.0


def _is_unit_of_cube(unit: Variable, cube: Variable, variables: list[Variable]) -> bool:
    """Return whether `unit` is in a group that holds `cube`, or is a unit of brightness in a group of metadata."""
    prefix = f"{unit.group}/".lstrip("/")
    if f"{cube.name}/".startswith(prefix):
        return True
    data = select_variables(variables, "", "companion", "brightness")
    has_other_data = any(variable.values.ndim and variable.name.startswith(prefix) for variable in data)
    return not has_other_data and parse_unit(unit.text).is_equivalent(("K", "Jy", "Jy/beam", "Jy/pixel", "Jy/sr"))


def unpacked(source_name: str, cube: Variable, variables: list[Variable]) -> Any:
    """Return the values with any scale factor and offset applied. Fill values become NaN, which no model accepts."""
    packing = {}
    for variable in select_variables(variables, *PACKING):
        name, key = variable.name, PACKING[variable.canonical_name]
        applies_to_cube = key == "_FillValue" or variable.group == cube.name or cube.values.dtype.kind in "iu"
        if not applies_to_cube or not isinstance(variable.item, int | float):
            raise BadInput(f"{source_name}: it is unclear if `{name}` packs the brightness; if not, --drop {name}")
        packing[key] = variable.item
    if packing.get("scale_factor", 1) == 1 and packing.get("add_offset", 0) == 0 and "_FillValue" not in packing:
        return cube.values
    return Unpacked(cube.values, packing)
