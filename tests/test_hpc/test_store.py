"""The store keeps finished rows through damage, growth and any number of ranks."""

import sys

import h5py
import numpy as np
import pytest
import support

from hpc.campaign import fill
from hpc.errors import BadInput, JobError
from hpc.files import DamagedFile, ForeignFile
from hpc.row_status import DONE, FAILED, PENDING, status_bytes
from hpc.store import Column, Store

COLUMNS = {"x": Column((2, 3), "float16"), "y": Column((), "float64")}

FILL_ON_RANKS = """
import sys, types, h5py, numpy as np
from pathlib import Path
from hpc.campaign import fill
from hpc.ranks import all_or_nothing
from hpc.store import Store
assert h5py.get_config().mpi, "h5py is not parallel"
if sys.argv[2] == "serial":
    h5py.get_config = lambda: types.SimpleNamespace(mpi=False)
with all_or_nothing():
    store = Store(Path(sys.argv[1]))
    compute = lambda rows: [{"x": np.full((2, 3), row), "y": np.array(row / 7)} for row in rows]
    fill(store, compute, np.arange(store.rows), "rows", write_behind=sys.argv[2] == "behind")
"""


def compute(rows):
    return [{"x": np.full((2, 3), row), "y": np.array(row / 7)} for row in rows]


def new_store(path, rows, keep=None):
    return Store.create(path, {"theta": np.arange(rows) / 2}, COLUMNS, {"note": ["a", 1]}, keep=keep)


def filled_store(path, rows):
    store = new_store(path, rows)
    fill(store, compute, np.arange(rows), "rows")
    return store


def test_rows_come_back_in_the_order_asked_for(tmp_path):
    store = filled_store(tmp_path / "a.h5", 30)
    rows = np.random.default_rng(0).permutation(30)[:17]
    values = store.read(rows)
    assert (values["x"][:, 1, 2] == rows).all()
    assert (values["y"] == rows / 7).all()
    assert (values["theta"] == rows / 2).all()
    assert store.attributes == {"note": ["a", 1]}


@pytest.mark.parametrize("dataset", ["x", "y", "checksum", "theta"])
def test_a_damaged_row_is_refused_and_alone_is_redone(tmp_path, dataset):
    filled_store(tmp_path / "a.h5", 9)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file[dataset][4] = 99
    store, redone = Store(tmp_path / "a.h5"), []
    with pytest.raises(JobError, match="row 4"):
        store.read(np.arange(9))
    fill(store, lambda rows: redone.extend(rows) or compute(rows), np.arange(9), "rows")
    assert redone == [4]
    assert store.read(np.arange(9))["y"][4] == 4 / 7


def test_an_unwritten_row_that_claims_to_be_done_is_caught(tmp_path):
    new_store(tmp_path / "a.h5", 3)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["status"][0] = DONE
    assert Store(tmp_path / "a.h5").damaged().tolist() == [0]


def test_a_larger_table_keeps_finished_and_failed_rows(tmp_path):
    small = new_store(tmp_path / "a.h5", 5)
    fill(small, lambda rows: ["no\ngood"] if rows[0] == 2 else compute(rows), np.arange(4), "rows")
    large = new_store(tmp_path / "a.h5", 8, keep=small)
    assert large.status().tolist() == [DONE, DONE, FAILED, DONE, *[PENDING] * 4]
    assert status_bytes(large.path) == large.status().tobytes()
    assert large.read(np.array([3]))["y"] == 3 / 7
    assert (tmp_path / "a.failures.log").read_text() == "row 2: no good\n"


@pytest.mark.parametrize("fraction", [0.3, 0.9])
def test_a_table_that_is_cut_short_keeps_its_whole_rows(tmp_path, fraction):
    columns, rows = {"x": Column((1000,), "float64"), "y": Column((), "float64")}, np.arange(100)
    store = Store.create(tmp_path / "a.h5", {"theta": rows / 2}, columns, {}, {"axis": np.arange(1000)})
    fill(store, lambda rows: [{"x": np.full(1000, row + 1), "y": np.array(row)} for row in rows], rows, "rows")
    whole = store.path.read_bytes()
    store.path.write_bytes(whole[: len(whole) - round((1 - fraction) * 100) * 8000 + 10])
    with pytest.raises(DamagedFile, match=r"a\.h5 is cut short"):
        Store(store.path)
    assert Store.restore_length(store.path)
    kept = np.flatnonzero(store.status() == DONE)
    assert kept.tolist() == list(range(round(100 * fraction)))
    assert (store.read(kept)["x"] == kept[:, None] + 1).all()
    store.path.write_bytes(whole[:3000])
    assert not Store.restore_length(store.path) and store.path.read_bytes() == whole[:3000]


def test_a_garbled_status_leaves_no_row_out(tmp_path):
    store = filled_store(tmp_path / "a.h5", 3)
    with h5py.File(store.path, "r+") as file:
        file["status"][1] = 77
    fill(store, compute, np.arange(3), "rows")
    assert store.dataset("status").tolist() == [DONE] * 3


def test_the_status_is_read_from_a_repacked_file_but_not_from_a_damaged_or_foreign_one(tmp_path):
    store = new_store(tmp_path / "a.h5", 3)
    with h5py.File(store.path) as old, h5py.File(tmp_path / "repacked.h5", "w") as new:
        new.attrs.update(old.attrs)
        new["status"] = np.array([DONE, 77, FAILED], "uint8")
    assert list(status_bytes(tmp_path / "repacked.h5")) == [DONE, PENDING, FAILED]

    store.path.write_bytes(store.path.read_bytes()[:-10])
    with pytest.raises(DamagedFile):
        status_bytes(store.path)

    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["status"] = np.ones(3, "uint8")
    with pytest.raises(ForeignFile):
        status_bytes(tmp_path / "other.h5")


def test_a_later_format_is_refused(tmp_path):
    new_store(tmp_path / "a.h5", 1)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(BadInput, match="format version 2"):
        Store(tmp_path / "a.h5")


@pytest.mark.parametrize(("driver", "ranks", "rows"), [("mpio", 3, 1001), ("serial", 3, 1001), ("behind", 3, 2)])
def test_ranks_write_the_same_bytes_as_one_process(tmp_path, driver, ranks, rows):
    filled_store(tmp_path / "alone.h5", rows)
    new_store(tmp_path / "ranks.h5", rows)
    support.call(support.on_ranks(ranks, sys.executable, "-c", FILL_ON_RANKS, tmp_path / "ranks.h5", driver))
    alone, together = (support.datasets(tmp_path / name) for name in ("alone.h5", "ranks.h5"))
    assert {k: v.tobytes() for k, v in alone.items()} == {k: v.tobytes() for k, v in together.items()}
    assert (tmp_path / "alone.h5").read_bytes() == (tmp_path / "ranks.h5").read_bytes()
