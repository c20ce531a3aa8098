"""Locks between processes. The kernel frees a lock when its holder is killed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpuenv.base.errors import ToolError
from gpuenv.base.reporting import Reporter

if TYPE_CHECKING:
    from filelock import BaseFileLock


def _acquire(lock_file: Path, on_wait: Callable[[], None], *, required: bool) -> BaseFileLock:
    import filelock

    # Colleagues share caches and project folders, so anyone may take the lock.
    lock = filelock.FileLock(lock_file, mode=0o666, fallback_to_soft=required)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        on_wait()
        lock.acquire()
    return lock


@contextlib.contextmanager
def locked(lock_file: Path, reporter: Reporter, waiting: str) -> Iterator[None]:
    """Hold `lock_file`. If another process has it, show the message `waiting` and wait."""
    try:
        lock = _acquire(lock_file, lambda: reporter.status(waiting), required=True)
    except OSError as error:
        raise ToolError(
            f"cannot write to {lock_file.parent}: {error.strerror}",
            hints=["check the free space and the permissions there, or name another place"],
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def locked_if_possible(lock_file: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[bool]:
    """Hold a lock that only saves work, and yield whether it is held. Some cluster file systems have none."""
    with contextlib.ExitStack() as stack:
        is_held = False
        with contextlib.suppress(OSError):
            stack.callback(_acquire(lock_file, on_wait, required=False).release)
            is_held = True
        yield is_held


def is_unlocked(lock_file: Path) -> bool:
    """Return whether `lock_file` exists and certainly has no holder."""

    def give_up() -> None:
        raise BlockingIOError

    if not lock_file.is_file():
        return False
    with locked_if_possible(lock_file, give_up) as is_held:
        return is_held


def lock_file_for(path: Path) -> Path:
    """Return the lock that guards `path`. It lies beside it, since `path` may be replaced or deleted."""
    return path.with_name(f".{path.name[:100]}.gpuenv.lock")


@contextlib.contextmanager
def updating(path: Path, reporter: Reporter) -> Iterator[None]:
    """Keep other processes out while a user's file is read, changed and written. Leaves no file behind."""
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe
        yield
        return
    lock_file = lock_file_for(Path(os.path.realpath(path)))
    with locked(lock_file, reporter, f"Waiting for another process that is writing {path}"):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock_file.unlink()  # while it is held: afterwards it may be the next process's
