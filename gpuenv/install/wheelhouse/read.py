"""Reading a wheelhouse: its record of built wheels, and the files that a plan needs."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpuenv.base.errors import InputError, NetworkError
from gpuenv.base.files import read_text, sha256_of, write_atomic
from gpuenv.base.text import listing
from gpuenv.base.urls import file_name, local_path
from gpuenv.formats.pins import hashes_of
from gpuenv.index.pages import list_folder, name_and_version
from gpuenv.model.links import DistFile
from gpuenv.model.plan import Package, Plan
from gpuenv.model.request import Location
from gpuenv.model.tags import best_first
from gpuenv.settings.model import IndexSettings

REQUIREMENTS_NAME = "requirements.txt"
RECORD_NAME = "wheelhouse.json"
RECORD_VERSION = 1


def from_wheelhouse(plan: Plan, folder: Path) -> Plan:
    """Return `plan` with each package taken from `folder`, or from one subfolder after `lock --split`."""
    if not folder.is_dir():
        raise InputError(f"there is no wheelhouse at {folder}", hints=["check the path"])
    finders = [_Finder(path, plan) for path in _folders(folder)]
    attempts = [[finder.find(package) for package in plan.packages] for finder in finders]
    best = min(attempts, key=lambda taken: (taken.count(None), sum(p.source == "build" for p in taken if p)))
    missing = [f"{p.name} {p.version}" for p, taken in zip(plan.packages, best, strict=True) if not taken]
    if missing:
        raise NetworkError(
            f"the wheelhouse {folder} has no file of {listing(missing)} that suits the lock and this machine",
            hints=["run the lock's command again with `--wheelhouse`, and copy the whole folder"],
        )
    return replace(plan, packages=tuple(filter(None, best)))


def wheelhouse_settings(settings: IndexSettings, folder: Path) -> IndexSettings:
    """Return settings in which the wheelhouse is the only source, even for an sdist's build tools."""
    return replace(
        settings,
        index_url=None,
        extra_index_urls=(),
        package_indexes=(),
        find_links=tuple(path.as_uri() for path in _folders(folder)),
        torch_index=None,
        companion_indexes=False,
    )


def _folders(wheelhouse: Path) -> list[Path]:
    top = wheelhouse.absolute()
    return [top, *sorted(path.parent for path in top.glob(f"*/{REQUIREMENTS_NAME}"))]


def _hash_of(file: DistFile) -> str:
    return f"sha256:{sha256_of(local_path(file.url))}"


class _Finder:
    """Finds a plan's packages in one folder. The installer checks their hashes."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._plan = plan
        self._files = list_folder(folder)
        self._record = read_record(folder)
        requirements = folder / REQUIREMENTS_NAME
        self._pinned = read_text(requirements) if os.path.isfile(requirements) else ""

    def find(self, package: Package) -> Package | None:
        location = package.location
        if package.source == "bundled" or (location and location.editable and os.path.isdir(location.url)):
            return package
        files = self._files.get(package.name, [])
        if built := self._built(package, best_first(files, "", self._plan.target)):
            return built
        if package.source == "build":
            return package
        if location:
            files = [file for file in files if file.filename == file_name(location.url)]
        hashes = hashes_of(package)
        files = [file for file in files if file.filename not in self._record]
        fitting = best_first(files, package.version, self._plan.target)
        known = [value for value in hashes if value in self._pinned]
        for file in fitting:
            # uv wants every hash on a URL pin to match. Reading gigabytes to find the one is the last resort.
            matching = known if len(known) == len(files) == 1 or not hashes else [_hash_of(file)]
            if set(matching) <= set(hashes):
                here = Location("wheel" if file.is_wheel else "sdist", file.url)
                return replace(package, location=here, hashes=tuple(matching), files=())
        return None

    def _built(self, package: Package, files: list[DistFile]) -> Package | None:
        sources, torch = source_names(package), torch_of(self._plan, package)
        for file in files:
            entry = self._record.get(file.filename)
            same_release = package.version.partition("+")[0] in ("", file.version.partition("+")[0])
            if entry and entry.source in sources and entry.torch == torch and (entry.source or same_release):
                location = Location("wheel", file.url, sha256=entry.sha256)
                return replace(
                    package, version=file.version, source="wheel", location=location, hashes=location.hashes
                )
        return None


class BuiltWheel(NamedTuple):
    """An entry of wheelhouse.json: the source of a wheel that was built, whose hash no lock can know."""

    sha256: str
    source: str
    """The sdist's `sha256:...`, a git commit, or empty for a folder."""
    torch: str | None = None
    """The version and variant of the torch that it was compiled against."""


def read_record(folder: Path) -> dict[str, BuiltWheel]:
    """Return the built wheels by file name."""
    path = folder / RECORD_NAME
    if not path.is_file():
        return {}
    text = read_text(path)
    try:
        document = json.loads(text)
        if document["version"] <= RECORD_VERSION:
            wheels = document["built"].items()
            built = {name: BuiltWheel(e["sha256"], e["source"], e.get("torch")) for name, e in wheels}
            if not all(
                name_and_version(n) and re.fullmatch(r"[0-9a-f]{64}", w.sha256) for n, w in built.items()
            ):
                raise ValueError("not a wheel's name and hash")
            return built
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged, or is not gpuenv's",
            hints=["delete it, then run `gpuenv lock --wheelhouse` again"],
        ) from error
    raise InputError(f"{path} was written by a newer gpuenv", hints=["upgrade gpuenv"])


def write_record(folder: Path, built: Mapping[str, BuiltWheel]) -> None:
    wheels = {name: built[name]._asdict() for name in sorted(built)}
    text = json.dumps({"version": RECORD_VERSION, "built": wheels}, indent=2)
    write_atomic(folder / RECORD_NAME, f"{text}\n")


def torch_of(plan: Plan, package: Package) -> str | None:
    """Return the torch that a package is compiled against, as the record spells it."""
    versions = sorted({p.version.partition("+")[0] for p in plan.packages if p.name == "torch"})
    return f"{' '.join(versions)}+{plan.variant}" if package.source == "build" else None


def source_names(package: Package) -> list[str]:
    """Return what a built wheel's record may give as its source."""
    location = package.location
    return [location.ref or ""] if location and location.kind == "git" else hashes_of(package) or [""]
