"""Changing an environment by renames alone, with a journal that can undo them after any interruption.

New files are first installed into a stage beside the environment. The swap then moves the old files aside
and the new ones in. Deleting the journal is the moment at which the change counts.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuenv.errors import ToolError
from gpuenv.files import write_atomic
from gpuenv.install.environment import Environment
from gpuenv.locks import locked
from gpuenv.reporting import Reporter

JOURNAL_VERSION = 1

Move = tuple[str, str]


def _home(env: Environment) -> Path:
    """A folder on the packages' file system, with a short path where possible, for Windows' sake."""
    site = env.own_site_dirs[0]
    with contextlib.suppress(OSError):
        if env.kind != "system" and env.prefix.stat().st_dev == site.stat().st_dev:
            return env.prefix
    return site


def _work_root(env: Environment) -> Path:
    return _home(env) / ".gpuenv"


def is_interrupted(env: Environment) -> bool:
    """Whether an install was killed in mid-swap. The next one puts the old files back first."""
    return any(_work_root(env).glob("*/journal.json"))


def has_leftovers(env: Environment) -> bool:
    """Whether a stopped install left its work folder, which can hold gigabytes of old or new packages."""
    return _work_root(env).exists()


def recover(env: Environment, reporter: Reporter) -> None:
    """Undo an interrupted install, and delete what stopped ones left."""
    with _exclusive(env, reporter), contextlib.suppress(OSError):
        _work_root(env).rmdir()


@contextlib.contextmanager
def _exclusive(env: Environment, reporter: Reporter) -> Iterator[None]:
    """Keep other installs out, and undo whatever a killed one left."""
    with locked(_home(env) / ".gpuenv.lock", reporter, f"Waiting for another install into {env.prefix}"):
        for folder in sorted(_work_root(env).glob("*")):
            if Transaction(env, folder).finish():
                reporter.warn(f"an earlier install into {env.prefix} was interrupted; it is now undone")
        yield


@contextlib.contextmanager
def transaction(env: Environment, reporter: Reporter) -> Iterator[Transaction]:
    """A swap made inside the block is undone unless the block ends normally."""
    with _exclusive(env, reporter):
        # A fresh name, because the installer of a killed run may still be writing to its own stage.
        current = Transaction(env, _work_root(env) / os.urandom(3).hex())
        try:
            current.stage.mkdir(parents=True)
            yield current
            current.journal.unlink(missing_ok=True)
        finally:
            current.finish()


class Transaction:
    def __init__(self, env: Environment, folder: Path) -> None:
        self.folder = folder
        self.stage = folder / "new"
        self.journal = folder / "journal.json"
        self._aside = folder / "old"
        self._fixed = {str(path) for path in (*env.own_site_dirs, env.scripts_dir, env.prefix)}
        self._moves: list[Move] = []

    def swap(self, remove: Iterable[str], trees: Iterable[tuple[Path, Path]]) -> None:
        """Take the files `remove` out, then merge each staged folder of `trees` into its destination."""
        self._aside.mkdir()
        leaving = [path for path in remove if os.path.islink(path) or os.path.isfile(path)]
        self._run([(path, f"{self._aside}{os.sep}{number}") for number, path in enumerate(leaving)])
        self._prune(leaving)
        for staged, destination in trees:
            destination.mkdir(parents=True, exist_ok=True)
            self._run(list(self._merge(str(staged), str(destination))))

    def finish(self) -> bool:
        """Undo the swap if its journal is still there, and say so. Then delete the work folder."""
        unfinished = self.journal.exists()
        if unfinished:
            self._undo()
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.parent.rmdir()
        return unfinished

    def _merge(self, staged: str, destination: str) -> Iterator[Move]:
        """Whole folders where nothing is in the way, so that a large package takes one rename."""
        for name in sorted(os.listdir(staged), key=lambda name: (name.endswith("-info"), name)):
            source, target = os.path.join(staged, name), os.path.join(destination, name)
            if os.path.isdir(source) and os.path.isdir(target):
                yield from self._merge(source, target)
                continue
            if os.path.lexists(target):
                yield target, f"{self._aside}{os.sep}{os.urandom(8).hex()}"
            yield source, target

    def _run(self, moves: list[Move]) -> None:
        if not moves:
            return
        self._moves += moves
        write_atomic(self.journal, json.dumps({"version": JOURNAL_VERSION, "moves": self._moves}))
        for source, target in moves:
            _move(source, target)

    def _prune(self, removed: Iterable[str]) -> None:
        """Python would import an empty folder as a namespace package."""
        for folder in sorted({os.path.dirname(path) for path in removed}, reverse=True):
            with contextlib.suppress(OSError):
                while folder not in self._fixed:
                    os.rmdir(folder)
                    folder = os.path.dirname(folder)

    def _undo(self) -> None:
        """Safe to interrupt and repeat: a move is reversed only while its source is missing."""
        try:
            record = json.loads(self.journal.read_bytes())
            if record["version"] > JOURNAL_VERSION:
                raise ToolError(
                    f"a newer gpuenv left an unfinished install in {self.folder}",
                    hints=["upgrade gpuenv and run the command again"],
                )
            for source, target in reversed(record["moves"]):
                if os.path.lexists(target) and not os.path.lexists(source):
                    os.makedirs(os.path.dirname(source), exist_ok=True)
                    _move(target, source)
            self.journal.unlink()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ToolError(
                f"cannot put the environment's old files back: {error}",
                details=[
                    f"they are in {self._aside}, and {self.journal.name} beside it says where each belongs"
                ],
                hints=["check the free space and the permissions there, and run the command again"],
            ) from error


def _move(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Copy under another name first, so that `target` is either whole or absent.
        partial = f"{target}.gpuenv-partial"
        shutil.move(source, partial)
        os.rename(partial, target)
