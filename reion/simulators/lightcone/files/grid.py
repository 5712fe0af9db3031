"""Checks of a lightcone's geometry against the model's: its band, its direction, the size of its cells and its beam."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.cosmology.background import redshift_at_distance
from reion.io.cosmology_check import Difference
from reion.io.dataset import Variable
from reion.simulators.lightcone.files.cubes import ALONG_LINE_OF_SIGHT, ON_SKY
from reion.simulators.lightcone.files.variables import (
    create_unit_error,
    create_variable_error,
    infer_frequency_unit,
    read_quantity,
    select_variables,
)
from reion.simulators.lightcone.geometry import LINE_HZ, Geometry

CELL_TOLERANCE = 0.01
REDSHIFT_TOLERANCE = 0.005  # of the band, but at least a slice; cosmologies differ in their radiation
ROUGH_TOLERANCE = 0.25  # of the band, for an evenly spaced axis that a list of the slices' redshifts overrides
MAX_BEAM_CELLS = 0.2  # a Gaussian of this FWHM takes under 4% from the amplitude at the Nyquist frequency
NAMES_IN_DEGREES = ("bmaj", "bmin", "fov")  # any other size without a unit is in Mpc
# For each kind of single value, the slices that it may refer to.
BAND_ENDS = {"z_min": [0], "z_max": [-1], "z_limit": [0, -1], "min_frequency": [-1], "max_frequency": [0]}


def check_band(source_name: str, variables: list[Variable], geometry: Geometry) -> tuple[list[Difference], bool]:
    """Return how the file's band differs from the model's, and whether its farthest slice comes first."""
    differences, farthest_first, slices = [], {}, geometry.shape[-1]
    has_slice_list = any(axis.values.size >= slices for axis in select_variables(variables, "redshift", "frequency"))
    for variable in select_variables(variables, *ALONG_LINE_OF_SIGHT, *BAND_ENDS, "rough_axis", "rest_frequency"):
        if variable.canonical_name == "channel" and variable.values.size == 1:
            continue  # such as the text card SLICE of spectral-cube
        kind, values = line_of_sight_values(source_name, variable, geometry)
        if variable.canonical_name == "rest_frequency":
            problems = []
            if not abs(values) < 1e-3:
                problems = [f"is {LINE_HZ / (1 + values) / 1e6:.6g} MHz, not the 21-cm line's"]
        elif values.size <= 2:
            limit_problems = _compare_band_limits(variable.canonical_name, values, geometry, has_slice_list)
            problems = list(limit_problems) if kind == "redshift" else []
        elif values.shape[-1] not in (slices, slices + 1):
            problems = [f"states {values.shape[-1]} redshifts for {slices} slices"]
        else:
            lists = np.unique(values.reshape(-1, values.shape[-1]), axis=0)  # a stack may have one per lightcone
            farthest_first[variable.name] = bool(lists[0, 0] > lists[0, -1])
            lists = lists[:, :: -1 if farthest_first[variable.name] else 1]
            if kind == "depth":
                problems = list(_compare_cell_size(np.diff(lists), "Mpc", geometry, values.shape[-1]))
            else:
                centres = lists if lists.shape[1] == slices else (lists[:, 1:] + lists[:, :-1]) / 2
                tolerance = ROUGH_TOLERANCE if variable.canonical_name == "rough_axis" else REDSHIFT_TOLERANCE
                problems = [
                    text for z in centres if kind == "redshift" for text in _compare_slices(z, geometry, tolerance)
                ]
        differences += [Difference(variable.name, text) for text in problems[:1]]
    if len(set(farthest_first.values())) > 1:
        claims = [
            f"`{name}` puts the {'farthest' if far else 'nearest'} slice first" for name, far in farthest_first.items()
        ]
        raise BadInput(
            f"{source_name} contradicts itself: {'; '.join(claims)}. Leave out the wrong one with --drop NAME"
        )
    return differences, any(farthest_first.values())


def line_of_sight_values(source_name: str, variable: Variable, geometry: Geometry) -> tuple[str, np.ndarray]:
    """Interpret a coordinate along the line of sight, and return its kind and its values.

    The kind is "redshift", to which frequencies, wavelengths and distances are converted; "depth", in Mpc from an
    arbitrary origin; or "index", the number of a slice.
    """
    from astropy import units

    given, canonical_name = read_quantity(source_name, variable, geometry.cosmology.h), variable.canonical_name
    if given.unit == units.one:
        values = given.value
        is_index = values.ndim == 1 and values.min() in (0, 1) and (np.abs(np.diff(values)) == 1).all()
        may_be_redshift = 1 < values.min() <= values.max() < 50
        if canonical_name == "channel" or (is_index and canonical_name in ("line_of_sight", "rough_axis")):
            return "index", values
        if "frequency" in canonical_name:
            given = values * infer_frequency_unit(values)
        elif canonical_name == "wavelength":
            given = values * (units.m if values.max() < 21 else units.cm)
        elif canonical_name == "distance" or (canonical_name == "line_of_sight" and not may_be_redshift):
            given = values * units.Mpc
        else:
            return "redshift", values
    if given.unit.is_equivalent(units.Mpc) and given.unit.to(units.pc) >= 1:
        mpc, cosmology = given.to_value(units.Mpc), geometry.cosmology
        if mpc.min() <= 2 * geometry.boxes * geometry.box_mpc and mpc.min() < cosmology.distance(geometry.z_min) / 2:
            return "depth", mpc
        # The file does not say whether its distances allow for radiation and neutrinos.
        candidates = [redshift_at_distance(cosmology.h, cosmology.omega_m, full)(mpc) for full in (False, True)]
        return "redshift", min(candidates, key=lambda z: abs(z.min() - geometry.z_min))
    if not given.unit.is_equivalent(units.Hz, units.spectral()):
        raise create_unit_error(
            source_name, variable.name, str(given.unit), "a redshift, frequency, wavelength or distance"
        )
    with np.errstate(divide="ignore"):
        return "redshift", LINE_HZ / np.asarray(given.to_value(units.Hz, units.spectral())) - 1


def find_redshift_lists(
    source_name: str, variables: list[Variable], length: int, geometry: Geometry
) -> dict[str, np.ndarray]:
    """Return, by name, each coordinate that gives the redshifts of `length` slices."""
    redshift_lists = {}
    for variable in select_variables(variables, *ALONG_LINE_OF_SIGHT):
        if variable.values.shape == (length,):
            kind, values = line_of_sight_values(source_name, variable, geometry)
            if kind == "redshift":
                redshift_lists[variable.name] = values
    return redshift_lists


def model_span(geometry: Geometry) -> str:
    """Describe the model's range of redshift, for a message."""
    return f"the model spans {geometry.slice_redshifts[0]:.3f} to {geometry.slice_redshifts[-1]:.3f}"


