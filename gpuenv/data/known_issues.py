"""Known failures of releases whose kernels and metadata fit, from `index_cache/known_issues.toml`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gpuenv.compat import Capability, CudaVersion
from gpuenv.data.companions import admits
from gpuenv.data.tables import read_toml
from gpuenv.model.dependencies import expand
from gpuenv.model.tags import marker_environment
from gpuenv.model.target import Platform, PythonVersion, Target
from gpuenv.model.variants import public_version

Row = dict[str, Any]


class Effect(Enum):
    FAILS = "fails"
    MENDABLE = "mendable"
    """It fails as pip installs it, and `gpuenv.install.mending` can repair the files."""
    PARTIAL = "partial"
    NOTE = "note"


class Setting(NamedTuple):
    """The platform, CUDA and GPUs on which a release is to run."""

    platform: Platform
    cuda: CudaVersion | None = None
    """That of torch."""
    capabilities: tuple[Capability, ...] = ()
    glibc: tuple[int, int] | None = None
    """The newest of any machine."""

    @classmethod
    def of(cls, target: Target) -> Setting:
        capabilities = tuple(dict.fromkeys(device.capability for device in target.devices))
        return cls(target.platform, None, capabilities, target.newest_glibc)


class Issue(NamedTuple):
    package: str
    version: Version
    effect: Effect
    code: str
    problem: str
    capabilities: tuple[Capability, ...] = ()
    """The GPUs that it affects; empty if it affects all."""
    needs: Requirement | None = None
    """The limit on another package that avoids it."""
    found: str | None = None
    """That package's version, where it is known."""

    def strikes(self, capability: Capability | None) -> bool:
        return not self.capabilities or capability in self.capabilities

    def __str__(self) -> str:
        subject = f"{self.package} {self.version}"
        if self.needs:
            instead = f", not {self.found}" if self.found else ""
            return f"{subject} needs {self.needs}{instead}: {self.problem}"
        if self.effect in (Effect.FAILS, Effect.MENDABLE):
            return f"{subject} cannot load: {self.problem}"
        return f"with {subject}, {self.problem}"


@cache
def _by_package() -> dict[str, list[tuple[SpecifierSet, Row]]]:
    found: dict[str, list[tuple[SpecifierSet, Row]]] = {}
    for row in read_toml("known_issues.toml")["issue"]:
        for release in map(Requirement, row["releases"]):
            found.setdefault(release.name, []).append((release.specifier, row))
    return found


def has_issues(package: str, label: str) -> bool:
    """Return whether any row is about this release, so that its metadata is worth reading."""
    rows = _by_package().get(package, ())
    version = public_version(label) if rows else None
    return version is not None and any(releases.contains(version, prereleases=True) for releases, _ in rows)


@cache
def limited_packages() -> frozenset[str]:
    """Return the packages of which some release is known to make another package fail."""
    rows = (
        row
        for row in read_toml("known_issues.toml")["issue"]
        if "needs" in row and Effect(row["effect"]) is Effect.FAILS
    )
    return frozenset(Requirement(row["needs"]).name for row in rows)


def judge(
    package: str,
    version: Version,
    setting: Setting,
    *,
    requires: Iterable[str] = (),
    beside: Mapping[str, str] | None = None,
) -> list[Issue]:
    """Return the known issues of a release, whose `Requires-Dist` lines are `requires`.

    `beside` has the versions of the other packages. Without it, every limit on one counts as an issue.
    """
    issues = []
    for releases, row in _by_package().get(package, ()):
        if not (releases.contains(version, prereleases=True) and _applies(row, setting)):
            continue
        affected = _affected(row, setting)
        issue = Issue(package, version, Effect(row["effect"]), row["code"], row["problem"], affected)
        if not row.keys() & {"needs", "needs_as_in"}:
            issues.append(issue)
        for limit in _limits(row, package, requires, setting.platform):
            found = beside.get(limit.name, "") if beside else ""
            other = public_version(found)
            if beside is None or (other and not admits(str(limit.specifier), other)):
                issues.append(issue._replace(needs=limit, found=found or None))
    return issues


def _applies(row: Row, setting: Setting) -> bool:
    glibc = setting.glibc and ".".join(map(str, setting.glibc))
    for key, value in (("cuda", setting.cuda), ("glibc", glibc)):
        if key in row and not (value and admits(row[key], value)):
            return False
    if row.keys() & {"capabilities", "below_capability"} and not _affected(row, setting):
        return False
    return row.get("platform") in (None, setting.platform.value)


def _affected(row: Row, setting: Setting) -> tuple[Capability, ...]:
    used = setting.capabilities if setting.cuda else ()
    if "below_capability" in row:
        return tuple(each for each in used if each < Capability.parse(row["below_capability"]))
    return tuple(each for each in used if str(each) in row.get("capabilities", ()))


_requirement = cache(Requirement)


def _limits(row: Row, package: str, requires: Iterable[str], platform: Platform) -> Iterator[Requirement]:
    if "needs" in row:
        yield _requirement(row["needs"])
    if not (stated := row.get("needs_as_in")):
        return
    markers = marker_environment(PythonVersion(*sys.version_info[:2]), platform)
    # Parsing is slow, and transformers has hundreds of lines.
    lines = [line for line in requires if line.lower().startswith((package, *stated["packages"]))]
    always = expand(package, lines, (), markers)
    for requirement in expand(package, lines, [stated["extra"]], markers):
        parts = [str(p) for p in requirement.specifier if stated["caps"] or p.operator in (">", ">=")]
        if parts and requirement.name in stated["packages"] and requirement not in always:
            yield Requirement(requirement.name + ",".join(parts))


def _lists(table: str, follower: str, version: Version) -> bool:
    return any(
        row["package"] == follower and admits(row["versions"], version)
        for row in read_toml("known_issues.toml")[table]
    )


def accepts_any_minor(follower: str, version: Version) -> bool:
    return _lists("any_minor", follower, version)


def refuses_other_minor(follower: str, version: Version) -> bool:
    return _lists("same_minor", follower, version)
