"""Locks, atomic writes, and child processes that are replaced when they fail."""

import fcntl
import os
import sys

import pytest
import support
import torch

from hpc.child import Child, ChildError
from hpc.errors import BadInput, JobError
from hpc.files import lock_holder, locked, locked_output, replacing
from hpc.weights import is_whole, save_weights

HOLD = "import sys, time, pathlib, hpc.files\nwith hpc.files.locked(pathlib.Path(sys.argv[1])): time.sleep(300)"


def test_a_living_job_keeps_others_out_and_a_dead_one_does_not(tmp_path):
    job = support.start([sys.executable, "-c", HOLD, tmp_path])
    try:
        support.wait_until(lambda: lock_holder(tmp_path))
        with pytest.raises(JobError, match=f"process {job.pid}"), locked(tmp_path):
            pass
    finally:
        support.kill_job(job)
    with locked(tmp_path):
        assert str(os.getpid()) in lock_holder(tmp_path)
    assert lock_holder(tmp_path) is None


def test_the_lock_holds_where_flock_excludes_no_one(tmp_path, monkeypatch):
    """This is the situation between the nodes of a GPFS file system."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with locked(tmp_path), locked_output(tmp_path / "a"):
        for _ in range(2):  # looking at a lock from its own process must not free it
            assert str(os.getpid()) in lock_holder(tmp_path)
        with pytest.raises(BadInput, match="another job"), locked_output(tmp_path / "a"):
            pass


def test_a_running_job_of_the_first_release_is_seen(tmp_path):
    (tmp_path / ".lock").write_text("process 7 on elsewhere")
    with (tmp_path / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert lock_holder(tmp_path) == "process 7 on elsewhere"


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a") as scratch:
        scratch.write_text("new")
        raise ZeroDivisionError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_two_writers_of_one_file_do_not_share_a_scratch_file(tmp_path):
    with replacing(tmp_path / "a") as first:
        first.write_text("first")
        with replacing(tmp_path / "a") as second:
            second.write_text("second")
        assert (tmp_path / "a").read_text() == "second"
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "first")]


def test_an_output_has_one_writer_who_leaves_nothing_else_behind(tmp_path):
    (tmp_path / ".a[1].h5.0123abcd.part").write_text("of a killed job")
    (tmp_path / "link").symlink_to(tmp_path)
    with locked_output(tmp_path / "a[1].h5"), locked_output(tmp_path / "b.h5"):
        for same in ("a[1].h5", "link/a[1].h5"):
            with pytest.raises(BadInput, match=f"another job .process {os.getpid()}"), locked_output(tmp_path / same):
                pass
    with pytest.raises(BadInput, match=r"missing/a\.h5: No such file"), locked_output(tmp_path / "missing/a.h5"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["link"]


def test_one_changed_byte_of_weights_is_noticed(tmp_path):
    save_weights(tmp_path / "w", {"a": torch.ones(5)}, {})
    assert is_whole(tmp_path / "w")
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes()[:-1] + b"\x01")
    assert not is_whole(tmp_path / "w")


def test_a_child_is_replaced_after_a_crash_and_after_a_leak():
    child = Child(growth_bytes=2**25)
    first = child.call(os.getpid)
    with pytest.raises(ChildError, match="ValueError"):
        child.call(int, "x")
    assert child.call(os.getpid) == first != os.getpid()
    with pytest.raises(ChildError, match="died with status 3"):
        child.call(os._exit, 3)
    second = child.call(os.getpid)
    child.call(exec, "import sys; sys.leak = b'x' * 2**27")
    assert len({first, second, child.call(os.getpid)}) == 3