def redshift_tolerances(geometry: Geometry, tolerance: float = REDSHIFT_TOLERANCE) -> np.ndarray:
    """Return how far in redshift each slice may be from the model's."""
    return np.gradient(geometry.slice_redshifts) * max(1.05, tolerance * geometry.shape[-1])


def _compare_slices(given: np.ndarray, geometry: Geometry, tolerance: float) -> Iterator[str]:
    """Yield the problem, if there is one, with a list of the slices' redshifts."""
    expected = geometry.slice_redshifts
    close = np.abs(given - expected) <= redshift_tolerances(geometry, tolerance)
    if not close[[0, -1]].all():
        yield f"spans z = {given[0]:.3f} to {given[-1]:.3f}, but {model_span(geometry)}"
    elif not close.all():
        worst = np.abs(given - expected).argmax()
        yield (
            f"puts slice {worst} at z = {given[worst]:.3f}, but the model has it at {expected[worst]:.3f}: its "
            f"slices are {geometry.cell_mpc:.4g} Mpc apart, not even in frequency or redshift. Regrid the cube "
            "or, if only its axis is rough, list each slice's redshift (in FITS, as an extension named REDSHIFTS)"
        )


def _compare_band_limits(
    canonical_name: str, given: np.ndarray, geometry: Geometry, has_slice_list: bool
) -> Iterator[str]:
    """Yield the problem, if there is one, with one or two redshifts that describe the band.

    Two values are its ends. One value, unless its name says which end, may also be the middle or the 21-cm line.
    """
    expected = geometry.slice_redshifts
    tolerance = 1.5 * redshift_tolerances(geometry).max()  # they may be rounded, or edges
    if given.size == 2:
        if not (np.abs(np.sort(given) - expected[[0, -1]]) <= tolerance).all():
            yield f"spans z = {given.min():.3f} to {given.max():.3f}, but {model_span(geometry)}"
        return
    ends = expected[[0, -1]]
    middles = [np.median(expected), ends.mean(), 1 / np.mean(1 / (1 + ends)) - 1]
    allowed = np.r_[expected if has_slice_list else ends, middles]
    if canonical_name in BAND_ENDS:
        allowed = expected[BAND_ENDS[canonical_name]]
    if not (np.abs(allowed - given) <= tolerance).any() and not (canonical_name == "frequency" and abs(given) < 1e-3):
        yield f"is at z = {given:.3f}, but {model_span(geometry)}"


