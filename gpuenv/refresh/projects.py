"""Measuring the wheels of popular projects, so that users need not read them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuenv.base.errors import GpuenvError, NetworkError
from gpuenv.binaries import members
from gpuenv.binaries.facts import package_facts
from gpuenv.binaries.records import MEASURED_DIR, MeasuredWheels, Measurement
from gpuenv.compat.packages import is_named_for_cuda
from gpuenv.data.measured import NO_GPU_CODE
from gpuenv.data.tables import read_toml
from gpuenv.data.torch_tables import platforms_of
from gpuenv.index.remote_wheels import open_wheel
from gpuenv.model.links import DistFile, Metadata
from gpuenv.model.target import Platform
from gpuenv.refresh.job import RefreshJob
from gpuenv.refresh.tables import natural, write_table

PROJECTS = "measured_projects.toml"
_PLATFORMS = (Platform.LINUX_X86_64, Platform.LINUX_AARCH64)
_SIZE_TOLERANCE = 0.03
_SERIES_WITHOUT_GPU_CODE = 3


def _releases(files: Iterable[DistFile], platform: Platform) -> dict[Version, list[DistFile]]:
    """Return the wheels for CPython that an installer would choose unasked, newest release first."""
    releases: dict[Version, list[DistFile]] = {}
    for file in files:
        if not file.is_wheel or file.yanked or Version(file.version).is_prerelease:
            continue
        name = file.wheel_name
        if name.python.startswith(("cp", "py")) and platform in platforms_of(name.platform):
            releases.setdefault(Version(file.version), []).append(file)
    return dict(sorted(releases.items(), reverse=True))


def _same_build(one: DistFile, other: DistFile) -> bool:
    """Return whether two wheels differ only in their Python, as far as their names and sizes show."""
    if one.wheel_name._replace(python="", abi="") != other.wheel_name._replace(python="", abi=""):
        return False
    return bool(one.size and other.size and abs(one.size - other.size) <= one.size * _SIZE_TOLERANCE)


def _measure(job: RefreshJob, file: DistFile) -> tuple[DistFile, Measurement] | None:
    """Return the file with its hash and size, and what it holds; None if it cannot be read."""
    client = job.client
    client.reporter.status(f"Measuring {file.filename}")
    try:
        with open_wheel(client, file.url, file.filename, file.size) as wheel:
            return file._replace(sha256=client.sha256(file), size=wheel.size), members.measure(wheel)
    except GpuenvError as error:
        job.unchecked.append(f"{file.filename}: {error.message}")
        return None


def _listed(job: RefreshJob, name: str) -> list[DistFile]:
    files = job.client.project(name)
    if not any(file.is_wheel for file in files):
        raise NetworkError("the index lists no wheels")
    return files


def record_project(
    job: RefreshJob, name: str, versions: SpecifierSet, platforms: Sequence[Platform] = _PLATFORMS
) -> None:
    """Record the wheels of `versions`; by default from the newest recorded release on, or else the latest."""
    shipped = MeasuredWheels(job.folder / MEASURED_DIR.name)
    rows = {file.filename: (file, found) for file in shipped.files(name) if (found := shipped.find(file))}
    listed = [file for file in _listed(job, name) if file.is_wheel and not file.wheel_name.is_pure]
    wanted: list[DistFile] = []
    for platform in platforms:
        releases = _releases(listed, platform)
        if known := _releases((file for file, _ in rows.values()), platform) or releases:
            admitted = versions or SpecifierSet(f">={max(known).public}")
            wanted += (file for version in admitted.filter(releases) for file in releases[version])
    read: dict[DistFile, Measurement] = {}
    for file in wanted:
        if not job.reread and (old := shipped.find(file)) and old.files:
            continue
        if file.sha256 and (twin := next((other for other in read if _same_build(file, other)), None)):
            rows[file.filename] = file, read[twin]
        elif result := _measure(job, file):
            rows[file.filename] = result
            read[result[0]] = result[1]
        else:
            continue
        shipped.save(dict(rows.values()))  # at once, so that an interrupted run loses nothing
    job.count(len(read), f"{name} wheels measured")


def _uses_gpu(name: str, file: DistFile, found: Measurement, metadata: Metadata) -> bool:
    required = (re.split(r"[^\w.-]", line)[0] for line in metadata.requires_dist if "extra" not in line)
    if any(each.startswith("triton") or is_named_for_cuda(each) for each in map(canonicalize_name, required)):
        return True
    facts = package_facts(name, file.version, found.libraries, found.files, devices=())
    has_kernels = any(library.kernels for library in found.libraries)
    return bool(has_kernels or facts.cuda or facts.provides or facts.links or facts.opens)


def confirm_no_gpu_code(job: RefreshJob, name: str) -> None:
    """Read a wheel of the last release of each of a project's newest series, and update its row."""
    rows = {row["project"]: row["releases"] for row in job.tables().rows(NO_GPU_CODE)}
    measured = set(rows.get(name, "").split())
    series: dict[tuple[int, ...], DistFile] = {}
    for version, files in _releases(_listed(job, name), Platform.LINUX_X86_64).items():
        series.setdefault(version.release[:2], max(files, key=lambda file: file.size or 0))
    for file in list(series.values())[:_SERIES_WITHOUT_GPU_CODE]:
        if (file.version in measured and not job.reread) or not (result := _measure(job, file)):
            continue
        if _uses_gpu(name, *result, job.client.metadata(file)):
            job.unchecked.append(
                f"{file.filename} uses the GPU; take it out of `without_gpu_code` in {PROJECTS}"
            )
            rows.pop(name, None)
            break
        measured.add(file.version)
        rows[name] = " ".join(sorted(measured, key=natural))
        job.changes.append(f"{name} {file.version} holds no GPU code")
    write_table(job.folder, NO_GPU_CODE, rows.items())


def refresh_projects(job: RefreshJob, projects: Sequence[Requirement]) -> None:
    """Measure the Linux wheels of `projects`; by default, of all that the shipped list names."""
    table = read_toml(PROJECTS)
    for project in projects or map(Requirement, [*table["recorded"], *table["without_gpu_code"]]):
        name = canonicalize_name(project.name)
        try:
            if name in table["without_gpu_code"]:
                confirm_no_gpu_code(job, name)
            else:
                record_project(job, name, project.specifier)
        except NetworkError as error:
            job.unchecked.append(f"{name}: {error.message}")
