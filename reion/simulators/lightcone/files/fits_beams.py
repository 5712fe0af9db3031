"""The beams that a FITS file declares: in a table, in keywords, in numbered keywords, or as text."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from reion.io.dataset import Variable
from reion.simulators.lightcone.files.variables import create_variable

BEAM_PARAMETERS = {"BMAJ": "beam", "BMIN": "beam_minor", "BPA": "beam_angle"}
# The default unit of each keyword: those of AIPS, of Obit and of GIPSY.
KEYWORD_UNITS = dict.fromkeys(("BMAJ", "BMIN", "BPA", "CLEANBMJ", "CLEANBMN", "CLEANBPA", "BMPA"), "deg")
KEYWORD_UNITS |= {"BMMAJ": "arcsec", "BMMIN": "arcsec"}
# The canonical name and the default unit of each column, as CASA writes them.
TABLE_COLUMNS = {
    "BMAJ": ("beam", "arcsec"),
    "BMIN": ("beam_minor", "arcsec"),
    "BPA": ("beam_angle", "deg"),
    "CHAN": ("beam_channel", ""),
    "POL": ("beam_plane", ""),
}
COMMENTARY_KEYS = ("HISTORY", "COMMENT")
COMMENTARY_WIDTH = 72
NUMBERED_KEY = re.compile(r"(BMAJ|BMIN|BPA)_?(\d{1,5})")
ANGLE_UNIT = "arcsec|arcmin|deg|rad"
UNIT_IN_COMMENT = re.compile(rf"(?:^|[\[(]|\bin )({ANGLE_UNIT})(?:onds?|utes?|rees?|ians?|s)?\b", re.IGNORECASE)
_MAJOR, _MINOR, _ANGLE = (
    rf"\s*(?P<{key}>[-+]?\d*\.?\d+\.?(?:e[-+]?\d+)?)(?:\s*\(?(?P<{key}_unit>{ANGLE_UNIT})[a-z]*\)?)?[\s,;]*"
    for key in BEAM_PARAMETERS
)
# "BMAJ=210.0 arcsec BMIN=..." of AIPS and spectral-cube, and "210 by 190 (arcsec) at pa 5" of CASA and Miriad.
BEAM_TEXT_PATTERNS = [
    re.compile(rf"(?:AIPS\s+CLEAN\s+)?\bBMAJ\s*[=:]{_MAJOR}(?:BMIN\s*[=:]{_MINOR})?(?:BPA\s*[=:]{_ANGLE})?", re.I),
    re.compile(rf"(?:restoration|beam)\s*[=:]{_MAJOR}(?:by|x){_MINOR}(?:at\s+)?pa\s*=?{_ANGLE}", re.I),
]


def is_beam_table(hdu: Any) -> bool:
    return not hdu.is_image and (hdu.name == "BEAMS" or "BMAJ" in map(str.upper, hdu.columns.names))


def read_beam_table(name: str, hdu: Any) -> Iterator[Variable]:
    """Yield the columns of a table with one beam for each channel and polarisation."""
    for column in hdu.columns:
        if column.name.upper() in TABLE_COLUMNS:
            canonical_name, unit = TABLE_COLUMNS[column.name.upper()]
            yield create_variable(f"{name}/{column.name}", hdu.data[column.name], canonical_name, column.unit or unit)


def is_beam_card(key: str, value: Any) -> bool:
    """Return whether `read_header_beams` interprets a card, so that it is not to be listed as a plain keyword."""
    if key == "BEAM" and isinstance(value, str):
        return bool(_find_beam_text(value))
    return key in KEYWORD_UNITS or bool(NUMBERED_KEY.fullmatch(key))


def read_header_beams(header: Any, has_beam_table: bool) -> Iterator[Variable]:
    """Yield every beam in a header, each in its own group. `select_beams` chooses among them."""
    for key, default_unit in KEYWORD_UNITS.items():
        if header.get(key) is not None:
            yield create_variable(key, header[key], unit=_get_comment_unit(header, key) or default_unit)
    if match := _find_beam_text(str(header.get("BEAM", ""))):
        yield from _read_beam_text("BEAM", match)
    for key in COMMENTARY_KEYS:
        # Padding restores the text that was wrapped over several cards. CASA starts a continuation with ">".
        text = "".join(str(line).removeprefix(">").ljust(COMMENTARY_WIDTH) for line in header.get(key, ()))
        if match := _find_beam_text(text):
            yield from _read_beam_text(key, match)
    numbered_beams = list(_read_numbered_beams(header))
    yield from numbered_beams
    if header.get("CASAMBM") in (True, "T") and not has_beam_table and not numbered_beams:
        reason = "declares one beam for each channel, but the table BEAMS is missing; restore that table"
        yield create_variable("CASAMBM", reason, "missing_beams")


def _get_comment_unit(header: Any, key: str) -> str:
    """Return the unit of angle in a keyword's comment, such as "[arcsec]" or "in degrees", or ""."""
    match = UNIT_IN_COMMENT.search(header.comments[key])
    return match[1].lower() if match else ""


def _find_beam_text(text: str) -> re.Match | None:
    """Return the last non-zero beam in `text`, since each step of processing appends its own."""
    matches = [match for pattern in BEAM_TEXT_PATTERNS for match in pattern.finditer(text) if float(match["BMAJ"])]
    return max(matches, key=re.Match.start, default=None)


def _read_beam_text(key: str, match: re.Match) -> Iterator[Variable]:
    """Yield the beam in a text. Only AIPS's CLEAN card implies degrees: the inputs of its tasks are in arcseconds."""
    width_unit = match["BMAJ_unit"] or match["BMIN_unit"] or ("deg" if match[0].upper().startswith("AIPS") else "")
    if not width_unit:
        reason = f"is {' '.join(match[0].split())!r}, which has no unit; set the keywords BMAJ, BMIN and BPA in degrees"
        yield create_variable(f"{key}/BMAJ", reason, "ambiguous_beam")
        return
    for parameter, canonical_name in BEAM_PARAMETERS.items():
        if match[parameter]:
            unit = match[f"{parameter}_unit"] or ("deg" if parameter == "BPA" else width_unit)
            yield create_variable(f"{key}/{parameter}", float(match[parameter]), canonical_name, unit.lower())


def _read_numbered_beams(header: Any) -> Iterator[Variable]:
    """Yield BMAJ1, BMAJ2, ... as arrays over the channels, with NaN for a missing one. Numbers may also start at 0."""
    keys = {(match[1], int(match[2])): key for key in header if (match := NUMBERED_KEY.fullmatch(key))}
    numbers = sorted(number for parameter, number in keys if parameter == "BMAJ")
    if not numbers:
        return
    first_key, channel_numbers = keys["BMAJ", numbers[0]], range(min(numbers[0], 1), numbers[-1] + 1)
    values = {entry: header[key] for entry, key in keys.items()}
    is_circular = header.get("BMIN") == header.get("BMAJ")
    for parameter, canonical_name in BEAM_PARAMETERS.items():
        parameter_keys = [key for (name, _), key in keys.items() if name == parameter]
        if parameter == "BMIN" and not parameter_keys and is_circular:
            continue
        default = header.get("BPA", 0.0) if parameter == "BPA" and not parameter_keys else np.nan
        column = np.array([values.get((parameter, number), default) for number in channel_numbers], float)
        unit = _get_comment_unit(header, parameter_keys[0]) if parameter_keys else ""
        yield create_variable(f"{first_key}/{parameter}", column, canonical_name, unit or "deg")
