"""Opening an HDF5 file that is already open."""

import h5py
import pytest

from hpc.hdf5 import open_hdf5


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("locking", [None, False, True, "best-effort"])
def test_a_file_that_is_open_in_this_process_opens_again(tmp_path, mode, locking):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = [1, 2]
    with h5py.File(tmp_path / "x.h5", mode, locking=locking) as users:
        with open_hdf5(tmp_path / "x.h5") as file:
            assert file["x"][1] == 2
        assert users["x"][0] == 1
