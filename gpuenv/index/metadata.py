"""What a wheel declares, read from as little of it as possible."""

import re
import struct
import zipfile
import zlib

from gpuenv.model.links import Metadata
from gpuenv.net.faults import FetchError
from gpuenv.net.ranges import TAIL_BYTES, RemoteFile

MAX_METADATA_BYTES = 16 * 2**20

_MEMBER = rb"[^/\0]{1,255}\.dist-info/METADATA"
_DIRECTORY_ENTRY = struct.Struct("<4s6xH4xIIIH12xI")
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def parse_metadata(data: bytes) -> Metadata | None:
    """None where `data` is not core metadata."""
    headers = re.split(r"\r?\n\r?\n", data.decode("utf-8-sig", errors="replace"), maxsplit=1)[0]
    fields: dict[str, list[str]] = {}
    for line in re.sub(r"\r?\n[ \t]", " ", headers).split("\n"):
        name, _, value = line.partition(":")
        fields.setdefault(name.lower(), []).append(value.strip())
    if "name" not in fields or "version" not in fields:
        return None
    return Metadata(tuple(fields.get("requires-dist", ())), fields.get("requires-python", [""])[0] or None)


def wheel_metadata(wheel: RemoteFile) -> Metadata:
    try:
        metadata = parse_metadata(_from_tail(wheel) or _from_directory(wheel))
    except (zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError, RuntimeError, UnicodeError):
        metadata = None
    if metadata is None:
        raise FetchError(
            wheel.url, "it is not a wheel with readable metadata", hints=["the index's copy may be damaged"]
        )
    return metadata


def _from_tail(wheel: RemoteFile) -> bytes | None:
    """METADATA is among a wheel's last members, which spares us torch's megabyte of zip directory."""
    tail = wheel.read_at(max(0, wheel.size - TAIL_BYTES), TAIL_BYTES)
    found = len(tail)
    while (found := tail.rfind(b".dist-info/METADATA", 0, found)) > 0:
        entry = tail.rfind(b"PK\x01\x02", 0, found)
        if entry < 0 or entry + _DIRECTORY_ENTRY.size > found:
            return None
        _, method, checksum, packed, _, name_size, offset = _DIRECTORY_ENTRY.unpack_from(tail, entry)
        name = tail[entry + _DIRECTORY_ENTRY.size :][:name_size]
        if re.fullmatch(_MEMBER, name):
            data = _member(wheel, offset, packed, method) if packed <= MAX_METADATA_BYTES else None
            return data if data is not None and zlib.crc32(data) == checksum else None
    return None


def _member(wheel: RemoteFile, offset: int, packed: int, method: int) -> bytes | None:
    if offset == 0xFFFFFFFF or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return None
    raw = wheel.read_at(offset, packed + 1024)
    if not raw.startswith(b"PK\x03\x04"):
        return None
    data = raw[_LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(raw)[1:]) :][:packed]
    if method == zipfile.ZIP_STORED:
        return data
    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, MAX_METADATA_BYTES)


def _from_directory(wheel: RemoteFile) -> bytes:
    archive = zipfile.ZipFile(wheel)
    for member in archive.infolist():
        if re.fullmatch(_MEMBER, member.filename.encode()) and member.file_size <= MAX_METADATA_BYTES:
            with archive.open(member) as file:
                return file.read(MAX_METADATA_BYTES)
    return b""
