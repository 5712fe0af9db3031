"""Recording the data files that a user's code opens, and hashing their contents."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reion.simulators.user_code import LIBRARIES

SYSTEM_DIRECTORIES = (*LIBRARIES, "/proc/", "/sys/", "/etc/")
CODE_SUFFIXES = (".py", ".pyc", ".so")


@dataclass(eq=False)
class OpenedFiles:
    """The absolute paths that Python has opened. Files that compiled libraries open themselves are not seen."""

    read: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)


_active_records: list[OpenedFiles] = []


def _record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _active_records or isinstance(arguments[0], int):
        return
    path, _, flags = arguments
    absolute_path = Path(os.fsdecode(path)).absolute()
    for record in _active_records:
        paths = record.written if flags & (os.O_WRONLY | os.O_CREAT) else record.read
        paths.add(absolute_path)


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open_event)  # a hook cannot be removed, so all records share one


@contextlib.contextmanager
def record_opened_files() -> Iterator[OpenedFiles]:
    """Yield the record of the files that are opened within the block."""
    _install_audit_hook()
    _active_records.append(record := OpenedFiles())
    try:
        yield record
    finally:
        _active_records.remove(record)


def select_data_files(paths: Iterable[Path]) -> set[Path]:
    """Return those of `paths` that are existing files, but neither code nor part of a library or of the system."""
    return {
        path
        for path in paths
        # Unlike Path.is_file, this takes any string, however long.
        if os.path.isfile(path)  # noqa: PTH113
        and path.suffix not in CODE_SUFFIXES
        and not str(path).startswith(SYSTEM_DIRECTORIES)
    }


def find_named_files(strings: Iterable[str], directories: Iterable[Path]) -> set[Path]:
    """Return the data files that any of `strings` names, relative to one of `directories` or to the working one."""
    roots = {Path.cwd(), *directories}
    return select_data_files(root / os.path.expanduser(text) for text in strings for root in roots)  # noqa: PTH111


def compute_file_hash(path: Path) -> str | None:
    """Return the SHA-256 of the contents of `path`, or None if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def get_file_state(path: Path) -> tuple[int, ...] | None:
    """Return metadata that changes whenever `path` is written or replaced, or None if it does not exist."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
