"""Reads the members of a wheel in place, without unpacking it and in bounded memory."""

import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import chain, count
from struct import Struct
from struct import error as StructError
from typing import Any, NamedTuple, Protocol

from gpuenv.binaries.content import FormatError, GarbledError

MAX_MEMBER_BYTES = 8 * 2**30
MAX_LIBRARIES = 5000
MAX_DIRECTORY_BYTES = 64 * 2**20
# Real libraries expand up to 20 times. Small ones can be mostly padding, so the limit starts above a floor.
MAX_EXPANSION = 100
EXPANSION_FLOOR = 256 * 2**20

_BLOCK = 2**18
_FIRST_BLOCKS_CACHED, _LAST_BLOCKS_CACHED, _BLOCKS_PER_CHECKPOINT = 32, 48, 32
_LOCAL_HEADER = Struct("<4s22xHH")  # signature, lengths of the name and of the extra field
_USUAL_EXTRA_BYTES = 128
_ENCRYPTED = 1
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

Stream = Callable[[int, int], Iterator[bytes]]
"""Yields the bytes from one offset up to another."""


class Seekable(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...

    def seek(self, offset: int, whence: int = ..., /) -> int: ...

    def tell(self) -> int: ...


class _Bounded:
    """Stops `zipfile` from loading a directory of any size that the archive claims."""

    def __init__(self, file: Seekable) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise FormatError(
                f"its list of files is larger than the limit of {MAX_DIRECTORY_BYTES // 2**20} MiB"
            )
        return self._file.read(size)


def list_members(file: Seekable) -> list[zipfile.ZipInfo]:
    bounded: Any = _Bounded(file)
    try:
        with zipfile.ZipFile(bounded) as archive:
            return [member for member in archive.infolist() if member.file_size]
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, StructError) as error:
        raise GarbledError("it is not a wheel, or only part of one") from error


def check_limits(members: list[zipfile.ZipInfo], size: int) -> None:
    """Raise `FormatError` unless these members of an archive of this size are safe to unpack."""
    if len(members) > MAX_LIBRARIES:
        raise FormatError(f"it holds more than the limit of {MAX_LIBRARIES:,} libraries")
    packed = sum(member.compress_size for member in members)
    if packed > size or any(not 0 <= m.header_offset <= size - m.compress_size for m in members):
        raise FormatError("its files overlap or lie outside it")
    if any(member.file_size > MAX_MEMBER_BYTES for member in members):
        raise FormatError(f"a library in it is larger than the limit of {MAX_MEMBER_BYTES // 2**30} GiB")
    if sum(member.file_size for member in members) > max(EXPANSION_FLOOR, packed * MAX_EXPANSION):
        raise FormatError(f"its libraries expand past the limit of {MAX_EXPANSION} times their packed size")


def member_span(info: zipfile.ZipInfo, archive_size: int) -> tuple[int, int]:
    """Estimate a member's byte range. Only its local header gives the exact length."""
    header = _LOCAL_HEADER.size + len(info.orig_filename.encode(errors="replace")) + _USUAL_EXTRA_BYTES
    return info.header_offset, min(info.header_offset + header + info.compress_size, archive_size)


class _Checkpoint(NamedTuple):
    position: int
    inflater: Any
    crc: int


