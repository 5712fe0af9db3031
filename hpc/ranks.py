"""The MPI processes (ranks) of a job: how they are numbered, how they communicate, and how all end when one fails."""

import functools
import importlib.util
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hpc.errors import BadInput, JobError

POLL_SECONDS = 0.001
AGREEMENT_SECONDS = 10.0  # how long a failing rank waits to see whether all the others fail too
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class World:
    """The ranks of an mpi4py communicator or, without one, a single process that needs no MPI."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        self.is_root = self.rank == 0

    def barrier(self, timeout: float = float("inf")) -> bool:
        """Wait for all ranks, and return whether they arrived in time. They sleep, where MPI's own barrier spins."""
        if self.size == 1:
            return True
        request, deadline = self.comm.Ibarrier(), time.monotonic() + timeout
        while not request.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def gather[T](self, value: T) -> list[T]:
        """Return the list of every rank's value, on every rank. Collective."""
        self.barrier()
        return [value] if self.size == 1 else self.comm.allgather(value)

    def on_root[T](self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone. Every rank gets its result, or raises its JobError. Collective."""
        if self.size == 1:
            return work()
        outcome: Any = None
        if self.is_root:
            try:
                outcome = work()
            except JobError as error:
                outcome = error
        self.barrier()
        outcome = self.comm.bcast(outcome)
        if isinstance(outcome, JobError):
            raise outcome
        return outcome


def launched_size() -> int:
    """Return how many processes the launcher (mpirun or srun) says that it started."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def leave_mpi_unstarted() -> None:
    """In a job of one process, keep a parallel h5py from starting MPI: that is slow, and can fail."""
    if launched_size() == 1 and importlib.util.find_spec("mpi4py"):
        import mpi4py

        mpi4py.rc.initialize = False


def prints_output() -> bool:
    """Return whether this is the process that prints. It works even where MPI has failed to start."""
    return launched_size() == 1 or next((os.environ[n] for n in _RANK_VARIABLES if n in os.environ), "0") == "0"


@functools.cache
def world() -> World:
    """Return all ranks of this job. MPI is started only if more than one process was launched."""
    expected = launched_size()
    if expected == 1:
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BadInput(f"{expected} ranks were launched, but mpi4py does not load ({error})") from error
    if MPI.COMM_WORLD.size != expected:
        raise BadInput(
            f"the launcher started {expected} processes, but MPI sees {MPI.COMM_WORLD.size}: they would run "
            "as separate jobs. Use the mpirun of the MPI that mpi4py was built with, or srun --mpi=pmix"
        )
    return World(MPI.COMM_WORLD)


@functools.cache
def place_on_node() -> tuple[int, int]:
    """Return this rank's index among the ranks on its node, and their number. The first call is collective."""
    if world().size == 1:
        return 0, 1
    from mpi4py import MPI

    node = world().comm.Split_type(MPI.COMM_TYPE_SHARED)
    return node.rank, node.size


def abort(error: BaseException) -> None:
    """End every rank at once, with this error's message and exit status."""
    if not isinstance(error, JobError):
        traceback.print_exception(error)
    print(f"error on rank {world().rank}: {str(error) or type(error).__name__}", file=sys.stderr, flush=True)
    world().comm.Abort(getattr(error, "exit_status", 1))


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """End the whole job with a non-zero status when the block fails on any rank.

    A JobError that every rank raises, such as a bad config, passes on to the caller.
    """
    everyone = world()
    if everyone.size == 1:
        try:
            yield
        except SystemExit as error:  # with status 0, it would pass for success
            raise JobError(f"sys.exit({error.code!r}) was called during the job") from error
        return
    place_on_node()
    failure_channel = World(everyone.comm.Dup())
    try:
        yield
    except BaseException as error:
        if isinstance(error, JobError) and failure_channel.barrier(timeout=AGREEMENT_SECONDS):
            raise
        abort(error)
    failure_channel.comm.Free()
