"""Points a plan at the files in a wheelhouse."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from gpuenv.base.errors import InputError, NetworkError
from gpuenv.base.files import read_text, sha256_of
from gpuenv.base.text import listing
from gpuenv.base.urls import file_name, local_path
from gpuenv.formats.pins import hashes_of
from gpuenv.index.pages import list_folder
from gpuenv.install.wheelhouse.record import REQUIREMENTS_NAME, read_record, source_names, torch_of
from gpuenv.model.links import DistFile
from gpuenv.model.plan import Package, Plan
from gpuenv.model.request import Location
from gpuenv.model.tags import best_first
from gpuenv.settings.model import IndexSettings


def from_wheelhouse(plan: Plan, folder: Path) -> Plan:
    """`plan` with each package taken from `folder`, or from one folder in it (as `lock --split` fills it)."""
    if not folder.is_dir():
        raise InputError(f"there is no wheelhouse at {folder}", hints=["check the path"])
    finders = [_Finder(path, plan) for path in _folders(folder)]
    attempts = [[finder.take(package) for package in plan.packages] for finder in finders]
    best = min(attempts, key=lambda taken: (taken.count(None), sum(p.source == "build" for p in taken if p)))
    if missing := [
        f"{p.name} {p.version}" for p, taken in zip(plan.packages, best, strict=True) if not taken
    ]:
        raise NetworkError(
            f"the wheelhouse {folder} has no file of {listing(missing)} that suits the lock and this machine",
            hints=["run the lock's command again with `--wheelhouse`, and copy the whole folder"],
        )
    return replace(plan, packages=tuple(filter(None, best)))


def wheelhouse_settings(settings: IndexSettings, folder: Path) -> IndexSettings:
    """Sources in which the wheelhouse is all there is, even for the tools that build an sdist."""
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

    def take(self, package: Package) -> Package | None:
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
        fitting = [
            f for f in best_first(files, package.version, self._plan.target) if f.filename not in self._record
        ]
        known = [value for value in hashes if value in self._pinned]
        for file in fitting:
            # uv wants every hash on a URL pin to match. Reading gigabytes to find the one is the last resort.
            own = known if len(known) == len(fitting) == 1 or not hashes else [_hash_of(file)]
            if set(own) <= set(hashes):
                here = Location("wheel" if file.is_wheel else "sdist", file.url)
                return replace(package, location=here, hashes=tuple(own), files=())
        return None

    def _built(self, package: Package, files: list[DistFile]) -> Package | None:
        wanted = source_names(package), torch_of(self._plan, package)
        for file in files:
            entry = self._record.get(file.filename)
            same_release = package.version.partition("+")[0] in ("", file.version.partition("+")[0])
            if (
                entry
                and entry.source in wanted[0]
                and entry.torch == wanted[1]
                and (entry.source or same_release)
            ):
                location = Location("wheel", file.url, sha256=entry.sha256)
                return replace(
                    package, version=file.version, source="wheel", location=location, hashes=location.hashes
                )
        return None
