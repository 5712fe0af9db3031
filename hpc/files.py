"""Atomic writes, which leave a file whole or absent whenever the job dies, and locks that keep two jobs apart."""

import errno
import fcntl
import glob
import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hpc.errors import BadInput, JobError
from hpc.ranks import world

FORMAT_VERSION = 1
LOCK = ".lock"
SCRATCH_DIGITS = 8
HOLDER_BYTES = 300
HOLDER_TEXT = re.compile(rb"process .*|\0*")  # what a lock file holds; a node that dies can leave zeros


class DamagedFile(BadInput):
    """A file that this program wrote has been cut short or altered."""


class ForeignFile(BadInput):
    """A file that this program did not write."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a scratch path, which is renamed to `path` once the block has written it."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(SCRATCH_DIGITS // 2)}.part")
    with _explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch(exist_ok=False)
    try:
        with explaining_full_disk(path):
            yield scratch
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn any OSError in the block into an error that names `path`."""
    try:
        with explaining_full_disk(path):
            yield
    except OSError as error:
        raise BadInput(f"cannot write to {path}: {error.strerror}") from error


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    """Turn a full disk or an exceeded quota, met while writing `path`, into a JobError that says so."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise JobError(f"no room on the disk for {path}; free some and run again") from error
        raise


def remove_scratch(folder: Path, pattern: str) -> None:
    """Delete the half-written copies that killed jobs left of the files matching a glob pattern.

    The caller must hold the lock on those files.
    """
    for scratch in folder.glob(f".{pattern}.{'[0-9a-f]' * SCRATCH_DIGITS}.part"):
        scratch.unlink()


def require_reachable(folder: Path) -> None:
    """Refuse a folder that can be neither entered nor made, such as another user's."""
    try:
        (folder / LOCK).lstat()
    except FileNotFoundError:
        return
    except OSError as error:
        raise BadInput(f"cannot use the folder {folder}: {error.strerror}") from error


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, or raise an error that says why this is not possible."""
    with _explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)


def put_aside(path: Path, folder: Path) -> Path:
    """Move a file into a folder without overwriting anything there, and return its new path."""
    targets = (folder / f"{number}-{path.name}" for number in itertools.count(1))
    target = next(target for target in targets if not os.path.lexists(target))
    make_folder(folder)
    shutil.move(path, target)
    return target


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, with the format version added."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, allow_nan=False)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote. Raise DamagedFile or ForeignFile if the file is anything else."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path} is cut short or garbled ({error})") from None
    if not isinstance(content, dict):
        raise ForeignFile(f"{path} holds no JSON object, so this program did not write it")
    check_version(path, content.pop("format_version", None))
    return content


def free_space(folder: Path) -> int:
    """Return the free bytes on the file system of a folder, which need not exist yet."""
    return shutil.disk_usage(next(filter(Path.exists, [folder, *folder.resolve().parents]))).free


def digest(path: Path) -> str:
    """Return a short SHA-256 hash of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def check_version(path: Path, version: Any) -> None:
    """Refuse a file whose format version is missing, garbled or newer than this release."""
    if version is None:
        raise ForeignFile(f"{path} has no format version, so this program did not write it")
    if not str(version).isdecimal():
        raise DamagedFile(f"{path} has the garbled format version {version!r}")
    if int(version) > FORMAT_VERSION:
        raise BadInput(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}")


def lock_holder(folder: Path) -> str | None:
    """Describe the running job that has locked a folder, or return None if there is none."""
    if not (folder / LOCK).is_file():
        return None
    with (folder / LOCK).open(errors="replace") as lock:
        return None if _try_lock(lock.fileno(), fcntl.F_RDLCK) else lock.read().strip()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder for this job. The kernel frees the lock when the job ends, however it ends. Collective."""
    with ExitStack() as held:

        def take() -> None:
            with _explaining_write_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
                lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
                held.callback(os.close, lock)
                _wait_for_lock(lock, folder)
                if not HOLDER_TEXT.fullmatch(os.pread(lock, HOLDER_BYTES, 0)):
                    raise ForeignFile(f"{folder / LOCK} is not this program's lock; move it, or choose another folder")
                _record_holder(lock)

        world().on_root(take)
        yield


@contextmanager
def locked_output(path: Path) -> Iterator[None]:
    """Lock one output file, in a folder that exists. A second writer is refused at once. Collective."""
    with ExitStack() as held:

        def take() -> None:
            with _explaining_write_errors(path):
                name = path.resolve().parent / f".{path.resolve().name}{LOCK}"
                lock = os.open(name, os.O_RDWR | os.O_CREAT, 0o666)
                held.callback(os.close, lock)
                # A holder deletes the lock file as it ends, and a lock on a deleted file keeps no one out.
                if not _try_lock(lock) or not (name.exists() and os.path.samestat(name.stat(), os.fstat(lock))):
                    holder = os.pread(lock, HOLDER_BYTES, 0).decode().strip() or "just started"
                    raise BadInput(f"{path} is being written by another job ({holder}); choose another output file")
                held.callback(name.unlink, missing_ok=True)
                _record_holder(lock)
                remove_scratch(path.parent, glob.escape(path.name))

        world().on_root(take)
        yield


def _record_holder(lock: int) -> None:
    """Write this process's id and host into the lock file, for the message that another job will give."""
    os.pwrite(lock, f"process {os.getpid()} on {socket.gethostname()}".ljust(HOLDER_BYTES).encode(), 0)


def _try_lock(lock: int, kind: int = fcntl.F_WRLCK) -> bool:
    """Try to lock a whole file until this descriptor is closed, and return whether that succeeded.

    This is an `fcntl` lock, which unlike `flock` holds between GPFS nodes.
    """
    try:
        # A job of release 0.1.0 holds an flock, which the other kind of lock does not see.
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.fcntl(lock, fcntl.F_OFD_SETLK, struct.pack("hhqqi0q", kind, os.SEEK_SET, 0, 0, 0))
    except BlockingIOError, PermissionError:
        return False
    return True


def _wait_for_lock(lock: int, folder: Path) -> None:
    """Retry for two seconds, since `lock_holder` takes the lock for an instant and a killed job is slow to exit."""
    for _ in range(20):
        if _try_lock(lock):
            return
        time.sleep(0.1)
    raise JobError(f"{folder} is in use by another job ({lock_holder(folder)})")
