"""Reading lightcones from FITS cubes, with astropy's WCS for the coordinates."""

import dataclasses
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Variable, flatten_attributes
from reion.io.units import parse_unit
from reion.simulators.lightcone.files.cubes import ALONG_LINE_OF_SIGHT, ON_SKY
from reion.simulators.lightcone.files.fits_beams import is_beam_card, is_beam_table, read_beam_table, read_header_beams
from reion.simulators.lightcone.files.fits_spectral_axis import (
    SPECTRAL_UNITS,
    convert_to_hertz,
    standardise_spectral_axes,
)
from reion.simulators.lightcone.files.names import parse_name
from reion.simulators.lightcone.files.sky_projection import convert_sky_to_degrees, field_centres
from reion.simulators.lightcone.files.variables import create_variable

# The FITS standard's units for axes that state none.
STANDARD_UNITS = {"longitude": "deg", "latitude": "deg", "frequency": "Hz", "wavelength": "m"}
LAYOUT_KEYS = ("BUNIT", "BSCALE", "BZERO", "BLANK")  # in the primary header, these never override an image's
MAX_BYTES_MAPPED = 2**28  # all that is read of a mapped file counts as the process's memory


class _ImageOnDisk:
    """An image that is read a piece at a time, unscaled."""

    def __init__(self, path: Path, number: int) -> None:
        from astropy.io import fits

        self.hdus = fits.open(path, memmap=False, do_not_scale_image_data=True)
        self.section = self.hdus[number].section
        self.shape, self.dtype = self.section.shape, self.section.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self[(-1,) * self.ndim]  # a file that is cut short fails here

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.section[index]

    def __del__(self) -> None:
        self.hdus.close()


def list_fits_variables(source_name: str, hdus: Any, path: Path | None = None) -> list[Variable]:
    """List the contents of astropy's HDUs. An image is named by its extension, and a column as "extension/column".

    With the `path` of their file, a large image stays there.
    """
    variables: list[Variable] = []
    images = [hdu for hdu in hdus if hdu.is_image and hdu.header["NAXIS"] >= 3]
    if not images:
        raise BadInput(f"{source_name} has no image of three or more axes, so it holds no lightcone")
    default_unit = "" if hdus[0].header["NAXIS"] else hdus[0].header.get("BUNIT", "")  # of an empty primary HDU
    has_beam_table = any(map(is_beam_table, hdus))
    coordinate_tables = {str(name).upper() for image in images for name in image.header["PS?_0"].values()}
    for number, hdu in enumerate(hdus):
        name, header = hdu.name or f"HDU{number}", hdu.header
        if any(hdu is image for image in images):
            dimensions, coordinates = _axes(source_name, header, hdus)
            canonical_name = "brightness" if name == "PRIMARY" else ""
            values = _ImageOnDisk(path, number) if path and _stays_on_disk(path, hdu) else hdu.data
            unit = str(header.get("BUNIT", default_unit)).strip()
            variables.append(Variable(name, values, unit, dimensions, canonical_name))
            metadata = [*_read_keywords(header, "BUNIT"), *read_header_beams(header, has_beam_table), *coordinates]
            variables += [dataclasses.replace(variable, name=f"{name}/{variable.name}") for variable in metadata]
        elif hdu.data is None:
            variables += [*_read_keywords(header, *LAYOUT_KEYS), *read_header_beams(header, has_beam_table)]
        elif hdu.is_image:
            values = hdu.data * header.get("BSCALE", 1) + header.get("BZERO", 0)
            variables.append(Variable(name, values, str(header.get("BUNIT", "")).strip()))
        elif is_beam_table(hdu):
            variables += read_beam_table(name, hdu)
        elif name not in coordinate_tables:  # wcslib reads those, for axes such as FREQ-TAB
            canonical_name = parse_name(name)[0] if len(hdu.columns) == 1 else ""
            for column in hdu.columns:
                values = hdu.data[column.name]
                variables.append(create_variable(f"{name}/{column.name}", values, canonical_name, column.unit or ""))
    has_redshift_list = any(variable.name.startswith("REDSHIFTS") for variable in variables)
    if has_redshift_list:  # then the WCS axis only has to be roughly right
        for index, variable in enumerate(variables):
            if variable.dimensions and variable.canonical_name in ALONG_LINE_OF_SIGHT:
                variables[index] = dataclasses.replace(variable, canonical_name="rough_axis")
    return variables


def _stays_on_disk(path: Path, hdu: Any) -> bool:
    """A gzipped image does not, since each read would unpack the file from its start."""
    return hdu.size > MAX_BYTES_MAPPED and path.suffix.lower() != ".gz"


