"""What uv is asked to complete, and the dependency tree that it answers with."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from gpuenv.base.errors import GpuenvError
from gpuenv.model.request import InstallRequirement, Location


class Stub(NamedTuple):
    version: str = "0"
    requires: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompileInput:
    requirements: tuple[str, ...]
    stubs: Mapping[str, Stub]
    """Each replaces every requirement on its name, so that no limit on the stack holds a package back."""
    binding: frozenset[str] = frozenset()
    """The stubs whose version must nevertheless meet the limits."""
    constraints: tuple[str, ...] = ()
    preferred: Mapping[str, str] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    hashes: bool = False
    buildable: tuple[str, ...] = ()
    """The packages that may be built from source although the restrictions let uv build no others."""


class Node(NamedTuple):
    version: str
    location: Location | None
    extras: tuple[str, ...]
    hashes: tuple[str, ...]
    parents: tuple[str, ...]


Tree = dict[str, Node]


class UvFailure(GpuenvError):
    """uv found no solution, or could not get a package's metadata."""

    def mentions(self, name: str) -> bool:
        return re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", " ".join(self.details)) is not None

    @property
    def unbuildable(self) -> str | None:
        """The source package whose metadata cannot be had without torch."""
        text = " ".join([self.message, *self.details])
        failed = re.search(r"Failed to (?:download and )?build `([\w.-]+)", text)
        lacks_torch = re.search(r"No module named '?torch|torch<0|install (py)?torch", text, re.IGNORECASE)
        return canonicalize_name(failed[1]) if failed and lacks_torch else None


def requirement_line(req: InstallRequirement) -> str:
    """Never editable: uv then prints the project's name, and its dependencies are the same."""
    location = req.location
    if location is None:
        return str(req)
    url = Path(location.url).as_uri() if location.kind == "directory" else location.url
    if location.kind == "git":
        url = f"git+{url}" + (f"@{location.ref}" if location.ref else "")
    fragment = {"subdirectory": location.subdirectory, "sha256": location.sha256}
    if fragments := "&".join(f"{key}={value}" for key, value in fragment.items() if value):
        url += f"#{fragments}"
    extras = f"[{','.join(req.extras)}]" if req.extras else ""
    return f"{req.name}{extras} @ {url}" if req.name else url + extras


class UvWarning(str):
    """A warning in uv's own words, which are the only form in which it tells these facts."""

    def is_missing_extra(self, req: InstallRequirement) -> bool:
        found = re.search(r"`([\w.-]+)==.* does not have an extra named `([\w.-]+)`", self)
        extras = {canonicalize_name(extra) for extra in req.extras}
        return bool(found and found[1] == req.name and found[2] in extras)
