"""Making a venv so that a failure, or a kill, leaves nothing in the way of the next try."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from gpuenv.base import process
from gpuenv.base.errors import InputError, ToolError
from gpuenv.base.locks import lock_file_for, locked
from gpuenv.base.reporting import Reporter
from gpuenv.environment.discovery import Environment, describe, python_in
from gpuenv.environment.pythons import BasePython
from gpuenv.environment.transaction import StalePlanError
from gpuenv.settings.model import IndexSettings
from gpuenv.settings.tools import run_uv

_UNFINISHED = ".gpuenv-unfinished"


def existing_venv(folder: Path, reporter: Reporter) -> Environment | None:
    """The environment in `folder`; None if one can be made there. Waits for a process that is making it."""
    with _making(folder, reporter) if lock_file_for(folder).exists() else contextlib.nullcontext():
        return _finished_venv(folder)


def _finished_venv(folder: Path) -> Environment | None:
    if not folder.exists():
        return None
    if folder.is_dir():
        names = os.listdir(folder)
        if not names or _UNFINISHED in names:
            return None
        if ("pyvenv.cfg" in names or "conda-meta" in names) and (executable := python_in(folder)):
            return describe(executable)
    raise InputError(
        f"{folder} exists and is not a virtual environment", hints=["give `--venv` a new or an empty folder"]
    )


@contextlib.contextmanager
def _making(folder: Path, reporter: Reporter) -> Iterator[None]:
    if folder.is_dir() and not os.access(folder.parent, os.W_OK):  # such as a container's volume
        yield
        return
    with locked(lock_file_for(folder), reporter, f"Waiting for another install into {folder}"):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock_file_for(folder).unlink()  # while it is held: afterwards it may be the next process's


@contextlib.contextmanager
def new_venv(
    folder: Path, base: BasePython, settings: IndexSettings, reporter: Reporter, *, with_pip: bool = False
) -> Iterator[Environment]:
    """Make a venv that is deleted again unless the block ends normally."""
    with _making(folder, reporter):
        if _finished_venv(folder):  # by the process that we waited for
            raise StalePlanError(folder)
        with _created(folder, base, settings, with_pip=with_pip) as env:
            yield env


@contextlib.contextmanager
def _created(
    folder: Path, base: BasePython, settings: IndexSettings, *, with_pip: bool
) -> Iterator[Environment]:
    was_there = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / _UNFINISHED
    try:
        marker.touch()
        _empty(folder)
        if not (with_pip and base.executable and _run_venv_module(base.executable, folder)):
            _run_uv_venv(base, folder, settings)
        marker.unlink()
        yield _described(folder)
    except BaseException:
        with contextlib.suppress(OSError):
            _empty(folder)
            marker.unlink(missing_ok=True)
            if not was_there:
                folder.rmdir()
        raise


def make_bare_venv(env: Environment, folder: Path) -> Environment:
    """An empty venv of the same Python."""
    if not _run_venv_module(env.executable, folder, "--without-pip"):
        _run_uv_venv(BasePython(env.python, env.executable), folder, None)
    return _described(folder)


def _described(folder: Path) -> Environment:
    return describe(python_in(folder) or folder)


def _empty(folder: Path) -> None:
    """The marker goes last, so that what a kill leaves is still known to be ours."""
    entries = [entry for entry in folder.iterdir() if entry.name != _UNFINISHED]
    if entries:
        with contextlib.suppress(OSError):
            (folder / _UNFINISHED).touch()
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink()


def _run_venv_module(executable: Path, folder: Path, *options: str) -> bool:
    """Fails on Debian without python3-venv."""
    command = [str(executable), "-I", "-m", "venv", *options, str(folder.absolute())]
    return process.run(command).returncode == 0


def _run_uv_venv(base: BasePython, folder: Path, settings: IndexSettings | None) -> None:
    python = f"--python={base.executable or base.version}"
    made = run_uv(["venv", "--no-project", "--allow-existing", python, str(folder.absolute())], settings)
    if made.returncode:
        hint = "check the free space and the permissions there"
        raise ToolError(
            f"cannot make a venv in {folder} from {base}",
            details=made.stderr.strip().splitlines()[-5:],
            hints=[hint if base.executable else "name a Python that is already here with `--python PATH`"],
        )
