"""What a change would break among the packages that it does not touch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from gpuenv.compat.packages import stands_in_for
from gpuenv.data.known_issues import Effect, Setting, judge
from gpuenv.environment.changes import Changes
from gpuenv.environment.dependencies import requirements_of
from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import LIBRARY, Installed, vendor_of
from gpuenv.model.dependencies import allows
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.plan import Plan
from gpuenv.model.variants import public_version


class Break(NamedTuple):
    """A package that a change would break."""

    package: str
    message: str
    unmet: Requirement | None = None
    """Its requirement that would no longer hold, if that is the cause."""

    @property
    def warning(self) -> Diagnostic:
        return Diagnostic.warning("breaks-package", self.message, self.package)


def find_breakage(changes: Changes, plan: Plan, env: Environment) -> list[Break]:
    breaks = [*_lost_source_installs(changes), *unmet_requirements(changes, plan, env)]
    reported = {found.package for found in breaks if found.unmet and found.unmet.name == "torch"}
    if changes.replaces_torch:
        for other in _untouched(changes, plan):
            if other.name not in reported:
                breaks += _compiled_for_old_torch(other, changes, plan)
    return breaks


def _untouched(changes: Changes, plan: Plan) -> list[Installed]:
    """Return the installed packages that the plan does not touch."""
    involved = {*changes.remove, *(package.name for package in plan.packages if package.source != "bundled")}
    return [other for name, other in changes.before.items() if changes and name not in involved]


def unmet_requirements(changes: Changes, plan: Plan, env: Environment) -> Iterator[Break]:
    new_versions = {package.name: package.version for package in changes.install}
    for other in _untouched(changes, plan):
        for requirement in (*requirements_of(other, env), *_undeclared(other, env)):
            name, old = requirement.name, changes.before.get(requirement.name)
            if old and not allows(requirement.specifier, old.version):
                continue
            needing = f"{other.name} {other.version} needs {name}{requirement.specifier}"
            if name in changes.remove and not any(stands_in_for(new, name) for new in new_versions):
                yield Break(other.name, f"{needing}, which is being removed", requirement)
            elif name in new_versions and not allows(requirement.specifier, new_versions[name]):
                yield Break(other.name, f"{needing}, but {name} becomes {new_versions[name]}", requirement)


def _undeclared(other: Installed, env: Environment) -> list[Requirement]:
    """Return the limits that its metadata leaves out, such as an old torch's `numpy<2`."""
    version = public_version(other.version)
    if not (version and env.platform):
        return []
    issues = judge(other.name, version, Setting(env.platform), requires=other.requires)
    return [issue.needs for issue in issues if issue.needs and issue.effect is not Effect.NOTE]


def _compiled_for_old_torch(other: Installed, changes: Changes, plan: Plan) -> Iterator[Break]:
    from gpuenv.binaries.reader import read_library
    from gpuenv.model.binaries import DamagedFileError

    old, new = changes.before["torch"], plan.package("torch")
    same_variant = old.variant == plan.variant
    same_release = new and public_version(new.version) == public_version(old.version)
    if same_release and same_variant and not vendor_of(old):
        return
    files = other.recorded() if other.recorded() and not other.editable else map(str, other.files())
    for path in filter(LIBRARY.search, files):
        try:
            abi = read_library(path).torch_abi
        except (DamagedFileError, OSError):
            continue
        if abi == "cxx" or (abi == "stable" and not same_variant):
            yield Break(
                other.name,
                f"{other.name} {other.version} was compiled for torch {changes.previous('torch')}, and is "
                f"unlikely to load with the new one; `gpuenv install {other.name}` gets a build that fits",
            )
            return


def _lost_source_installs(changes: Changes) -> Iterator[Break]:
    """Yield the editable and git installs that would go, as no index can bring them back."""
    new = {package.name: package for package in changes.install}
    for old in changes.leaving:
        package = new.get(old.name)
        kind = package.location.kind if package and package.location else None
        is_from_git = old.direct_url and old.direct_url.vcs_info
        if kind != "directory" and (old.editable or (is_from_git and kind != "git")):
            origin = old.source_dir or (old.direct_url and old.direct_url.url)
            fate = f"replaced by {package.version}" if package else "removed"
            yield Break(old.name, f"{old.name} {old.version} from {origin} is {fate}")


def overwritten_libraries(changes: Changes, trees: Iterable[tuple[Path, Path]]) -> list[Break]:
    """Return the packages whose libraries the staged files would overwrite, as cu13's do cu12's."""
    trees = list(trees)
    clashes: dict[str, str] = {}
    for name, other in changes.before.items():
        if name not in changes.names:
            for path, size in other.library_sizes().items():
                if any(_differs(staged, destination, path, size) for staged, destination in trees):
                    clashes.setdefault(name, os.path.basename(path))
    return [
        Break(name, f"{name} {changes.before[name].version} loses its {filename} to a new package's file")
        for name, filename in clashes.items()
    ]


def _differs(staged: Path, destination: Path, path: str, size: int) -> bool:
    inside = path.removeprefix(f"{destination}{os.sep}")
    return inside != path and os.path.isfile(staged / inside) and os.path.getsize(staged / inside) != size
