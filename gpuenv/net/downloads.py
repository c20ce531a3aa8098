"""Downloads whole files: resumable, checked against their hash, and moved into place atomically."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gpuenv.base.errors import NetworkError, ToolError
from gpuenv.base.files import sha256_of
from gpuenv.base.locks import locked_if_possible
from gpuenv.base.text import redact
from gpuenv.base.urls import file_name, is_local
from gpuenv.net import faults
from gpuenv.net.faults import FetchError, TransientError
from gpuenv.net.ranges import LocalFile, content_range
from gpuenv.net.transport import Response, Transport

Advance = Callable[[int], None]


class HashMismatchError(NetworkError):
    def __init__(self, url: str, expected: str, actual: str) -> None:
        super().__init__(
            f"{redact(url)} does not have the expected hash",
            details=[f"expected sha256:{expected}", f"received sha256:{actual}"],
            hints=[
                "try again; if the file was replaced on the server, run `gpuenv cache refresh` and lock again"
            ],
        )


class _Transfer:
    """Streams a URL into a hash and, optionally, into an open file that may already hold its start."""

    def __init__(
        self, transport: Transport, url: str, file: BinaryIO | None, advance: Advance | None
    ) -> None:
        self._transport, self._url, self._file, self._advance = transport, url, file, advance
        self._digest = hashlib.sha256()
        self._size = self._furthest = 0
        self._validator: str | None = None
        while file and (chunk := file.read(2**20)):
            self._count(chunk)
        self.resumed = self._size > 0

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def run(self) -> str:
        retry = None
        while True:
            before = self._furthest
            try:
                self._receive()
                return self.sha256
            except TransientError as error:
                retry = self._transport.pause(self._url, error, None if self._furthest > before else retry)

    def restart(self) -> None:
        self._digest, self._size, self.resumed = hashlib.sha256(), 0, False
        if self._file:
            self._file.seek(0)
            self._file.truncate()

    def _receive(self) -> None:
        if is_local(self._url):
            self.restart()
            with LocalFile(self._url) as source:
                self._write(source.stream(0, source.size))
            return
        headers = {"Range": f"bytes={self._size}-"} if self._size else {}
        if self._size and self._validator:
            headers["If-Range"] = self._validator
        with self._transport.request(self._url, headers) as response:
            if response.status != 416 or not self._size:
                self._accept(response)
                return
        self.restart()
        self._receive()

    def _accept(self, response: Response) -> None:
        if response.status not in (200, 206):
            raise faults.status_error(self._url, response.status)
        chunks = response.chunks()
        first = next(chunks, b"")
        if response.status == 200:
            if faults.looks_like_html(first) and not file_name(self._url).endswith((".html", ".xml")):
                raise faults.InterceptedError(self._url, "the file")
            self.restart()
            total = response.length
            tag = response.headers.get("ETag", "W/")
            self._validator = response.headers.get("Last-Modified") if tag.startswith("W/") else tag
        else:
            start, total = content_range(response)
            if start != self._size:
                raise FetchError(self._url, "the server sent the wrong part of the file")
        self._write(iter([first]))
        self._write(chunks)
        if self._size < (total or 1):
            raise TransientError(self._url, "the connection broke off")

    def _write(self, chunks: Iterator[bytes]) -> None:
        for chunk in chunks:
            if self._file:
                self._file.write(chunk)
            self._count(chunk)

    def _count(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._size += len(chunk)
        if self._size > self._furthest:
            if self._advance:
                self._advance(self._size - self._furthest)
            self._furthest = self._size


def hash_url(transport: Transport, url: str, advance: Advance | None = None) -> str:
    """Return the sha256 of a file without saving it."""
    return _Transfer(transport, url, None, advance).run()


def download(
    transport: Transport, url: str, destination: Path, sha256: str | None, advance: Advance | None
) -> str:
    expected = sha256.removeprefix("sha256:").lower() if sha256 else None
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _partial_file(destination, resumable=expected is not None) as partial:
            if expected and destination.is_file() and sha256_of(destination) == expected:
                if advance:
                    advance(destination.stat().st_size)
                return expected
            actual = _finish_download(transport, url, partial, expected, advance)
            if expected and actual != expected:
                partial.unlink()
                raise HashMismatchError(url, expected, actual)
            partial.replace(destination)
            return actual
    except OSError as error:
        raise ToolError(
            f"cannot write {destination}: {error.strerror}",
            hints=["check the free space and the permissions there, then run the same command again"],
        ) from error


@contextlib.contextmanager
def _partial_file(destination: Path, *, resumable: bool) -> Iterator[Path]:
    """Yield the path to download into. Resuming needs a hash, to prove that an old part is of this file."""
    stem = f".{destination.name[:200]}"
    lock_path = destination.with_name(f"{stem}.lock")
    with contextlib.ExitStack() as stack:
        resumable = resumable and stack.enter_context(locked_if_possible(lock_path))
        partial = destination.with_name(f"{stem}.part" if resumable else f"{stem}.{os.urandom(6).hex()}.part")
        try:
            yield partial
        finally:
            with contextlib.suppress(OSError):
                if not resumable or partial.stat().st_size == 0:
                    partial.unlink()
            if resumable and not partial.exists():
                with contextlib.suppress(OSError):
                    lock_path.unlink()  # while it is held: afterwards it may be the next process's


def _finish_download(
    transport: Transport, url: str, partial: Path, sha256: str | None, advance: Advance | None
) -> str:
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
    with open(os.open(partial, flags, 0o666), "r+b") as file:
        transfer = _Transfer(transport, url, file, advance)
        if transfer.sha256 != sha256 and transfer.run() != sha256 and transfer.resumed:
            transfer.restart()
            transfer.run()
        return transfer.sha256
