"""Choosing the reader for a file by its name or its signature."""

import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import h5py

from hpc.errors import BadInput
from hpc.hdf5 import open_hdf5
from reion.io.dataset import Dataset
from reion.io.formats.columns import build_table
from reion.io.formats.fits import read_fits
from reion.io.formats.hdf5 import read_hdf5_group
from reion.io.formats.netcdf3 import read_netcdf3
from reion.io.formats.npy import read_numpy_file
from reion.io.formats.text_tables import read_text
from reion.io.name_mapping import NameMapping

NUMPY_SUFFIXES = (".npy", ".npz")
NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf")
FITS_SUFFIXES = (".fits", ".fit", ".fts", ".fits.gz", ".fits.fz")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".ecsv", ".tab", ".mrt", ".vot", ".votable", ".xml")
MAX_TEXT_BYTES = 2**29


def require_file(path: Path) -> None:
    """Raise BadInput unless `path` is a file."""
    if not path.is_file():
        raise BadInput(f"{path}: no such file")


def is_fits(path: Path) -> bool:
    """Return whether a file is named like a FITS file."""
    return path.name.lower().endswith(FITS_SUFFIXES)


def is_table(path: Path) -> bool:
    """Return whether a file is named like a FITS file or a text table."""
    return is_fits(path) or path.name.lower().endswith(TEXT_SUFFIXES)


def holds_arrays(path: Path) -> bool:
    """Return whether a file is one that `read_arrays` reads."""
    return path.suffix.lower() in NUMPY_SUFFIXES + NETCDF_SUFFIXES or h5py.is_hdf5(path)


def read_arrays(path: Path, mapping: NameMapping | None = None) -> Dataset:
    """Read an .npy, .npz, HDF5 or netCDF file, with names as written. HDF5 and .npy values stay on disk.

    `mapping` is not applied, except that the .npz arrays that it drops are returned empty.
    """
    require_file(path)
    try:
        if path.suffix.lower() in NUMPY_SUFFIXES:
            return read_numpy_file(path, mapping or NameMapping())
        if path.suffix.lower() in NETCDF_SUFFIXES and not h5py.is_hdf5(path):
            return read_netcdf3(path)
        return read_hdf5_group(open_hdf5(path), str(path))
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, IndexError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"{path} is not a whole .npy, .npz, HDF5 or netCDF file of numbers ({reason})") from error


def read_table(path: Path, expected_names: Collection[str] = ()) -> Dataset:
    """Read a text table, or one table of a FITS file.

    Args:
        expected_names: lower-case column names. They choose among a FITS file's tables (by default the first), and
            among comments that could each be the line of names (by default the last).
    """
    require_file(path)
    datasets = read_fits(path) if is_fits(path) else [_read_text(path, expected_names)]
    tables = [dataset for dataset in datasets if dataset.is_table]
    if not tables:
        raise BadInput(f"{path} is not a FITS table: it holds only images")
    return select_table(tables, expected_names)


def select_table(tables: list[Dataset], expected_names: Collection[str]) -> Dataset:
    """Return the first table with most of the `expected_names`, or raise BadInput if that has no rows."""
    table = max(tables, key=lambda table: len(table.variables.keys() & set(expected_names)))
    if not table.row_count:
        raise BadInput(f"{table.source_name} has no rows")
    return table


def _read_text(path: Path, expected_names: Collection[str]) -> Dataset:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise BadInput(f"{path} is larger than the {MAX_TEXT_BYTES // 2**20} MB that a text table may be")
    try:
        with warnings.catch_warnings(action="ignore"):  # about units that astropy does not know
            return build_table(str(path), *read_text(path, expected_names), is_text=True)
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, IndexError, EOFError) as error:
        reason = "" if "guess" in str(error) else f" ({str(error).strip().splitlines()[0]})"
        raise BadInput(f"{path} is not a UTF-8 table with the same number of cells in every row{reason}") from None
