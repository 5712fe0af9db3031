"""Stopping cleanly when the scheduler asks: it sends SIGUSR1 before the wall time, and SIGTERM on pre-emption."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hpc.errors import Stopped
from hpc.ranks import world

STOP_MESSAGE = "stopped on a signal; finished work is saved, and the same command resumes"

stop_requested = threading.Event()


@contextmanager
def stop_on_signal() -> Iterator[None]:
    """Within the block, either signal sets `stop_requested` instead of ending the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    old_handlers = {
        number: signal.signal(number, lambda *_: stop_requested.set()) for number in (signal.SIGUSR1, signal.SIGTERM)
    }
    try:
        yield
    finally:
        stop_requested.clear()
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def stop_if_requested() -> None:
    """Raise Stopped on every rank if any rank has had a signal. Collective."""
    if any(world().gather(stop_requested.is_set())):
        raise Stopped(STOP_MESSAGE)
