"""An HDF5 table that all ranks fill at once and that survives a kill at any moment.

The file is laid out whole before the first row is computed, so filling it changes no HDF5 metadata.
A row's values are written first, then its checksum, then its status.
"""

import ctypes
import errno
import fcntl
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from hpc.errors import JobError, Stopped
from hpc.files import FORMAT_VERSION, DamagedFile, ForeignFile, explaining_full_disk, replacing
from hpc.hdf5 import open_hdf5, open_own_hdf5
from hpc.progress import say
from hpc.ranks import abort, world
from hpc.row_status import DONE, FAILED, PENDING, USER_BLOCK_BYTES, read_pointer, require_store, write_pointer

BLOCK_BYTES = 2**26  # large arrays are read in blocks of this size
METADATA_BYTES = 2**17  # an upper bound on the size of a table's HDF5 metadata

Rows = dict[str, np.ndarray]  # arrays by the name of their column
Write = Callable[[np.ndarray, Rows | None], None]
_WriteDataset = Callable[[str, int, np.ndarray], None]


class Column(NamedTuple):
    """The shape and the dtype of one row's entry in a column."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


def consecutive_runs(rows: np.ndarray) -> list[np.ndarray]:
    """Split row numbers into runs of consecutive ones.

    >>> [run.tolist() for run in consecutive_runs(np.array([2, 3, 7]))]
    [[2, 3], [7]]
    """
    return np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if len(rows) else []


def _fallocate(descriptor: int, size: int) -> int:
    """Call Linux's fallocate, and return its errno or 0.

    `os.posix_fallocate` is avoided because it writes to every block where the file system lacks the call.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    return ctypes.get_errno() if libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)) else 0


def _reserve(path: Path) -> None:
    """Claim the disk space of a sparse file, if its file system can do so at once."""
    with path.open("r+b") as file:
        while (code := _fallocate(file.fileno(), path.stat().st_size)) == errno.EINTR:
            pass
    if code not in (0, errno.EOPNOTSUPP, errno.ENOSYS):
        raise OSError(code, os.strerror(code))


