"""Holds an install to the target's glibc. Left alone, pip and uv choose wheels for this machine's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuenv.base.errors import NetworkError, NoSolutionError
from gpuenv.environment.distributions import Installed
from gpuenv.hardware.local.system import this_glibc
from gpuenv.index.client import IndexClient
from gpuenv.model.locations import location_of
from gpuenv.model.plan import Package
from gpuenv.model.tags import best_first
from gpuenv.model.target import Target

Glibc = tuple[int, int]


def _older_glibc(target: Target) -> Glibc | None:
    """Return the target's glibc, if it is known to be older than this machine's."""
    stated, here = target.stated_glibc, this_glibc()
    return stated if stated and here and stated < here else None


def with_fitting_files(packages: Sequence[Package], target: Target, client: IndexClient) -> list[Package]:
    """Return the packages, each pinned to the target's file where an installer might take a newer one."""
    if not _older_glibc(target):
        return list(packages)
    pending = [client.submit(_with_fitting_file, package, target, client) for package in packages]
    return [future.result() for future in pending]


def _with_fitting_file(package: Package, target: Target, client: IndexClient) -> Package:
    if package.location:
        return package
    try:
        listed = client.project(package.name)
    except NetworkError:
        if not client.settings.offline:
            raise
        return package  # the installer's cache decides, and `require_fitting` sees the result
    restrictions = client.settings.restrictions
    here = replace(target, machines=(replace(target.machines[0], glibc=this_glibc()),))
    fitting = best_first(listed, package.version, target)
    if set(best_first(listed, package.version, here)) <= set(fitting):
        return package
    for file in fitting:
        if (
            restrictions.against_wheel(package.name)
            if file.is_wheel
            else restrictions.against_source(package.name)
        ):
            continue
        value = f"sha256:{client.sha256(file)}"
        if value in package.hashes or not package.hashes:
            # Installers choose by hash only among links that state theirs.
            return replace(package, hashes=(value,), location=None if file.sha256 else location_of(file))
    return package


def too_new(installed: Iterable[Installed], target: Target) -> dict[str, Glibc]:
    """Return the glibc that each package needs, for those that need a newer one than the target states."""
    if not (glibc := _older_glibc(target)):
        return {}
    needs = {package.name: _glibc_needed(package) for package in installed}
    return {name: needed for name, needed in needs.items() if needed and needed > glibc}


def _glibc_needed(package: Installed) -> Glibc | None:
    """Return what its wheel's tags promise or, if they promise nothing, what its libraries ask for."""
    tags = " ".join(package.platform_tags)
    if "manylinux" in tags:
        minors = re.findall(r"manylinux(?:_2_(\d+))?", tags)
        return 2, min(int(minor or 17) for minor in minors)
    if "linux" not in tags:
        return None
    from gpuenv.binaries.reader import read_library
    from gpuenv.model.binaries import DamagedFileError

    needs = []
    for path in package.library_sizes():
        with contextlib.suppress(DamagedFileError, OSError):
            needs.append(read_library(path, gpu_code=False).glibc)
    return max(filter(None, needs), default=None)


def require_fitting(staged: Iterable[Installed], target: Target) -> None:
    """Raise if a fetched or compiled package needs a newer glibc than the target's."""
    if needs := too_new(staged, target):
        raise NoSolutionError(
            "nothing was installed, as the target has only glibc {}.{}".format(*target.stated_glibc or ()),
            details=["{} needs glibc {}.{}".format(name, *needed) for name, needed in needs.items()],
            hints=[
                "pin a release that has a wheel for that glibc, or lock again with `--glibc`",
                "or install on the machine with the oldest system",
            ],
        )
