"""Reads wheels on an index by range requests, fetching as little as each question needs."""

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
    """Damage that a bad transfer can have done is a `NetworkError`; any other stays a `DamagedFileError`."""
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
    """Answers from the shipped measurements, else the cache, else the wheel. Threads may share it."""

    def __init__(self, client: IndexClient, shipped: records.MeasuredWheels | None = None) -> None:
        self._client = client
        self.shipped = shipped or records.MeasuredWheels()
        self._once = Once()
        self._answers: dict[tuple[str, str], Any] = {}

    def linkage(self, file: DistFile) -> Linkage:
        if measured := self.shipped.find(file):
            return measured.linkage
        return records.decode_linkage(self._answer(_LINKAGE, file, lambda: self._read_linkage(file)))

    def libraries(self, name: str, file: DistFile) -> list[Library]:
        """The libraries with kernels, as far as `judge_package` needs them."""
        if measured := self.shipped.find(file):
            return measured.libraries
        return records.decode_libraries(self._answer(_LIBRARIES, file, lambda: self._read_code(name, file)))

    def has_library_per_torch(self, file: DistFile) -> bool:
        """Return whether a wheel carries a library for each of several torch releases."""
        known = cache.load("per-torch-libraries", file.sha256) if file.sha256 else None
        if known is None:
            import zipfile

            with self._client.open(file.url, file.size) as remote, zipfile.ZipFile(remote) as wheel:
                found = filter(None, map(_LIBRARY_FOR_ONE_TORCH.search, wheel.namelist()))
                known = len({match[1] for match in found}) > 1
            if file.sha256:
                cache.store("per-torch-libraries", file.sha256, known)
        return bool(known)

    def known(self, file: DistFile) -> bool:
        """Whether both questions can be answered without the network."""
        if is_local(file.url) or self.shipped.find(file):
            return True
        return all(self._recall(question, file) is not None for question in (_LINKAGE, _LIBRARIES))

    def _answer(self, question: str, file: DistFile, read: Callable[[], None]) -> Any:
        if self._recall(question, file) is None:
            self._once((question, file.url), read)
        return self._answers[question, file.url]

    def _recall(self, question: str, file: DistFile) -> Any:
        if (question, file.url) not in self._answers:
            key = _cache_key(question, file)
            if key is None or (answer := cache.load(CACHE_KIND, key)) is None:
                return None
            self._answers[question, file.url] = answer
        return self._answers[question, file.url]

    def _keep(self, question: str, file: DistFile, answer: Any) -> None:
        self._answers[question, file.url] = answer
        if key := _cache_key(question, file):
            cache.store(CACHE_KIND, key, answer)

    def _read_linkage(self, file: DistFile) -> None:
        from gpuenv.binaries import members

        with open_wheel(self._client, file.url, file.filename, file.size) as wheel:
            if members.is_small(wheel):
                self._read_both(wheel, file)
            else:
                self._keep(_LINKAGE, file, members.read_linkage(wheel))

    def _read_code(self, name: str, file: DistFile) -> None:
        from gpuenv.binaries import members

        with open_wheel(self._client, file.url, file.filename, file.size) as wheel:
            if name == "torch":
                self._keep(_LIBRARIES, file, records.encode_libraries(members.read_torch_kernels(wheel)))
            else:
                self._read_both(wheel, file)

    def _read_both(self, wheel: Wheel, file: DistFile) -> None:
        from gpuenv.binaries import members

        linkage, libraries = members.measure(wheel, self._client.reporter)
        self._keep(_LINKAGE, file, linkage)
        self._keep(_LIBRARIES, file, records.encode_libraries(libraries))


def _cache_key(question: str, file: DistFile) -> str | None:
    """With gpuenv's version, because its data decides what is read. A local file can change at any time."""
    if is_local(file.url):
        return None
    return f"{__version__} {question} {file.sha256 or (file.url, file.size, file.upload_time)}"