class Store:
    """A table in an HDF5 file, such as a set of simulations with one row for each.

    Attributes:
        given: the columns whose values are fixed when the table is made, such as the parameters.
        columns: the shape and dtype of the columns that are filled in later, such as the simulated data.
        attributes: metadata, kept as JSON.
        rows: the number of rows.
        row_bytes: the size of one row's entries in `columns`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_own_hdf5(self.path) as file:
            require_store(path, file.attrs)
            self.attributes = {name: json.loads(file.attrs[name]) for name in file.attrs["json_attributes"]}
            self.columns = {name: Column(file[name].shape[1:], file[name].dtype.name) for name in file.attrs["columns"]}
            self.given = {name: file[name][:] for name in file.attrs["given"]}
            self.rows = len(file["status"])
        self.row_bytes = sum(column.nbytes for column in self.columns.values())

    @classmethod
    def create(
        cls,
        path: Path,
        given: Rows,
        columns: Mapping[str, Column],
        attributes: Mapping[str, Any],
        axes: Rows | None = None,
        keep: Store | None = None,
    ) -> Store:
        """Lay out a new table, with all rows pending, and reserve its disk space.

        Args:
            axes: arrays that describe the whole table and not one row, such as redshifts.
            keep: an earlier table, whose done and failed rows are copied into the new one.
        """
        count = len(next(iter(given.values())))
        # The largest column comes last, so that a file that is cut short loses only its last rows.
        by_size = sorted(columns.items(), key=lambda item: item[1].nbytes)
        layout = {"status": Column((), "uint8"), "checksum": Column((), "uint32"), **dict(by_size)}
        fixed = {**(axes or {}), **given}
        with replacing(path) as scratch:
            # HDF5 can crash on a full disk, so the room for what it writes itself is tried first.
            with scratch.open("r+b") as raw:
                os.posix_fallocate(raw.fileno(), 0, METADATA_BYTES + count + sum(v.nbytes for v in fixed.values()))
            with h5py.File(scratch, "w", locking=False, userblock_size=USER_BLOCK_BYTES) as file:
                file.attrs.update({name: json.dumps(value) for name, value in attributes.items()})
                file.attrs.update(format_version=FORMAT_VERSION, json_attributes=list(attributes))
                file.attrs.update(columns=list(columns), given=list(given))
                file.update(fixed)
                for name, column in layout.items():
                    file.create_dataset(name, (count, *column.shape), column.dtype, fill_time="never")
                # The first write allocates a whole dataset. Writing only now puts the data after all the metadata.
                for name in layout:
                    file[name][(0,) * file[name].ndim] = 0
                file["status"][:] = PENDING
                status_offset = file["status"].id.get_offset()
            _reserve(scratch)
            if keep is not None:
                with h5py.File(scratch, "r+", locking=False) as file, open_hdf5(keep.path) as old:
                    for rows in keep.blocks(np.flatnonzero(keep.status() != PENDING)):
                        for name in layout:
                            file[name][rows[0] : rows[-1] + 1] = old[name][rows[0] : rows[-1] + 1]
            write_pointer(scratch, status_offset, count)
        return cls(path)

    @classmethod
    def open_if_intact(cls, path: Path) -> Store | None:
        """Open the table at `path`, or return None if the file is missing, damaged or another program's."""
        with suppress(DamagedFile, ForeignFile):
            return cls(path) if path.is_file() else None
        return None

    @classmethod
    def ensure(cls, path: Path, given: Rows, columns: Mapping[str, Column]) -> None:
        """Create a table for results that can be recomputed, unless an intact one with this layout is there already."""
        try:
            if path.exists() and cls(path).has_layout(given, columns):
                return
        except (DamagedFile, ForeignFile) as error:
            say(f"{error}, so it is made again")
        cls.create(path, given, columns, {"derived": True})

    def has_layout(self, given: Rows, columns: Mapping[str, Column]) -> bool:
        """Return whether the table has these given values, and columns with these names."""
        return self.columns.keys() == columns.keys() and all(
            np.array_equal(self.given.get(name, ()), values) for name, values in given.items()
        )

    @classmethod
    def restore_length(cls, path: Path) -> bool:
        """Restore the length of a file that was cut short, and mark its lost rows as pending.

        Returns False, and leaves the file as it was, if it was not cut short or no row has survived.
        """
        pointer, size = read_pointer(path), path.stat().st_size
        if not pointer or not pointer["status_offset"] + pointer["rows"] <= size < pointer["file_bytes"]:
            return False
        os.truncate(path, pointer["file_bytes"])
        try:
            intact_rows = cls(path)._rows_within(size)
        except DamagedFile:
            intact_rows = 0
        if not intact_rows:
            os.truncate(path, size)
            return False
        with path.open("r+b") as file:
            file.seek(pointer["status_offset"] + intact_rows)
            file.write(bytes([PENDING]) * (pointer["rows"] - intact_rows))
        return True

    def _rows_within(self, size: int) -> int:
        """Count the leading rows that lie entirely within the file's first `size` bytes."""
        rows = self.rows
        with open_own_hdf5(self.path) as file:
            for name, dataset in file.items():
                length, kept = dataset.id.get_storage_size(), size - (dataset.id.get_offset() or 0)
                if kept < length:
                    is_filled = name in (*self.columns, "checksum")
                    rows = min(rows, max(0, kept) * self.rows // length if is_filled else 0)
        return rows

    def dataset(self, name: str) -> np.ndarray:
        """Read a whole dataset without verifying checksums. This is for the axes, the status and the checksums."""
        with open_own_hdf5(self.path) as file:
            return file[name][:]

    def status(self) -> np.ndarray:
        """Return PENDING, DONE or FAILED for each row. A row whose status byte is garbled counts as pending."""
        status = self.dataset("status")
        return np.where(np.isin(status, (DONE, FAILED)), status, np.uint8(PENDING))

    def blocks(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split `rows` into blocks of consecutive rows, each small enough to read at once."""
        size = max(1, BLOCK_BYTES // self.row_bytes)
        return [run[start : start + size] for run in consecutive_runs(rows) for start in range(0, len(run), size)]

    def _checksums(self, rows: np.ndarray, values: Rows) -> np.ndarray:
        """Compute the CRC-32 of each row, over its number, its given entries and then its filled ones."""
        parts = [rows.astype("<i8"), *(column[rows] for column in self.given.values())]
        parts += [values[name] for name in self.columns]
        checksums = [0] * len(rows)
        for part in parts:
            entries = np.ascontiguousarray(part).reshape(len(rows), -1)
            checksums = [zlib.crc32(entry.data, checksum) for entry, checksum in zip(entries, checksums)]
        return np.array(checksums, "uint32")

    def _read(self, rows: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return the values of `rows`, and whether each row matches its checksum."""
        layout = {**self.columns, "checksum": Column((), "uint32")}
        values = {name: np.empty((len(rows), *shape), dtype) for name, (shape, dtype) in layout.items()}
        with open_own_hdf5(self.path) as file:
            for name, target in values.items():
                dataset, start = file[name], 0
                for run in consecutive_runs(rows):
                    dataset.read_direct(target, np.s_[run[0] : run[-1] + 1], np.s_[start : start + len(run)])
                    start += len(run)
        stored = values.pop("checksum")
        return values, stored == self._checksums(rows, values) if len(rows) else np.ones(0, bool)

    def read(self, rows: np.ndarray) -> Rows:
        """Return the given and the filled entries of finished rows. Raise JobError if any fails its checksum."""
        values, intact = self._read(rows)
        if not intact.all():
            raise JobError(
                f"row {rows[~intact][0]} of {self.path} does not match its checksum; "
                "running all stages again redoes that row alone"
            )
        return {**values, **{name: column[rows] for name, column in self.given.items()}}

    def damaged(self) -> np.ndarray:
        """Return the rows that are marked as done but do not match their checksum. Collective."""
        blocks = self.blocks(np.flatnonzero(self.status() == DONE))[world().rank :: world().size]
        found = [row for rows in blocks for row in rows[~self._read(rows)[1]]]
        return np.array(sorted(row for part in world().gather(found) for row in part), int)

    @contextmanager
    def writer(self) -> Iterator[Write]:
        """Yield a function `write(rows, values)` for consecutive rows. `values=None` marks them failed. Collective."""
        parallel = world().size > 1 and h5py.get_config().mpi
        with explaining_full_disk(self.path), self._mpio_writer() if parallel else self._plain_file_writer() as put:

            def write(rows: np.ndarray, values: Rows | None) -> None:
                if values is not None:
                    typed = {
                        name: np.ascontiguousarray(values[name], dtype).reshape(len(rows), *shape)
                        for name, (shape, dtype) in self.columns.items()
                    }
                    for name, entries in {**typed, "checksum": self._checksums(rows, typed)}.items():
                        put(name, rows[0], entries)
                put("status", rows[0], np.full(len(rows), FAILED if values is None else DONE, "uint8"))

            yield write
        world().barrier()

    @contextmanager
    def _mpio_writer(self) -> Iterator[_WriteDataset]:
        """Yield a function that writes part of a dataset through parallel HDF5."""
        file = h5py.File(self.path, "r+", driver="mpio", comm=world().comm)
        datasets = {name: file[name] for name in (*self.columns, "checksum", "status")}

        def put(name: str, start: int, entries: np.ndarray) -> None:
            datasets[name][start : start + len(entries)] = entries

        try:
            yield put
        except Stopped:
            raise  # on every rank
        except BaseException as error:
            abort(error)  # closing is collective, so one rank would hang in it
        finally:
            world().barrier()
            file.close()

    @contextmanager
    def _plain_file_writer(self) -> Iterator[_WriteDataset]:
        """Yield a function that writes part of a dataset straight into the file, at its byte offset.

        This is what the mpio driver does for a contiguous dataset, and it works with an h5py built without MPI.
        """
        with open_own_hdf5(self.path) as file:
            offsets = {name: file[name].id.get_offset() for name in (*self.columns, "checksum", "status")}
        if None in offsets.values():
            raise JobError(f"{self.path} has been repacked in chunks; it can be read but not filled")
        with self.path.open("r+b") as raw:

            def put(name: str, start: int, entries: np.ndarray) -> None:
                position = offsets[name] + int(start) * entries[0].nbytes
                # NFS keeps the caches of several nodes in step only for locked ranges.
                fcntl.lockf(raw, fcntl.LOCK_EX, entries.nbytes, position)
                raw.seek(position)
                raw.write(entries.data)
                raw.flush()
                fcntl.lockf(raw, fcntl.LOCK_UN, entries.nbytes, position)

            yield put
