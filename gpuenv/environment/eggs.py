"""setuptools' installs from before wheels: eggs, and the source trees that `setup.py develop` links."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

EASY_INSTALL = "easy-install.pth"


def egg_links(sites: Iterable[Path], tree: Path) -> Iterator[Path]:
    """Yield the `.egg-link` files that lead to a source tree."""
    for site in sites:
        for link in site.glob("*.egg-link"):
            if _target(site, link.read_text("utf-8", "replace").partition("\n")[0]) == tree:
                yield link


def stage_egg_list(site: Path, staged_site: Path, leaving: Collection[Path], *, will_grow: bool) -> None:
    """Stage setuptools' list of eggs and source trees without the ones that are `leaving`.

    If pip is about to add to the list, it is staged even unchanged, so that the old one can come back.
    """
    if (leaving or will_grow) and (site / EASY_INSTALL).is_file():
        lines = os.fsdecode((site / EASY_INSTALL).read_bytes()).splitlines(keepends=True)
        staged_site.mkdir(parents=True, exist_ok=True)
        remaining = "".join(line for line in lines if _target(site, line) not in leaving)
        (staged_site / EASY_INSTALL).write_bytes(os.fsencode(remaining))


def _target(site: Path, line: str) -> Path:
    return Path(os.path.normpath(site / line.strip()))
