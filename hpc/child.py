"""Running functions in a child process, which is replaced when it crashes or leaks memory."""

import contextlib
import ctypes
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from hpc.ranks import launched_size

_LAUNCHER_VARIABLE = re.compile("OMPI_(?!ALLOW_)|PMIX?_|SLURM_(?!CONF)")
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)


class ChildError(RuntimeError):
    """The function raised an exception in the child, or the child died during the call."""


def environment_outside_job() -> dict[str, str]:
    """Return this process's environment without the variables that would make a child try to join the MPI job."""
    if launched_size() == 1:
        return dict(os.environ)
    return {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLE.match(name)}


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    """Return the resident memory of a process and its descendants, in bytes, or 0 if the process has ended.

    With `field="VmHWM"`, the sum is over each process's peak memory.
    """
    try:
        own = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    except OSError:
        return 0
    return (1024 * int(own[1]) if own else 0) + sum(resident_bytes(int(child), field) for child in children.split())


class _ForkedProcess:
    """A forked copy of this process that answers calls on a pipe, with the `poll`, `wait` and `kill` of a `Popen`."""

    def __init__(self, parent_end: Connection, child_end: Connection) -> None:
        self.status: int | None = None
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        with warnings.catch_warnings(action="ignore"):  # fork warns of other threads, which the child does not need
            self.pid = os.fork()
        if not self.pid:
            try:
                parent_end.close()
                _detach_from_parent()
                _serve(child_end)
            finally:
                os._exit(1)

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self.status is None and (ended := os.waitpid(self.pid, options))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status

    def wait(self) -> int | None:
        return self.poll(0)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _detach_from_parent() -> None:
    """Keep a forked child from closing its parent's HDF5 and MPI files at exit, and from holding their locks."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "FLOCK" in Path("/proc/self/fdinfo", link.name).read_text() or link.readlink().name.endswith(".lock"):
                os.dup2(os.open(link, os.O_RDONLY), int(link.name))


def _kill_child(process: subprocess.Popen | _ForkedProcess, parent: int) -> None:
    if os.getpid() == parent:  # not in a forked copy of it
        process.kill()
        process.wait()


class Child:
    """Runs picklable functions in another process, which is started when it is first needed.

    Args:
        growth_bytes: replace the child once its memory has grown by this much. None lets it grow without limit.
        variables: environment variables for the child. By default it has one thread and does not start MPI.
        forked: make the child a copy of this process, with all that is defined here, and not a new interpreter.
    """

    def __init__(
        self, growth_bytes: int | None = 2**27, variables: Mapping[str, str] | None = None, forked: bool = False
    ) -> None:
        self.growth_bytes, self.forked = growth_bytes, forked
        self.variables = {"MPI4PY_RC_INITIALIZE": "0", "OMP_NUM_THREADS": "1"} if variables is None else variables
        self._process: subprocess.Popen | _ForkedProcess | None = None

    def _start(self) -> subprocess.Popen | _ForkedProcess:
        """Start the child, and arrange for it to be killed when this object is collected."""
        self._pipe, child_end = Pipe()
        process = _ForkedProcess(self._pipe, child_end) if self.forked else self._new_interpreter(child_end)
        child_end.close()
        self._reply_poller = select.poll()
        self._reply_poller.register(self._pipe, select.POLLIN)
        self._first_size: int | None = None
        self._finalizer = weakref.finalize(self, _kill_child, process, os.getpid())
        return process

    def _new_interpreter(self, child_end: Connection) -> subprocess.Popen:
        """Start a Python process that answers calls on `child_end`."""
        environment = environment_outside_job() | {"PYTHONPATH": os.pathsep.join(sys.path), **self.variables}
        if self.growth_bytes is not None:
            environment["MALLOC_MMAP_THRESHOLD_"] = str(2**22)  # large arrays go back to the system when freed
        command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._main()", str(child_end.fileno())]
        return subprocess.Popen(command, env=environment, pass_fds=[child_end.fileno()], stdin=subprocess.DEVNULL)

    @property
    def is_running(self) -> bool:
        """Whether the child is alive, so that the next call goes to the same process as the last one."""
        if self._process is not None and self._process.poll() is not None:
            self.close()
        return self._process is not None

    def close(self) -> None:
        """Kill the child. The next call starts a new one."""
        if self._process is not None:
            self._finalizer()
            self._pipe.close()
            self._process = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, computed in the child. Raise ChildError if it raises or the child dies."""
        process = self._process = self._process or self._start()
        try:
            self._pipe.send_bytes(pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL))
            if self.growth_bytes is not None:
                ctypes.CDLL(None).malloc_trim(0)  # give freed memory back to the system, since the child needs it
            while not self._reply_poller.poll(1000):
                if process.poll() is not None:  # the child died, but a process that it started keeps the pipe open
                    raise EOFError
            error, result = pickle.loads(self._pipe.recv_bytes())
        except EOFError, OSError:
            status = process.wait() or 0
            self.close()
            cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
            raise ChildError(f"the child process died with status {status}{cause}") from None
        except BaseException:
            self.close()  # otherwise this call's answer would be taken for the next one's
            raise
        if self.growth_bytes is not None:
            size = resident_bytes(process.pid)
            self._first_size = self._first_size or size
            if size - self._first_size > self.growth_bytes:
                self.close()
        if error is not None:
            raise ChildError(error)
        return result


def end_with_parent() -> None:
    """Have the kernel kill this child when the thread that started it ends, even in the middle of a call."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _serve(pipe: Connection) -> NoReturn:
    """Run in the child: read each call from the pipe, and send back (error text, result)."""
    parent = os.getppid()
    # The child ignores SIGTERM and forwards SIGUSR1, because the parent decides when a call may end. Processes that
    # the child starts get the default handlers back, or a multiprocessing pool could not end its workers.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGUSR1, lambda *_: os.kill(parent, signal.SIGUSR1) if os.getppid() == parent else None)
    for number in _STOP_SIGNALS:
        signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in _STOP_SIGNALS])
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            outcome = None, function(*arguments)
        except Exception as error:
            text = str(error) if isinstance(error, ChildError) else f"{type(error).__name__}: {error}"
            outcome = text, None  # type: ignore[assignment]
        pipe.send_bytes(pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL))


def _main() -> None:
    """The entry point of a child that is a new interpreter."""
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the parent has gone, or is going
        _serve(Connection(int(sys.argv[1])))
