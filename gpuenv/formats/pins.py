"""Converts a plan's packages to lines of a requirements file, and to and from a header's records."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast
from urllib.parse import unquote

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from gpuenv.model.locations import is_url, location_text, parse_location, path_of
from gpuenv.model.plan import Evidence, Package
from gpuenv.model.requirements import checked_version, parse_marker
from gpuenv.model.tags import marker_environment
from gpuenv.model.target import Platform, PythonVersion
from gpuenv.settings.model import IndexSettings


def installable(packages: Iterable[Package]) -> list[Package]:
    """Return the packages that pip or uv installs (neither bundled nor compiled by gpuenv), sorted."""
    return sorted((p for p in packages if p.source == "wheel"), key=lambda p: (p.name, p.marker or ""))


def on_platform(
    packages: Iterable[Package], python: PythonVersion, platform: Platform
) -> tuple[Package, ...]:
    """Return the packages whose marker holds on a platform, without their markers."""
    environment = marker_environment(python, platform)
    applicable = (p for p in packages if p.marker is None or Marker(p.marker).evaluate(environment))
    return tuple(replace(package, marker=None) for package in applicable)


def hashes_of(package: Package) -> list[str]:
    location = package.location
    if location and location.kind in ("git", "directory"):
        return []
    return sorted(set((location and location.hashes) or package.hashes))


def unhashable(packages: Iterable[Package]) -> list[Package]:
    """Return the installable packages that have no hashes. pip refuses a partly hashed file."""
    return [package for package in installable(packages) if not hashes_of(package)]


def pin_text(package: Package, start: Path | None = None) -> str:
    """Return the requirement that pins a package. With `start`, local paths are relative to it."""
    location = package.location
    name = f"{package.name}[{','.join(sorted(package.extras))}]" if package.extras else package.name
    if location is None:
        text = f"{name}=={package.version}"
    elif location.editable:
        return f"-e {location_text(location, start)}"  # pip allows no marker here
    else:
        text = location_text(location, start)
        if is_url(text) and not text.startswith("file:."):
            text = f"{name} @ {text}"
    return f"{text} ; {package.marker}" if package.marker else text


def with_single_extras(package: Package) -> list[Package]:
    """Return the package, and a copy for each extra if several dependents ask for its extras.

    Before 23.3, pip finds the hashes for a dependency on `name[extra]` only on a pin with just that extra.
    """
    shared = (
        len(package.extras) > 1 and len(package.required_by) + package.requested > 1 and not package.location
    )
    return [package, *(replace(package, extras=(extra,)) for extra in sorted(package.extras) if shared)]


def requirement_lines(packages: Iterable[Package]) -> list[str]:
    """Return a line for each of `installable(packages)`, with absolute paths. Not every line has a hash."""
    return [
        " ".join([pin_text(package), *(f"--hash={value}" for value in hashes_of(package))])
        for package in installable(packages)
    ]


def index_options(settings: IndexSettings) -> list[tuple[str, str]]:
    """Return pip's options for the indexes and folders in `settings`, leaving out PyPI."""
    options = [("--extra-index-url", url) for url in settings.extra_index_urls]
    if settings.index_url and settings.index_url.rstrip("/") != IndexSettings().index_url:
        options.insert(0, ("--index-url", settings.index_url))
    return options + [("--find-links", url) for url in settings.find_links]


def loose_pins(text: str) -> list[tuple[str, str]]:
    """Return each name and version that looks pinned in a lock's text, however damaged."""
    found = re.findall(r'(?m)^(?: +- ")?([\w.-]+)(?:\[[\w,.-]*\])?(?:==| @ \S*/\w+-)(\d[\w.+%!]*)', text)
    return [(canonicalize_name(name), unquote(version)) for name, version in found]


def as_copy(package: Package) -> Package:
    """Return the package as non-editable, for a wheel that will be installed somewhere else."""
    return replace(package, location=package.location and package.location._replace(editable=False))


def _source_text(package: Package, start: Path) -> str | None:
    location = package.location
    return location and f"{'-e ' if location.editable else ''}{location_text(location, start)}"


def package_records(packages: Iterable[Package], start: Path) -> list[dict[str, str]]:
    """Return the header's entries for `packages`. Only packages of the stack have `evidence`."""
    records = []
    for package in sorted(packages, key=lambda p: (p.name, p.marker or "")):
        from_source = package.location is not None and package.location.kind != "wheel"
        if package.in_stack or package.source != "wheel" or from_source:
            unnamed = from_source and package.location and path_of(package.location)
            record = {
                "name": package.name,
                "version": package.version,
                "source": package.source != "wheel" and package.source,
                "from": (package.source == "build" or unnamed) and _source_text(package, start),
                # A source's URL carries its hash, and a path cannot.
                "hashes": package.source == "build"
                and (unnamed or not from_source)
                and " ".join(hashes_of(package)),
                "marker": package.marker,
                "evidence": package.in_stack and package.evidence,
                "companion": package.companion,
                "via": package.source != "wheel" and not package.requested and " ".join(package.required_by),
            }
            records.append({key: value for key, value in record.items() if isinstance(value, str) and value})
    return records


def recorded_package(record: Mapping[str, str], folders: Sequence[Path]) -> Package:
    location = None
    if origin := record.get("from"):
        text = origin.removeprefix("-e ")
        location = parse_location(text, folders, editable=text != origin, must_exist=False)
    source, evidence = record.get("source"), record.get("evidence")
    return Package(
        name=record["name"],
        version=checked_version(record["version"]) if record.get("version") else "",
        source="build" if source == "build" else "bundled" if source == "bundled" else "wheel",
        evidence=cast(Evidence, evidence if evidence in ("measured", "table") else "none"),
        in_stack=evidence is not None,
        location=location,
        hashes=(location and location.hashes) or tuple(record.get("hashes", "").split()),
        marker=parse_marker(record["marker"]) if record.get("marker") else None,
        required_by=tuple(record.get("via", "").split()),
        requested="via" not in record,
        companion=record.get("companion"),
    )
