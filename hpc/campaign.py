"""Computing the pending rows of a `Store` on all ranks, and writing each result as it is finished."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np

from hpc.pool import spread
from hpc.progress import progress, say
from hpc.ranks import world
from hpc.row_status import DONE, PENDING
from hpc.signals import stop_requested
from hpc.store import Rows, Store, Write, consecutive_runs

TASKS_PER_RANK = 200
MAX_GROUPS_PER_TASK = 500
# Quick rows are written in batches, so a kill loses at most this much finished work.
SECONDS_BETWEEN_WRITES = 0.05
MAX_WRITES_QUEUED = 4
MIN_BYTES_WRITTEN_ALONE = 2**14

Compute = Callable[[np.ndarray], Iterable[Rows | str]]


@contextmanager
def _writing_in_background(write: Write) -> Iterator[Write]:
    """Yield a version of `write` that runs on another thread, and wait for its queue when the block ends."""
    queued: collections.deque[Future] = collections.deque()

    def write_later(rows: np.ndarray, values: Rows | None) -> None:
        queued.append(thread.submit(write, rows, values))
        if len(queued) > MAX_WRITES_QUEUED:
            queued.popleft().result()

    with ThreadPoolExecutor(1) as thread:
        yield write_later
    for waiting in queued:
        waiting.result()


class _WriteBuffer:
    """Collects finished rows, so that small ones are written together."""

    def __init__(self, write: Write) -> None:
        self.write, self.written_at = write, time.monotonic()
        self.waiting: dict[int, Rows] = {}

    def add(self, row: int, values: Rows) -> None:
        """Keep a row, and write out the buffer if the row is large or the last write was a while ago."""
        self.waiting[row] = values
        is_large = sum(entry.nbytes for entry in values.values()) > MIN_BYTES_WRITTEN_ALONE
        if is_large or time.monotonic() - self.written_at > SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        """Write all waiting rows, with one call for each run of consecutive ones."""
        for rows in consecutive_runs(np.array(list(self.waiting), int)):
            entries = [self.waiting[row] for row in rows]
            if len(rows) == 1:
                self.write(rows, entries[0])  # a large row is not copied
            else:
                self.write(rows, {name: np.stack([entry[name] for entry in entries]) for name in entries[0]})
        self.waiting, self.written_at = {}, time.monotonic()


def fill(
    store: Store,
    compute: Compute,
    groups: np.ndarray,
    label: str,
    retry_failed: bool = False,
    prepare: Callable[[], None] = lambda: None,
    write_behind: bool = False,
    takes_any_rows: bool = False,
) -> None:
    """Compute the rows of a store that are pending or damaged. Collective.

    Args:
        compute: takes the row numbers of one whole group, and yields for each row either its values or the reason why
            it failed. The reasons are kept in a log beside the store.
        groups: (N,) the group of each of the first N rows. A group's rows are consecutive and computed together.
        label: the name of this step in progress messages.
        retry_failed: also compute the rows that failed in an earlier job.
        prepare: called on every rank before the work starts, if there is anything to compute.
        write_behind: write on another thread, so that a GPU does not wait for the disk.
        takes_any_rows: each row is its own group, and `compute` is given all of a task's rows at once.
    """
    status = store.status()[: len(groups)]
    wanted = status != DONE if retry_failed else status == PENDING
    damaged = store.damaged()  # collective, so no rank writes before all have read the status
    if len(damaged):
        say(f"{label}: redoing {len(damaged)} row(s) of {store.path} that fail their checksum, first {damaged[0]}")
        wanted[damaged[damaged < len(groups)]] = True
    if not wanted.any():
        return
    prepare()
    group_starts = np.concatenate([[0], np.flatnonzero(np.diff(groups)) + 1, [len(groups)]])
    unfinished = np.flatnonzero(np.logical_or.reduceat(wanted, group_starts[:-1]))
    groups_per_task = int(np.clip(len(unfinished) // (TASKS_PER_RANK * world().size), 1, MAX_GROUPS_PER_TASK))
    tasks = [unfinished[start : start + groups_per_task] for start in range(0, len(unfinished), groups_per_task)]

    with (
        store.writer() as write_now,
        _writing_in_background(write_now) if write_behind else nullcontext(write_now) as write,
        progress(label, len(groups), int((~wanted).sum())) as advance,
    ):

        def work(task: np.ndarray) -> tuple[int, list[str]]:
            """Compute and write a task's groups. Return the number of rows handled, and a log line for each failure."""
            buffer, count, failures = _WriteBuffer(write), 0, []
            for rows in (
                [task]
                if takes_any_rows
                else (np.arange(group_starts[group], group_starts[group + 1]) for group in task)
            ):
                for row, outcome in zip(rows, compute(rows), strict=True):
                    if not wanted[row]:
                        continue
                    count += 1
                    if isinstance(outcome, str):
                        write(np.array([row]), None)
                        failures.append(f"row {row}: {' '.join(outcome.split())}\n")
                    else:
                        buffer.add(row, outcome)
                    if takes_any_rows and stop_requested.is_set():
                        break
                if stop_requested.is_set():
                    break
            buffer.flush()
            return count, failures

        def record(result: tuple[int, list[str]]) -> None:
            """On rank 0, advance the progress bar and log a task's failures."""
            count, failures = result
            advance(count)
            if failures:
                with store.path.with_suffix(".failures.log").open(
                    "a", encoding="utf-8", errors="backslashreplace"
                ) as log:
                    log.writelines(failures)

        spread(work, tasks, record)
