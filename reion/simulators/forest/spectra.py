"""Reading one quasar's spectrum, in vacuum Å and in units of its continuum. All its metadata is used or checked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Dataset
from reion.io.name_mapping import NameMapping
from reion.simulators.forest.contents import UNUSED, Contents, MetadataValue
from reion.simulators.forest.instrument import FWHM_PER_SIGMA, LIGHT_KMS, RESOLUTION_RANGE
from reion.simulators.forest.spectrum_names import VOCABULARY, writer_meanings
from reion.simulators.forest.spectrum_units import fluxes, wavelengths

REDSHIFT_RANGE = (1.5, 12.0)
QUASAR_REDSHIFT_TOLERANCE = 0.01
RESOLUTION_TOLERANCE = 0.05
# The brighter pixels of a normalised forest lie in this range; flux in physical units seldom does.
NORMALISED_RANGE = (1e-3, 5.0)
UNABSORBED_REST_RANGE = (1270.0, 1380.0)  # Å; the flux is about the continuum here
UNABSORBED_RANGE = (0.7, 1.4)
MAX_MASKED_FRACTION = 0.5  # beyond this, a mask is likely to mean the opposite


class Spectrum(NamedTuple):
    """One quasar's spectrum. Wavelengths rise and are in Å in vacuum. Flux and error are in units of the continuum."""

    name: str
    redshift: float
    resolution: float | None
    wavelength: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    left_out: dict[str, np.ndarray]  # for each cause, the pixels that it makes unusable
    without_wavelength: int  # the number of masked pixels with no wavelength, which are not in these arrays
    unused: list[str]  # the columns that are understood but not needed

    @property
    def usable(self) -> np.ndarray:
        """Whether each pixel is to be used."""
        return ~np.any(list(self.left_out.values()), axis=0)


def read_spectrum(
    table: Dataset, mapping: NameMapping, window: np.ndarray, given: Mapping[str, Sequence[MetadataValue]]
) -> Spectrum:
    """Read a spectrum from the columns and keywords of its file.

    Args:
        window: the survey's first and last wavelength in Å. A resolution that varies from pixel to pixel is taken as
            its median there.
        given: what command-line options and a catalogue say about `redshift`, `resolution` and `normalised`.
    """
    kept = [name for name in table.variables if not mapping.is_dropped(name)]
    contents = Contents(table, mapping, VOCABULARY, writer_meanings(kept, table.attributes))
    contents.require_understood()
    used = [name for name, meaning in contents.meanings.items() if meaning != UNUSED]
    lengths = {name: len(table.read_vector(name)) for name in used}
    if len(set(lengths.values())) > 1:
        raise BadInput(f"{table.source_name}: its columns differ in length: {lengths}")

    def metadata(meaning: str) -> list[MetadataValue]:
        keywords = contents.find_keywords(f"{meaning}|(.*[.])?({VOCABULARY[meaning]})")
        return [*given.get(meaning, ()), *keywords]

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        wavelength = wavelengths(contents)
        is_normalised = _is_normalised(contents, metadata("normalised") + _constant_columns(contents, "normalised"))
        redshift = _redshift(contents, metadata("redshift") + _constant_columns(contents, "redshift"))
        flux, error, continuum = fluxes(contents, wavelength)
        flux, error = flux / continuum, error / continuum
        invalid = ~(np.isfinite(flux) & np.isfinite(error) & (error > 0) & (continuum > 0))
        left_out = _masked_pixels(contents, invalid) | {
            "without a finite flux, or a positive error and continuum": invalid
        }
        resolution = _resolution(contents, metadata("resolution") + _pixel_resolutions(contents, wavelength, window))
    usable = ~np.any(list(left_out.values()), axis=0)
    has_wavelength = np.isfinite(wavelength) & (wavelength > 0)
    distinct = np.flatnonzero(usable & has_wavelength)[
        np.unique(wavelength[usable & has_wavelength], return_index=True)[1]
    ]
    if len(wrong := np.setdiff1d(np.flatnonzero(usable), distinct)):
        raise BadInput(
            f"{table.source_name}: the wavelengths of unmasked pixels must be positive, with no value missing or "
            f"repeated, but that of row {wrong[0] + 1} is {wavelength[wrong[0]]:.7g}"
        )
    _require_normalised(contents, wavelength[usable] / (1 + redshift), flux[usable], is_normalised)
    order = np.flatnonzero(has_wavelength)[np.argsort(wavelength[has_wavelength])]
    if not len(order):
        raise BadInput(f"{table.source_name} has no pixel with a positive wavelength")
    return Spectrum(
        name=table.source_name,
        redshift=redshift,
        resolution=resolution,
        wavelength=wavelength[order],
        flux=flux[order],
        error=error[order],
        left_out={cause: pixels[order] for cause, pixels in left_out.items()},
        without_wavelength=int((~has_wavelength).sum()),
        unused=contents.find_all(UNUSED),
    )


