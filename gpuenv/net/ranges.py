"""Reads a file on a server like a local one, through HTTP range requests."""

from __future__ import annotations

import io
import os
import re
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from gpuenv.base.errors import PermanentNetworkError
from gpuenv.base.urls import local_path, origin
from gpuenv.net import faults
from gpuenv.net.faults import FetchError, TransientError, size_text
from gpuenv.net.transport import Response, Transport

MAX_WHOLE_FILE_BYTES = 16 * 2**20
"""Without range requests, a file up to this size is fetched whole, and a larger one is refused."""
TAIL_BYTES = 2**16 + 22
"""Enough for the last record of any zip file."""
_READ_AHEAD = 2**16
_MAX_READ_AHEAD = 4 * 2**20


class NoRangesError(FetchError, PermanentNetworkError):
    def __init__(self, url: str) -> None:
        super().__init__(
            url,
            f"the server does not send parts of files, and this is over {size_text(MAX_WHOLE_FILE_BYTES)}",
            hints=["use a server that supports range requests, or download the file and use the local copy"],
        )


class RemoteFile(io.RawIOBase):
    """A seekable binary file. Several threads may `stream` from it at once."""

    url: str
    size: int
    _position = 0

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        """Yield the bytes from `start` up to, but not including, `end`. Stopping early ends the transfer."""
        raise NotImplementedError

    def read_at(self, start: int, count: int) -> bytes:
        return b"".join(self.stream(start, start + count))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self.size - self._position)
        data = self.read_at(self._position, left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class LocalFile(RemoteFile):
    def __init__(self, url: str) -> None:
        self.url = url
        self._lock = threading.Lock()
        try:
            self._file = local_path(url).open("rb")
            self.size = os.fstat(self._file.fileno()).st_size
        except (OSError, ValueError) as error:
            raise faults.unreadable_error(url, error) from error

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        for position in range(start, min(end, self.size), 2**20):
            with self._lock:
                self._file.seek(position)
                chunk = self._file.read(min(2**20, end - position))
            yield chunk

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def content_range(response: Response) -> tuple[int, int]:
    """Return the offset of a partial response and the size of the whole file."""
    match = re.fullmatch(
        r"bytes (\d{1,19})-\d+/(\d{1,19})", response.headers.get("Content-Range", "").strip()
    )
    if not match:
        raise FetchError(response.url, "the server did not say which part of the file it sent")
    return int(match[1]), int(match[2])


def remote_size(transport: Transport, url: str) -> int | None:
    """Return a file's size by requesting its first byte; None if the file is missing."""

    def attempt() -> int | None:
        with transport.request(url, {"Range": "bytes=0-0"}, quick=True) as response:
            if response.status in (404, 410):
                return None
            if response.status == 403 and faults.means_missing(response.read(MAX_WHOLE_FILE_BYTES)):
                return None
            if response.status not in (200, 206):
                raise faults.status_error(url, response.status)
            if faults.looks_like_html(next(response.chunks(), b"")):
                raise faults.InterceptedError(url, "the file")
            return content_range(response)[1] if response.status == 206 else response.length or 0

    return transport.retrying(url, attempt, quick=True)


class HttpFile(RemoteFile):
    """A file on a server. Opening it fetches its tail, which gives its size and a zip's directory."""

    def __init__(self, transport: Transport, url: str, size: int | None = None) -> None:
        self.url = self._address = url
        self._transport = transport
        self._tail = b""
        self._block = 0, b""
        self._read_ahead = _READ_AHEAD
        spans = [f"-{TAIL_BYTES}", f"0-{TAIL_BYTES - 1}"]
        if size:
            spans[0] = f"{max(0, size - TAIL_BYTES)}-{size - 1}"
        elif origin(url) in transport.without_suffix_ranges:
            del spans[0]
        for span in spans:
            if transport.retrying(url, partial(self._start, span, last=span == spans[-1])):
                return
            if not size:
                transport.without_suffix_ranges.add(origin(url))

    def _start(self, span: str, *, last: bool) -> bool:
        with self._transport.request(self.url, {"Range": f"bytes={span}"}) as response:
            self._address = response.url
            if response.status == 206:
                start, self.size = content_range(response)
                data = response.read(MAX_WHOLE_FILE_BYTES)
            elif response.status == 200:
                accepts_ranges = "bytes" in response.headers.get("Accept-Ranges", "")
                large = (response.length or 0) > (TAIL_BYTES if accepts_ranges else MAX_WHOLE_FILE_BYTES)
                if large and not last:
                    return False  # it may only be this form of range that the server ignores
                start, data = 0, self._read_whole(response)
                self.size = len(data)
            elif response.status in (400, 405, 416, 501) and not last:
                return False
            else:
                raise faults.status_error(self.url, response.status)
        if start == 0 and faults.looks_like_html(data):
            raise faults.InterceptedError(self.url, "the file")
        if start + len(data) == self.size:
            self._tail = data
        else:
            self._block = start, data
        return True

    def _read_whole(self, response: Response) -> bytes:
        if (response.length or 0) > MAX_WHOLE_FILE_BYTES:
            raise NoRangesError(self.url)
        body = bytearray()
        for chunk in response.chunks():
            body += chunk
            if len(body) > MAX_WHOLE_FILE_BYTES:
                raise NoRangesError(self.url)
        return bytes(body)

    def read_at(self, start: int, count: int) -> bytes:
        end = min(start + count, self.size)
        block_start, block = self._block
        if start >= min(end, self.size - len(self._tail)):
            return super().read_at(start, count)
        if not block_start <= start <= end <= block_start + len(block):
            is_sequential = block_start <= start <= block_start + len(block)
            self._read_ahead = min(2 * self._read_ahead, _MAX_READ_AHEAD) if is_sequential else _READ_AHEAD
            cached = block[start - block_start :] if is_sequential else b""
            block = cached + b"".join(self.stream(start + len(cached), max(end, start + self._read_ahead)))
            block_start = start
            self._block = block_start, block
        return block[start - block_start : end - block_start]

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        tail_start = self.size - len(self._tail)
        retry = None
        while start < min(end, tail_start):
            try:
                for chunk in self._stream_range(start, min(end, tail_start)):
                    start += len(chunk)
                    retry = None
                    yield chunk
            except TransientError as error:
                retry = self._transport.pause(self.url, error, retry)
        if start < min(end, self.size):
            yield self._tail[start - tail_start : end - tail_start]

    def _stream_range(self, start: int, end: int) -> Iterator[bytes]:
        address = self._address
        with self._transport.request(address, {"Range": f"bytes={start}-{end - 1}"}) as response:
            if response.status != 206:
                error = faults.status_error(self.url, response.status)
                if address != self.url or response.status == 416:  # a signed redirect expires; 416 can pass
                    self._address = self.url
                    raise TransientError(self.url, error.cause)
                raise NoRangesError(self.url) if response.status == 200 else error
            if content_range(response) != (start, self.size):
                raise FetchError(self.url, "the file changed while it was being read", hints=["try again"])
            left = end - start
            for chunk in response.chunks():
                yield chunk[:left]
                left -= len(chunk)
                if left <= 0:
                    return
            if left == end - start:
                raise TransientError(self.url, "the connection broke off")
