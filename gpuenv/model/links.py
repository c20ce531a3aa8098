"""A file on an index, and what its metadata declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class DistFile(NamedTuple):
    """One link on an index page. Plain strings, so that a page of thousands loads quickly from the cache."""

    filename: str
    url: str
    """Absolute, without fragment or credentials. Local files have `file:` URLs."""
    version: str
    sha256: str | None = None
    size: int | None = None
    upload_time: str | None = None
    """ISO 8601, in UTC."""
    requires_python: str | None = None
    yanked: bool = False
    has_metadata: bool = False
    """Whether `url + ".metadata"` is advertised (PEP 658)."""
    metadata_sha256: str | None = None

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")

    def rank(self, tag_ranks: Mapping[str, int]) -> int | None:
        """How well a wheel suits `gpuenv.model.tags.wheel_tag_ranks`; None where it cannot be installed."""
        if not self.is_wheel:
            return None
        pythons, abis, platforms = (part.split(".") for part in self.filename[:-4].split("-")[-3:])
        tags = (f"{python}-{abi}-{platform}" for python in pythons for abi in abis for platform in platforms)
        return min((tag_ranks[tag] for tag in tags if tag in tag_ranks), default=None)


class Metadata(NamedTuple):
    """What a distribution declares."""

    requires_dist: tuple[str, ...] = ()
    requires_python: str | None = None
