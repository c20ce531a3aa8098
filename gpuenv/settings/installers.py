"""The index and network settings that the user gave pip and uv, under the keys of gpuenv.toml."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from gpuenv.base.errors import InputError
from gpuenv.base.files import config_home, home, read_text, system_config_folders
from gpuenv.base.urls import Login, absolute_path, as_url, is_local, local_path, with_login
from gpuenv.settings.config import MAX_CONFIG_BYTES, nearest_tool_table, read_tool_table

Settings = dict[str, Any]

_PIP_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}
_PIP_KEYS = (
    *("index-url", "extra-index-url", "find-links", "no-index", "trusted-host"),
    *("cert", "client-cert", "proxy", "timeout", "retries", "keyring-provider"),
)
_UV_VARIABLES = {
    "UV_INDEX_STRATEGY": "index-strategy",
    "UV_KEYRING_PROVIDER": "keyring-provider",
    "UV_HTTP_TIMEOUT": "timeout",
    "UV_HTTP_RETRIES": "retries",
    "SSL_CLIENT_CERT": "client-cert",
}
_UV_KEYS = {
    "no-index": ("no-index", bool),
    "offline": ("offline", bool),
    "index-strategy": ("index-strategy", str),
    "keyring-provider": ("keyring-provider", str),
    "allow-insecure-host": ("trusted-host", list),
    "http-proxy": ("proxy", str),
    "https-proxy": ("proxy", str),
}


def is_true(text: str) -> bool:
    return text.strip().lower() in ("1", "y", "yes", "t", "true", "on")


def pip_config_files(platform: str = sys.platform) -> list[Path]:
    """Return the files that pip reads, each overriding those before it."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    name = "pip.ini" if platform == "win32" else "pip.conf"
    files = [folder / "pip" / name for folder in system_config_folders(platform)]
    user = [home() / ("pip" if platform == "win32" else ".pip") / name, config_home(platform) / "pip" / name]
    if platform == "darwin":
        files.append(Path("/Library/Application Support/pip") / name)
        user.append(home() / "Library/Application Support/pip" / name)
    elif platform != "win32":
        files.append(Path("/etc") / name)
    if not (named and os.path.exists(named)):
        files += user
    if prefix := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        files.append(Path(prefix) / name)
    return [*files, Path(named)] if named else files


def pip_layers() -> list[tuple[str | None, dict[str, str]]]:
    """Return pip's settings in the order in which it applies them, with their place; None for variables."""
    return [*(("pip's configuration", section) for section in _pip_sections()), (None, _pip_variables())]


def _pip_variables() -> dict[str, str]:
    names = (name for name, value in os.environ.items() if name.startswith("PIP_") and value.strip())
    return {_pip_key(name[4:]): os.environ[name] for name in names}


def _pip_sections() -> list[dict[str, str]]:
    """Return the `[global]` settings of pip's files, then the `[install]` ones."""
    files = [path for path in pip_config_files() if os.path.isfile(path) and os.access(path, os.R_OK)]
    if not files:
        return []
    import configparser

    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in files:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(read_text(path, limit=MAX_CONFIG_BYTES))
        except configparser.Error as error:
            # The parser's own message quotes the line, which may hold a password.
            raise InputError(
                f"{path} is not a valid pip configuration file",
                hints=["correct it (`pip config list` shows the line), or set PIP_CONFIG_FILE to another"],
            ) from error
        for section in sections.keys() & parser.sections():
            sections[section] |= {_pip_key(key): value for key, value in parser.items(section)}
    return [{key: value for key, value in section.items() if value} for section in sections.values()]


def _pip_key(name: str) -> str:
    key = name.lower().replace("_", "-").removeprefix("--")
    return _PIP_ALIASES.get(key, key)


def _from_pip(texts: dict[str, str]) -> Settings:
    settings: Settings = {key: texts[key].strip() for key in _PIP_KEYS if texts.get(key, "").strip()}
    for key, text in settings.items():
        if key in ("extra-index-url", "find-links"):
            # pip passes over a folder that is missing, where uv would stop.
            urls = map(as_url, text.split())
            settings[key] = [url for url in urls if not is_local(url) or os.path.exists(local_path(url))]
        elif key == "index-url":
            settings[key] = as_url(text)
        elif key in ("cert", "client-cert"):
            settings[key] = absolute_path(text)
        elif key == "trusted-host":
            settings[key] = text.split()
        elif key == "no-index":
            settings[key] = is_true(text)
    return settings


def pip_file_settings() -> Settings:
    return _from_pip({key: value for section in _pip_sections() for key, value in section.items()})


def pip_variable_settings() -> Settings:
    return _from_pip(_pip_variables())


