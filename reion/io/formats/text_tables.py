"""Reading text tables. The delimiter and the line of column names are found here, so astropy has nothing to guess."""

import csv
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import TEXT_LAYOUT
from reion.io.formats.journal_tables import read_journal_table
from reion.io.formats.unit_lines import add_unit_line, find_unit_comment, parse_unit_line
from reion.io.units import split_unit

NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)([ed][-+]?\d+|[-+]\d{3})?|nan|inf(inity)?)", re.IGNORECASE)
DECIMAL = re.compile(r"(?<![\w.=])\d+\.\d")
INTEGER = re.compile(r"[-+]?\d+")
MISSING = ("", "--", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None")
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)")  # these look like comments
WORD_WITH_UNIT = re.compile(r'"[^"]*"|(?:[^\s\[]|\[[^\]]*\])+(?:\s+\[[^\]]*\]|\s+\([^)]*\))?')
NAMES_FOLLOW = re.compile(r"(col(umn)?s?|column names|names|fields)\s*[:=]\s*", re.IGNORECASE)
KEYWORD = re.compile(r"\s*[=:]\s*")
PADDING = ",; \t"  # what a spreadsheet adds to a comment
TAB_SUBSTITUTE = "\x01"
SAMPLED_LINES = 20
MAX_CELL_CHARACTERS = 10_000
COMMENTS_KEY = "comments"  # as in the `meta` of an astropy table


class TextTable(NamedTuple):
    """The columns of a text table, under their names as written. An unnamed index has the name ""."""

    labels: list[str] | None  # None if no line names the columns
    columns: list[Any]
    keywords: dict[str, Any]


def read_text(path: Path, wanted: Collection[str]) -> TextTable:
    """Read a text table. `wanted` holds lower-case names that tell a comment with column names from other comments."""
    text = path.read_text(encoding="utf-8-sig")
    if (table := read_journal_table(path, text, wanted)) is not None:
        return _from_astropy(path, table)
    try:
        return _parse_text(path, text, wanted)
    except csv.Error:  # with the default dialect, only a field past the module's own size limit raises this
        raise _build_long_cell_error(path) from None


def _parse_text(path: Path, text: str, wanted: Collection[str]) -> TextTable:
    from astropy.io import ascii

    if text.startswith("# %ECSV"):
        return _from_astropy(path, ascii.read(text.splitlines(), format="ecsv"))
    above, body, second_line_comments, below = _split_comments(SPREADSHEET_ERROR.sub("nan", text).replace("−", "-"))
    if not body:
        raise BadInput(f"{path} has no rows" if above else f"{path} is empty")
    if body[0].startswith(("|", "\\")):  # IPAC's and other ruled layouts
        return _from_astropy(path, ascii.read(text.splitlines()))
    delimiter = _delimiter(body)
    long_lines = (line for line in body if len(line) > MAX_CELL_CHARACTERS)
    if any(len(cell) > MAX_CELL_CHARACTERS for line in long_lines for cell in _cells(line, delimiter)):
        raise _build_long_cell_error(path)
    rows = [_cells(line, delimiter) for line in body[:SAMPLED_LINES]]
    labels, units = None, None
    if above and len(body) > 1 and (units := parse_unit_line(body[0], len(rows[1]), must_be_marked=True)):
        body = body[1:]  # the names are in a comment
    elif (len(rows[0]) > 1 and set(rows[0]) == set(wanted)) or _starts_with_names(path, rows, delimiter):
        labels, body = rows[0], body[1:]
        if len(body) > 1 and (units := parse_unit_line(body[0], len(labels))):
            body = body[1:]
    if not body:
        raise BadInput(f"{path} has no rows")
    columns = _parse_rows(path, body, delimiter)
    if not _has_name_for_each_column(labels, above, len(columns), wanted):
        columns = _remove_padding_columns(columns, labels, delimiter)
    comments = above + second_line_comments + below
    if labels is None:
        labels, names_index = _names_in_comments(path, above, second_line_comments + below, len(columns), wanted)
        before_names, after_names = above[:names_index], above[names_index + 1 :]
    else:
        before_names, after_names = above, second_line_comments
    if labels and units:
        labels = add_unit_line(path, labels, units)
    if labels and (unit_comment := find_unit_comment(path, before_names, after_names, len(labels))):
        labels = add_unit_line(path, labels, unit_comment.units)
        comments = [line for line in comments if line != unit_comment.line]
    if labels:
        labels = _match_labels_to_columns(path, labels, columns)
    return TextTable(labels, columns, _keywords_in(path, comments))


