"""Reads the libraries in wheels on an index, fetching as little as possible by range requests."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING

from gpuenv._version import __version__
from gpuenv.base import cache
from gpuenv.base.errors import NetworkError, PermanentNetworkError
from gpuenv.base.tasks import Once, in_parallel
from gpuenv.base.text import listing
from gpuenv.base.urls import is_local
from gpuenv.binaries import records
from gpuenv.binaries.content import GarbledError
from gpuenv.binaries.facts import package_facts
from gpuenv.binaries.records import Measurement
from gpuenv.compat import CudaVersion, Device
from gpuenv.compat.environment import PackageFacts
from gpuenv.data.measured import has_no_gpu_code
from gpuenv.index.client import IndexClient
from gpuenv.model.binaries import DamagedFileError, Library, Linkage
from gpuenv.model.links import DistFile

if TYPE_CHECKING:
    from gpuenv.binaries.wheel import Wheel

CACHE_KIND = "binaries"
_WHEELS_AT_ONCE = 6
_LASTING_ERRORS = (DamagedFileError, PermanentNetworkError)
_LIBRARY_FOR_ONE_TORCH = re.compile(r"torch[-_]?([12]\.?\d+)[^/]*\.(?:so|dll|pyd|dylib)$")


@contextmanager
def open_wheel(client: IndexClient, url: str, name: str, size: int | None = None) -> Iterator[Wheel]:
    """Open a wheel by URL. Damage that the transfer may have caused is raised as a `NetworkError`."""
    from gpuenv.binaries.wheel import Wheel

    try:
        with client.open(url, size) as file:
            yield Wheel(name, file, file.size, file.stream)
    except DamagedFileError as error:
        if is_local(url) or not isinstance(error.__cause__, GarbledError):
            raise
        hint = "try again; if it stays so, the copy on the index or in a proxy is damaged"
        raise NetworkError(error.message, hints=[hint]) from error


class Depth(IntEnum):
    """How much of a wheel is read. Each depth tells all that the lesser ones do."""

    FILES = 1
    LINKS = 2
    CODE = 3


class WheelReader:
    """Looks a wheel up in the shipped measurements, then the cache, and else reads it. Thread-safe."""

    def __init__(self, client: IndexClient, shipped: records.MeasuredWheels | None = None) -> None:
        self._client = client
        self.shipped = shipped or records.MeasuredWheels()
        self._once = Once()
        self._results: dict[tuple[str, Depth], Measurement] = {}

    def linkage(self, file: DistFile) -> Linkage:
        return self.measurement(file, Depth.LINKS).linkage

    def libraries(self, name: str, file: DistFile) -> list[Library]:
        """Return the libraries with kernels, as far as `judge_package` needs them."""
        return [library for library in self.measurement(file).libraries if library.kernels]

    def measurement(self, file: DistFile, depth: Depth = Depth.CODE) -> Measurement:
        return self._stored(file, depth) or self._once((file.url, depth), self._read, file, depth)

    def facts(
        self, wheels: Mapping[str, DistFile], devices: Sequence[Device], torch_cuda: CudaVersion | None
    ) -> dict[str, PackageFacts]:
        """Return the facts about each package's wheel, reading new ones in parallel. None of them raises.

        Without `devices`, no GPU code is read.
        """
        depths = {name: _depth_for(name, file, devices) for name, file in wheels.items()}

        def facts_of(name: str) -> PackageFacts:
            file = wheels[name]
            try:
                linkage, libraries, files = self.measurement(file, depths[name])
            except (NetworkError, DamagedFileError) as error:
                if not (self._client.settings.offline or isinstance(error, _LASTING_ERRORS)):
                    self._client.report_degraded(f"{file.filename} was not checked: {error.message}")
                return PackageFacts(name, file.version, unread=error.message)
            found = package_facts(name, file.version, libraries, files, devices, torch_cuda)
            return found if files else replace(found, links=frozenset(linkage.unbundled))

        new = [name for name, file in wheels.items() if not self._stored(file, depths[name])]
        slow = [name for name in new if depths[name] is Depth.CODE and not is_local(wheels[name].url)]
        if slow and not self._client.settings.offline:
            self._client.reporter.status(f"Reading the libraries of {listing(slow)}")
        read = dict(zip(new, in_parallel(facts_of, new, _WHEELS_AT_ONCE), strict=True))
        return {name: read.get(name) or facts_of(name) for name in wheels}

    def has_library_per_torch(self, file: DistFile) -> bool:
        """Return whether a wheel carries a library for each of several torch releases."""
        is_multiple = cache.load("per-torch-libraries", file.sha256) if file.sha256 else None
        if is_multiple is None:
            import zipfile

            with self._client.open(file.url, file.size) as remote, zipfile.ZipFile(remote) as wheel:
                found = filter(None, map(_LIBRARY_FOR_ONE_TORCH.search, wheel.namelist()))
                is_multiple = len({match[1] for match in found}) > 1
            if file.sha256:
                cache.store("per-torch-libraries", file.sha256, is_multiple)
        return bool(is_multiple)

    def known(self, file: DistFile) -> bool:
        """Return whether a wheel's linkage and libraries are available without the network."""
        return is_local(file.url) or self._stored(file, Depth.CODE) is not None

    def _stored(self, file: DistFile, least: Depth) -> Measurement | None:
        if found := self._results.get((file.url, least)) or self.shipped.find(file):
            return self._results.setdefault((file.url, least), found)
        for depth in range(Depth.CODE, least - 1, -1):
            found = self._results.get((file.url, Depth(depth)))
            if not found and (key := _cache_key(depth, file)) and (row := cache.load(CACHE_KIND, key)):
                found = records.decode(row)
            if found:
                return self._results.setdefault((file.url, least), found)
        return None

    def _read(self, file: DistFile, depth: Depth) -> Measurement:
        from gpuenv.binaries import members

        with open_wheel(self._client, file.url, file.filename, file.size) as wheel:
            if depth is Depth.FILES:
                found = members.read_files(wheel)
            elif depth is Depth.CODE and file.filename.startswith("torch-"):
                found = members.read_torch_kernels(wheel)
            elif depth is Depth.CODE or members.is_small(wheel):
                found, depth = members.measure(wheel, self._client.reporter), Depth.CODE
            else:
                found = members.read_links(wheel)
        row = records.encode(found)
        if key := _cache_key(depth, file):
            cache.store(CACHE_KIND, key, row)
        return self._results.setdefault((file.url, depth), records.decode(row))


def _depth_for(name: str, file: DistFile, devices: Sequence[Device]) -> Depth:
    if has_no_gpu_code(name) and "+" not in file.version:
        # Only a plain `linux` tag hides the glibc that a wheel needs.
        return Depth.LINKS if file.wheel_name.platform.startswith("linux_") else Depth.FILES
    if name == "torch" or (name.startswith("nvidia-") and not devices):
        return Depth.FILES
    return Depth.CODE if devices else Depth.LINKS


def _cache_key(depth: int, file: DistFile) -> str | None:
    """Return the cache key. It includes gpuenv's version, whose data decides what is read."""
    if is_local(file.url):
        return None  # it can change at any time
    return f"{__version__} {depth:d} {file.sha256 or (file.url, file.size, file.upload_time)}"
