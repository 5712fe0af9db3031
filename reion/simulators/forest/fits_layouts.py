"""Reading a FITS file as one set of columns and keywords, however its writer has spread them over the HDUs."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Dataset, Variable
from reion.io.formats.files import select_table
from reion.io.formats.fits import get_extension_name, read_fits
from reion.io.name_mapping import NameMapping
from reion.simulators.forest.contents import has_column
from reion.simulators.forest.spectrum_names import ANY_FLUX, ANY_WAVELENGTH, USUAL_NAMES

SPECTRAL_AXIS = re.compile(r"(WAVE|AWAV|FREQ|ENER|WAVN)(-LOG|-F2W|-W2F)?")  # types that scale with their unit
PLAIN_AXES = ("", "LINEAR", "LOGLIN", "WAVELENGTH", "LAMBDA")
UNCERTAINTY_TYPES = {"StdDevUncertainty": "error", "VarianceUncertainty": "variance", "InverseVariance": "ivar"}


def merge_hdus(path: Path, mapping: NameMapping) -> Dataset:
    """Read a spectrum's table or images, together with every other array in the file that has a value for each pixel.

    A file that holds no spectrum, such as a catalogue, gives its first table.
    """
    hdus = read_fits(path)
    images = _collect_images(hdus)
    tables = [hdu for hdu in hdus if hdu.is_table and not mapping.is_dropped(get_extension_name(hdu))]
    spectra = [table for table in tables if has_column(table.variables, mapping, ANY_WAVELENGTH)]
    spectra = [table for table in spectra if has_column(table.variables, mapping, ANY_FLUX)] or spectra
    flux_image = next((image for name, image in images.items() if has_column([name], mapping, ANY_FLUX)), None)
    # The spectrum is a table or an image. It sets the number of pixels, by which the other arrays are selected.
    if spectra:
        main = select_table([_chosen_spectrum(spectra, mapping)], USUAL_NAMES)
        header = main.attributes | _air_by_ucd(main)
        pixels = max(column.values.size for column in main.variables.values())
        tables = [main, *(table for table in tables if table not in spectra)]
    elif flux_image:
        header = hdus[0].attributes | {key.lower(): value for key, value in flux_image.attributes.items()}
        pixels = flux_image.values.size
        if pixels != max(shape := flux_image.values.shape):
            raise BadInput(f"{path} holds an image of shape {shape}; save each spectrum in a file of its own")
    elif tables:
        return select_table(tables, USUAL_NAMES)
    else:
        raise BadInput(f"{path} has neither a table nor an image named FLUX; it has: {', '.join(images) or 'nothing'}")
    columns: dict[str, Variable] = {}
    for table in tables:
        extension = get_extension_name(table)
        for name, column in table.variables.items():
            if column.values.size == pixels or (table in spectra and column.values.size > 1):
                columns[f"{extension}/{name}" if name in columns else name] = column
            elif column.values.size == 1:  # such as the redshift in SDSS's second table
                header[name if name not in header else f"{extension}.{name}"] = np.ravel(column.values)[0]
    for name, image in images.items():
        if image.values.size == pixels:
            unit = str(image.attributes.get("BUNIT", "")).strip()
            columns[f"image/{name}" if name in columns else name] = Variable(name, image.values.ravel(), unit)
    if flux_image and not spectra and not has_column(columns, mapping, ANY_WAVELENGTH):
        wavelength = _world_coordinates(path, flux_image.attributes, pixels)
        columns[wavelength.name] = wavelength
    return Dataset(str(path), columns, header | _linetools_keywords(path, header), is_table=True)


def _collect_images(hdus: list[Dataset]) -> dict[str, Variable]:
    """Return each image under the name of the column that it stands for, or else under the name of its HDU."""
    images: dict[str, Variable] = {}
    has_tables = any(hdu.is_table for hdu in hdus)
    for index, hdu in enumerate(hdus):
        for hdu_name, image in () if hdu.is_table else hdu.variables.items():
            name = UNCERTAINTY_TYPES.get(image.attributes.get("UTYPE", ""), hdu_name)
            if name in ("", "primary", "sci") and not images and (index == 0 or not has_tables):
                name = "flux"
            images[name if name and name not in images else f"hdu{index}"] = image
    return images


def _chosen_spectrum(spectra: list[Dataset], mapping: NameMapping) -> Dataset:
    """Choose among several tables of spectra: the one that the user names, or else the coadd.

    SDSS keeps single exposures beside their coadd, and PypeIt keeps a table for each object and echelle order.
    """
    chosen = [table for table in spectra if mapping.map_name(get_extension_name(table)).lower() == "coadd"]
    chosen = [table for table in chosen if mapping.has_entry(get_extension_name(table))] or chosen or spectra
    if len(chosen) > 1:
        names = [get_extension_name(table) or "(no name)" for table in chosen]
        raise BadInput(
            f"{chosen[0].source_name} holds {len(chosen)} spectra: {', '.join(names)}. Coadd them, or choose the "
            f"quasar's with {mapping.hint.format_map(names[0], 'coadd')}"
        )
    return chosen[0]


def _air_by_ucd(table: Dataset) -> dict[str, str]:
    """Return a keyword that says "air" if a column has ESO's descriptor for wavelengths in air, em.wl;obs.atmos."""
    descriptors = [str(value) for key, value in table.attributes.items() if key.startswith("tucd")]
    return {"ucd_medium": "air"} if any(re.match(r"em\.wl;.*obs\.atmos", text) for text in descriptors) else {}


