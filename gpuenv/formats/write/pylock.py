"""Writes a plan as a pylock.toml (PEP 751)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing
from gpuenv.base.urls import escaped, is_local, local_path
from gpuenv.formats.header import header_lines, toml_lines
from gpuenv.formats.pins import hashes_of, installable, unhashable
from gpuenv.formats.write.draft import Draft
from gpuenv.model.links import DistFile
from gpuenv.model.locations import path_of, portable_path, url_text
from gpuenv.model.plan import Package
from gpuenv.model.tags import platform_marker


def pylock_text(draft: Draft) -> str:
    target = draft.plan.target
    header = replace(draft.header("pylock", draft.folder), options=draft.index_options())
    advice = [
        "Install with `gpuenv install -r FILE`, `uv pip install -r FILE` or a recent `pip install -r FILE`.",
        *draft.build_advice("Plain pip or uv"),
    ]
    if unhashed := unhashable(draft.plan.packages):
        advice.append(f"pip refuses this file, because {listing(p.name for p in unhashed)} cannot be hashed.")
    top = {
        "lock-version": "1.0",
        "environments": sorted(map(platform_marker, target.platforms)),
        "requires-python": f"=={target.python.major}.{target.python.minor}.*",
        "created-by": "gpuenv",
    }
    lines = [*header_lines(header, advice), "", *toml_lines(top)]
    packages = installable(draft.packages)
    for package in packages:
        lines += ["", "[[packages]]", *toml_lines(_entry(package, draft))]
    if not packages:
        lines.append("packages = []")
    return "\n".join([*lines, ""])


def _entry(package: Package, draft: Draft) -> dict[str, Any]:
    location = package.location
    is_tree = location is not None and location.kind in ("git", "directory")
    entry: dict[str, Any] = {
        "name": package.name,
        "version": not is_tree and package.version,
        "marker": package.marker,
    }
    if location is None:
        files = sorted(package.files, key=lambda file: file.filename)
        if not files:
            raise InputError(
                f"the index lists no file of {package.name} {package.version} for a pylock.toml",
                hints=["use `--format requirements`"],
            )
        entry["sdist"] = next((_file(file, draft) for file in files if not file.is_wheel), None)
        entry["wheels"] = [_file(file, draft) for file in files if file.is_wheel]
    elif location.kind == "git":
        entry["vcs"] = {
            "type": "git",
            "url": location.url,
            "commit-id": location.ref,
            "subdirectory": location.subdirectory,
        }
    elif location.kind == "directory":
        path = portable_path(path_of(location) or draft.folder, draft.folder)
        entry["directory"] = {
            "path": path,
            "editable": location.editable,
            "subdirectory": location.subdirectory,
        }
    else:
        hashes = dict(value.split(":") for value in hashes_of(package))
        entry["archive"] = {
            **_address(location.url, draft),
            "subdirectory": location.subdirectory,
            "hashes": hashes,
        }
    return entry


def _address(url: str, draft: Draft) -> dict[str, str]:
    if is_local(url):
        return {"path": portable_path(local_path(url), draft.folder)}
    return {"url": url_text(draft.public(url))}


def _file(file: DistFile, draft: Draft) -> dict[str, Any]:
    sha256 = file.sha256 or draft.client.sha256(file)
    return {
        "name": file.filename,
        **_address(escaped(file.url), draft),
        "size": file.size,
        "hashes": {"sha256": sha256},
    }