def _read_keywords(header: Any, *excluded_keys: str) -> Iterator[Variable]:
    """Yield the keywords that have values. A comment that starts with a unit in square brackets gives that unit."""
    keywords = {}
    for key, value, comment in header.cards:
        if key in ("", "COMMENT", "HISTORY", *excluded_keys) or not isinstance(value, str | int | float):
            continue
        if is_beam_card(key, value) or (key.startswith("REST") and not value):
            continue
        if key == "BLANK" and header["BITPIX"] < 0:
            continue  # the standard gives it no meaning among floats
        match = re.match(r"\[(.+?)\]", comment)
        if match and parse_name(key)[0] in ("cell_size", "box_size", "beam"):
            value = f"{value} {match[1]}"
        keywords[key] = f"{value} m" if key == "RESTWAV" else value
    return flatten_attributes(keywords)


def _axes(source_name: str, original: Any, hdus: Any) -> tuple[tuple[str, ...], list[Variable]]:
    """Return the names of an image's axes in numpy's order, and the coordinates or cell sizes that its WCS gives."""
    from astropy.wcs import WCS

    header, count = original.copy(), original["NAXIS"]
    numbers = range(1, count + 1)
    # wcslib knows few spellings of units. Without them, it leaves the numbers as they are.
    units = [str(header.pop(f"CUNIT{n}", "")).strip() for n in numbers]
    if header["CD?_?"] and not header["PC?_?"]:
        for n in numbers:  # radio cubes often have a CD matrix for the sky alone
            if not header[f"CD{n}_?"] and f"CDELT{n}" in header:
                header[f"CD{n}_{n}"] = header[f"CDELT{n}"]
    has_step = [bool(f"CDELT{n}" in header or header[f"CD{n}_?"] or header[f"PC{n}_?"]) for n in numbers]
    convert_sky_to_degrees(header, units)
    standardise_spectral_axes(source_name, header, units)
    has_table = bool(header["PS?_0"])
    with warnings.catch_warnings(action="ignore"):  # astropy warns of dates and other keywords that it repairs
        wcs = WCS(header, hdus if has_table else None, naxis=count if header.get("WCSAXES", count) > count else None)
        matrix = wcs.pixel_scale_matrix
    names = [kind.split("-")[0] for kind in wcs.wcs.ctype]
    canonical_names = ["frequency" if name in SPECTRAL_UNITS else parse_name(name)[0] for name in names]
    dimensions, variables = [], []
    for pixel in range(count):
        worlds = np.flatnonzero(np.abs(matrix[:, pixel]) > 1e-8 * np.abs(matrix).max(1))
        has_line_of_sight = any(canonical_names[world] in ALONG_LINE_OF_SIGHT for world in worlds)
        if len(worlds) != 1 and (len(worlds) != 2 or has_line_of_sight):
            raise BadInput(
                f"{source_name}: its WCS mixes the line of sight with the sky on axis {pixel + 1}; regrid it"
            )
        world, length = worlds[np.abs(matrix[worlds, pixel]).argmax()], header[f"NAXIS{pixel + 1}"]
        name, canonical_name = names[world] or f"AXIS{world + 1}", canonical_names[world]
        dimensions.append(name)
        unit = units[world] or STANDARD_UNITS.get(canonical_name, "")
        if canonical_name != "stokes" and (length == 1 or not has_step[world] or canonical_name == "row"):
            continue
        pixels = np.tile(wcs.wcs.crpix, (length, 1))
        pixels[:, pixel] = np.arange(1, length + 1)
        step = np.linalg.norm(matrix[:, pixel])
        if canonical_name == "stokes" and f"CRVAL{world + 1}" not in header:
            continue
        is_longest = all(length > original[f"NAXIS{n}"] for n in numbers if n != pixel + 1)
        if not canonical_name and _is_sky_unit(unit) and is_longest:
            canonical_name = "line_of_sight"
        if canonical_name in ON_SKY or (not canonical_name and _is_sky_unit(unit)):
            if unit or step != 1:
                variables.append(create_variable(f"CDELT{world + 1}", step, "cell_size", unit))
        elif canonical_name or unit or (step != 1 and is_longest):
            values = wcs.wcs_pix2world(pixels, 1)[:, world]
            if name in SPECTRAL_UNITS:
                values, unit = convert_to_hertz(wcs, world, values), "Hz"
            elif not canonical_name and parse_unit(unit).is_equivalent("Hz"):
                canonical_name = "frequency"
            variables.append(Variable(name, values, unit, (name,), canonical_name))
    celestial = [wcs.wcs.lng, wcs.wcs.lat]
    if wcs.wcs.lng >= 0 and all(has_step[world] and units[world] == "deg" for world in celestial):
        on_sky = np.flatnonzero(np.abs(matrix[celestial]).sum(0))[::-1]
        if len(on_sky) == 2:
            variables += field_centres(wcs, on_sky, [header[f"NAXIS{pixel + 1}"] for pixel in on_sky])
    return tuple(dimensions[::-1]), variables


def _is_sky_unit(unit: str) -> bool:
    """Return whether a unit is an angle or a cosmological length."""
    known = parse_unit(unit, little_h=1)
    return known.is_equivalent("rad") or (known.is_equivalent("pc") and known.to("pc") >= 1)
