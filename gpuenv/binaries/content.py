"""Bounds-checked access to the bytes of a file, whether mapped, in memory or inside a wheel."""

from struct import Struct
from typing import Any, Protocol

MAX_TABLE_BYTES = 256 * 2**20


class Content(Protocol):
    """The part of `bytes` that the parsers use."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...

    def find(self, pattern: bytes, start: int, end: int, /) -> int: ...


class FormatError(Exception):
    """The bytes are malformed. `errors_naming` turns this into an error for users."""


class NoMagicError(FormatError):
    """The bytes do not start with the magic number of any binary format."""


class GarbledError(FormatError):
    """The archive around the bytes is corrupt, as it would be after a bad transfer."""


def take(content: Content, offset: int, size: int, what: str) -> bytes:
    if offset < 0 or size < 0 or offset + size > len(content):
        raise FormatError(f"it ends before its {what}")
    if size > MAX_TABLE_BYTES:
        raise FormatError(f"its {what} is larger than the limit of {MAX_TABLE_BYTES // 2**20} MiB")
    return content[offset : offset + size]


def unpack(layout: Struct, content: Content, offset: int, what: str) -> tuple[Any, ...]:
    return layout.unpack(take(content, offset, layout.size, what))


def unpack_all(layout: Struct, content: Content, offset: int, count: int, what: str) -> list[tuple[Any, ...]]:
    return list(layout.iter_unpack(take(content, offset, count * layout.size, what)))
