"""The names that users give to a lightcone's arrays and metadata, and their canonical names."""

import dataclasses
import re

import numpy as np

from hpc.errors import BadInput
from reion.io.cosmology_check import COSMOLOGY_ALIASES, normalise_name
from reion.io.dataset import Variable
from reion.io.name_mapping import NameMapping, list_path_names
from reion.simulators.lightcone.engines.py21cmfast_options import DEFAULTS, RENAMED, SWITCHES

# Each canonical name, and its other names. Case and punctuation are ignored. A "companion" is an array
# that is recognised but not needed, and "row" is the axis along which lightcones are stacked.
ALIASES = {
    "brightness": "brightness_temp brightness_temperature Tb dTb delta_Tb delta_T T21 dT21 dT lightcone cube data sci",
    "brightness_temp_with_rsds": "",
    "los_velocity": "",
    "tau_21": "",
    "companion": "x_hi xH xH_box x_hii xfrac neutral_fraction ionized_fraction density overdensity delta velocity "
    "velocity_x velocity_y velocity_z spin_temperature Ts Ts_box kinetic_temperature z_reion z_re_box "
    "theta seed seeds mean_brightness global_signal global_xH",
    "node_redshifts": "",
    "21cmfast_version": "py21cmfast_version",
    "units": "unit bunit temperature_unit temperature_units T_unit T_units",
    "axes": "dims dimensions axis_order axis_names dim_names",
    "los_axis": "line_of_sight_axis",
    "redshift": "redshifts zs z_arr z_array z_list z_vals z_values z_lc zz lc_redshifts lightcone_redshifts "
    "slice_redshifts z_slices z_edges z_range redshift_range z_centre z_center z_mid zopt",
    "frequency": "frequencies freq freqs nu nus nu_obs freq_array freq_range frequency_range central_frequency",
    "wavelength": "wavelengths wave lambda lam",
    "distance": "distances dist depth chi comoving_distance comoving_distances lc_distances lightcone_distances "
    "lightcone_coords los_distance",
    "line_of_sight": "z los",
    "channel": "channels chan slice slices",
    "z_min": "min_redshift redshift_min z_low z_lo z_near",
    "z_max": "max_redshift redshift_max z_high z_hi z_far",
    "z_limit": "z_start z_end start_redshift end_redshift",
    "min_frequency": "freq_min frequency_min min_freq nu_min f_min",
    "max_frequency": "freq_max frequency_max max_freq nu_max f_max",
    "channel_width": "chan_width delta_nu dnu df delta_f dfreq freq_resolution",
    "rest_frequency": "restfrq restfreq restwav",
    "cell_size": "cell cell_length pixel pixel_size pixel_scale pixsize pixscale voxel_size resolution dx dy "
    "lowres_cell_size",
    "box_size": "box box_len box_length L_box Lx Ly fov field_of_view",
    "cells": "HII_DIM n_cells",
    "sky": "x y x_coords y_coords",
    "longitude": "ra glon",
    "latitude": "dec glat",
    "stokes": "pol polarization polarisation",
    "row": "rows sample samples realisation realization observation obs sim simulation batch",
    "mask": "masks",
    "flag": "flags flagged bad rfi rfi_flags dq",
    "valid": "good",
    "weight": "weights nsamples",
    "beam": "bmaj bmmaj cleanbmj beam_major beam_fwhm beam_size fwhm psf_fwhm smoothing smoothing_scale",
    "beam_minor": "bmin bmmin cleanbmn",
    "beam_angle": "bpa bmpa cleanbpa",
    "fill_value": "missing_value blank nodata",
    "scale_factor": "bscale",
    "add_offset": "bzero",
    "complete": "completed finished",
    **COSMOLOGY_ALIASES,
    "OMk": "omega_k Ok0",
    "R_BUBBLE_MAX": "r_max",
    "HII_EFF_FACTOR": "zeta",
    "ION_Tvir_MIN": "log10_tvir",
    "log10_zeta": "",
    "include_dvdr_in_tau21": "T_USE_VELOCITIES",
    "apply_rsds": "rsd rsds",
}
UNIT_AT_END = re.compile(
    r"(?P<stem>.+?)[_ ]+[\[(]?(?:in_)?(?P<unit>[kmg]?hz|[mu]?k|c?m|c?[kmg]pc(?:[_/]?h)?|deg|arcmin|arcsec|rad)[\])]?",
    re.IGNORECASE,
)
PREFIX = re.compile(r"^(?:cosmo(?:logy)?|simulator|(?:cosmo|user|astro)_params|flag_options)[._ ]", re.IGNORECASE)
UNIT_OF = re.compile(r"(?P<stem>.+?)_units?", re.IGNORECASE)
UNIT_ENTRY = re.compile(r"(?<![^/])units?/(?P<stem>[^/]+)$", re.IGNORECASE)
BLANK_VALUES = ("", "none", "null", "nan", "n/a")
LENGTHS = ("distance", "cell_size", "box_size", "sky")

