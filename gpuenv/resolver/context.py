"""What one run knows about the world, shared by every attempt that it makes."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable
from functools import cache, cached_property
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from gpuenv.base.errors import GpuenvError
from gpuenv.data.companions import load_companions
from gpuenv.index.catalog import FAMILY, Catalog
from gpuenv.index.client import IndexClient
from gpuenv.index.companion_files import CompanionFiles
from gpuenv.model.dependencies import expand
from gpuenv.model.links import DistFile
from gpuenv.model.releases import Releases
from gpuenv.model.request import Location
from gpuenv.model.tags import marker_environment, wheel_tag_ranks
from gpuenv.model.target import Platform, PythonVersion, Target
from gpuenv.resolver.model import Need

if TYPE_CHECKING:
    from gpuenv.binaries.records import MeasuredWheels
    from gpuenv.index.remote_wheels import WheelReader
    from gpuenv.sources.fetch import SourceInfo

NEWEST_GLIBC = (2, 60)
LARGE_WHEEL_BYTES = 150 * 2**20
MOST_LARGE_READS = 3


class Context:
    def __init__(self, client: IndexClient) -> None:
        self.client = client
        self.companions = load_companions()
        self.installable: dict[object, dict[str, Releases]] = {}
        """By Python, platform and glibc: each project's builds that can be installed there."""
        self.deadline = math.inf
        """When side questions, such as hints, are given up."""
        self.unread: set[str] = set()
        """The packages with releases that `may_read` passed over."""
        self._large_reads: dict[str, set[str]] = {}
        self._catalogs: dict[Platform, Catalog] = {}
        self._files: dict[tuple[Platform, PythonVersion], CompanionFiles] = {}
        self._sources: dict[Location, SourceInfo] = {}

    @cached_property
    def reader(self) -> WheelReader:
        from gpuenv.index.remote_wheels import WheelReader

        return WheelReader(self.client)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def check_deadline(self) -> None:
        if self.is_late:
            raise GpuenvError("the time for side questions is up")

    def is_costly(self, file: DistFile) -> bool:
        large = (file.size or 0) >= LARGE_WHEEL_BYTES
        return large and not file.url.startswith("file:") and not self._measured.find(file)

    def may_read(self, name: str, file: DistFile) -> bool:
        """Keeps a search through old releases from reading gigabytes. The cache has no say, so runs agree."""
        if not self.is_costly(file):
            return True
        read = self._large_reads.setdefault(name, set())
        if len(read) < MOST_LARGE_READS:
            read.add(file.url)
        if file.url not in read:
            self.unread.add(name)
        return file.url in read

    @cached_property
    def _measured(self) -> MeasuredWheels:
        from gpuenv.binaries.records import MeasuredWheels

        return MeasuredWheels()

    def catalog(self, platform: Platform) -> Catalog:
        if platform not in self._catalogs:
            self._catalogs[platform] = Catalog(self.client, platform)
        return self._catalogs[platform]

    def files(self, target: Target) -> CompanionFiles:
        key = target.platform, target.python
        if key not in self._files:
            self._files[key] = CompanionFiles(self.catalog(target.platform), target.python)
        return self._files[key]

    def source_info(self, location: Location) -> SourceInfo:
        from gpuenv.sources.fetch import describe_source

        if location not in self._sources:
            self._sources[location] = describe_source(location, self.client)
        return self._sources[location]

    def stack_name(self, distribution: str) -> str | None:
        """The name under which a distribution belongs to the GPU stack; None for an ordinary one."""
        name = canonicalize_name(distribution)
        if name in FAMILY:
            return name
        companion = self.companions.find(name)
        return companion.name if companion else None

    def needs_in(self, requirements: Iterable[Requirement], by: str) -> list[Need]:
        """The needs on the GPU stack among a package's dependencies."""
        needs = []
        for requirement in requirements:
            if name := self.stack_name(requirement.name):
                specifier, local = split_local(requirement.specifier)
                location = None
                if requirement.url:
                    from gpuenv.formats.read.inputs import parse_wish

                    location = parse_wish(f"{requirement.name} @ {requirement.url}").location
                distribution = canonicalize_name(requirement.name)
                needs.append(
                    Need(name, specifier, local, distribution, location, frozenset(requirement.extras), by)
                )
        return needs


class Host:
    """Which files and dependencies apply to a target's Python, platform and glibc."""

    def __init__(self, target: Target) -> None:
        self.python = target.python
        self.platform = target.platform
        self.glibc = target.glibc
        self.glibc_text = ".".join(map(str, self.glibc or ()))
        self._ranks = wheel_tag_ranks(self.python, self.platform, self.glibc)
        self.markers = marker_environment(self.python, self.platform)
        self._known: dict[str, int | None] = {}
        self._applicable: dict[tuple[str, tuple[str, ...], frozenset[str]], tuple[Requirement, ...]] = {}

    def rank(self, file: DistFile) -> int | None:
        """Lower is better; None where the wheel cannot be installed."""
        tags = "-".join(file.filename.rsplit("-", 3)[1:])
        if tags not in self._known:
            self._known[tags] = file.rank(self._ranks)
        return self._known[tags] if self.has_python(file.requires_python) else None

    def glibc_needed(self, file: DistFile) -> str | None:
        """The wheel's glibc, if only that keeps it from being installed."""
        if not self.platform.is_linux or self.rank(file) is not None:
            return None
        newest = wheel_tag_ranks(self.python, self.platform, NEWEST_GLIBC)
        if file.rank(newest) is None or not self.has_python(file.requires_python):
            return None
        minors = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", file.filename)]
        return f"2.{min(minors, default=17)}"

    def has_python(self, requires_python: str | None) -> bool:
        return not requires_python or _python_fits(requires_python, self.python.full)

    def applicable(
        self, name: str, lines: Iterable[str], extras: Iterable[str] = ()
    ) -> tuple[Requirement, ...]:
        """Return what the package `name`, whose `Requires-Dist` are `lines`, requires here."""
        key = name, tuple(lines), frozenset(extras)
        if key not in self._applicable:
            self._applicable[key] = expand(*key, self.markers)
        return self._applicable[key]


@cache
def _python_fits(requires_python: str, python: str) -> bool:
    try:
        return SpecifierSet(requires_python).contains(python, prereleases=True)
    except InvalidSpecifier:
        return True


def split_local(specifier: SpecifierSet) -> tuple[SpecifierSet, str | None]:
    """`==2.1.0+cu118` as `==2.1.0` and `cu118`."""
    parts, local = [], None
    for part in specifier:
        version, _, tag = part.version.partition("+")
        if part.operator in ("==", "==="):
            local = tag.lower() or local
            parts.append(f"=={version}")
        elif not tag:
            parts.append(str(part))
    try:
        return SpecifierSet(",".join(parts)), local
    except InvalidSpecifier:
        return specifier, None
