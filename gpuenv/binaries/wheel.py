"""The libraries in a wheel, local or remote."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

from gpuenv.base.reporting import SILENT, Reporter
from gpuenv.base.tasks import in_parallel
from gpuenv.binaries.abi import is_library_name
from gpuenv.binaries.archive import Member, Seekable, Stream, check_limits, list_members, member_span
from gpuenv.binaries.content import Content
from gpuenv.binaries.reader import errors_naming, is_binary, open_file, parse_library
from gpuenv.model.binaries import Library

Parser = Callable[[str, Content], Library]

_READERS = 8
_SMALL_BYTES = 2 * 2**20
_LARGE_READERS = threading.Semaphore(3)  # in the whole process, since each holds up to 40 MiB
_ONE_REQUEST_BYTES = 8 * 2**20
_CHUNK = 2**18


def parse_whole(path: str, content: Content) -> Library:
    return parse_library(path, content, forwards=True)


class Wheel:
    def __init__(self, name: str, file: Seekable, size: int, stream: Stream) -> None:
        self.name, self.size, self._stream = name, size, stream
        with errors_naming(name):
            self._members = {info.filename: info for info in list_members(file)}
            self.paths = list(filter(is_library_name, self._members))
            """The paths of its libraries."""
            check_limits([self._members[path] for path in self.paths], size)
        self.sizes = {path: info.file_size for path, info in self._members.items()}
        """By the path of each file that is not empty."""

    def packed_size(self, paths: Sequence[str]) -> int:
        return sum(self._members[path].compress_size for path in paths)

    def read(
        self,
        paths: Sequence[str],
        parse: Parser = parse_whole,
        *,
        first_request: int = 0,
        reporter: Reporter = SILENT,
    ) -> list[Library]:
        """Parse these members. A parser that stops early gives the size of its `first_request`."""
        largest_first = sorted(paths, key=lambda path: -self.packed_size([path]))
        source = self._stream if first_request else self._gathered(paths)
        total = self.packed_size(paths)
        shown = reporter if total > _ONE_REQUEST_BYTES and reporter.interactive else SILENT

        def stream(start: int, end: int) -> Iterator[bytes]:
            for chunk in source(start, end):
                advance(len(chunk))
                yield chunk

        def read_one(path: str) -> Library:
            with (
                _LARGE_READERS if self.sizes[path] > _SMALL_BYTES else nullcontext(),
                errors_naming(f"{path} in {self.name}"),
                closing(Member(stream, self._members[path], self.size, first_request)) as content,
            ):
                return parse(path, content) if is_binary(content) else Library(path)

        with shown.progress(f"Reading {self.name}", total) as advance:
            libraries = dict(zip(largest_first, in_parallel(read_one, largest_first, _READERS), strict=True))
        return [libraries[path] for path in paths]

    def _gathered(self, paths: Sequence[str]) -> Stream:
        """Return a stream that fetches the libraries in one request, if they are small and close together."""
        spans = [member_span(self._members[path], self.size) for path in paths]
        first, last = min((start for start, _ in spans), default=0), max((end for _, end in spans), default=0)
        if len(paths) < 2 or last - first > _ONE_REQUEST_BYTES:
            return self._stream
        data = b"".join(self._stream(first, last))

        def stream(start: int, end: int) -> Iterator[bytes]:
            if not first <= start <= end <= last:
                return self._stream(start, end)
            return (data[at - first : min(at + _CHUNK, end) - first] for at in range(start, end, _CHUNK))

        return stream


def read_wheel_file(path: Path | str, reporter: Reporter = SILENT) -> list[Library]:
    """Read every library in a wheel, in the archive's order."""
    lock = threading.Lock()

    def stream(start: int, end: int) -> Iterator[bytes]:
        for position in range(start, end, _CHUNK):
            with lock:
                file.seek(position)
                chunk = file.read(min(_CHUNK, end - position))
            yield chunk

    with open_file(path) as file:
        wheel = Wheel(str(path), file, os.fstat(file.fileno()).st_size, stream)
        return wheel.read(wheel.paths, reporter=reporter)