def _parse_rows(path: Path, body: list[str], delimiter: str) -> list[Any]:
    """Return the astropy columns of the lines `body`, with missing values masked."""
    from astropy.io import ascii

    # astropy would merge consecutive tabs, and so lose blank cells.
    separator = TAB_SUBSTITUTE if delimiter == "\t" else delimiter
    lines = [line.replace("\t", separator) for line in body] if delimiter.isspace() else body
    fill_values = [(word, "0") for word in MISSING]
    try:
        table = ascii.read(lines, format="no_header", delimiter=separator, guess=False, fill_values=fill_values)
    except ascii.InconsistentTableError:
        raise _uneven_rows_error(path, body, delimiter) from None
    return list(table.itercols())


def _has_name_for_each_column(
    labels: list[str] | None, comments: list[str], count: int, wanted: Collection[str]
) -> bool:
    """Return whether `labels`, or else one of `comments` with mostly `wanted` names, names all `count` columns."""
    if labels is not None:
        return len(labels) >= count and bool(labels[count - 1])
    lines = (_comment_cells(line.strip(PADDING), count) for line in comments)
    return any(2 * sum(split_unit(cell)[0].lower() in wanted for cell in cells) > count for cells in lines)


def _remove_padding_columns(columns: list[Any], labels: list[str] | None, delimiter: str) -> list[Any]:
    """Remove the blank columns that come from a delimiter at the end of each line, or from tabs that align cells."""
    is_blank = [np.ma.getmaskarray(column).all() for column in columns]
    count = len(columns)
    while count > 1 and is_blank[count - 1] and not any((labels or [])[count - 1 :]):
        count -= 1
    if delimiter == "\t" and count > len(labels or []) and not all(is_blank):
        return [column for column, blank in zip(columns, is_blank) if not blank]
    return columns[:count]


def _build_long_cell_error(path: Path) -> BadInput:
    return BadInput(f"{path} has a cell that is too long; allowed: up to {MAX_CELL_CHARACTERS:,} characters")


def _keywords_in(path: Path, comments: list[str]) -> dict[str, Any]:
    """Return the `key = value` and `key: value` pairs in `comments`, and the comments under COMMENTS_KEY."""
    pairs = [pair for line in comments if len(pair := KEYWORD.split(line.strip(PADDING), maxsplit=1)) == 2]
    units: dict[str, str] = {}
    for key, value in pairs:
        if key.lower().endswith(("unit", "units")) and units.setdefault(key.lower(), value) != value:
            raise BadInput(f"{path} has both `{key} = {units[key.lower()]}` and `{key} = {value}`; remove one")
    bare_units = {key: value.strip("\"'[]") for key, value in pairs if key.lower() in units}
    return dict(pairs) | bare_units | ({COMMENTS_KEY: comments} if comments else {})


def _from_astropy(path: Path, table: Any) -> TextTable:
    """Convert a table in a format that describes itself, such as ECSV or IPAC, which astropy reads unaided."""
    keywords = _keywords_in(path, [line.strip() for line in table.meta.get("comments", ())])
    keywords |= {key: entry["value"] for key, entry in table.meta.get("keywords", {}).items() if "value" in entry}
    return TextTable(table.colnames, list(table.itercols()), keywords | table.meta)


