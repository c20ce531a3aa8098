"""Reads a wheel's METADATA, fetching as little of the wheel as possible."""

import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress

from gpuenv.base.files import parse_fields
from gpuenv.model.links import Metadata
from gpuenv.net.faults import FetchError
from gpuenv.net.ranges import TAIL_BYTES, RemoteFile

MAX_METADATA_BYTES = 16 * 2**20

_MEMBER = re.compile(r"[^/]+\.dist-info/METADATA")


def parse_metadata(data: bytes) -> Metadata | None:
    """Return what a METADATA file requires, or None if `data` is not core metadata."""
    fields = parse_fields(data.decode("utf-8-sig", errors="replace"))
    if "name" not in fields or "version" not in fields:
        return None
    return Metadata(tuple(fields.get("requires_dist", ())), fields.get("requires_python") or None)


class _LastMembers(RemoteFile):
    """A zip file that lists only the members whose directory entries lie in its tail.

    METADATA is among a wheel's last members, so this spares us torch's megabyte of directory.
    """

    def __init__(self, whole: RemoteFile) -> None:
        self._whole, self._start = whole, max(0, whole.size - TAIL_BYTES)
        tail = whole.read_at(self._start, TAIL_BYTES)
        first, end = tail.index(b"PK\1\2"), tail.rindex(b"PK\5\6")
        self._tail = tail[:end] + struct.pack("<4s8xII2x", b"PK\5\6", end - first, self._start + first)
        self.size = self._start + len(self._tail)

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        if start < self._start:
            yield self._whole.read_at(start, end - start)
        else:
            yield self._tail[start - self._start : end - self._start]


def wheel_metadata(wheel: RemoteFile) -> Metadata:
    """Return what a wheel requires, from the end of its directory or else from all of it."""
    for is_partial in (True, False):
        with suppress(
            zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError, RuntimeError, ValueError
        ):
            archive = zipfile.ZipFile(_LastMembers(wheel) if is_partial else wheel)
            for member in archive.infolist():
                if _MEMBER.fullmatch(member.filename) and member.file_size <= MAX_METADATA_BYTES:
                    with archive.open(member) as file:
                        if metadata := parse_metadata(file.read(MAX_METADATA_BYTES)):
                            return metadata
    raise FetchError(
        wheel.url, "it is not a wheel with readable metadata", hints=["the index's copy may be damaged"]
    )
