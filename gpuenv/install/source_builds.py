"""Compiling a plan's source packages against the torch that will run, before the environment is touched."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpuenv.environment.changes import Changes
from gpuenv.environment.discovery import Environment
from gpuenv.environment.venvs import make_bare_venv
from gpuenv.index.client import IndexClient
from gpuenv.model.links import WheelName
from gpuenv.model.plan import Package, Plan
from gpuenv.model.request import Location


def built_wheels(
    plan: Plan, changes: Changes, env: Environment, staged_site: Path, folder: Path, client: IndexClient
) -> Iterator[Package]:
    """Each `source: build` package as the wheel that was made of it."""
    from gpuenv.builder.core import build

    if staged_site.is_dir():
        env = _preview(changes, env, staged_site, folder)
    for package in changes.install:
        if package.source == "build":
            wheel = build(package, env, plan.target, client).wheel
            location = Location("wheel", wheel.absolute().as_uri())
            yield Package(package.name, WheelName.parse(wheel.name).version, location=location)


def _preview(changes: Changes, env: Environment, staged_site: Path, folder: Path) -> Environment:
    """A throw-away venv that looks as `env` will after the swap."""
    preview = make_bare_venv(env, folder)
    site = preview.own_site_dirs[0]
    shutil.copytree(staged_site, site, copy_function=_link, dirs_exist_ok=True)
    if "torch" in changes.names:
        # torch finds NVIDIA's libraries relative to itself, so those that stay must lie beside it.
        for kept in (changes.before[package.name] for package in changes.keep):
            inside = f"{kept.root}{os.sep}"
            paths = [path for path in kept.recorded() if path.startswith(inside) and os.path.isfile(path)]
            for path in paths if any(path.startswith(f"{inside}nvidia{os.sep}") for path in paths) else ():
                copy = site / path.removeprefix(inside)
                if not copy.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    _link(path, str(copy))
    lines = [f"import site; site.addsitedir({str(path)!a})\n" for path in env.site_dirs]
    (site / "gpuenv-preview.pth").write_text("".join(lines), "ascii")
    return replace(preview, site_dirs=(site, *env.site_dirs))


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