def _constant_columns(contents: Contents, meaning: str) -> list[MetadataValue]:
    """Return the values of columns, such as a redshift, that repeat one number for every pixel."""
    entries = []
    for name in contents.find_all(meaning):
        values = np.unique(contents.table.read_vector(name))
        if len(values) > 1:
            raise BadInput(
                f"{contents.path}: `{name}` runs from {values[0]:g} to {values[-1]:g}, but a quasar has one "
                f"{meaning}; leave it out with {contents.mapping.hint.format_drop(name)}"
            )
        entries.append(MetadataValue(name, f"the column `{name}`", values[0]))
    return entries


def _redshift(contents: Contents, entries: list[MetadataValue]) -> float:
    """Return the quasar's redshift, on which all entries must agree."""
    redshift = contents.consistent_value("redshift", entries, atol=QUASAR_REDSHIFT_TOLERANCE)
    if redshift is None or not REDSHIFT_RANGE[0] <= redshift <= REDSHIFT_RANGE[1]:
        raise BadInput(
            f"{contents.path} needs its quasar's redshift, from {REDSHIFT_RANGE[0]:g} to {REDSHIFT_RANGE[1]:g} (it "
            f"has {redshift}): give --redshift for each spectrum, a REDSHIFT keyword, or a catalogue"
        )
    return redshift


def _resolution(contents: Contents, entries: list[MetadataValue]) -> float | None:
    """Return the resolving power R, on which all entries must agree, or None if there is no entry."""
    for entry in entries:
        if not RESOLUTION_RANGE[0] <= entry.number() <= RESOLUTION_RANGE[1]:
            advice = f"; leave it out with {contents.mapping.hint.format_drop(entry.name)}" if entry.name else ""
            raise BadInput(
                f"{entry.origin} is {entry.number():g}, but a resolution R = λ/FWHM must be from "
                f"{RESOLUTION_RANGE[0]} to {RESOLUTION_RANGE[1]:,}{advice}"
            )
    return contents.consistent_value("resolution", entries, rtol=RESOLUTION_TOLERANCE)


def _pixel_resolutions(contents: Contents, wavelength: np.ndarray, window: np.ndarray) -> list[MetadataValue]:
    """Return the median R within the window, from each column that gives a resolution or a line width."""
    entries = []
    for name in contents.find("resolution", "wresl", "wdisp"):
        values, unit, meaning = contents.table.read_vector(name), contents.unit(name), contents.meanings[name]
        inside = (wavelength >= window[0]) & (wavelength <= window[1]) & (values > 0)
        if inside.sum() < 2:
            continue
        if unit is not None and unit.is_equivalent("km/s"):
            width = values * unit.to("km/s") / LIGHT_KMS
        elif meaning == "wresl" or (unit is not None and unit.is_equivalent("Angstrom")):
            width = values * contents.unit_factor(name, "Angstrom") / wavelength
        elif meaning == "wdisp":
            pixels = contents.unit_factor(name, "pixel" if unit == "pixel" else "")
            width = values * pixels * np.median(np.diff(np.log(np.sort(wavelength[inside]))))
        else:
            width = 1 / (values * contents.unit_factor(name, ""))
        resolving_power = 1 / np.median(width[inside]) / (FWHM_PER_SIGMA if meaning == "wdisp" else 1)
        entries.append(MetadataValue(name, f"R by the column `{name}`", resolving_power))
    return entries


