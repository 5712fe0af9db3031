"""Identifying the columns of a table of measurements by their aliases and by the prefixes of AAS and CDS tables."""

import re
from collections.abc import Collection, Mapping, Sequence

from hpc.errors import BadInput
from reion.io.dataset import Dataset
from reion.io.name_mapping import ErrorHint

REMARKS = (
    *("reference", "ref", "refs", "source", "name", "id", "field", "note", "notes", "comment", "comments", "remarks"),
    *("key", "dataset", "method", "survey", "author", "year", "doi", "bibcode", "recno", "seq", "n", "ngal", "n_gal"),
)
# e_ marks the error of a column, or its lower error beside E_; l_ its limit flag; r_ and n_ its reference and note.
PREFIXED_NAME = re.compile(r"(?P<prefix>[eElrn])_(?P<column>.+)")

type KnownColumns = Mapping[str, Sequence[str]]


def build_aliases(known: KnownColumns) -> dict[str, str]:
    """Return the canonical name for each lower-case name that a column may have."""
    return {alias: name for name, aliases in known.items() for alias in (name.lower(), *aliases)}


def identify_columns(
    table: Dataset, known: KnownColumns, auxiliary_names: Collection[str], hint: ErrorHint | None
) -> dict[str, str]:
    """Return the key in `table` for each canonical name. Raise BadInput for an unknown or a repeated column.

    Args:
        auxiliary_names: the canonical names of columns whose errors are not the errors of the measurement.
        hint: how the user can rename or drop a column, or None if only by editing the table.
    """
    aliases = build_aliases(known)
    # A renamed column passes its new name on to its e_, E_ and l_ columns.
    renamed = {variable.name.lower(): aliases[key] for key, variable in table.variables.items() if key in aliases}
    keys: dict[str, str] = {}
    for key, variable in table.variables.items():
        name = aliases.get(key)
        if name is None and (match := PREFIXED_NAME.fullmatch(key)):
            described_name = (renamed | aliases).get(match["column"])
            if described_name and match["prefix"] in "rn":
                continue
            if described_name and described_name not in auxiliary_names:
                name = aliases.get(_get_prefixed_role(table, key))
        if name is None and key in REMARKS:
            continue
        if name is None:
            raise _build_unknown_column_error(table.source_name, variable.name, key, known, hint)
        if (previous_key := keys.setdefault(name, key)) != key:
            raise BadInput(f"{table.source_name} has both `{previous_key}` and `{key}`; remove one")
    return keys


def _get_prefixed_role(table: Dataset, key: str) -> str:
    """Return the canonical name of the e_, E_ or l_ column `key`."""
    written_name = table.variables[key].name
    if key.startswith("l_"):
        return "kind"
    if key.startswith("E_") or (written_name.startswith("E_") and not written_name.isupper()):
        return "sigma_plus"
    return "sigma_minus" if f"E{key[1:]}" in table.variables else "sigma"


def _build_unknown_column_error(
    source_name: str, written_name: str, key: str, known: KnownColumns, hint: ErrorHint | None
) -> BadInput:
    advice = "rename or remove it"
    if hint:
        advice = f"rename it with {hint.format_map(written_name, 'NAME')}, or give {hint.format_drop(written_name)}"
    renaming = "" if written_name.lower() == key.lower() else f" (mapped to `{key}`)"
    return BadInput(
        f"{source_name} has a column `{written_name}`{renaming}, which is unknown; {advice}. "
        f"Allowed: {', '.join(known)}, and remarks such as {', '.join(REMARKS[:8])}"
    )
