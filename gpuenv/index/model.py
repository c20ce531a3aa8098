"""Files on an index, and the settings that say which indexes to ask."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuenv.index.defaults import pypi_url
from gpuenv.index.restrictions import Restrictions

TORCH_INDEX = "https://download.pytorch.org/whl"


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
        """How well a wheel suits `gpuenv.tags.wheel_tag_ranks`; None where it cannot be installed."""
        if not self.is_wheel:
            return None
        pythons, abis, platforms = (part.split(".") for part in self.filename[:-4].split("-")[-3:])
        tags = (f"{python}-{abi}-{platform}" for python in pythons for abi in abis for platform in platforms)
        return min((tag_ranks[tag] for tag in tags if tag in tag_ranks), default=None)


class Metadata(NamedTuple):
    """What a distribution declares."""

    requires_dist: tuple[str, ...] = ()
    requires_python: str | None = None


class PackageIndex(NamedTuple):
    """The index that a project sends one package to, and that alone may supply it."""

    name: str
    page: str
    """The URL of the page, or folder, that lists the package's files."""
    marker: str | None = None


@dataclass(frozen=True)
class Sources:
    """Where packages come from. URLs here may hold credentials: pass them through `redact` to show them."""

    index_url: str | None = field(default_factory=pypi_url)
    """None under `--no-index`."""
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    package_indexes: tuple[PackageIndex, ...] = ()
    torch_index: str | None = TORCH_INDEX
    """The root that holds `cu126/`, `cpu/` and so on; None for PyPI's builds only."""
    channel: str = "stable"
    companion_indexes: bool = True
    third_party_indexes: tuple[str, ...] = ()
    """The names of the third-party wheel indexes that the user opted in to."""
    mirrors: Mapping[str, str] = field(default_factory=dict)
    """A replacement root for each companion's, or third party's, index by name."""
    offline: bool = False
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None
    trusted_hosts: tuple[str, ...] = ()
    first_index: bool = False
    """uv's rule: the first index that has a project supplies it. Otherwise pip's: the best of all."""
    timeout: float = 30
    retries: int = 3
    restrictions: Restrictions = field(default_factory=Restrictions)
    notes: tuple[str, ...] = ()
    """Settings that were set aside; the client warns of them."""
