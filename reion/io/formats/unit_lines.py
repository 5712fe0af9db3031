"""Finding the line of a text table's header that gives a unit for each column."""

import re
from pathlib import Path
from typing import NamedTuple

from hpc.errors import BadInput
from reion.io.units import is_unit, parse_unit, split_unit

NO_UNIT = re.compile(r"|1|-+|\.\.\.|…|none|n/a|unitless|dimensionless", re.IGNORECASE)
BRACKETED = re.compile(r"\[(.*)\]|\(((?:[^()]|\([^()]*\))*)\)")
SPACE_SEPARATED_CELL = re.compile(r'\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\)(?!\S)|"[^"]*"|\S+')
UNIT_RATIO = re.compile(r"\S*pc\S*[/^]\S+|\S+/\S*pc\S*", re.IGNORECASE)  # a unit, even if a word in it is unknown
UNITS_FOLLOW = re.compile(r"\s*units?\s*[:=]", re.IGNORECASE)
NUMERIC = re.compile(r"[-+\d.,:/\s]+([ed][-+]?\d+)?", re.IGNORECASE)  # numbers, ranges and dates


class UnitComment(NamedTuple):
    """A comment, and the unit that it gives for each column, or "" for none."""

    line: str
    units: list[str]


def parse_unit_line(line: str, count: int, must_be_marked: bool = False) -> list[str] | None:
    """Return the units in `line` if it has one for each of `count` columns, with "" for no unit, or else None.

    With `must_be_marked`, plain words such as `m s`, which may also be column names, do not count as units.

    >>> parse_unit_line("[-] [mag] [h3 Mpc-3]", 3), parse_unit_line(",mK2", 2), parse_unit_line("second night", 2)
    (['', 'mag', 'h3 Mpc-3'], ['', 'mK2'], None)
    """
    for cells in _generate_splits(line):
        if len(cells) > count and not any(cells[count:]):
            cells = cells[:count]  # delimiters at the end of the line
        if len(cells) != count:
            continue
        units = [_strip_brackets(cell) for cell in cells]
        units = ["" if NO_UNIT.fullmatch(unit) else unit for unit in units]
        words = [unit for unit in units if unit and not NUMERIC.fullmatch(unit)]
        if not any(units) and (all(map(BRACKETED.fullmatch, cells)) or set(cells) - {""} == {"-"}):
            return units
        if must_be_marked:
            is_marked = all(BRACKETED.fullmatch(cell) or not unit for cell, unit in zip(cells, units))
            if is_marked and any(map(is_unit, words)):
                return units
        elif words and all(_is_unit_cell(cell) or UNIT_RATIO.fullmatch(cell) for cell in cells):
            return units
    return None


def find_unit_comment(path: Path, before_names: list[str], after_names: list[str], count: int) -> UnitComment | None:
    """Return the comment of a table's header that gives a unit for each of `count` columns, or None.

    The comment that follows the names may hold plain words. Any other needs brackets, or the prefix `units:`.
    """
    after_names = [line for line in after_names if line.strip("-= \t")]
    found = []
    for index, line in enumerate([*after_names, *before_names]):
        if prefix := UNITS_FOLLOW.match(line):
            cells = line[prefix.end() :]
            # `units = mK2 Mpc3` is one unit for the whole table, even if that has two columns.
            units = None if count == 1 or is_unit(cells) else parse_unit_line(cells, count)
        else:
            follows_names = index == 0 and bool(after_names)
            units = parse_unit_line(line, count, must_be_marked=not follows_names)
            if units is None and follows_names and _has_only_units(line):
                raise BadInput(
                    f"{path}: the comment `{line.strip()[:80]}` lists units, but not one for each of the {count} "
                    "columns; put each in brackets, with [-] for a column that has none"
                )
        if units and (count > 1 or index == 0 < len(after_names)):
            found.append(UnitComment(line, units))
    if len({tuple(comment.units) for comment in found}) > 1:
        raise BadInput(f"{path}: both `{found[0].line.strip()}` and `{found[-1].line.strip()}` list units; remove one")
    return next(iter(found), None)


def add_unit_line(path: Path, labels: list[str], units: list[str]) -> list[str]:
    """Return each of `labels` as "name [unit]". Raise BadInput if a label already has another unit."""
    if len(labels) != len(units):
        raise BadInput(f"{path} has {len(labels)} column name(s) but {len(units)} unit(s)")
    merged = []
    for label, unit in zip(labels, units):
        name, label_unit = split_unit(label)
        if unit and label_unit and parse_unit(unit) != parse_unit(label_unit):
            raise BadInput(f"{path} gives `{name}` two units: {label_unit} and {unit}")
        merged.append(f"{label} [{unit}]" if label and unit and not label_unit else label)
    return merged


def _generate_splits(line: str) -> list[list[str]]:
    """Return the cells of `line` for each delimiter that it has. A comment need not use the rows' delimiter."""
    splits = [line.split(delimiter) for delimiter in ";\t,|" if delimiter in line]
    splits.append(SPACE_SEPARATED_CELL.findall(line))
    return [[cell.strip().strip('"') for cell in cells] for cells in splits]


def _strip_brackets(cell: str) -> str:
    return cell[1:-1].strip() if BRACKETED.fullmatch(cell) else cell


def _is_unit_cell(cell: str) -> bool:
    return bool(BRACKETED.fullmatch(cell) or NO_UNIT.fullmatch(cell)) or (not NUMERIC.fullmatch(cell) and is_unit(cell))


def _has_only_units(line: str) -> bool:
    """Return whether each word of `line` is a unit, and one has brackets, a slash or a power, unlike plain words."""
    cells = SPACE_SEPARATED_CELL.findall(re.sub("[,;|]", " ", line))
    marked_units = [_strip_brackets(cell) for cell in cells if re.search(r"[\[(/^\d]", cell)]
    has_marked_unit = any(not NUMERIC.fullmatch(unit) and is_unit(unit) for unit in marked_units)
    return has_marked_unit and all(map(_is_unit_cell, cells))
