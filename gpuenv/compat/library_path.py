"""Whether a package finds the libraries in NVIDIA's wheels, whose folders the loader does not search."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gpuenv.base.text import listing

_LOADS_WHEELS = re.compile(r"torch(?![\w.-])|nvidia[-_](?:cu|nv)|cuda[-_](?:toolkit|pathfinder|bindings)")
_UNDER_EXTRA = re.compile(r"\bextra *==")


def finds_wheels(requires: Iterable[str]) -> bool:
    """Return whether a package always requires NVIDIA's wheels, or a package that loads them for it."""
    return any(_LOADS_WHEELS.match(line) and not _UNDER_EXTRA.search(line) for line in requires)


def exception_for(requires: Iterable[str], *, beside_torch: bool) -> str | None:
    """Return when a package may get the libraries without LD_LIBRARY_PATH, as a clause; None if never."""
    if beside_torch:
        return "torch is imported first"
    if any(_LOADS_WHEELS.match(line) and not line.startswith("torch") for line in requires):
        return "it is told to preload them"  # as ONNX Runtime, which has an extra for the wheels
    return None


def folder_of(wheel: str) -> str:
    """Return where in site-packages one of NVIDIA's wheels puts its libraries. CUDA 13's share one."""
    match = re.fullmatch(r"nvidia-(.+)-cu\d+", wheel)
    return f"nvidia/{match[1].replace('-', '_')}/lib" if match else "nvidia/cu13/lib"


def describe(package: str, libraries: Sequence[str], exception: str | None) -> str:
    """Return the sentence that says why the variable is needed."""
    unless = f", unless {exception}" if exception else ""
    return f"{package} needs LD_LIBRARY_PATH to find {listing(libraries)}{unless}"