def _split_comments(text: str) -> tuple[list[str], list[str], list[str], list[str]]:
    """Return the comments above the first row, the rows, the comments above the second row, and the later comments.

    Empty rows and rules are left out.
    """
    above: list[str] = []
    body: list[str] = []
    second_line_comments: list[str] = []
    below: list[str] = []
    for line in text.splitlines():
        start = line.lstrip(' \t"')
        if start.startswith("#"):
            comment = start.lstrip("#").strip(" ")
            comments = (above, second_line_comments, below)[min(len(body), 2)]
            comments.append(comment.replace('"', "") if line.startswith('"') else comment)
        elif line.strip(',; \t"') and not re.fullmatch(r"sep=.|\s*[-=]{3}[-= \t]*", line):
            body.append(line.partition(" #")[0] if '"' not in line else line)
    return above, body, second_line_comments, below


def _delimiter(body: list[str]) -> str:
    """Work out the delimiter from the last lines. A space stands for any white space."""
    sample = [re.sub(r'"[^"]*"', "_", line) for line in body[-SAMPLED_LINES:]]
    for delimiter in ";\t,|":
        if 2 * sum(delimiter in line for line in sample) <= len(sample):
            continue
        # Tabs that only line up cells, which spaces or commas separate, are white space.
        cell_words = [cell.replace(", ", " ").split() for cell in sample[-1].split("\t")]
        has_number_list = any(len(words) > 1 and all(map(NUMBER.fullmatch, words)) for words in cell_words)
        aligned = len({line.count("\t") for line in sample}) > 1 or has_number_list or ",\t" in sample[-1]
        if delimiter != "\t" or not aligned:
            return delimiter
    return " "


def _cells(line: str, delimiter: str) -> list[str]:
    """Split a line into cells. Where spaces separate them, a unit in brackets stays with the name before it."""
    if delimiter == " ":
        return [cell.strip('"') for cell in WORD_WITH_UNIT.findall(line)]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _is_text(cell: str) -> bool:
    """Return whether a cell is neither a number, a truth value nor a missing value."""
    return cell not in MISSING and not NUMBER.fullmatch(cell) and cell.lower() not in ("true", "false")


def _starts_with_names(path: Path, rows: list[list[str]], delimiter: str) -> bool:
    """Return whether the first row holds column names. Raise BadInput if it could be either names or values."""
    first, *others = rows
    if any(map(_is_text, first)):
        if not any(map(NUMBER.fullmatch, first)):
            return True
        # Some names are numbers, or this is a row with text in it, such as a catalogue's.
        has_name = any(_is_text(a) and NUMBER.fullmatch(b) for row in others for a, b in zip(first, row))
        if has_name and all(map(DECIMAL.search, first)):
            raise BadInput(
                f"{path}: its first line has numbers and `{next(filter(_is_text, first))[:60]}`, so it may be column "
                "names or a row with a mistyped value; correct that cell"
            )
        return not first[0] or has_name
    if not others or len(first) < 2 or not all(first[1:]):
        return bool(others) and first == ["0"] and len(others[0]) == 2
    counts_columns = [cell for cell in first if cell] == [str(number) for number in range(sum(map(bool, first)))]
    if not first[0] or len(first) == len(others[0]) - 1:  # pandas leaves its index without a name
        return counts_columns or all(INTEGER.fullmatch(row[0]) or _is_text(row[0]) for row in others)
    if not all(map(INTEGER.fullmatch, first)):
        return False
    only_decimals_below = not any(INTEGER.fullmatch(cell) for row in others for cell in row)
    if counts_columns and only_decimals_below and (delimiter != " " or len(first) > 2):
        return True
    if len(first) > 2 and (counts_columns or (only_decimals_below and len(set(first)) == len(first))):
        raise BadInput(
            f"{path}: its first line, `{' '.join(first[:6])}`, may be column names or a row of values. "
            "Put # before it if it is names; write its numbers with decimal points if it is values"
        )
    return False


def _match_labels_to_columns(path: Path, labels: list[str], columns: list[Any]) -> list[str]:
    """Return one label for each column, allowing for trailing delimiters and an unnamed index."""
    while len(labels) > len(columns) and not labels[-1]:
        labels = labels[:-1]
    if len(labels) == len(columns) - 1 and _is_row_number(columns[0]):
        return ["", *labels]  # where spaces separate the cells, an index's empty name is lost
    if len(labels) != len(columns):
        raise BadInput(
            f"{path} has {len(labels)} column name(s), `{' '.join(labels[:8])}`, above {len(columns)} column(s). "
            + TEXT_LAYOUT
        )
    return labels


