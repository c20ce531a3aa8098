"""Which files go when packages are removed or replaced."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import Installed, scan
from gpuenv.environment.eggs import egg_links


def files_to_remove(env: Environment, names: Collection[str]) -> list[str]:
    """The files of every copy of these packages, except those that another package installed too."""
    present = list(scan(env.own_site_dirs, env.prefix if env.kind == "conda" else None))
    leaving = [installed for installed in present if installed.name in names and env.owns(installed)]
    if not leaving:
        return []
    paths = {path for installed in leaving for path in _files(installed, env)}
    for installed in present:
        if installed.name not in names:
            paths.difference_update(installed.recorded())
    # A package writes its own list of files, so the list may point anywhere.
    roots = tuple(f"{root}{os.sep}" for root in (env.prefix, env.scripts_dir.parent, *env.own_site_dirs))
    paths = {path for path in paths if path.startswith(roots)}
    return sorted(paths | set(bytecode_of(paths)))


def _files(installed: Installed, env: Environment) -> Iterator[str]:
    if installed.develop:  # the user's source tree stays; only the link to it goes
        yield from map(str, egg_links(env.own_site_dirs, installed.root))
        return
    yield from installed.recorded() or ([] if installed.editable else map(str, installed.files()))
    metadata = installed.root if installed.root.suffix == ".egg" else installed.info
    yield str(metadata)
    for folder, _, names in os.walk(metadata):
        yield from (os.path.join(folder, name) for name in names)


def bytecode_of(paths: Collection[str]) -> Iterator[str]:
    """Yield the files in `__pycache__` that were compiled from any of `paths`."""
    for folder in {os.path.dirname(path) for path in paths if path.endswith(".py")}:
        cache = os.path.join(folder, "__pycache__")
        for name in os.listdir(cache) if os.path.isdir(cache) else ():
            if os.path.join(folder, f"{name.partition('.')[0]}.py") in paths:
                yield os.path.join(cache, name)
