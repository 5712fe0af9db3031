"""Messages and progress reports: bars on a terminal, and plain lines in a batch log. Only rank 0 prints."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from hpc.files import write_json
from hpc.ranks import world

SECONDS_BETWEEN_LINES = 30.0
SECONDS_BETWEEN_FILES = 3.0

_status_files: list[Path] = []


@functools.cache
def _console() -> Console:
    """Return the console on stderr, which knows whether the user is watching a terminal."""
    if world().size == 1:
        return Console(stderr=True)
    # An MPI rank always writes to a pipe, so look at whether its launcher writes to a terminal.
    launcher_output = Path(f"/proc/{os.getppid()}/fd/2")
    on_terminal = os.path.realpath(launcher_output).startswith(("/dev/pts/", "/dev/tty"))
    return Console(stderr=True, force_terminal=on_terminal)


def say(message: str) -> None:
    """Print a message to stderr from rank 0. In a batch log it starts with the time."""
    if not world().is_root:
        return
    if _console().is_terminal:
        _console().print(message, markup=False, highlight=False, soft_wrap=True)
    else:
        print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Format seconds as hours:minutes:seconds.

    >>> duration(3725.2)
    '1:02:05'
    """
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def publishing(path: Path) -> Iterator[None]:
    """Within the block, also keep the current step's progress in a JSON file, for other processes to read."""
    _status_files.append(path)
    try:
        yield
    finally:
        _status_files.pop()


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Report the progress of a step with `total` items, of which `done` are finished already.

    Yields a function `advance(count, note="")`, to be called as items finish.
    """
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    shows_bar = world().is_root and _console().is_terminal
    bar = Progress(*columns, console=_console(), transient=True, refresh_per_second=2, speed_estimate_period=3600)
    task = bar.add_task(label, total=total, completed=done, note="")
    state = bar.tasks[0]
    started = last_line = last_file = time.monotonic()

    def publish(seconds_left: float | None) -> None:
        if _status_files and world().is_root:
            step = {"label": label, "done": int(state.completed), "total": total, "seconds_left": seconds_left}
            write_json(_status_files[-1], step | {"time": time.time()})

    def advance(count: int, note: str = "") -> None:
        nonlocal last_line, last_file
        bar.update(task, advance=count, note=note)
        now = time.monotonic()
        seconds_to_go = (now - started) * (total - state.completed) / max(1, state.completed - done)
        if now - last_file > SECONDS_BETWEEN_FILES:
            publish(seconds_to_go)
            last_file = now
        if not shows_bar and now - last_line > SECONDS_BETWEEN_LINES:
            say(f"{label}: {state.completed:.0f}/{total}, {duration(seconds_to_go)} left {note}".rstrip())
            last_line = now

    publish(None)
    if shows_bar:
        with bar:
            yield advance
    else:
        yield advance
    publish(None)
    took = duration(time.monotonic() - started)
    say(f"{label}: {state.completed:.0f}/{total} in {took} {state.fields['note']}".rstrip())
