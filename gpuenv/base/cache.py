"""The cache folder, and the small JSON entries in it. Any number of processes may share it."""

import contextlib
import hashlib
import json
import os
import stat
import sys
import time
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from gpuenv.base.errors import ToolError
from gpuenv.base.files import cache_home, is_writable, write_atomic
from gpuenv.base.masking import seal, unseal

ENTRY_SUFFIX = ".entry"
_FORMAT = b"gpuenv-2"


def _wanted_dir() -> Path:
    named = os.environ.get("GPUENV_CACHE_DIR")
    return Path(os.path.abspath(os.path.expanduser(named or cache_home() / "gpuenv")))


def _temporary_dir() -> Path:
    import tempfile

    if sys.platform == "win32":
        return Path(tempfile.gettempdir()) / "gpuenv-cache"
    folder = Path(tempfile.gettempdir()) / f"gpuenv-cache-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022
    return folder if private else Path(tempfile.mkdtemp(prefix="gpuenv-cache-"))


@cache
def _locate(wanted: Path) -> tuple[Path, Path]:
    """Return the folder to write in, and the configured one."""
    with contextlib.suppress(OSError):
        if is_writable(wanted):
            wanted.mkdir(parents=True, exist_ok=True)
            return wanted, wanted
    with contextlib.suppress(OSError):
        return _temporary_dir(), wanted
    return wanted, wanted


def cache_dir() -> Path:
    """Return `GPUENV_CACHE_DIR` or the user's cache folder; a temporary one if that is not writable."""
    return _locate(_wanted_dir())[0]


def cache_warning() -> str | None:
    used, wanted = _locate(_wanted_dir())
    if used == wanted:
        return None
    return f"cannot write to the cache in {wanted}, so {used} is used; set GPUENV_CACHE_DIR to choose another"


def _entry_name(kind: str, key: str) -> str:
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return f"{kind}/{digest[:32]}{ENTRY_SUFFIX}"


def _header(body: bytes) -> bytes:
    return b"%s %08x" % (_FORMAT, zlib.crc32(body))


def read_entry(path: Path, max_age: float | None = None) -> Any | None:
    try:
        with path.open("rb") as file:
            if max_age is not None and abs(time.time() - os.fstat(file.fileno()).st_mtime) >= max_age:
                return None
            header, body = file.readline(64), file.read()
        return json.loads(unseal(body)) if header.rstrip() == _header(body) else None
    except (OSError, ValueError, KeyError):
        return None


def load(kind: str, key: str, max_age: float | None = None) -> Any | None:
    """Return a stored value, or None if it is missing, damaged or older than `max_age` seconds."""
    for folder in dict.fromkeys(_locate(_wanted_dir())):  # a read-only cache is still worth reading
        if (value := read_entry(folder / _entry_name(kind, key), max_age)) is not None:
            return value
    return None


def store(kind: str, key: str, value: Any) -> None:
    """Store a JSON value, ignoring a failure to write."""
    body = seal(json.dumps(value, separators=(",", ":")).encode())
    with contextlib.suppress(ToolError):
        write_atomic(cache_dir() / _entry_name(kind, key), _header(body) + b"\n" + body)
