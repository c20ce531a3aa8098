"""The settings that say which indexes to ask, and how."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from packaging.markers import Marker

from gpuenv.base.errors import ToolError
from gpuenv.base.urls import is_local, split_login
from gpuenv.model.restrictions import Restrictions
from gpuenv.model.target_python import TargetPython

_CACHE_KIND, _MAX_AGE_SECONDS = "default-index", 24 * 3600
TORCH_INDEX = "https://download.pytorch.org/whl"
TORCH_FILES = "https://download-r2.pytorch.org/whl"
"""Where that index's pages send for the wheels. The index serves the same files itself."""


@lru_cache
def pypi_url() -> str:
    """Return the default index. It is taken from uv, so that the two always agree."""
    from gpuenv.base import cache

    if not isinstance(url := cache.load(_CACHE_KIND, sys.prefix, _MAX_AGE_SECONDS), str):
        cache.store(_CACHE_KIND, sys.prefix, url := _ask_uv())
    return url


def _ask_uv() -> str:
    from gpuenv.settings.tools import run_uv
    from gpuenv.settings.uv_output import read_index_url

    # With uv's usual cache, so that the run that follows need not examine this Python again.
    done = run_uv(["pip", "compile", "-", "--emit-index-url", "--offline", "--python", sys.executable], None)
    if url := read_index_url(done.stdout):
        return url
    raise ToolError("uv does not name its default index", hints=["install gpuenv again"])


class PackageIndex(NamedTuple):
    """The index that a project pins one package to, and that alone may supply it."""

    name: str
    page: str
    """The URL of the page, or folder, that lists the package's files."""
    marker: str | None = None


@dataclass(frozen=True)
class IndexSettings:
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
    keyring: bool = False
    """Whether pip or uv was told to ask the `keyring` command for passwords."""
    first_index: bool = False
    """uv's rule: the first index that has a project supplies it. Otherwise pip's: the best of all."""
    timeout: float = 30
    retries: int = 3
    restrictions: Restrictions = field(default_factory=Restrictions)
    notes: tuple[str, ...] = ()
    """Settings that were set aside; the client warns of them."""

    def on_torch_index(self, url: str) -> str:
        """Return the address that a file of PyTorch's file host has on `torch_index`; any other as it is."""
        if self.torch_index and url.startswith(f"{TORCH_FILES}/") and not is_local(self.torch_index):
            root = re.sub(r"/(nightly|test)$", "", split_login(self.torch_index)[0].rstrip("/"))
            return root + url.removeprefix(TORCH_FILES)
        return url


def routes_for(settings: IndexSettings, target_python: TargetPython) -> dict[str, PackageIndex]:
    """Return the index that each package is pinned to, where the pin's marker holds."""
    return {
        route.name: route
        for route in settings.package_indexes
        if not route.marker or Marker(route.marker).evaluate(target_python.markers)
    }