def _is_normalised(contents: Contents, entries: list[MetadataValue]) -> bool:
    """Return whether the flux is already divided by the continuum. If it is not, the file must have a continuum."""
    as_numbers = [entry._replace(value=int(entry.boolean())) for entry in entries]
    is_normalised, continuum = bool(contents.consistent_value("normalisation", as_numbers)), contents.find("continuum")
    if not continuum and not is_normalised:
        raise BadInput(
            f"{contents.path} has no continuum (its columns are {', '.join(contents.table.variables)}). Add a "
            "`continuum` column with the quasar's unabsorbed flux, in the units of `flux`, or name one with "
            f"{contents.mapping.hint.format_map('NAME', 'continuum')}; or, if flux and error are already divided "
            "by it, say so with --normalised, or with a `normalised` column in the catalogue"
        )
    if continuum and is_normalised:
        level = contents.table.read_vector(continuum[0])
        if not np.allclose(level[level > 0], 1):
            raise BadInput(
                f"{contents.path} is normalised, by {entries[0].origin}, but also has `{continuum[0]}`, of about "
                f"{np.median(level[level > 0]):.3g}. If the flux is already divided by it, leave it out with "
                f"{contents.mapping.hint.format_drop(continuum[0])}; if not, do not call the spectrum normalised"
            )
    return is_normalised


def _require_normalised(contents: Contents, rest: np.ndarray, flux: np.ndarray, is_normalised: bool) -> None:
    """Refuse a flux that does not look divided by its continuum.

    `rest` holds the rest-frame wavelengths of the usable pixels, and `flux` their flux over the continuum.
    """
    bright = np.quantile(flux, 0.9) if len(flux) else 1
    if not NORMALISED_RANGE[0] < bright < NORMALISED_RANGE[1]:
        raise BadInput(
            f"{contents.path}: flux over continuum should be about 0 to 1, but its 90th percentile is {bright:.3g}; "
            "it is not normalised, or the continuum is in other units"
        )
    # Dividing a column seldom changes its unit, so the values have to decide.
    unit = contents.unit(contents.require_one("flux"))
    unabsorbed = flux[(rest > UNABSORBED_REST_RANGE[0]) & (rest < UNABSORBED_REST_RANGE[1])]
    in_doubt = is_normalised and unit is not None and unit != "" and len(unabsorbed)
    if in_doubt and not UNABSORBED_RANGE[0] < np.median(unabsorbed) < UNABSORBED_RANGE[1]:
        raise BadInput(
            f"{contents.path} is said to be normalised, but its flux has the unit '{unit}', and is "
            f"{np.median(unabsorbed):.3g}, not 1, on the red side of Lyman-α; give its continuum"
        )


def _masked_pixels(contents: Contents, invalid: np.ndarray) -> dict[str, np.ndarray]:
    """Return the pixels that each mask leaves out, keyed by the cause as it will be reported."""
    causes = {}
    for name, flagged in contents.masked_values().items():
        flagged = flagged.ravel()
        fraction = flagged[~invalid].mean() if not invalid.all() else 0
        is_ambiguous = name not in ("good", "gpm", "opt_mask", "box_mask") and name not in contents.mapped
        if is_ambiguous and fraction > MAX_MASKED_FRACTION:
            meaning, how = str(contents.meanings[name]), contents.mapping.hint.format_map
            value, opposite = ("non-zero", "good") if meaning == "mask" else ("zero", "mask")
            raise BadInput(
                f"{contents.path}: `{name}` is {value} or empty for {fraction:.0%} of the pixels, which leaves them "
                f"out. If it marks the pixels to keep, name the column `{opposite}`, or use {how(name, opposite)}; "
                f"if so many are bad, confirm it with {how(name, meaning)}"
            )
        causes[f"flagged by `{name}`"] = flagged
    return causes
