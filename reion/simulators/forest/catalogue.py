"""Reading a catalogue: a table with a row for each quasar, which names the file of its spectrum."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from hpc.errors import BadInput
from hpc.progress import say
from reion.io.dataset import Dataset
from reion.io.name_mapping import NameMapping
from reion.simulators.forest.contents import (
    BLANKS,
    GOOD,
    NORMALISED,
    REDSHIFT,
    RESOLUTION,
    UNUSED,
    Contents,
    MetadataValue,
)
from reion.simulators.forest.formats import open_file
from reion.simulators.forest.instrument import LIGHT_KMS
from reion.simulators.forest.spectra import Spectrum, read_spectrum

FILE = "files?|path|file_?name|spectrum"
VOCABULARY = {
    "file": FILE,
    "redshift": REDSHIFT,
    "resolution": RESOLUTION,  # R, or the FWHM if the unit is that of a velocity
    "normalised": NORMALISED,
    "use": f"{GOOD}|include|selected",
    "skip": "exclude|excluded|reject|bad|mask",
    UNUSED: "|".join(
        [
            r"(\w+_)?(name|id)|object|target|qso|quasar|index|number|plate|mjd|fiber(id)?|(obj|target)id",
            r"(ra|dec?)(_?(deg|j2000))?|(\w+_?)?mag(nitude)?(_\w+)?|m_?1450|(z|redshift)_?(err|error|ref|method)|e_z",
            "snr|s/n|sn|signal_to_noise|exptime|seeing|date|instrument|telescope|survey|ref|references?",
            "notes?|comments?|remarks?",
        ]
    ),
}
FLAGS = ("flag", "flags", "bal", "is_bal", "dla", "qual", "quality")  # ignored unless some row sets them


def read_catalogue(
    table: Dataset, mapping: NameMapping, window: np.ndarray, given: Mapping[str, Sequence[MetadataValue]]
) -> list[Spectrum]:
    """Read the spectrum of every quasar that the catalogue does not exclude.

    `window` and `given` are passed on to `read_spectrum`, together with the catalogue's own values for each quasar.
    """
    flags = [name for name in table.variables if name in FLAGS]
    unset_flags = [
        name for name in flags if set(map(str.lower, table.read_strings(name))) <= {"0", "0.0", "false", "no", *BLANKS}
    ]
    contents = Contents(table, mapping, VOCABULARY, dict.fromkeys(unset_flags, UNUSED))
    contents.require_understood()
    names = table.read_strings(contents.require_one("file"))
    if "--" in names:
        raise BadInput(f"{table.source_name}: row {names.index('--') + 1} names no file")
    rows = _rows_to_use(contents, names)
    files = {row: Path(table.source_name).parent / Path(names[row]).expanduser() for row in rows}
    require_distinct(list(files.values()))
    columns = {
        meaning: [_cells(contents, name) for name in contents.find(meaning)]
        for meaning in ("redshift", "resolution", "normalised")
    }
    # A keyword of the catalogue applies to all its spectra. A redshift keyword is ignored, as it is no quasar's own.
    shared = {meaning: contents.find_keywords(VOCABULARY[meaning]) for meaning in ("resolution", "normalised")}
    spectra = []
    for row, file in files.items():
        metadata = {
            meaning: [
                *given.get(meaning, ()),
                *(column[row] for column in cells if column[row].text.lower() not in BLANKS),
                *shared.get(meaning, ()),
            ]
            for meaning, cells in columns.items()
        }
        spectra.append(read_spectrum(open_file(file, mapping), mapping, window, metadata))
    return spectra


def _cells(contents: Contents, name: str) -> list[MetadataValue]:
    """Return a column's value for each row. A resolution that is given as a FWHM in km/s is converted to R."""
    meaning, unit = contents.meanings[name], contents.unit(name)
    if meaning == "resolution" and unit is not None and unit.is_equivalent("km/s"):
        values = (LIGHT_KMS / unit.to("km/s") / contents.table.read_vector(name)).tolist()
    elif meaning in ("redshift", "resolution"):
        values = (contents.table.read_vector(name) * contents.unit_factor(name, "")).tolist()
    else:
        values = contents.table.read_strings(name)
    return [
        MetadataValue(name, f"`{name}` in row {row + 1} of {contents.path}", value) for row, value in enumerate(values)
    ]


def _rows_to_use(contents: Contents, files: list[str]) -> list[int]:
    """Return the rows that the `use` and `skip` columns keep, and report those that they leave out."""
    keep = np.ones(len(files), bool)
    for name in contents.find_all("use") + contents.find_all("skip"):
        column, is_use = contents.table.variables[name], contents.meanings[name] == "use"
        if column.is_numeric and not np.isnan(numbers := contents.table.read_vector(name)).any():
            is_set = numbers != 0
        else:
            is_set = np.array([(is_use or cell.text != "--") and cell.boolean() for cell in _cells(contents, name)])
        left_out = [file for file, wanted in zip(files, is_set == is_use) if not wanted]
        if left_out:
            say(
                f"`{name}` in {contents.path} leaves out {len(left_out)} of {len(files)} quasars: {', '.join(left_out)}"
            )
        keep &= is_set == is_use
    if not keep.any():
        raise BadInput(f"{contents.path} leaves out every one of its {len(files)} quasars")
    return np.flatnonzero(keep).tolist()


def require_distinct(files: list[Path]) -> None:
    """Refuse a list of spectra in which a file appears twice."""
    seen = set()
    for file in files:
        if file.resolve() in seen:
            raise BadInput(f"{file} is listed twice, and would count as two sightlines")
        seen.add(file.resolve())
