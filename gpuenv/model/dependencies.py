"""Evaluates the `Requires-Dist` lines of packages, without I/O."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from gpuenv.compat.packages import stands_in_for

_EXTRA = re.compile(r"""\bextra *== *['"]([\w.-]+)""")
_LOOSE_LINE = re.compile(r"\s*([\w.-]+\s*(?:\[[^]]*\])?)([^;]*)(.*)")
_LOOSE_LIMIT = re.compile(r"(~=|[=!]=|[<>]=?)[\s~]*v?(\d\w*(?:\.\w+)*)(\.?\*)?")


class Unmet(NamedTuple):
    package: str
    requirement: Requirement
    found: str | None
    """The version that is there instead; None if the package is missing."""


def expand(
    name: str, lines: Iterable[str], extras: Iterable[str], environment: Mapping[str, str]
) -> tuple[Requirement, ...]:
    """Return what the package `name`, with `extras`, requires of other packages in a marker environment.

    A requirement on the package itself, as in `all = ["mylib[gpu]"]`, gives way to what its extras require.
    The results are in the order of `lines`, with normalized names and no markers. Do not change them.
    """
    lines, name = tuple(lines), canonicalize_name(name)
    found: dict[str, Requirement] = {}
    wanted = ["", *map(canonicalize_name, extras)]
    for extra in wanted:  # grows while it is walked
        for line in lines:
            if line not in found and (requirement := _applying(line, extra, environment)):
                found[line] = requirement
                if requirement.name == name:
                    wanted += set(map(canonicalize_name, requirement.extras)).difference(wanted)
    return tuple(found[line] for line in lines if line in found and found[line].name != name)


def extras_in(lines: Iterable[str]) -> list[str]:
    """Return the extras that require something."""
    return list(dict.fromkeys(canonicalize_name(extra) for line in lines for extra in _EXTRA.findall(line)))


def _applying(line: str, extra: str, environment: Mapping[str, str]) -> Requirement | None:
    """Return a line's requirement if its marker holds for this extra and environment."""
    if _sole_extra(line) not in (None, extra) or (parsed := parse(line)) is None:
        return None
    requirement, marker = parsed
    try:
        return requirement if marker is None or marker.evaluate({**environment, "extra": extra}) else None
    except (UndefinedComparison, UndefinedEnvironmentName, InvalidVersion):
        return None


@cache
def _sole_extra(line: str) -> str | None:
    """Return the extra without which a line cannot apply. Most lines have one, and parsing is slow."""
    condition = line.partition(";")[2]
    match = _EXTRA.search(condition)
    return canonicalize_name(match[1]) if match and not re.search(r"\bor\b", condition) else None


@cache
def parse(line: str) -> tuple[Requirement, Marker | None] | None:
    """Return a line's requirement, with a normalized name, and its marker; None if the line is invalid."""
    for spelling in _spellings(line):
        try:
            requirement = Requirement(spelling)
        except InvalidRequirement:
            continue
        marker, requirement.marker = requirement.marker, None
        requirement.name = canonicalize_name(requirement.name)
        return requirement, marker
    return None


def _spellings(line: str) -> Iterator[str]:
    """Yield the line, then its standard form: uv still installs old wheels that say `torch>=1.9.*`."""
    yield line
    if match := _LOOSE_LINE.fullmatch(line):
        limits = (
            f"{operator}{version}.*" if star and operator in ("==", "!=") else operator + version
            for operator, version, star in _LOOSE_LIMIT.findall(match[2])
        )
        yield match[1] + ",".join(limits) + match[3]


def reachable(
    roots: Mapping[str, Iterable[str]], requires: Callable[[str, frozenset[str]], Iterable[Requirement]]
) -> Iterator[tuple[str, Requirement]]:
    """Yield (package, requirement) for `roots`, given with their extras, and all that they depend on.

    `requires` gives a package's requirements with some extras.
    """
    pending = [(name, frozenset(extras)) for name, extras in roots.items()]
    seen = set(pending)
    for name, extras in pending:  # grows while it is walked
        for requirement in requires(name, extras):
            yield name, requirement
            if (wanted := (requirement.name, frozenset(requirement.extras))) not in seen:
                seen.add(wanted)
                pending.append(wanted)


def unmet(requirements: Iterable[tuple[str, Requirement]], versions: Mapping[str, str]) -> list[Unmet]:
    """Return those of the (package, requirement) pairs that these versions do not satisfy."""
    broken = []
    for name, requirement in requirements:
        found = versions.get(requirement.name)
        if found is None:
            found = next((versions[each] for each in versions if stands_in_for(each, requirement.name)), None)
        if found is None or not allows(requirement.specifier, found):
            broken.append(Unmet(name, requirement, found))
    return list(dict.fromkeys(broken))


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def allows(specifier: SpecifierSet, version: str) -> bool:
    """Return whether a specifier allows a version. An invalid version is allowed."""
    parsed = parse_version(version)
    return parsed is None or specifier.contains(parsed, prereleases=True)
