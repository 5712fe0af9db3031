"""Sharing out tasks between the ranks, through schwimmbad's MPI pool.

The pool is adapted in two ways: its master (rank 0) computes tasks too, and its workers return to the caller when it
closes, where schwimmbad's would exit.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from schwimmbad import MPIPool

from hpc.devices import threads
from hpc.errors import Stopped
from hpc.ranks import POLL_SECONDS, abort, world
from hpc.signals import stop_if_requested, stop_requested

# In a larger job, handing out tasks promptly is worth more than one more worker.
MAX_RANKS_WITH_WORKING_MASTER = 32

_active_work: list[Callable[[int], Any]] = []


def _run_task(index: int) -> Any:
    """Run a task by its index. Only this function and the index are pickled, since each rank has its own work."""
    return _active_work[-1](index)


class _Pool(MPIPool):
    """An MPIPool that lets a worker's exception propagate. schwimmbad's own handler would end the job with status 0."""

    def wait(self, callback: Any = None) -> None:
        """Do nothing, so that workers leave the constructor at once. They call `serve` afterwards."""

    def serve(self) -> None:
        """Compute the tasks that the master sends, until it closes the pool."""
        super().wait()


class _MasterCommunicator:
    """Wraps the master's MPI communicator, to sleep while it waits and to pass its own tasks to its main thread."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.own_tasks: queue.SimpleQueue = queue.SimpleQueue()
        self.own_results: list[tuple[int, Any]] = []

    def send(self, task: Any, dest: int, tag: int) -> None:
        if dest == 0:
            self.own_tasks.put(task and (tag, *task))
        else:
            self.comm.send(task, dest, tag)

    def Iprobe(self, **where: int) -> bool:
        # Open MPI may need one call to take a message in and another to report it.
        if self.own_results or self.comm.Iprobe(**where) or self.comm.Iprobe(**where):
            return True
        time.sleep(POLL_SECONDS)
        return False

    def Probe(self, **where: int) -> None:
        while not self.Iprobe(**where):
            pass

    def recv(self, status: Any, **where: int) -> Any:
        if not self.own_results:
            return self.comm.recv(status=status, **where)
        status.source = 0
        status.tag, result = self.own_results.pop()
        return result


def _run_master(pool: _Pool, count: int, collect: Callable[[Any], None]) -> None:
    """Hand out the tasks from a second thread, while the main thread computes those that fall to rank 0."""
    link = pool.comm = _MasterCommunicator(pool.comm)
    if world().size <= MAX_RANKS_WITH_WORKING_MASTER:
        pool.workers.add(0)

    def hand_out() -> None:
        try:
            pool.map(_run_task, range(count)[::-1], callback=collect)  # schwimmbad starts from the end
        except BaseException as error:
            abort(error)
        link.own_tasks.put(None)

    threading.Thread(target=hand_out, daemon=True).start()
    while (task := link.own_tasks.get()) is not None:
        tag, function, index = task
        link.own_results.append((tag, function(index)))
    pool.close()
    pool.workers.clear()  # schwimmbad closes the pool again at exit


def _map_over_ranks(attempt: Callable[[int], Any], count: int, collect: Callable[[Any], None]) -> None:
    """Call `attempt` for each index below `count` on whichever rank is idle, and `collect` each result on rank 0."""
    _active_work.append(attempt)
    comm = world().comm.Dup()
    pool = _Pool.__new__(_Pool)
    with contextlib.suppress(SystemExit):  # the constructor calls sys.exit on a worker
        pool.__init__(comm)  # type: ignore[misc]
    try:
        if world().is_root:
            _run_master(pool, count, collect)
        else:
            pool.serve()
    except BaseException as error:
        abort(error)  # the other ranks are busy with their own tasks, and would not notice
    comm.Free()
    _active_work.pop()


def spread[Task, Result](
    work: Callable[[Task], Result], tasks: Sequence[Task], on_result: Callable[[Result], None]
) -> None:
    """Give each task to the next idle rank, and each result to `on_result` on rank 0. Collective.

    Every rank passes the same tasks and its own `work`, so only results travel. A task runs on one
    thread and must use no collectives. After a stop signal no more tasks start, and Stopped is raised.
    """

    def attempt(index: int) -> list[Result]:
        """Return a list with the task's result, or an empty list if the job is stopping."""
        with contextlib.suppress(Stopped):
            if not stop_requested.is_set():
                return [work(tasks[index])]
        return []

    def collect(results: list[Result]) -> None:
        for result in results:
            on_result(result)

    with threads(1):
        if world().size == 1:
            for index in range(len(tasks)):
                collect(attempt(index))
        else:
            _map_over_ranks(attempt, len(tasks), collect)
    stop_if_requested()
