"""Opening HDF5 files for reading, even while another process or another part of this one has them open."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from hpc.errors import JobError
from hpc.files import DamagedFile


def open_hdf5(path: Path) -> h5py.File:
    """Open a file to read it, without the lock that would keep a reader out while another process writes.

    HDF5 lets one process open a file twice only with the same locking flags. So a file that is already open
    here, as in a notebook, is opened with the flags that it has.
    """
    for locking in (False, None, True):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking="best-effort")


@contextmanager
def open_own_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file that this program wrote, and raise DamagedFile if it cannot be read within the block.

    h5py reports damage with many kinds of error. Unlike a failure of the file system, they have no errno.
    """
    try:
        with open_hdf5(path) as file:
            yield file
    except JobError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW):
            raise JobError(f"cannot open {path}: {os.strerror(error.errno or 0)}") from error
        raise DamagedFile(f"{path} is cut short or garbled ({error})") from error
