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


def describe(package: str, libraries: Sequence[str], exception: str | None) -> str:
    """Return the sentence that says why the variable is needed."""
    unless = f", unless {exception}" if exception else ""
    return f"{package} cannot find the installed {listing(libraries)} without LD_LIBRARY_PATH{unless}"