_OPTIONS = {*DEFAULTS, *RENAMED, *SWITCHES} - {"FILTER", "wl"}  # outside 21cmFAST's files, these mean other things
_CANONICAL_NAMES = {normalise_name(name): name for name in _OPTIONS} | {"w0": "wl"}
_CANONICAL_NAMES |= {
    normalise_name(alias): name for name, aliases in ALIASES.items() for alias in (name, *aliases.split())
}


def parse_name(name: str) -> tuple[str, str]:
    """Return the canonical name of `name`, and the unit that it ends with. Either may be empty.

    >>> parse_name("Omega_M"), parse_name("freq_MHz"), parse_name("seeing")
    (('omega_m', ''), ('frequency', 'MHz'), ('', ''))
    """
    name = PREFIX.sub("", name)
    if name in _OPTIONS:
        return name, ""
    if normalise_name(name) in _CANONICAL_NAMES:
        return _CANONICAL_NAMES[normalise_name(name)], ""
    if (match := UNIT_AT_END.fullmatch(name)) and normalise_name(match["stem"]) in _CANONICAL_NAMES:
        return _CANONICAL_NAMES[normalise_name(match["stem"])], match["unit"]
    if (match := UNIT_OF.fullmatch(name)) and parse_name(match["stem"])[0] == "brightness":
        return "units", ""
    return "", ""


def bind_mapping(mapping: NameMapping, variables: list[Variable]) -> NameMapping:
    """Return `mapping` for the file with these `variables`."""
    names, units = set(), set()
    for variable in variables:
        names |= {*list_path_names(variable.name), *variable.dimensions}
        units.add(variable.unit)
        if "unit" in variable.basename.lower() and variable.values.size == 1:
            units.add(variable.text)
    return mapping.bind(names, units)


def find_mapped_name(variable: Variable, mapping: NameMapping) -> str | None:
    """Return what the user has mapped the path or the basename of `variable` to, or None."""
    return mapping.get_target(variable.name) or mapping.get_target(variable.basename)


def _rename_unit_entry(variable: Variable) -> Variable:
    """Rename an entry of a dict of units, "units/freq", to "freq_unit"."""
    name = UNIT_ENTRY.sub(r"\g<stem>_unit", variable.name)
    return variable if variable.is_numeric else dataclasses.replace(variable, name=name)


def resolve_names(variables: list[Variable], mapping: NameMapping) -> list[Variable]:
    """Apply a bound `mapping`, and fill in the canonical name and the unit of each variable that it does not drop."""
    variables = [_rename_unit_entry(variable) for variable in variables if mapping.map_variable(variable)]
    units_by_stem = {
        match["stem"].lower(): variable.text
        for variable in variables
        if (match := UNIT_OF.fullmatch(variable.basename))
    }
    resolved = []
    for variable in variables:
        mapped_name = find_mapped_name(variable, mapping)
        name, unit_in_name = parse_name(mapped_name or variable.basename)
        if mapped_name and not name:
            raise BadInput(
                f"--map {variable.name}={mapped_name}: {mapped_name!r} is not one of the meanings {', '.join(ALIASES)}"
            )
        if not mapped_name:
            is_main_array = variable.basename == "x" and variable.values.ndim >= 3
            name = "brightness" if is_main_array else variable.canonical_name or name
        if name == "units":
            variable = dataclasses.replace(variable, values=np.asarray(mapping.map_unit(variable.text)))
        if name in ALIASES and variable.values.size == 1 and variable.text.lower() in BLANK_VALUES:
            continue
        unit = variable.unit or unit_in_name or units_by_stem.get(variable.basename.lower(), "")
        if not unit and name not in ("", "brightness"):
            alias_units = (text for stem, text in units_by_stem.items() if parse_name(stem)[0] == name)
            unit = next(alias_units, units_by_stem.get("length", "") if name in LENGTHS else "")
        # An axis keeps its name when its coordinate is dropped.
        dimensions = tuple(mapping.get_target(dimension) or dimension for dimension in variable.dimensions)
        resolved.append(
            dataclasses.replace(variable, canonical_name=name, unit=mapping.map_unit(unit), dimensions=dimensions)
        )
    return resolved
