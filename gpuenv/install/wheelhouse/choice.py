"""Which file stands for a package, when filling a wheelhouse and when installing from it."""

from __future__ import annotations

from collections.abc import Iterable

from packaging.version import Version

from gpuenv.formats.pins import hashes_of
from gpuenv.model.links import DistFile
from gpuenv.model.plan import Package, Plan
from gpuenv.model.tags import wheel_tag_ranks
from gpuenv.model.target import Target


def best_first(files: Iterable[DistFile], version: str, target: Target) -> list[DistFile]:
    """The files of exactly this version (any, if it is empty) that the target can install; sdists last."""
    ranks = wheel_tag_ranks(target.python, target.platform, target.glibc)
    wanted = Version(version) if version else None
    same = [file for file in files if wanted is None or Version(file.version) == wanted]
    wheels = [file for file in same if file.rank(ranks) is not None]
    wheels.sort(key=lambda file: (file.rank(ranks), -file.wheel_name.build_number))
    return wheels + [file for file in same if not file.is_wheel]


def torch_of(plan: Plan, package: Package) -> str | None:
    versions = sorted({p.version.partition("+")[0] for p in plan.packages if p.name == "torch"})
    return f"{' '.join(versions)}+{plan.variant}" if package.source == "build" else None


def source_names(package: Package) -> list[str]:
    """What a built wheel's record may give as its source."""
    location = package.location
    return [location.ref or ""] if location and location.kind == "git" else hashes_of(package) or [""]
