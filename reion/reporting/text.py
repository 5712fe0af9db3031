"""Numbers and tables as text, for the screen and the report. It loads nothing heavy."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

MAX_FILE_NAME = 100


class TextTable(NamedTuple):
    """A table of results. In the report it has a `title` and a `note`, and says whether its intervals cover."""

    header: Sequence[str]
    rows: Iterable[Sequence[object]]
    title: str = ""
    note: str = ""
    passed: bool | None = None

    def __str__(self) -> str:
        table = Table(*self.header, box=None, header_style="", pad_edge=False)
        for row in self.rows:
            table.add_row(*map(str, row))
        # Wide, so that no cell is cut short in a log.
        console = Console(width=1000, markup=False, emoji=False, highlight=False, force_jupyter=False)
        with console.capture() as captured:
            console.print(table)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


class CaptionedFigures(NamedTuple):
    """Matplotlib figures that share a caption in the report. `name` is the stem of their files."""

    name: str
    caption: str
    figures: list[Any]


def interval(low: float, median: float, high: float) -> str:
    """A median and its interval, to the second digit of the error.

    >>> interval(4.691, 4.6987, 4.7063), interval(1.1e40, 1.5e40, 2.1e40)
    ('4.6987 +0.0076 −0.0077', '(1.50 +0.60 −0.40)e40')
    """
    size = max(abs(low), abs(high))
    if 1e12 < size < math.inf or 0 < size < 1e-6:
        exponent = math.floor(math.log10(size))
        return f"({interval(*(value / 10.0**exponent for value in (low, median, high)))})e{exponent}"
    digits = min(max(1 - math.floor(math.log10((high - low) / 2 or 1e-3)), 0), 30)
    return f"{median:.{digits}f} +{high - median:.{digits}f} −{median - low:.{digits}f}"


def flat_settings(table: Mapping[str, Any], start: str = "") -> dict[str, str]:
    """Nested tables of settings as texts under dotted keys.

    >>> flat_settings({"training": {"learning_rate": 0.01}, "kind": "npe"})
    {'training.learning_rate': '0.01', 'kind': 'npe'}
    """
    entries: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            entries |= flat_settings(value, f"{start}{key}.")
        else:
            entries[f"{start}{key}"] = f"{value:g}" if isinstance(value, float) else str(value)
    return entries


def as_file_name(text: str) -> str:
    """A short name that a shell takes without quotes.

    >>> as_file_name("prior.a=[0, 1] seed=2")
    'prior.a=0,1,seed=2'
    """
    return re.sub(r"[^\w.=+-]+", ",", re.sub(r"[][{}']", "", text), flags=re.ASCII)[:MAX_FILE_NAME].strip(",.")
