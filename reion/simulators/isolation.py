"""Running the user's function in a child process, so that a crash or a `sys.exit` costs only one simulation."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import torch

from hpc.child import Child, ChildError
from hpc.devices import threads
from hpc.errors import Stopped
from hpc.ranks import world
from hpc.signals import STOP_MESSAGE, stop_requested
from reion.simulators import generators, runner
from reion.simulators.user_code import Code

# These libraries stop working in a forked process.
FORK_UNSAFE_LIBRARIES = ("jax", "cupy", "tensorflow")
# The child keeps these, since simulators name their scratch files by them. None of them makes it join the MPI job.
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_JOB_ID")


class IsolatedRunner:
    """A `Runner` in a child process, which is restarted from the same code whenever it has died.

    A function in a module is loaded afresh in a new interpreter. One that exists only in this process, as in a
    notebook, runs in a forked copy of it. One that can do neither, because it uses MPI or a GPU, runs in this process.
    """

    def __init__(self, name: str, folder: str) -> None:
        module_name = name.partition(":")[0]
        module = sys.modules.get(module_name)
        file = getattr(module, "__file__", None)
        if module is None or (file and module_name != "__main__"):
            folders = str(Path(folder).resolve()), str(Path.cwd())
            self.code, self.stays_here = Code(name, folders, {}, file, world().size > 1), False
        else:
            self.code, self.stays_here = Code(name), not _survives_a_fork(vars(module))
        self.child = Child(growth_bytes=None, variables=_child_variables(), forked=not self.code.folders)
        self.runner: runner.Runner | None = None

    def load(self) -> str | None:
        """Load the function, and return the source text to fingerprint. Raise ChildError if that fails. Collective.

        Every rank, and every child that replaces a dead one, then runs the text that rank 0 has read.
        """

        def in_child() -> tuple[dict[str, bytes], str | None] | ChildError | None:
            """Return what the child has loaded, its error, or None if the function cannot run in a child."""
            try:
                self._start()
                return None if self.stays_here else self.call("loaded")
            except ChildError as error:
                return error

        loaded = None if self.stays_here else world().on_root(in_child)
        if isinstance(loaded, ChildError):
            raise loaded
        self.stays_here = loaded is None
        sources, text = loaded or self.call("loaded")  # on all ranks at once, as an import of MPI may be collective
        self.code.sources.update(sources)
        return text

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the runner. Raises ChildError if the function does not load, exits or crashes."""
        try:
            if not self.stays_here and not self.child.is_running:
                self._start()
            if self.stays_here:
                return self._call_in_process(method, *arguments)
            return self.child.call(runner.call, method, *arguments)
        except ChildError:
            if stop_requested.is_set():  # the signal may have reached a child that was still starting
                raise Stopped(STOP_MESSAGE) from None
            raise

    def _start(self) -> None:
        """Start the child and load the function in it. If the function needs MPI, it runs in this process instead."""
        has_loaded = False
        try:
            has_loaded = self.child.call(runner.start, self.code)
            self.stays_here = not has_loaded
        finally:
            if not has_loaded:
                self.child.close()

    def _call_in_process(self, method: str, *arguments: Any) -> Any:
        """Call a method of a runner in this process, and then restore its generators, threads and working folder."""
        with contextlib.ExitStack() as afterwards, threads(1), contextlib.chdir(Path.cwd()):
            afterwards.callback(generators.save_states(generators.global_generators()))
            try:
                self.runner = self.runner or runner.Runner(self.code._replace(outside_job=False))
            except (Exception, SystemExit) as error:
                raise ChildError(runner.describe(error)) from None
            afterwards.callback(generators.save_states(self.runner.own))
            os.chdir(self.runner.folder)
            return getattr(self.runner, method)(*arguments)


def _survives_a_fork(names: dict[str, Any]) -> bool:
    """Return whether a function with these global names would work in a forked process."""
    origins = (value.__name__ if type(value) is type(sys) else type(value).__module__ for value in names.values())
    uses_mpi = any(str(origin).startswith("mpi4py") for origin in origins)
    return not (
        uses_mpi or torch.cuda.is_available() or any(library in sys.modules for library in FORK_UNSAFE_LIBRARIES)
    )


def _child_variables() -> dict[str, str]:
    """Return the child's environment: one thread for linear algebra, no buffering, and this rank's GPU listed first."""
    variables = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    variables |= {name: os.environ[name] for name in RANK_VARIABLES if name in os.environ}
    if torch.cuda.is_initialized():
        every = ",".join(map(str, range(torch.cuda.device_count())))
        visible, current = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(","), torch.cuda.current_device()
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[current:] + visible[:current])
    return variables
