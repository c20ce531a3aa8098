"""Letting one gpuenv process at a time work on an environment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from gpuenv.errors import ToolError
from gpuenv.reporting import Reporter


@contextlib.contextmanager
def turn(lock_file: Path, prefix: Path, reporter: Reporter) -> Iterator[None]:
    """Wait until no other process holds `lock_file`, which guards the environment in `prefix`."""
    import filelock

    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_file)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            reporter.status(f"Waiting for another install into {prefix}")
            lock.acquire()
    except OSError as error:
        raise ToolError(
            f"cannot write to {lock_file.parent}: {error.strerror}",
            hints=["check the free space and the permissions there, or name another place with `--venv DIR`"],
        ) from error
    try:
        yield
    finally:
        lock.release()
