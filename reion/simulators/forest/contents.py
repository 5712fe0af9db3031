"""Finding a file's columns and keywords by what they mean, whatever the file calls them.

A column whose meaning is not known is refused by name, and never silently ignored.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.cosmology.background import Cosmology
from reion.io.cosmology_check import find_cosmology_differences, find_cosmology_name
from reion.io.dataset import MISSING_CELL, UNIT_KEYWORD, Dataset, decode_strings, find_declared_unit, flatten_attributes
from reion.io.name_mapping import NameMapping
from reion.io.units import parse_unit

# Maps each meaning to a regular expression for the lower-case names that have it. The meaning itself also matches.
Vocabulary = Mapping[str, str]

UNUSED = "unused"  # the meaning of a column that is recognised, but does not affect ξ
REDSHIFT = "redshift|z|z_?qso|z_?em|z_?sys"
RESOLUTION = "resolution|resoluti|r|spec_?res|resolving_power"
NORMALISED = "normali[sz]ed|normali[sz]|contnorm"
MASK = "mask|bad|bpm|qual|quality|dq|flags?"  # non-zero is left out
GOOD = "good|gpm|valid|use|keep"  # non-zero is kept
BOOLEAN_WORDS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), False),
}
BLANKS = ("", MISSING_CELL, "nan", "none")
COSMOLOGY_TOLERANCE = 0.01


class MetadataValue(NamedTuple):
    """One value, such as a redshift, from a keyword, a catalogue's cell or a command-line option."""

    name: str  # the name that --drop takes; empty for a command-line option
    origin: str  # where the value comes from, in words for a message
    value: Any

    @property
    def text(self) -> str:
        return " ".join(decode_strings(self.value)).strip()

    def number(self) -> float:
        """Return the value as a float, or raise BadInput."""
        try:
            return float(self.text)
        except ValueError:
            raise BadInput(f"{self.origin} is {self.text!r}, which is not a number") from None

    def boolean(self) -> bool:
        """Return the value as a truth value, or raise BadInput."""
        if self.text.lower() not in BOOLEAN_WORDS:
            raise BadInput(f"{self.origin} is {self.text!r}; it must be 1 or 0, true or false, or yes or no")
        return BOOLEAN_WORDS[self.text.lower()]


def meaning_in(vocabulary: Vocabulary, name: str) -> str | None:
    """Return the meaning of a lower-case name, or None if the vocabulary does not know it."""
    return next((meaning for meaning, names in vocabulary.items() if re.fullmatch(f"{meaning}|{names}", name)), None)


def has_column(column_names: Iterable[str], mapping: NameMapping, pattern: str) -> bool:
    """Return whether any of `column_names`, after the user's mapping, matches the regular expression `pattern`."""
    return any(re.fullmatch(pattern, mapping.map_name(name).lower()) for name in column_names)


