"""Reserving disk space for a store."""

import errno
import fcntl
import os

import numpy as np
import pytest

from hpc import store
from hpc.errors import JobError
from hpc.store import Column, Store


def create(path):
    return Store.create(path, {"theta": np.arange(16.0)}, {"x": Column((2**18,), "float32")}, {})


def test_a_table_claims_its_space(tmp_path):
    status = create(tmp_path / "a.h5").path.stat()
    assert 512 * status.st_blocks >= status.st_size > 2**24


def test_without_fallocate_no_block_is_written_ahead_and_a_full_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_fallocate", lambda *_: errno.EOPNOTSUPP)
    table = create(tmp_path / "a.h5")
    assert 512 * table.path.stat().st_blocks < 2**20
    with table.writer() as write:
        write(np.array([15]), {"x": np.ones(2**18)})
    assert table.read(np.array([15]))["x"].all()

    def full(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(fcntl, "lockf", full)
    with pytest.raises(JobError, match="no room on the disk"), table.writer() as write:
        write(np.array([0]), {"x": np.ones(2**18)})