def _is_row_number(column: Any) -> bool:
    """Return whether a column holds distinct integers, as the index of a sorted or filtered table does."""
    return column.dtype.kind in "iu" and column.ndim == 1 and len(np.unique(column)) == len(column)


def _names_in_comments(
    path: Path, above: list[str], below: list[str], count: int, wanted: Collection[str]
) -> tuple[list[str] | None, int]:
    """Return the column names in the comments, or None, and the index in `above` of their comment.

    Among the comments that have a word for each column, this takes the one with most of the wanted names, or else the
    last.
    """
    lines = [_comment_cells(NAMES_FOLLOW.sub("", line.strip(PADDING), count=1), count) for line in above]
    scores = {
        position: sum(cell.lower() in wanted or split_unit(cell)[0].lower() in wanted for cell in cells)
        for position, cells in enumerate(lines)
        if cells and len(set(cells)) == count
    }
    best = max(scores.values(), default=0)
    chosen = [position for position, score in scores.items() if score == best]
    if best and len({tuple(lines[position]) for position in chosen}) > 1:
        raise BadInput(
            f"{path}: both `{above[chosen[0]]}` and `{above[chosen[-1]]}` may be its column names; remove one"
        )
    if not best:
        mentioned = set(re.findall(r"[^\s,;:=\[\]()]+", " ".join(above + below).lower())) & set(wanted)
        if len(mentioned) > 1:
            raise BadInput(
                f"{path}: its comments mention {', '.join(sorted(mentioned))}, but none is a line of {count} column "
                "names above the rows, so the order of the columns is not clear; add such a line"
            )
    return (lines[chosen[-1]], chosen[-1]) if chosen else (None, 0)


def _comment_cells(line: str, count: int) -> list[str]:
    """Split a comment, if it has one cell for each column. np.savetxt's header need not use the rows' delimiter."""
    for delimiter in ";\t,| ":
        cells = _cells(line, delimiter) if line else []
        is_keyword = any(cell in ("=", ":") or cell.endswith(":") or " = " in cell or ": " in cell for cell in cells)
        is_row = not any(map(_is_text, cells)) and cells != [str(number) for number in range(count)]
        if len(cells) == count and not is_keyword and not is_row:
            return cells
    return []


def _uneven_rows_error(path: Path, body: list[str], delimiter: str) -> BadInput:
    """Build the error for rows with different numbers of cells, quoting two of them."""
    count = len(_cells(body[0], delimiter))
    odd = next((line for line in body if len(_cells(line, delimiter)) != count), body[-1])
    return BadInput(
        f"{path} is not a table with the same number of cells in every row: `{body[0][:60]}` has {count}, "
        f"and `{odd[:60]}` has {len(_cells(odd, delimiter))}. {TEXT_LAYOUT}"
    )


def starts_with_index(x: np.ndarray) -> bool:
    """Return whether the first column holds row numbers beside decimals, as `to_csv(header=False)` writes them."""
    if not np.isfinite(x).all():
        return False
    first = x[:, 0]
    if (first % 1).any() or first.min() < 0 or len(np.unique(first)) < len(x) or not (x[:, 1:] % 1).any(0).all():
        return False
    # Beside a single column they may be a coordinate, such as multipoles, that runs the other way.
    return x.shape[1] > 2 or first.max() == len(x) - 1 or bool((np.diff(first) > 0).all())


def without_pandas_name(origin: str, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Remove the name 0 that `Series.to_csv(index=False)` writes above the values, if `shape` shows that it is one."""
    if len(x) < 2 or x[0] != 0 or not (x[1:] % 1).all():
        return x
    if shape == (1,):
        raise BadInput(f"{origin}: its first line, 0, may be pandas's name for the column or a value; name the column")
    return x[1:] if (len(x) - 1,) == shape else x