def check_cells(source_name: str, variables: list[Variable], geometry: Geometry) -> Iterator[Difference]:
    """Yield how the file's cells, box, sky coordinates and beam differ from the model's."""
    h = geometry.cosmology.h
    counts = select_variables(variables, "cells")
    cell_count = read_quantity(source_name, counts[0], h).value.min() if counts else geometry.cells
    # A single value only says where the field is.
    coordinates = [variable for variable in select_variables(variables, *ON_SKY) if variable.values.size > 1]
    latitudes = [_sky_size(source_name, axis, h)[0].mean() for axis in select_variables(coordinates, "latitude")]
    for variable in coordinates + select_variables(variables, "cell_size", "box_size", "beam", "beam_minor"):
        values, unit = _sky_size(source_name, variable, h)
        if variable.canonical_name.startswith("beam"):
            problems = _compare_beam(values, unit, geometry)
        elif variable.canonical_name == "cell_size":
            problems = _compare_cell_size(values, unit, geometry)
        elif variable.canonical_name == "box_size":
            sides = np.sort(values.ravel())
            is_whole_cone = sides.size == 3 and sides[2] > sides[0]
            problems = _compare_cell_size(sides / (geometry.shape if is_whole_cone else cell_count), unit, geometry)
        elif values.ndim > 1 or len(values) - geometry.cells not in (0, 1):
            raise create_variable_error(
                source_name, variable, f"has shape {values.shape}, which is not that of a side of the sky"
            )
        elif variable.canonical_name == "sky" and not variable.unit and (np.abs(np.diff(values)) == 1).all():
            continue  # it is only the index of a pixel
        else:
            steps = np.diff(values)
            if variable.canonical_name == "longitude" and unit == "rad":
                steps = np.diff(np.unwrap(values)) * np.cos(latitudes[0] if latitudes else 0)
            problems = _compare_cell_size(steps, unit, geometry, len(values))
        yield from (Difference(variable.name, text) for text in problems)


def check_channel_width(source_name: str, variables: list[Variable], geometry: Geometry) -> Iterator[Difference]:
    """Yield a difference for a channel width that none of the model's slices has. Without a unit, Hz to MHz will do."""
    h = geometry.cosmology.h
    for variable in select_variables(variables, "channel_width"):
        width, expected = read_quantity(source_name, variable, h), -np.diff(LINE_HZ / (1 + geometry.slice_redshifts))
        is_hz = width.unit.is_equivalent("Hz")
        hz = np.abs(width.to_value("Hz") if is_hz else np.multiply.outer(width.value, [1, 1e3, 1e6]))
        if not ((0.95 * expected.min() <= hz) & (hz <= 1.05 * expected.max())).any():
            expected_text = f"{expected.min() / 1e6:.4g} to {expected.max() / 1e6:.4g} MHz"
            yield Difference(variable.name, f"is {width.mean():.4g}, but the model's slices are {expected_text} apart")


def _sky_size(source_name: str, variable: Variable, h: float) -> tuple[Any, str]:
    """Return a size on the sky, and its unit, which is "Mpc" or "rad"."""
    given = read_quantity(source_name, variable, h)
    if given.unit.is_unity():
        is_angle = variable.canonical_name in ("longitude", "latitude") or variable.basename.lower() in NAMES_IN_DEGREES
        return (np.radians(given.value), "rad") if is_angle else (np.asarray(given.value), "Mpc")
    for unit in ("Mpc", "rad"):
        if given.unit.is_equivalent(unit):
            return np.asarray(given.to_value(unit)), unit
    raise create_unit_error(source_name, variable.name, str(given.unit), "a comoving length or an angle")


def _in_mpc(size: float, unit: str, geometry: Geometry) -> tuple[float, float, str]:
    """Return a size in Mpc at the near and at the far end of the lightcone, and a description for messages."""
    if unit == "Mpc":
        return size, size, f"{size:.4g} Mpc"
    near, far = size * geometry.cosmology.distance(geometry.slice_redshifts[[0, -1]])
    return near, far, f"{60 * np.degrees(size):.4g} arcmin, which is {near:.4g} to {far:.4g} Mpc"


def _compare_cell_size(steps: np.ndarray, unit: str, geometry: Geometry, points: int = 0) -> Iterator[str]:
    """Yield the problem, if there is one, with steps that should each be one cell.

    `points` is the length of the coordinate with these steps, which may run from face to face of the box.
    """
    cell = geometry.cell_mpc
    allowed = [cell, cell * points / (points - 1)] if points else [cell]
    for step in np.abs(steps).min(), np.abs(steps).max():
        near, far, words = _in_mpc(step, unit, geometry)
        if not any(near * (1 - CELL_TOLERANCE) <= size <= far * (1 + CELL_TOLERANCE) for size in allowed):
            yield f"gives cells of {words}, but the model has {cell:.4g} Mpc"
            return


def _compare_beam(widths: np.ndarray, unit: str, geometry: Geometry) -> Iterator[str]:
    """Yield a problem if the beam is wide enough to have smoothed the model's cells."""
    _, far, words = _in_mpc(np.nanmax(widths), unit, geometry)
    if far > MAX_BEAM_CELLS * geometry.cell_mpc:
        yield (
            f"gives a beam of {words}, but the model takes cells of {geometry.cell_mpc:.4g} Mpc that are not smoothed "
            "(a model with a telescope takes the uniformly weighted dirty image, whose fitted beam can be waived)"
        )
