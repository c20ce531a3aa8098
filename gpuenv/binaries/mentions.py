"""Finds the names of CUDA libraries among a library's constants."""

import re
from collections.abc import Iterable

from gpuenv.binaries.abi import is_cuda_library
from gpuenv.binaries.content import Content
from gpuenv.binaries.elf import Span

_WINDOW, _LONGEST_NAME = 2**20, 64
_ENDING = re.compile(rb"\.(?:so(?:\.\d+){0,3}|dll)\0")
_STEM = re.compile(rb"(?:\0|^)(\w+)$")


class Scanner:
    """`Content` that notes the names in whatever is searched, so that a download is passed through once."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._names: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._content)

    def __getitem__(self, span: slice, /) -> bytes:
        return self._content[span]

    def find(self, pattern: bytes, start: int, end: int, /) -> int:
        if self._content[start : start + len(pattern)] == pattern:
            return start if start + len(pattern) <= end else -1
        for position in range(start, end, _WINDOW):
            found = self._content.find(pattern, position, min(position + _WINDOW + len(pattern) - 1, end))
            self._note(position, found if found >= 0 else min(position + _WINDOW, end))
            if found >= 0:
                return found
        return -1

    def scan(self, spans: Iterable[Span]) -> None:
        for start, end in spans:
            for position in range(start, end, _WINDOW):
                self._note(position, min(position + _WINDOW, end))

    def names_in(self, spans: list[Span]) -> set[str]:
        return {name for at, name in self._names.items() if any(start <= at < end for start, end in spans)}

    def _note(self, start: int, end: int) -> None:
        start = max(start - _LONGEST_NAME, 0)
        data = self._content[start:end]
        for ending in _ENDING.finditer(data):
            stem = _STEM.search(data[max(ending.start() - _LONGEST_NAME, 0) : ending.start()])
            if stem and is_cuda_library(name := (stem[1] + ending[0][:-1]).decode()):
                self._names[start + ending.start()] = name
