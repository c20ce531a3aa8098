"""The GPU code and linkage of compiled companions' Linux wheels, for `measured_wheels/`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuenv.base.errors import GpuenvError, NetworkError
from gpuenv.binaries import members
from gpuenv.binaries.records import MEASURED_DIR, MeasuredWheels
from gpuenv.data.torch_tables import platforms_of
from gpuenv.index.remote_wheels import open_wheel
from gpuenv.model.links import DistFile
from gpuenv.model.target import Platform
from gpuenv.refresh.job import RefreshJob


def _releases(files: Sequence[DistFile], platform: Platform) -> dict[DistFile, Version]:
    """The wheels that an installer would choose without being asked for them."""
    wheels = (f for f in files if f.is_wheel and platform in platforms_of(f.wheel_name.platform))
    return {f: version for f in wheels if not (f.yanked or (version := Version(f.version)).is_prerelease)}


def _wanted(listed: list[DistFile], measured: list[DistFile], versions: SpecifierSet) -> Iterator[DistFile]:
    """Without `versions`: from each platform's newest measured release on, or else its latest."""
    for platform in (Platform.LINUX_X86_64, Platform.LINUX_AARCH64):
        releases = _releases(listed, platform)
        if known := _releases(measured, platform) or releases:
            admitted = versions or SpecifierSet(f">={max(known.values()).public}")
            yield from (file for file, version in releases.items() if version in admitted)


def _refresh_project(job: RefreshJob, shipped: MeasuredWheels, name: str, versions: SpecifierSet) -> None:
    client = job.client
    listed = client.project(name)
    if not any(file.is_wheel for file in listed):
        raise NetworkError("the index lists no wheels")
    measured = {file: found for file in shipped.files(name) if (found := shipped.find(file))}
    added = 0
    for file in dict.fromkeys(_wanted(listed, list(measured), versions)):
        if shipped.find(file) and not job.reread:
            continue
        client.reporter.status(f"Measuring {file.filename}")
        try:
            with open_wheel(client, file.url, file.filename, file.size) as wheel:
                found = members.measure(wheel)
                exact = file._replace(sha256=client.sha256(file), size=wheel.size)
        except GpuenvError as error:
            job.unchecked.append(f"{file.filename}: {error.message}")
            continue
        measured = {old: kept for old, kept in measured.items() if old.filename != file.filename}
        measured[exact] = found
        shipped.save(measured)
        added += 1
    job.count(added, f"{name} wheels measured")


def refresh_companions(job: RefreshJob, projects: Sequence[Requirement]) -> None:
    """Without `projects`, those that have been measured before."""
    folder = job.folder / MEASURED_DIR.name
    shipped = MeasuredWheels(folder)
    for project in projects or [Requirement(path.stem) for path in sorted(folder.glob("*.json"))]:
        name = canonicalize_name(project.name)
        try:
            _refresh_project(job, shipped, name, project.specifier)
        except NetworkError as error:
            job.unchecked.append(f"{name}: {error.message}")
