"""`gpuenv cache`: measure, refresh or clear the cache. Only what gpuenv put there is counted or removed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuenv.base.cache import ENTRY_SUFFIX, cache_dir, cache_warning, read_entry
from gpuenv.base.errors import InputError, NetworkError, ToolError
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import listing
from gpuenv.operations.options import SourceOptions

INDEX = "index"
PARTS = (INDEX, "builds", "toolchains", "sources")

_CHANGEABLE_KINDS = (
    *("hashes", "sizes", "unchecked-metadata", "resolutions"),
    *("variant-folders", "git-refs", "source-hashes"),
)
_INDEX_FILE = rf"[0-9a-f]{{32}}{re.escape(ENTRY_SUFFIX)}"
_STORED_FOLDER = r"[A-Za-z0-9.-]*-[0-9a-f]{20}"


class Usage(NamedTuple):
    entries: int
    size: int


class CacheResult(NamedTuple):
    folder: Path
    usages: Mapping[str, Usage] = {}
    """What each part holds, or held before it was cleared."""
    wheels: Sequence[Path] = ()
    refreshed: int = 0


def cache(action: str, parts: Sequence[str], source: SourceOptions, reporter: Reporter) -> CacheResult:
    """Run one of the actions `show`, `dir`, `refresh` and `clear`."""
    if warning := cache_warning():
        reporter.warn(warning)
    folder = cache_dir()
    if action == "show":
        wheels = [wheel for entry in _paths("builds") for wheel in sorted(entry.glob("*.whl"))]
        return CacheResult(folder, {part: _usage(part) for part in PARTS}, wheels)
    if action == "refresh":
        return CacheResult(folder, refreshed=_refresh(source, reporter))
    return CacheResult(folder, _clear(parts) if action == "clear" else {})


def _matching(folder: Path, pattern: str) -> Iterator[Path]:
    if folder.is_dir() and not folder.is_symlink():
        with contextlib.suppress(OSError):
            yield from (folder / name for name in sorted(os.listdir(folder)) if re.fullmatch(pattern, name))


def _paths(part: str, *, leftovers: bool = False) -> list[Path]:
    """Return a part's entries; with `leftovers`, also its logs and the temporary files of killed writers."""
    root = cache_dir()
    if part == INDEX:
        places = [(folder, _INDEX_FILE) for folder in _matching(root, r"[\w-]+")]
        places.append((root / "stubs", r"[0-9a-f]{16}"))
    else:
        places = [(root / part, _STORED_FOLDER)]
    if leftovers:
        places += [(folder, rf"\.{entry}\.[0-9a-f.]+\.tmp") for folder, entry in places]
        places.append((root / part / "logs", rf"{_STORED_FOLDER}\.log"))
    return [path for folder, pattern in places for path in _matching(folder, pattern)]


def _size(path: Path) -> int:
    files = [path]
    if path.is_dir() and not path.is_symlink():
        files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    total = 0
    for file in files:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def _usage(part: str) -> Usage:
    return Usage(len(_paths(part)), sum(map(_size, _paths(part, leftovers=True))))


def _clear(parts: Iterable[str] = ()) -> dict[str, Usage]:
    """Remove these parts, by default all, and return what they held."""
    from gpuenv.base.store import remove

    chosen = list(dict.fromkeys(parts)) or list(PARTS)
    if unknown := [part for part in chosen if part not in PARTS]:
        raise InputError(f"the cache has no part `{unknown[0]}`", hints=[f"use {listing(PARTS, 'or')}"])
    removed = {part: _usage(part) for part in chosen}
    for path in (path for part in chosen for path in _paths(part, leftovers=True)):
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            continue
        # Half-deleted under its own name, an entry could still pass for a whole one.
        renamed = (
            path if path.name.startswith(".") else path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
        )
        with contextlib.suppress(FileNotFoundError):
            path.rename(renamed)
        remove(renamed)
        if renamed.exists():
            raise ToolError(f"cannot remove {renamed}", hints=["check the permissions there"])
    return removed


def _refresh(source: SourceOptions, reporter: Reporter) -> int:
    """Ask for every cached page again, forget the other facts that can change, and count the pages."""
    from gpuenv.index.client import IndexClient
    from gpuenv.index.page_cache import PAGES, cached_page

    client = IndexClient(source.settings(), reporter)
    if client.settings.offline:
        raise InputError("the cache cannot be refreshed offline", hints=["turn `offline` off"])
    entries = _matching(cache_dir() / PAGES, _INDEX_FILE)
    urls = sorted({page.url for path in entries if (page := cached_page(read_entry(path)))})
    errors = []
    for future in [client.submit(client.refresh, url) for url in urls]:
        try:
            future.result()
        except NetworkError as error:
            errors.append(error)
    if errors:
        raise NetworkError(
            f"{len(errors)} of {len(urls)} cached pages could not be refreshed",
            details=[error.message for error in errors[:5]],
            hints=[*errors[0].hints, "to forget an index that is gone, run `gpuenv cache clear index`"],
        )
    for kind in _CHANGEABLE_KINDS:
        for path in _matching(cache_dir() / kind, _INDEX_FILE):
            path.unlink(missing_ok=True)
    return len(urls)
