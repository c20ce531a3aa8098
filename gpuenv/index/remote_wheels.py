"""Reads the libraries in wheels on an index, fetching as little as possible by range requests."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpuenv._version import __version__
from gpuenv.base import cache
from gpuenv.base.errors import NetworkError
from gpuenv.base.tasks import Once
from gpuenv.base.urls import is_local
from gpuenv.binaries import records
from gpuenv.binaries.content import GarbledError
from gpuenv.index.client import IndexClient
from gpuenv.model.binaries import DamagedFileError, Library, Linkage
from gpuenv.model.links import DistFile

if TYPE_CHECKING:
    from gpuenv.binaries.wheel import Wheel

CACHE_KIND = "binaries"
_LINKAGE, _LIBRARIES = "linkage", "libraries"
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


class WheelReader:
    """Looks a wheel up in the shipped measurements, then the cache, and else reads it. Thread-safe."""

    def __init__(self, client: IndexClient, shipped: records.MeasuredWheels | None = None) -> None:
        self._client = client
        self.shipped = shipped or records.MeasuredWheels()
        self._once = Once()
        self._results: dict[tuple[str, str], Any] = {}

    def linkage(self, file: DistFile) -> Linkage:
        if measured := self.shipped.find(file):
            return measured.linkage
        return records.decode_linkage(self._result(_LINKAGE, file, lambda: self._read_linkage(file)))

    def libraries(self, name: str, file: DistFile) -> list[Library]:
        """Return the libraries with kernels, as far as `judge_package` needs them."""
        if measured := self.shipped.find(file):
            return measured.libraries
        return records.decode_libraries(self._result(_LIBRARIES, file, lambda: self._read_code(name, file)))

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
        if is_local(file.url) or self.shipped.find(file):
            return True
        return all(self._cached(kind, file) is not None for kind in (_LINKAGE, _LIBRARIES))

    def _result(self, kind: str, file: DistFile, read: Callable[[], None]) -> Any:
        if self._cached(kind, file) is None:
            self._once((kind, file.url), read)
        return self._results[kind, file.url]

    def _cached(self, kind: str, file: DistFile) -> Any:
        if (kind, file.url) not in self._results:
            key = _cache_key(kind, file)
            if key is None or (result := cache.load(CACHE_KIND, key)) is None:
                return None
            self._results[kind, file.url] = result
        return self._results[kind, file.url]

    def _store(self, kind: str, file: DistFile, result: Any) -> None:
        self._results[kind, file.url] = result
        if key := _cache_key(kind, file):
            cache.store(CACHE_KIND, key, result)

    def _read_linkage(self, file: DistFile) -> None:
        from gpuenv.binaries import members

        with open_wheel(self._client, file.url, file.filename, file.size) as wheel:
            if members.is_small(wheel):
                self._read_both(wheel, file)
            else:
                self._store(_LINKAGE, file, members.read_linkage(wheel))

    def _read_code(self, name: str, file: DistFile) -> None:
        from gpuenv.binaries import members

        with open_wheel(self._client, file.url, file.filename, file.size) as wheel:
            if name == "torch":
                self._store(_LIBRARIES, file, records.encode_libraries(members.read_torch_kernels(wheel)))
            else:
                self._read_both(wheel, file)

    def _read_both(self, wheel: Wheel, file: DistFile) -> None:
        from gpuenv.binaries import members

        linkage, libraries = members.measure(wheel, self._client.reporter)
        self._store(_LINKAGE, file, linkage)
        self._store(_LIBRARIES, file, records.encode_libraries(libraries))


def _cache_key(kind: str, file: DistFile) -> str | None:
    """Return the cache key. It includes gpuenv's version, whose data decides what is read."""
    if is_local(file.url):
        return None  # it can change at any time
    return f"{__version__} {kind} {file.sha256 or (file.url, file.size, file.upload_time)}"
