"""Finding a Python of a given version to make a new venv from."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpuenv.base.errors import InputError
from gpuenv.environment.discovery import Environment, describe, find_environment
from gpuenv.model.target import PythonVersion
from gpuenv.settings.model import IndexSettings
from gpuenv.settings.tools import may_download_python, run_uv
from gpuenv.settings.uv_output import (
    read_pythons,
)


class BasePython(NamedTuple):
    version: PythonVersion
    executable: Path | None
    """None for one that uv has yet to download."""

    def __str__(self) -> str:
        return f"Python {self.version} ({self.executable or 'to be downloaded by uv'})"


def same_python(one: PythonVersion, other: PythonVersion) -> bool:
    """Whether they take the same wheels."""
    return one._replace(patch=None) == other._replace(patch=None)


class Pythons:
    """Looks in the cheap places first: asking uv means starting every Python on PATH."""

    def __init__(self, settings: IndexSettings) -> None:
        self._settings = settings

    @cached_property
    def default(self) -> Environment | None:
        """The one that the user's `python` is."""
        try:
            return find_environment(None)
        except InputError:
            return None

    def first_available(self, versions: Sequence[PythonVersion]) -> BasePython | None:
        """Return the user's own Python if it will do, else the first here, else the first to be had."""
        own = [version for version in versions if self.default and same_python(version, self.default.python)]
        found = (find(version) for find in (self.present, self.downloadable) for version in (*own, *versions))
        return next(filter(None, found), None)

    def present(self, version: PythonVersion) -> BasePython | None:
        for executable in self._candidates(version):
            with contextlib.suppress(InputError):
                found = describe(executable)
                if same_python(found.python, version):
                    return BasePython(found.python, found.executable)
        return None

    def downloadable(self, version: PythonVersion) -> BasePython | None:
        offered = any(same_python(version, other) for other, _ in self._downloads)
        return BasePython(version._replace(patch=None), None) if offered else None

    def versions_present(self) -> list[PythonVersion]:
        """Newest first."""
        versions = {version._replace(patch=None) for version, _ in [*self._pyenv, *self._known_to_uv]}
        return sorted((version for version in versions if version >= (3, 6)), key=_number, reverse=True)

    def _candidates(self, version: PythonVersion) -> Iterator[Path]:
        if self.default and same_python(self.default.python, version):
            yield self.default.executable
        yield from (path for other, path in self._pyenv if same_python(other, version))
        if on_path := shutil.which(f"python{version}"):
            yield Path(on_path)
        yield from (path for other, path in self._known_to_uv if same_python(other, version))

    @cached_property
    def _pyenv(self) -> list[tuple[PythonVersion, Path]]:
        """uv sees only the versions that pyenv has switched on. After `su`, the root may be unreadable."""
        root = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
        found = [
            (PythonVersion(3, int(match[1]), int(match[2]), bool(match[3])), path)
            for path in map(Path, glob.glob(f"{glob.escape(root)}/versions/*/bin/python"))
            if (match := re.fullmatch(r"3\.(\d+)\.(\d+)(t?)", path.parent.parent.name))
        ]
        return sorted(found, reverse=True)

    @cached_property
    def _known_to_uv(self) -> list[tuple[PythonVersion, Path]]:
        return [(version, path) for version, path in self._ask_uv("--only-installed") if path]

    @cached_property
    def _downloads(self) -> list[tuple[PythonVersion, Path | None]]:
        if self._settings.offline or not may_download_python(os.environ):
            return []
        return self._ask_uv("--only-downloads")

    def _ask_uv(self, which: str) -> list[tuple[PythonVersion, Path | None]]:
        listed = run_uv(["python", "list", which, "--output-format", "json"], None)
        return read_pythons(listed.stdout) if listed.returncode == 0 else []


def _number(version: PythonVersion) -> tuple[bool, int]:
    return not version.free_threaded, version.minor
