"""Reads which packages a project's `[tool.uv.sources]` pins to one of its indexes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from gpuenv.base.errors import InputError
from gpuenv.base.files import parse_toml, read_text
from gpuenv.formats.read.collector import Collector, located
from gpuenv.formats.read.requirements import pin_to_index
from gpuenv.formats.tables import table_at, tables_at, text_at, texts_at
from gpuenv.model.locations import is_url
from gpuenv.model.requirements import all_of
from gpuenv.settings.installers import uv_index_url


def read_index_source(
    name: str, source: Mapping[str, Any], settings: Mapping[str, Any], folder: Path, collector: Collector
) -> None:
    """Pin a package to the index that `source` names. `settings` is the `[tool.uv]` of `folder`."""
    wanted = text_at(source, "index")
    index = next((each for each in tables_at(settings, "index") if each.get("name") == wanted), {})
    if not (written := text_at(index, "url")):
        raise InputError(f"{name} names the index `{wanted}`, which is not defined", hints=["define it"])
    url = collector.expand(written)
    if is_url(url):
        url = uv_index_url(wanted, url)
    marker = all_of(text_at(source, "marker"))
    pin_to_index(name, url, marker, folder, collector, flat=index.get("format") == "flat")


def read_folder_sources(folder: Path, extras: Sequence[str], collector: Collector) -> None:
    """Apply the index pins of a required folder's project or workspace to its dependencies, as uv does."""
    if not (path := folder / "pyproject.toml").is_file():
        return
    scratch = Collector(
        collector.settings
    )  # an index for one torch build must not choose the variant from here
    with located(str(path)):
        document = parse_toml(read_text(path), path)
        projects = [(folder, table_at(document, "tool", "uv")), *_workspace_root(folder)]
        tables = [table_at(settings, "sources") for _, settings in reversed(projects)]
        sources = {canonicalize_name(key): tables_at(table, key) for table in tables for key in table}
        for name in sorted(sources.keys() & _dependency_names(table_at(document, "project"), extras)):
            for source in sources[name]:
                extra = text_at(source, "extra")
                is_chosen = not extra or canonicalize_name(extra) in map(canonicalize_name, extras)
                if "index" in source and "group" not in source and is_chosen:
                    defining = (project for project in projects if _defines(project[1], source["index"]))
                    start, settings = next(defining, projects[0])
                    read_index_source(name, source, settings, start, scratch)
    collector.package_indexes[:0] = scratch.package_indexes


def _defines(settings: Mapping[str, Any], name: str) -> bool:
    return any(index.get("name") == name for index in tables_at(settings, "index"))


def _workspace_root(folder: Path) -> list[tuple[Path, Mapping[str, Any]]]:
    """Return the nearest project above, with its `[tool.uv]`, if this folder is its member."""
    for parent in folder.parents:
        if (path := parent / "pyproject.toml").is_file():
            settings = table_at(parse_toml(read_text(path), path), "tool", "uv")
            patterns = texts_at(settings, "workspace", "members")
            is_member = any(fnmatch(str(folder), str(parent / pattern)) for pattern in patterns)
            return [(parent, settings)] if is_member else []
    return []


def _dependency_names(project: Mapping[str, Any], extras: Sequence[str]) -> set[str]:
    """Return the names that may be required. One extra can bring in any other."""
    optional = table_at(project, "optional-dependencies") if extras else {}
    lines = [
        *texts_at(project, "dependencies"),
        *(line for key in optional for line in texts_at(optional, key)),
    ]
    return {canonicalize_name(name) for line in lines for name in re.findall(r"^\s*([\w.-]+)", line)}
