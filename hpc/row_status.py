"""The status (pending, done or failed) of each row of a `Store`, which can be read without loading HDF5.

A parallel build of HDF5 takes half a second to load. So the file's user block, the bytes that HDF5 leaves free at its
start, holds a pointer to the `status` dataset.
"""

import json
import re
from pathlib import Path
from typing import Any

from hpc.files import ForeignFile, check_version

PENDING, DONE, FAILED = 0, 1, 2
USER_BLOCK_BYTES = 512
POINTER = re.compile(rb'{"status_offset": [1-9]\d*, "rows": [1-9]\d*, "file_bytes": [1-9]\d*}')


def write_pointer(path: Path, offset: int, rows: int) -> None:
    """Record in the user block where the `status` dataset starts, its length, and the size of the file."""
    pointer = {"status_offset": offset, "rows": rows, "file_bytes": path.stat().st_size}
    with path.open("r+b") as file:
        file.write(json.dumps(pointer).ljust(USER_BLOCK_BYTES).encode())


def read_pointer(path: Path) -> dict[str, int]:
    """Return what `write_pointer` wrote, or nothing for a repacked or garbled file, or another program's."""
    with path.open("rb") as file:
        found = POINTER.match(file.read(USER_BLOCK_BYTES))
    return json.loads(found[0]) if found else {}


def require_store(path: Path, attributes: Any) -> None:
    """Refuse an HDF5 file, given its attributes, unless it is a store in a format that this release can read."""
    if "json_attributes" not in attributes and not read_pointer(path):
        raise ForeignFile(f"{path} is an HDF5 file that this program did not write as a table of rows")
    check_version(path, attributes["format_version"])


def status_bytes(path: Path) -> bytes:
    """Return the status of every row, one byte each."""
    pointer = read_pointer(path)
    if pointer.get("file_bytes") == path.stat().st_size:
        with path.open("rb") as file:
            file.seek(pointer["status_offset"])
            return file.read(pointer["rows"])
    # The file has been repacked or cut short, so the pointer cannot be trusted.
    from hpc.hdf5 import open_own_hdf5

    with open_own_hdf5(path) as table:
        require_store(path, table.attrs)
        return bytes(status if status in (DONE, FAILED) else PENDING for status in table["status"][:].tolist())
