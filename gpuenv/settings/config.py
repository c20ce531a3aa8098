"""A lab's or a user's defaults, from `gpuenv.toml` or `[tool.gpuenv]`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuenv.base.errors import InputError
from gpuenv.base.files import config_home, folders_upwards, is_trusted_file, parse_toml, read_text
from gpuenv.base.urls import absolute_path, as_url

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 4 * 2**20

_TEXT, _LIST, _FLAG = "text", "a list of texts", "true or false"
_SECONDS, _COUNT = "a number", "a whole number"
_TEXTS_BY_NAME, _TABLES_BY_NAME = "a table of texts", "a table of tables"
_KEYS = {
    "version": _COUNT,
    "machines": _LIST,
    "index-url": _TEXT,
    "extra-index-url": _LIST,
    "find-links": _LIST,
    "no-index": _FLAG,
    "index-strategy": _TEXT,
    "torch-index": _TEXT,
    "channel": _TEXT,
    "companion-indexes": _TEXT,
    "third-party-indexes": _LIST,
    "offline": _FLAG,
    "cert": _TEXT,
    "client-cert": _TEXT,
    "proxy": _TEXT,
    "trusted-host": _LIST,
    "timeout": _SECONDS,
    "retries": _COUNT,
    "mirrors": _TEXTS_BY_NAME,
    "companions": _TABLES_BY_NAME,
}


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    """The file that counts most; None where there is none."""
    machines: tuple[Path, ...] = ()
    companions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    mirrors: Mapping[str, str] = field(default_factory=dict)
    index: Mapping[str, Any] = field(default_factory=dict)
    """The index and network settings by key, with paths made absolute."""


def load_config() -> Config:
    """Load the nearest project's settings over the user's, or the one file that `GPUENV_CONFIG` names."""
    files = _config_files()
    values: dict[str, Any] = {}
    tables: dict[str, dict[str, Any]] = {"mirrors": {}, "companions": {}}
    for path, table in reversed(files):
        for key, value in _checked(table, path).items():
            if key in tables:
                tables[key].update(value)
            elif key != "version":
                values[key] = value
    machines = tuple(map(Path, values.pop("machines", ())))
    return Config(files[0][0] if files else None, machines, tables["companions"], tables["mirrors"], values)


def _config_files() -> list[tuple[Path, dict[str, Any]]]:
    if named := os.environ.get("GPUENV_CONFIG"):
        if named.lower() == "none":
            return []
        path = Path(absolute_path(named))
        return [(path, read_tool_table(path, "gpuenv") or {})]
    found = [nearest_tool_table("gpuenv")]
    if os.path.isfile(path := config_home() / "gpuenv" / "gpuenv.toml"):
        found.append((path, read_tool_table(path, "gpuenv") or {}))
    return [entry for entry in found if entry]


def nearest_tool_table(tool: str) -> tuple[Path, dict[str, Any]] | None:
    """Find the first `<tool>.toml`, or pyproject.toml's `[tool.<tool>]`, from the working folder up."""
    for folder in folders_upwards():
        for path in (folder / f"{tool}.toml", folder / "pyproject.toml"):
            if is_trusted_file(path) and (table := read_tool_table(path, tool)) is not None:
                return path, table
    return None


def read_tool_table(path: Path, tool: str) -> dict[str, Any] | None:
    text = read_text(path, limit=MAX_CONFIG_BYTES)
    shared = path.name == "pyproject.toml"
    if shared and not re.search(rf"tool\W*(\]|=|\.\W*{tool}\b)", text):
        return None  # nothing for us, so a mistake in it does not matter either
    document = parse_toml(text, path)
    tools = document.get("tool")
    table = tools.get(tool) if isinstance(tools, dict) else None
    if isinstance(table, dict):
        return table
    return None if shared else document


def _checked(table: dict[str, Any], path: Path) -> dict[str, Any]:
    version = table.get("version", CONFIG_VERSION)
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise InputError(
            f"{path} has version {version}, and this gpuenv reads up to version {CONFIG_VERSION}",
            hints=["upgrade gpuenv"],
        )
    values = {}
    for written, value in table.items():
        key = written.lower().replace("_", "-")
        if key not in _KEYS:
            raise _unknown_key(written, path)
        if _KEYS[key] == _LIST and isinstance(value, str):
            value = [value]
        if not _has_shape(value, _KEYS[key]):
            raise InputError(f"{path}: `{written}` must be {_KEYS[key]}", hints=["correct that setting"])
        values[key] = _anchored(key, value, path.parent)
    return values


def _unknown_key(key: str, path: Path) -> InputError:
    from difflib import get_close_matches

    close = get_close_matches(key, _KEYS, n=1)
    hint = f"did you mean `{close[0]}`?" if close else f"the settings are {', '.join(_KEYS)}"
    return InputError(f"{path}: unknown setting `{key}`", hints=[hint])


def _has_shape(value: Any, shape: str) -> bool:
    if shape == _LIST:
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    if shape in (_TEXTS_BY_NAME, _TABLES_BY_NAME):
        kind = str if shape == _TEXTS_BY_NAME else dict
        return isinstance(value, dict) and all(isinstance(item, kind) for item in value.values())
    return type(value) in {_TEXT: (str,), _FLAG: (bool,), _SECONDS: (int, float), _COUNT: (int,)}[shape]


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """Return `value` with its relative paths resolved against `folder`."""
    if key == "machines":
        return [absolute_path(item, folder) for item in value]
    if key in ("cert", "client-cert"):
        return absolute_path(value, folder)
    if key in ("extra-index-url", "find-links"):
        return [as_url(item, folder) for item in value]
    if key == "index-url":
        return as_url(value, folder)
    if key == "torch-index":
        return _root(value, folder)
    if key == "mirrors":
        return {name: _root(url, folder) for name, url in value.items()}
    return value


def _root(text: str, folder: Path) -> str:
    return "none" if text.lower() == "none" else as_url(text, folder).rstrip("/")
