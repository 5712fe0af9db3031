"""Reading the table formats of journals and VizieR through astropy: AAS machine-readable, CDS, TSV and VOTable."""

import fnmatch
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput

BYTE_DESCRIPTION = re.compile(r"^Byte-by-byte Description(?: of file)?:?(.*)$", re.MULTILINE | re.IGNORECASE)
VIZIER_TSV_HEADER = re.compile(r"^#(RESOURCE=|Column\t)", re.MULTILINE)
VIZIER_RULE = re.compile(r"-+(?:([\t;|])-+(?:\1-+)*)?")
TRUNCATION_NOTICE = re.compile(r"INFO\b.*(truncated result|QUERY_STATUS.*OVERFLOW)")
EXTERNAL_STREAM = re.compile(r"<(\w+:)?STREAM\b[^>]*href")
HEADER_CHARACTERS = 2**16  # how much of a file is searched for the signature of its format


def read_journal_table(path: Path, text: str, expected_names: Collection[str]) -> Any:
    """Return the astropy table in `text`, the content of `path`, or None if it has none of these formats.

    Of several tables in one file, the one with most of the lower-case `expected_names` is returned.
    """
    header = text[:HEADER_CHARACTERS]
    if header.lstrip().startswith("<") and "VOTABLE" in header:
        _validate_not_truncated(path, text)
        tables = _read_votable(path, text)
    elif VIZIER_TSV_HEADER.search(header) and (tables := _read_vizier_tsv(path, text)):
        _validate_not_truncated(path, text)
    elif BYTE_DESCRIPTION.search(header):
        tables = [_read_fixed_width(path, text.splitlines(), readme=None)]
    elif not header.startswith("#") and (readme := _find_readme(path)):
        tables = [_read_fixed_width(path, str(path), str(readme))]
    else:
        return None
    table = _select_table(path, tables, expected_names)
    for column in table.itercols():
        _mark_logarithmic_unit(column)
    return table


def _validate_not_truncated(path: Path, text: str) -> None:
    """Raise BadInput if VizieR has noted that the file lacks rows. Its default is to return 50."""
    if TRUNCATION_NOTICE.search(text):
        raise BadInput(f"{path} is a truncated VizieR result; download it again with the row limit set to `unlimited`")


def _find_readme(path: Path) -> Path | None:
    """Return the CDS `ReadMe` beside `path`, if there is one and it describes that file."""
    readme = path.with_name("ReadMe")
    if not readme.is_file():
        return None
    descriptions = BYTE_DESCRIPTION.findall(readme.read_text(encoding="latin-1"))
    patterns = re.split(r"[,\s]+", " ".join(descriptions))
    return readme if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns) else None


def _read_fixed_width(path: Path, source: str | list[str], readme: str | None) -> Any:
    """Read a table that has a byte-by-byte description, in its own header or in the file `readme`."""
    from astropy.io import ascii

    try:
        table = ascii.read(source, format="cds", readme=readme, guess=False)
    except (ValueError, IndexError, AttributeError) as error:
        kind = f"the CDS table that {readme} describes" if readme else "a valid AAS or CDS machine-readable table"
        raise BadInput(f"{path} is not {kind} ({_summarise_error(error)})") from None
    return table[~np.all([np.ma.getmaskarray(column) for column in table.itercols()], axis=0)]  # empty lines


def _read_votable(path: Path, text: str) -> list[Any]:
    """Return the tables of a VOTable document, with the PARAM elements of each as its `meta`."""
    from astropy.io import votable

    if EXTERNAL_STREAM.search(text):
        raise BadInput(f"{path} refers to data in another file or at a URL; save the VOTable with its data inline")
    tables = []
    try:
        for element in votable.parse(io.BytesIO(text.encode()), verify="ignore").iter_tables():
            table = element.to_table(use_names_over_ids=True)
            table.meta = {parameter.name: parameter.value for parameter in element.params}
            for column in list(table.itercols()):
                if column.dtype.kind == "O" and all(isinstance(cell, str) for cell in column.data.data):
                    table[column.name] = column.astype(str)
            tables.append(table)
    except (ValueError, IndexError) as error:
        raise BadInput(f"{path} is not a valid VOTable ({_summarise_error(error)})") from None
    return tables


def _read_vizier_tsv(path: Path, text: str) -> list[Any]:
    """Return the tables of VizieR's delimited output. Each has a line of names, a line of units, a rule and rows."""
    from astropy import units
    from astropy.io import ascii

    tables = []
    for section in re.split(r"^#Table\b.*$", text, flags=re.MULTILINE):
        lines = [line for line in section.splitlines() if line.strip(" ") and not line.startswith("#")]
        if len(lines) < 3 or not (rule := VIZIER_RULE.fullmatch(lines[2].strip())):
            continue
        delimiter = rule[1] or "\t"
        table_format = "tab" if delimiter == "\t" else "basic"
        try:
            table = ascii.read([lines[0], *lines[3:]], format=table_format, delimiter=delimiter, guess=False)
            for column, unit in zip(table.itercols(), lines[1].split(delimiter), strict=True):
                if unit.strip(" -"):
                    column.unit = units.Unit(unit.strip(), format="cds", parse_strict="silent")
        except ValueError as error:
            raise BadInput(f"{path} is not a valid VizieR table ({_summarise_error(error)})") from None
        tables.append(table)
    return tables


def _select_table(path: Path, tables: list[Any], expected_names: Collection[str]) -> Any:
    """Return the table with most of the `expected_names`. Raise BadInput if there is no single such table."""
    tables = [table for table in tables if len(table)]
    if not tables:
        raise BadInput(f"{path} has no rows")
    match_counts = [sum(name.lower() in expected_names for name in table.colnames) for table in tables]
    if (tie_count := match_counts.count(max(match_counts))) > 1:
        raise BadInput(f"{path} has {tie_count} tables that fit the expected columns equally well; save only one")
    return tables[match_counts.index(max(match_counts))]


def _mark_logarithmic_unit(column: Any) -> None:
    """Rewrite the CDS notation `[unit]` for a logarithm as `dex(unit)`, where astropy did not recognise the unit."""
    from astropy.units import UnrecognizedUnit

    if isinstance(column.unit, UnrecognizedUnit) and (match := re.fullmatch(r"\[(.+)\]", column.unit.name)):
        column.unit = UnrecognizedUnit(f"dex({match[1]})")


def _summarise_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