def _world_coordinates(path: Path, header: Any, pixels: int) -> Variable:
    """Compute the wavelengths that an image's WCS describes, as a column `wavelength` or `wavelength_air`."""
    from astropy.wcs import WCS

    kind = str(header.get("CTYPE1", "")).strip().upper()
    has_step = any(key in header for key in ("CDELT1", "CD1_1", "PC1_1"))
    if not ("CRVAL1" in header and has_step and (kind in PLAIN_AXES or SPECTRAL_AXIS.fullmatch(kind))):
        raise BadInput(
            f"{path} has no WAVELENGTH image, nor a linear or logarithmic spectral axis (CTYPE1 is {kind!r}, "
            f"CRVAL1 {header.get('CRVAL1')})"
        )
    # The unit is withheld from astropy, so that the values stay in the file's unit, which the user may have to map.
    axis = {key: header[key] for key in ("CRVAL1", "CDELT1", "CD1_1", "PC1_1") if key in header}
    axis |= {"CTYPE1": "LINEAR" if kind in PLAIN_AXES else kind, "CRPIX1": header.get("CRPIX1", 1.0)}
    with warnings.catch_warnings(action="ignore"):
        (values,) = WCS(axis, naxis=1).wcs_pix2world(np.arange(pixels), 0)
    iraf_unit = re.search(r"units=(\w+)", str(header.get("WAT1_001", "")))
    unit = header.get("CUNIT1") or (iraf_unit and iraf_unit[1])
    is_logarithm = header.get("DC-FLAG") == 1 and not kind.endswith("-LOG")
    name = "wavelength_air" if kind.startswith("AWAV") else "wavelength"
    return Variable(name, 10**values if is_logarithm else values, str(unit or "").strip())


def _linetools_keywords(path: Path, header: Mapping[str, Any]) -> dict[str, Any]:
    """Decode the JSON in which linetools keeps its metadata and its units, and return them as keywords."""
    if not all(str(header.get(key, "")).startswith("{") for key in ("units", "metadata")):
        return {}
    try:
        units, metadata = json.loads(header["units"]), json.loads(header["metadata"])
    except ValueError as error:
        raise BadInput(f"{path}: its keywords UNITS and METADATA are not whole JSON ({error})") from None
    keywords = {key.lower(): value for key, value in metadata.items() if key.lower() not in (*header, "headers")}
    return keywords | {"units": "", "wavelength_unit": units.get("wave", ""), "flux_unit": units.get("flux", "")}
