"""What a wheel declares, read from as little of it as possible."""

import re
import zipfile
import zlib
from contextlib import suppress

from gpuenv.base.metadata import parse_fields
from gpuenv.model.links import Metadata
from gpuenv.net.faults import FetchError
from gpuenv.net.ranges import RemoteFile

MAX_METADATA_BYTES = 16 * 2**20

_MEMBER = re.compile(r"[^/]+\.dist-info/METADATA")


def parse_metadata(data: bytes) -> Metadata | None:
    """Return what a METADATA file requires, or None if `data` is not core metadata."""
    fields = parse_fields(data.decode("utf-8-sig", errors="replace"))
    if "name" not in fields or "version" not in fields:
        return None
    return Metadata(tuple(fields.get("requires_dist", ())), fields.get("requires_python") or None)


def wheel_metadata(wheel: RemoteFile) -> Metadata:
    wheel.reads_behind = True
    with suppress(zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, UnicodeError):
        archive = zipfile.ZipFile(wheel)
        for name in filter(_MEMBER.fullmatch, archive.namelist()):
            with archive.open(name) as file:
                if metadata := parse_metadata(file.read(MAX_METADATA_BYTES)):
                    return metadata
    raise FetchError(
        wheel.url, "it is not a wheel with readable metadata", hints=["the index's copy may be damaged"]
    )
