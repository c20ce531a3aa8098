"""Where each operating system keeps a user's settings and caches."""

import os
import sys
from pathlib import Path


def home() -> Path:
    return Path(os.path.expanduser("~"))


def _folder(variable: str, default: Path) -> Path:
    value = os.environ.get(variable, "")
    return Path(value) if os.path.isabs(value) else default


def config_home(platform: str = sys.platform) -> Path:
    if platform == "win32":
        return _folder("APPDATA", home() / "AppData" / "Roaming")
    return _folder("XDG_CONFIG_HOME", home() / ".config")


def cache_home(platform: str = sys.platform) -> Path:
    if platform == "win32":
        return _folder("LOCALAPPDATA", home() / "AppData" / "Local")
    return _folder("XDG_CACHE_HOME", home() / ".cache")


def system_config_folders(platform: str = sys.platform) -> list[Path]:
    """The folders of settings for all users, the most important first."""
    if platform == "win32":
        return [Path(os.environ.get("PROGRAMDATA") or r"C:\ProgramData")]
    listed = os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg"
    return [Path(folder) for folder in listed.split(os.pathsep) if folder]


def folders_upwards() -> list[Path]:
    """The working folder and its parents; none where it has been deleted."""
    try:
        here = Path.cwd()
    except OSError:
        return []
    return [here, *here.parents]


def is_trusted_file(path: Path) -> bool:
    """Whether `path` is a file, other than a stranger's in a folder like /tmp that anybody can write to."""
    if not os.path.isfile(path):
        return False
    if sys.platform == "win32":
        return True
    return path.lstat().st_uid in (0, os.getuid()) or not path.parent.stat().st_mode & 0o002


def is_writable(folder: Path) -> bool:
    """Whether files can be made in `folder`, once it has been made itself."""
    existing = next((path for path in (folder, *folder.parents) if os.path.lexists(path)), folder)
    return os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)