class Member:
    """A member's bytes as `Content`. It keeps the first and latest blocks, and can resume at checkpoints."""

    def __init__(
        self, stream: Stream, info: zipfile.ZipInfo, archive_size: int, first_request: int = 0
    ) -> None:
        """Open a member. With `first_request`, requests start at that size and grow."""
        if info.flag_bits & _ENCRYPTED or info.compress_type not in _COMPRESSION_METHODS:
            raise FormatError("it is encrypted, or packed in a way that wheels do not use")
        self._stream, self._info, self._archive_size = stream, info, archive_size
        self._request = first_request
        self._first: dict[int, bytes] = {}
        self._latest: dict[int, bytes] = {}
        self._checkpoints: dict[int, _Checkpoint] = {}
        self._end = 0
        self._next = 0
        self._blocks = self._inflate(0)
        self._block_budget = 8 * (info.file_size // _BLOCK + _BLOCKS_PER_CHECKPOINT)

    def __len__(self) -> int:
        return self._info.file_size

    def __getitem__(self, span: slice, /) -> bytes:
        start, stop, _ = span.indices(len(self))
        numbers = range(start // _BLOCK, (stop - 1) // _BLOCK + 1) if start < stop else ()
        return b"".join(self._block(n)[max(start - n * _BLOCK, 0) : stop - n * _BLOCK] for n in numbers)

    def find(self, pattern: bytes, start: int, end: int, /) -> int:
        end = min(end, len(self))
        while start < end:
            base = start - start % _BLOCK
            edge = base + _BLOCK
            if (found := self._block(base // _BLOCK).find(pattern, start - base, end - base)) >= 0:
                return base + found
            seam = max(edge - len(pattern) + 1, start)
            if (found := self[seam : min(edge + len(pattern) - 1, end)].find(pattern)) >= 0:
                return seam + found
            start = edge
        return -1

    def close(self) -> None:
        self._blocks.close()
        self._first.clear()
        self._latest.clear()

    def _block(self, number: int) -> bytes:
        if block := self._first.get(number) or self._latest.get(number):
            return block
        resume = max((n for n in self._checkpoints if n <= number), default=0)
        if not resume <= self._next <= number:
            self._blocks.close()
            self._blocks, self._next = self._inflate(resume), resume
        while self._next <= number:
            self._block_budget -= 1
            if self._block_budget < 0:
                raise FormatError("its tables are scattered in a way that no linker writes")
            block = next(self._blocks)
            (self._first if self._next < _FIRST_BLOCKS_CACHED else self._latest)[self._next] = block
            if len(self._latest) > _LAST_BLOCKS_CACHED:
                del self._latest[next(iter(self._latest))]
            self._next += 1
        return block or b""

    def _fetch(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            stop = min(start + self._request, end) if self._request else end
            self._request *= 4
            yield from self._stream(start, stop)
            start = stop

    def _compressed_chunks(self) -> Iterator[bytes]:
        """Yield the compressed bytes, fetched in one request with the local header before them."""
        info = self._info
        header_end = info.header_offset + _LOCAL_HEADER.size
        _, guess = member_span(info, self._archive_size)
        chunks, head = self._fetch(info.header_offset, guess), b""
        while len(head) < _LOCAL_HEADER.size and (chunk := next(chunks, None)) is not None:
            head += chunk
        if len(head) < _LOCAL_HEADER.size or not head.startswith(b"PK\x03\x04"):
            raise GarbledError("the wheel's list of files points at something else")
        start = header_end + sum(_LOCAL_HEADER.unpack_from(head)[1:])
        self._end = min(start + info.compress_size, self._archive_size)
        self._checkpoints[0] = _Checkpoint(start, zlib.decompressobj(-zlib.MAX_WBITS), 0)
        position = info.header_offset
        for chunk in chain([head], chunks, self._fetch(guess, self._end)):
            yield chunk[max(start - position, 0) : max(self._end - position, 0)]
            position += len(chunk)

    def _inflate(self, first: int) -> Generator[bytes, None, None]:
        if first in self._checkpoints:
            chunks, data = self._fetch(self._checkpoints[first].position, self._end), b""
        else:
            chunks = self._compressed_chunks()
            data = next(chunks)
        position, saved, crc = self._checkpoints[first]
        inflater = saved.copy()
        for number in count(first):
            if number % _BLOCKS_PER_CHECKPOINT == 0:
                self._checkpoints[number] = _Checkpoint(position, inflater.copy(), crc)
            size, block = min(_BLOCK, len(self) - number * _BLOCK), b""
            while len(block) < size:
                part, rest = self._expand(inflater, data, size - len(block))
                position += len(data) - len(rest)
                block, data = block + part, rest
                if not part and not rest:
                    if inflater.eof or (chunk := next(chunks, None)) is None:
                        raise GarbledError("it is cut short")
                    data = chunk
            crc = zlib.crc32(block, crc)
            if number * _BLOCK + size == len(self):
                if crc != self._info.CRC:
                    raise GarbledError("its checksum is wrong")
                deque(chunks, maxlen=0)  # a response that is read to its end leaves the connection open
            yield block

    def _expand(self, inflater: Any, data: bytes, size: int) -> tuple[bytes, bytes]:
        """Decompress at most `size` bytes; return them and the unused input."""
        if self._info.compress_type == zipfile.ZIP_STORED:
            return data[:size], data[size:]
        try:
            return (b"", b"") if inflater.eof else (inflater.decompress(data, size), inflater.unconsumed_tail)
        except zlib.error as error:
            raise GarbledError("its packed data is corrupt") from error
