"""Reading the files that people save, and writing ours without ever leaving half of one."""

import codecs
import contextlib
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO

from gpuenv.errors import InputError, ToolError

MAX_INPUT_BYTES = 64 * 2**20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes) -> str:
    """Text with plain newlines and spaces, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and data[:512].count(0) > len(data[:512]) // 3:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        text = data.decode(encoding or "cp1252", errors="replace")
    # Byte order marks also turn up in the middle of files that were concatenated.
    text = text.replace("\ufeff", "").replace("\u200b", "").replace("\xa0", " ").removesuffix("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_past(file: BinaryIO, limit: int) -> bytes:
    """To the end, or a little past `limit`. One large `read` would reserve all that memory at once."""
    data = bytearray()
    while len(data) <= limit and (chunk := file.read(2**20)):
        data += chunk
    return bytes(data)


def read_text(path: Path, *, limit: int = MAX_INPUT_BYTES) -> str:
    """The text of a file that the user named; `-` is standard input."""
    try:
        if str(path) == "-":
            data = read_past(sys.stdin.buffer, limit)
        else:
            with path.open("rb") as file:
                data = read_past(file, limit)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}", hints=["check the path and its permissions"]
        ) from error
    if len(data) > limit:
        raise InputError(
            f"{path} is larger than the limit of {limit // 2**20} MiB",
            hints=["check that this is the file you meant"],
        )
    return decode_text(data)


def parse_toml(text: str, origin: object) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid TOML: {error}", hints=["correct that line"]) from error


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, keeping its permissions and any symbolic link to it."""
    data = content.encode() if isinstance(content, str) else content
    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".{destination.name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        if path.exists() and not path.is_file():  # /dev/stdout and pipes must not be replaced
            path.write_bytes(data)
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(data)
        with contextlib.suppress(FileNotFoundError):
            temporary.chmod(destination.stat().st_mode)
        temporary.replace(destination)
    except OSError as error:
        raise ToolError(
            f"cannot write {path}: {error.strerror}", hints=["check the free space and the permissions there"]
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
