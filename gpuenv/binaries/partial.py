"""Answers from the first part of a library, where fetching the rest would cost hundreds of megabytes."""

from __future__ import annotations

import re
from collections import Counter

from gpuenv.binaries import abi, elf, fatbin, pe
from gpuenv.binaries.content import Content
from gpuenv.binaries.reader import parse_library
from gpuenv.binaries.units import BULK_UNITS, is_specialised
from gpuenv.compat import GpuCode
from gpuenv.model.binaries import Library, Unit

_SYMBOLS_WITHIN = 8 * 2**20
_SONAME = re.compile(rb"\0(lib[\w.+-]+\.so[\d.]*)(?=\0)")


def glimpse_links(path: str, content: Content) -> Library:
    """What it links to, without its GPU code.

    The table that says where an ELF file's symbols are comes after the code. But GNU ld writes the symbols,
    then their names, at the very start. A file laid out in another way is read to its end.
    """
    if content[0:2] != pe.MAGIC and (tables := _leading_tables(content)):
        symbols, strings = tables
        offsets = {at for at, info, section in symbols if not section and info >> 4 == elf.GLOBAL}
        torch_abi, cxx11_abi = abi.torch_abi(elf.names_at(strings, offsets))
        names = tuple(name.decode() for name in _SONAME.findall(strings))
        return Library(path, needed=names, torch_abi=torch_abi, cxx11_abi=cxx11_abi)
    return parse_library(path, content, gpu_code=False)


def _leading_tables(content: Content) -> tuple[list[tuple[int, int, int]], bytes] | None:
    known = content.find(b"\0libc.so.6\0", 0, _SYMBOLS_WITHIN)
    end = content.find(b"\0\0", known, known + _SYMBOLS_WITHIN) if known >= 0 else -1
    if end < 0:
        return None
    head = content[0 : end + 1]
    # Names are never empty, and the last symbol's size ends in zeros.
    position = start = head.rfind(b"\0\0", 0, known + 1) + 1
    symbols: list[tuple[int, int, int]] = []
    while (position := position - elf.SYMBOL.size) >= 0 and start % 8 == 0:
        if not any(head[position : position + elf.SYMBOL.size]):
            return (symbols, head[start:]) if symbols else None
        symbols.append(elf.SYMBOL.unpack_from(head, position))
        if symbols[-1][0] > end - start or symbols[-1][1] >> 4 not in (0, 1, 2, 10):
            break
    return None


def glimpse_bulk(path: str, content: Content) -> Library:
    """Only the first kind of unit of which there are many; if there is none, all of the library."""
    spans = pe.Pe(content).fatbin_spans() if content[0:2] == pe.MAGIC else [elf.Span(0, len(content))]
    seen: Counter[GpuCode] = Counter()
    for _, code, has_kernels in (item for span in spans for item in fatbin.walk(content, *span)):
        # Kernels for one GPU can lie among the constants, before the section of GPU code.
        if code and has_kernels and len(code.sass) > 1 and not is_specialised(Unit(code)):
            seen[code] += 1
            if seen[code] == BULK_UNITS:
                return Library(path, (Unit(code, BULK_UNITS),))
    return parse_library(path, content, forwards=True)
