"""Reads only the parts of a wheel that a question needs; the rest can be hundreds of megabytes."""

from __future__ import annotations

import re
from collections import Counter

from gpuenv.base.reporting import SILENT, Reporter
from gpuenv.binaries import abi, elf, fatbin, pe
from gpuenv.binaries.abi import essential_paths, linkage_of
from gpuenv.binaries.content import Content
from gpuenv.binaries.facts import notable_files
from gpuenv.binaries.reader import parse_library
from gpuenv.binaries.records import Measurement
from gpuenv.binaries.verdict import BULK_UNITS, is_specialised
from gpuenv.binaries.wheel import Wheel
from gpuenv.compat import GpuCode
from gpuenv.data.roles import Units, listed_role
from gpuenv.model.binaries import Library, Linkage, Unit

_SMALL_BYTES = 4 * 2**20
_FIRST_REQUEST_FOR_LINKS, _FIRST_REQUEST_FOR_CODE = 2**17, 2**24

_PEEK_ABOVE = 2**19
_GLIBC = re.compile(rb"\0(GLIBC_[\d.]+)(?=\0)")
_SYMBOLS_WITHIN = 8 * 2**20
_SONAME = re.compile(rb"\0(lib[\w.+-]+\.so[\d.]*)(?=\0)")


def _relevant_paths(wheel: Wheel) -> list[str]:
    """Return the libraries that can affect a verdict."""
    return [path for path in wheel.paths if not ((role := listed_role(path)) and role.is_harmless)]


def is_small(wheel: Wheel) -> bool:
    """Return whether reading all of the wheel's libraries now is cheaper than a second visit."""
    return wheel.packed_size(_relevant_paths(wheel)) <= _SMALL_BYTES


def measure(wheel: Wheel, reporter: Reporter = SILENT) -> Measurement:
    """Read all that is recorded about a wheel. A large library is read only if it may hold GPU code."""
    paths = _relevant_paths(wheel)
    large = [] if is_small(wheel) else [path for path in paths if wheel.packed_size([path]) > _PEEK_ABOVE]
    peeked = wheel.read(large, _peek_host_code, first_request=_FIRST_REQUEST_FOR_LINKS)
    found = {library.path: library for library in peeked if library.needed}
    rest = wheel.read([path for path in paths if path not in found], reporter=reporter)
    found.update((library.path, library) for library in rest)
    libraries = [found[path] for path in paths]
    return Measurement(linkage_of(libraries, wheel.paths), libraries, notable_files(wheel.sizes))


def read_files(wheel: Wheel) -> Measurement:
    return Measurement(Linkage(), [], notable_files(wheel.sizes))


def read_links(wheel: Wheel) -> Measurement:
    paths = essential_paths(wheel.paths)
    # auditwheel rewrites the names that libraries link to at their ends, and can leave the old ones in front.
    if any(".libs/" in path for path in wheel.paths):
        libraries = wheel.read(paths, lambda path, content: parse_library(path, content, gpu_code=False))
    else:
        libraries = wheel.read(paths, peek_links, first_request=_FIRST_REQUEST_FOR_LINKS)
    return Measurement(linkage_of(libraries, wheel.paths), libraries, notable_files(wheel.sizes))


def read_torch_kernels(wheel: Wheel) -> Measurement:
    paths = [path for path in wheel.paths if (role := listed_role(path)) and role.units is Units.BULK]
    libraries = wheel.read(paths, peek_bulk, first_request=_FIRST_REQUEST_FOR_CODE)
    return Measurement(linkage_of(libraries, wheel.paths), libraries, notable_files(wheel.sizes))


def peek_links(path: str, content: Content) -> Library:
    """Read what a library links to from its first bytes, without its GPU code.

    The table that says where an ELF file's symbols are comes after the code. But GNU ld writes the symbols,
    then their names, at the very start. A file laid out in another way is read to its end.
    """
    if content[0:2] != pe.MAGIC and (tables := _leading_tables(content)):
        return _from_tables(path, *tables)
    return parse_library(path, content, gpu_code=False)


def _peek_host_code(path: str, content: Content) -> Library:
    """Return the links of a library whose first bytes rule out GPU code; else an empty `Library`.

    Kernels are registered through the CUDA runtime, which is either linked or built in. Built in, it needs
    `dlopen` for the driver, and `mkfifo`. auditwheel can leave stale names in front, but not stale symbols.
    """
    if content[0:4] != elf.MAGIC or not (tables := _leading_tables(content)):
        return Library(path)
    strings = tables[1]
    has_runtime = b"__cudaRegister" in strings or (b"dlopen\0" in strings and b"mkfifo\0" in strings)
    library = _from_tables(path, *tables)
    return Library(path) if has_runtime or any(map(abi.is_cuda_library, library.needed)) else library


def _from_tables(path: str, symbols: list[tuple[int, int, int]], strings: bytes) -> Library:
    offsets = {at for at, info, section in symbols if not section and info >> 4 == elf.GLOBAL}
    torch_abi, cxx11_abi = abi.torch_abi(elf.names_at(strings, offsets))
    return Library(
        path,
        needed=tuple(name.decode() for name in _SONAME.findall(strings)),
        versions=frozenset(name.decode() for name in _GLIBC.findall(strings)),
        torch_abi=torch_abi,
        cxx11_abi=cxx11_abi,
    )


def _leading_tables(content: Content) -> tuple[list[tuple[int, int, int]], bytes] | None:
    """Return the symbol and string tables at the start of an ELF file, if they are there."""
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


def peek_bulk(path: str, content: Content) -> Library:
    """Read a library up to the first kind of unit that occurs `BULK_UNITS` times, or to its end."""
    spans = pe.Pe(content).fatbin_spans() if content[0:2] == pe.MAGIC else [elf.Span(0, len(content))]
    seen: Counter[GpuCode] = Counter()
    for _, code, has_kernels in (item for span in spans for item in fatbin.walk(content, *span)):
        # Kernels for one GPU can lie among the constants, before the section of GPU code.
        if code and has_kernels and len(code.sass) > 1 and not is_specialised(Unit(code)):
            seen[code] += 1
            if seen[code] == BULK_UNITS:
                return Library(path, (Unit(code, BULK_UNITS),))
    return parse_library(path, content, forwards=True)
