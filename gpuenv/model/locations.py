"""Parses and formats the folders, archives and repositories that requirements name."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from gpuenv.base.errors import InputError
from gpuenv.base.text import redact
from gpuenv.base.urls import as_url, escaped, file_name, local_path
from gpuenv.model.links import DistFile, WheelName
from gpuenv.model.request import Location

ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_URL = re.compile(r"(?i)[a-z][a-z0-9+.-]+://|file:|git\+")
_SCP_STYLE = re.compile(r"([\w.-]+@[\w.-]+):(.+)")
_VARIABLE = re.compile(r"(\$\{\w+\})")


class MissingPathError(InputError):
    """A requirement names a file or folder that is not there."""

    def __init__(self, path: str, name: str | None = None) -> None:
        super().__init__(
            f"{path} does not exist",
            hints=["check the path; if it is a git submodule, run `git submodule update --init --recursive`"],
        )
        self.path = path
        self.name = name


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_project(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("pyproject.toml", "setup.py"))


def written_path(url: str) -> str:
    """Return the path that a `file:` URL names. It is relative for `file:./folder`."""
    return str(local_path(url)) if url[5:6] == "/" else unquote(url[5:])


def fragment_of(url: str) -> dict[str, str]:
    pairs = (part.partition("=") for part in re.split(r"[&#]", url.partition("#")[2]) if part)
    return {key.lower(): unquote(value) for key, _, value in pairs}


def parse_location(
    text: str, folders: Sequence[Path], *, editable: bool = False, must_exist: bool = True
) -> Location:
    """Parse a URL or a path; a relative path is looked for in each of `folders`."""
    if "\0" in text:
        raise InputError(f"{text} is not a path or a URL", hints=["take out the control character"])
    if not is_url(text):
        return _local_location(text, folders, editable, must_exist)
    url, fragment = text.partition("#")[0], fragment_of(text)
    scheme = url.partition(":")[0].lower()
    sha256 = fragment.get("sha256", "").lower() or None
    if sha256 and not re.fullmatch(r"[0-9a-f]{64}", sha256):
        raise InputError(f"the sha256 of {url} is not 64 hexadecimal digits", hints=["copy it again"])
    if scheme == "git" or scheme.startswith("git+"):
        location = _git_location(url)
    elif scheme == "file":
        location = _local_location(written_path(url), folders, editable, must_exist)
    elif scheme not in ("http", "https"):
        raise InputError(
            f"cannot fetch {url}: only git, http, https and file URLs are supported",
            hints=["download it and name the folder or archive instead"],
        )
    elif file_name(as_url(url)).endswith(".git"):
        raise InputError(f"{url} is a repository, not an archive", hints=[f"write it as `git+{url}`"])
    else:
        location = Location("wheel" if file_name(url).endswith(".whl") else "sdist", url)
    return location._replace(subdirectory=fragment.get("subdirectory"), sha256=sha256)


def _git_location(url: str) -> Location:
    url = re.sub("^file://localhost/", "file:///", re.sub(r"(?i)^git\+", "", url))
    if "://" not in url and (scp := _SCP_STYLE.fullmatch(url)):
        url = f"ssh://{scp[1]}/{scp[2]}"
    match = re.fullmatch(r"((?i:https?|ssh|git|file)://[^/]*/[^@]+?)(?:@(.+))?", url)
    if not match or (match[2] or "").startswith("-"):
        raise InputError(f"{url} is not a git URL", hints=["write it as `git+https://HOST/PATH@REF`"])
    return Location("git", match[1], ref=match[2] and unquote(match[2]))


def _location_at(path: Path, editable: bool) -> Location:
    if path.name.lower().endswith(ARCHIVE_SUFFIXES) and not os.path.isdir(path):
        return Location("wheel" if path.suffix == ".whl" else "sdist", path.as_uri())
    return Location("directory", str(path), editable=editable)


def _local_location(text: str, folders: Sequence[Path], editable: bool, must_exist: bool) -> Location:
    spellings = dict.fromkeys(map(os.path.expanduser, (text, text.replace("\\", "/"))))
    candidates = [Path(os.path.abspath(folder / path)) for folder in folders for path in spellings]
    existing = [path for path in candidates if os.path.exists(path)]
    for path in existing:
        location = _location_at(path, editable)
        if location.kind != "directory" or is_project(path):
            return location
    if not must_exist:
        return _location_at(candidates[0], editable)
    if not existing:
        raise MissingPathError(text)
    if existing[0].is_dir():
        raise InputError(
            f"{text} has no pyproject.toml or setup.py",
            hints=["check the path; if it is a git submodule, run `git submodule update --init --recursive`"],
        )
    raise InputError(
        f"{text} is not a wheel or a source archive",
        hints=[f"to read requirements from it, pass `-r {text}`"],
    )


def path_of(location: Location) -> Path | None:
    """Return the path of a folder or a local archive; None for anything that must be fetched."""
    if location.kind == "directory":
        return Path(location.url)
    return local_path(location.url) if location.kind != "git" and location.url.startswith("file:") else None


def portable_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, or absolute if the two have no folder in common."""
    path, start = Path(os.path.abspath(path)), Path(os.path.abspath(start))
    if path.parts[:2] != start.parts[:2]:
        return path.as_posix()
    relative = Path(os.path.relpath(path, start)).as_posix()
    return relative if relative.split("/")[0] in (".", "..") else f"./{relative}"


def url_text(url: str) -> str:
    """Return `url` as one word, with each `${VARIABLE}` left as it is."""
    return "".join(part if number % 2 else escaped(part) for number, part in enumerate(_VARIABLE.split(url)))


def location_text(location: Location, start: Path | None = None) -> str:
    """Format a location for pip and uv: a path relative to `start` if possible, else a URL."""
    path = path_of(location)
    if path and location.kind == "directory" and location.subdirectory:
        path, location = path / location.subdirectory, location._replace(subdirectory=None)
    if path and start and not location.subdirectory:
        relative = portable_path(path, start)
        if re.fullmatch(r"[\w./+-]+", relative, re.ASCII):
            return relative
        if relative.startswith("."):
            return f"file:{quote(relative)}"
    url = path.as_uri() if path else url_text(location.url).replace(";", "%3B")
    if location.kind == "git":
        url = re.sub("^file:///", "file://localhost/", url)  # pip before 24 wants a host after `name @`
        url = f"git+{url}@{quote(location.ref, safe='/+')}" if location.ref else f"git+{url}"
    fragment = {"sha256": location.kind != "git" and location.sha256, "subdirectory": location.subdirectory}
    parts = [f"{key}={quote(value)}" for key, value in fragment.items() if value]
    return f"{url}#{'&'.join(parts)}" if parts else url


def file_at(location: Location, name: str) -> DistFile:
    """Return the wheel at a location; raise `InputError` if something else is there."""
    filename = unquote(location.url.partition("?")[0].rpartition("/")[2])
    try:
        return DistFile(filename, location.url, WheelName.parse(filename).version, location.sha256)
    except ValueError as error:
        raise InputError(
            f"gpuenv takes {name} only as a wheel, and {redact(location.url)} is not one",
            hints=[f"ask for a release, as in `{name}` or `{name}==VERSION`, or give a wheel's path or URL"],
        ) from error


def location_of(file: DistFile) -> Location:
    return Location("wheel" if file.is_wheel else "sdist", file.url, sha256=file.sha256)