def uv_config_tables() -> list[tuple[Path, dict[str, Any]]]:
    """Return the settings for `uv pip` in each of uv's files, highest priority first."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        found, paths = [], [Path(absolute_path(named))]
    elif is_true(os.environ.get("UV_NO_CONFIG", "")):
        return []
    else:
        found = [nearest] if (nearest := nearest_tool_table("uv")) else []
        system = [folder / "uv" / "uv.toml" for folder in (*system_config_folders(), Path("/etc"))]
        if is_true(os.environ.get("UV_NO_SYSTEM_CONFIG", "")):
            system = []
        paths = [config_home() / "uv" / "uv.toml", *[path for path in system if os.path.isfile(path)][:1]]
    found += [(path, read_tool_table(path, "uv") or {}) for path in paths if os.path.isfile(path)]
    return [(path, for_uv_pip(table)) for path, table in found]


def for_uv_pip(table: Settings) -> Settings:
    """Return one of uv's tables with its `pip` section laid over the rest."""
    return _merged(table["pip"], table) if isinstance(table.get("pip"), dict) else table


def _merged(first: Settings, second: Settings) -> Settings:
    """Merge two tables as uv does: lists are joined, and otherwise `first` wins."""
    lists = [key for key in first.keys() & second.keys() if type(first[key]) is type(second[key]) is list]
    return second | first | {key: first[key] + second[key] for key in lists}


def uv_index_url(name: str | None, location: str, folder: Path | None = None) -> str:
    """Return the URL of one of uv's indexes, with the credentials that the environment holds for its name."""
    url = as_url(location, folder)
    prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', (name or '').upper())}_"
    user, password = os.environ.get(f"{prefix}USERNAME", ""), os.environ.get(f"{prefix}PASSWORD", "")
    return (
        with_login(url, Login(user, password)) if name and (user or password) and not is_local(url) else url
    )


def _uv_index_argument(text: str) -> str:
    match = re.fullmatch(r"([\w.-]+)=(.+)", text.strip())
    return uv_index_url(match[1], match[2]) if match else uv_index_url(None, text)


def uv_variable_settings() -> Settings:
    variable = {name: value for name, value in os.environ.items() if value.strip()}.get
    settings: Settings = {key: value for name, key in _UV_VARIABLES.items() if (value := variable(name))}
    if default := variable("UV_DEFAULT_INDEX") or variable("UV_INDEX_URL"):
        settings["index-url"] = _uv_index_argument(default)
    if extras := f"{variable('UV_INDEX', '')} {variable('UV_EXTRA_INDEX_URL', '')}".split():
        settings["extra-index-url"] = [_uv_index_argument(extra) for extra in extras]
    if links := variable("UV_FIND_LINKS"):
        settings["find-links"] = [as_url(link) for link in links.split(",") if link.strip()]
    if hosts := variable("UV_INSECURE_HOST"):
        settings["trusted-host"] = hosts.split()
    if offline := variable("UV_OFFLINE"):
        settings["offline"] = is_true(offline)
    return settings


def _from_uv(table: dict[str, Any], folder: Path) -> Settings:
    settings = {
        key: table[name] for name, (key, kind) in _UV_KEYS.items() if isinstance(table.get(name), kind)
    }
    defaults: list[str] = []
    extras: list[str] = []
    links = [as_url(link, folder) for link in _uv_list(table, "find-links")]
    for index in _uv_list(table, "index"):
        if not index.get("explicit"):
            kind = links if index.get("format") == "flat" else defaults if index.get("default") else extras
            kind.append(uv_index_url(index.get("name"), index["url"], folder))
    extras += [as_url(extra, folder) for extra in _uv_list(table, "extra-index-url")]
    if "index-url" in table:
        defaults.append(as_url(table["index-url"], folder))
    if not defaults and any(
        index.get("default") and index.get("explicit") for index in _uv_list(table, "index")
    ):
        # Such an index supplies nothing unasked, but still takes PyPI's place.
        if extras:
            defaults.append(extras[-1])
        else:
            settings["no-index"] = True
    lists = {"index-url": defaults and defaults[0], "extra-index-url": extras, "find-links": links}
    return settings | {key: value for key, value in lists.items() if value}


def _uv_list(table: dict[str, Any], key: str) -> list[Any]:
    value = table.get(key, [])
    return value if isinstance(value, list) else [value]


def uv_file_settings() -> Settings:
    settings: Settings = {}
    for path, table in uv_config_tables():
        try:
            settings = _merged(settings, _from_uv(table, path.parent))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"the index settings in {path} are not as uv expects them",
                hints=["correct them, or set UV_NO_CONFIG=1"],
            ) from error
    return settings