class Contents:
    """A table's columns and keywords, each with its meaning.

    A column that the user maps to a meaning takes the place of any that have that meaning by their name.

    Args:
        mapping: the names and units that the user has mapped or dropped.
        vocabulary: the meanings that this kind of file can have, and their usual names.
        writer_meanings: the meanings that the program which wrote this file gives to some names. They override the
            vocabulary.
    """

    def __init__(
        self,
        table: Dataset,
        mapping: NameMapping,
        vocabulary: Vocabulary,
        writer_meanings: Mapping[str, str] | None = None,
    ) -> None:
        self.path, self.vocabulary = table.source_name, vocabulary
        self.mapping = mapping = mapping.bind(table.variables, (column.unit for column in table.variables.values()))
        self.meanings: dict[str, str | None] = {}  # of each column that is not dropped; None if not understood
        self.mapped: list[str] = []
        for name in table.variables:
            if target := mapping.get_target(name):
                self.mapped.append(name)
                self.meanings[name] = meaning_in(vocabulary, target.lower())
            elif not mapping.is_dropped(name):
                basename = name.rpartition("/")[2]
                self.meanings[name] = (writer_meanings or {}).get(name) or meaning_in(vocabulary, basename)
        self.keywords: list[tuple[str, MetadataValue]] = []
        for key, value in table.attributes.items():
            # "header.NAME" lets the user tell a keyword from a column of the same name.
            if name := mapping.map_name(f"header.{key}" if mapping.has_entry(f"header.{key}") else key):
                self.keywords.append((name.lower(), MetadataValue(f"header.{key}", f"`{key}` in {self.path}", value)))
        unit_keywords = {name: entry for name, entry in self.keywords if UNIT_KEYWORD.fullmatch(name)}
        units = {name: entry.value for name, entry in unit_keywords.items() if entry.text.lower() not in BLANKS}
        self.table = replace(table, attributes=units)

    def require_understood(self, names: Sequence[str] | None = None) -> None:
        """Refuse any column whose meaning is not known. `names` limits the check to those columns."""
        unknown = [name for name in (self.meanings if names is None else names) if self.meanings.get(name, "") is None]
        if unknown:
            meanings = ", ".join(meaning for meaning in self.vocabulary if meaning != UNUSED)
            raise BadInput(
                f"{self.path} has `{'`, `'.join(unknown)}`, whose meaning is not known. Give it with "
                f"{self.mapping.hint.format_map(unknown[0], 'MEANING')} (one of: {meanings}), or leave it out with "
                f"{self.mapping.hint.format_drop(unknown[0])}"
            )

    def find(self, *meanings: str) -> list[str]:
        """Return the columns with any of these meanings, in that order. If the user has mapped some, only those."""
        names = [name for meaning in meanings for name, its_meaning in self.meanings.items() if its_meaning == meaning]
        return [name for name in names if name in self.mapped] or names

    def find_all(self, meaning: str) -> list[str]:
        """Return every column with a meaning, mapped or not. This is for columns that combine, such as masks."""
        return [name for name, its_meaning in self.meanings.items() if its_meaning == meaning]

    def require(self, *meanings: str) -> list[str]:
        """Return what `find` does, or raise BadInput if there is no such column."""
        if not (names := self.find(*meanings)):
            raise BadInput(
                f"{self.path} has no `{meanings[0]}`; it has: {', '.join(self.table.variables)}. If it goes by another "
                f"name, say so with {self.mapping.hint.format_map('NAME', meanings[0])}"
            )
        return names

    def require_one(self, meaning: str) -> str:
        """Return the one column with a meaning, or raise BadInput if there is none or more than one."""
        name, *others = self.require(meaning)
        if others:
            raise BadInput(
                f"{self.path}: both `{name}` and `{others[0]}` may be its {meaning}; choose with "
                f"{self.mapping.hint.format_map(name, meaning)}"
            )
        return name

    def _get_declared_unit(self, name: str) -> str:
        """Return a column's own unit or the one in a keyword such as `wave_unit`, as the file writes it."""
        return self.table.get_unit(name, self.meanings[name] or "")

    def _parse_unit(self, text: str) -> Any:
        mapped_text = self.mapping.map_unit(text)
        return parse_unit(mapped_text) if mapped_text else None

    def unit(self, name: str) -> Any:
        """Return a column's astropy unit after the user's mapping, or None if it has none."""
        return self._parse_unit(self._get_declared_unit(name))

    def get_default_unit(self) -> Any:
        """Return the astropy unit of the keyword `units` or `BUNIT` after the user's mapping, or None."""
        return self._parse_unit(find_declared_unit(self.table.attributes))

    def wrong_unit(self, name: str, wanted: str) -> BadInput:
        """Build the error for a column whose unit is not the `wanted` kind."""
        unit = self._get_declared_unit(name) or find_declared_unit(self.table.attributes)
        return BadInput(
            f"{self.path}: `{name}` has the unit '{unit}', where {wanted} is needed. Say what it stands for with "
            f"{self.mapping.hint.format_map(unit, 'UNIT')}, or ignore it with {self.mapping.hint.format_drop(unit)}"
        )

    def unit_factor(self, name: str, wanted: str) -> float:
        """Return the factor that converts a column to the unit `wanted`. It is 1 if the column has no unit."""
        unit = self.unit(name)
        try:
            return 1.0 if unit is None else float(unit.to(wanted))
        except ValueError:
            raise self.wrong_unit(name, f"one like {wanted}" if wanted else "none") from None

    def find_keywords(self, names: str) -> list[MetadataValue]:
        """Return the keywords whose names match the regular expression `names`, except for blank ones."""
        found = [entry for name, entry in self.keywords if re.fullmatch(names, name)]
        return [entry for entry in found if entry.text.lower() not in BLANKS]

    def consistent_value(
        self, what: str, entries: Sequence[MetadataValue], atol: float = 0, rtol: float = 0
    ) -> float | None:
        """Return the first of several values for one quantity, or None if there is none. The others must agree."""
        for other in entries[1:]:
            first = entries[0]
            if not np.isclose(other.number(), first.number(), rtol, atol):
                raise BadInput(
                    f"the {what} of {self.path} is stated twice: {first.origin} is {first.number():g}, but "
                    f"{other.origin} is {other.number():g}. Correct one, or leave out the second with "
                    f"{self.mapping.hint.format_drop(other.name)}"
                )
        return entries[0].number() if entries else None

    def masked_values(self) -> dict[str, np.ndarray]:
        """Return, for each mask column, which values it leaves out. An empty cell leaves its value out."""
        bad = {name: self.table.read_floats(name) != 0 for name in self.find_all("mask")}
        return bad | {name: ~(self.table.read_floats(name) > 0) for name in self.find_all("good")}

    def require_nothing_masked(self, reason: str) -> None:
        """Refuse a file in which any mask leaves out a value. `reason` says why that cannot be allowed."""
        for name, flagged in self.masked_values().items():
            if flagged.any():
                raise BadInput(f"{self.path}: `{name}` leaves out {flagged.sum()} of {flagged.size} values; {reason}")

    def validate_cosmology(self, cosmology: Cosmology) -> None:
        """Raise BadInput if a keyword gives a cosmological parameter, or a whole cosmology, unlike `cosmology`."""
        variables = [
            replace(variable, name=entry.name, canonical_name=find_cosmology_name(variable.basename))
            for name, entry in self.keywords
            if find_cosmology_name(name) and entry.text.lower() not in BLANKS
            for variable in flatten_attributes({name: entry.value})
        ]
        parameters, hint = cosmology.model_dump(), self.mapping.hint
        for name, text in find_cosmology_differences(self.path, variables, parameters, COSMOLOGY_TOLERANCE, hint):
            raise BadInput(
                f"`{name.removeprefix('header.')}` in {self.path} {text}; set simulator.cosmology to the file's, or "
                f"accept the difference with {hint.format_drop(name)}"
            )
