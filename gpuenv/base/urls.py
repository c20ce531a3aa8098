"""URLs, the paths that stand for them, and the credentials in them."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from gpuenv.base.errors import InputError

_SCHEME = re.compile(r"(?i)[a-z][a-z0-9+.-]+://|file:")
_LOGIN = re.compile(r"(?i)(https?://)([^/?#]*)@")
_UNSAFE = re.compile(r"[^A-Za-z0-9%/:=&?~#+!$,;@()*\[\]._-]")


class Login(NamedTuple):
    user: str
    password: str


def absolute_path(text: str, folder: Path | None = None) -> str:
    if "\0" in text:
        raise InputError(f"{text!r} is not a path", hints=["take out the control character"])
    return os.path.abspath(os.path.join(folder or "", os.path.expanduser(text)))


def as_url(text: str, folder: Path | None = None) -> str:
    """Convert a URL, or a path from `folder` (by default the working folder), to a normalized URL."""
    text = text.strip()
    if not _SCHEME.match(text):
        return Path(absolute_path(text, folder)).as_uri()
    scheme, _, rest = text.partition(":")
    url = f"{scheme.lower()}:{rest}"
    try:
        if is_local(url):
            return Path(absolute_path(str(local_path(url)), folder)).as_uri()
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        # A password with a bare `/` or `#` is a likely cause, and `redact` would not recognise it.
        shown = re.sub(r"(?s)//.*@", "//", url)
        shown = re.sub(r"(//[^/:\[]*:)(?!\d*(/|$)).*", r"\1***", shown)  # or one cut off at a space
        raise InputError(
            f"{shown} is not a usable address",
            hints=[
                "give an http, https or file URL, or a folder; in a password, write / as %2F and # as %23"
            ],
        )
    return escaped(url)


def escaped(url: str) -> str:
    """Percent-encode spaces, quotes and control characters, so that `url` is one word anywhere."""
    return _UNSAFE.sub(lambda match: quote(match[0], safe="", errors="replace"), url)


def is_local(url: str) -> bool:
    return url.startswith("file:")


def local_path(url: str) -> Path:
    parts = urlsplit(url)
    path = unquote(parts.path, errors="surrogateescape")
    if parts.netloc not in ("", "localhost"):
        return Path(f"//{parts.netloc}{path}")
    return Path(path[1:] if os.name == "nt" and re.match(r"/[A-Za-z]:", path) else path)


def project_page(index: str, name: str) -> str:
    """Return the URL of a project's page on an index, given its normalized name."""
    return f"{index.rstrip('/')}/{name}/"


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def split_login(url: str) -> tuple[str, Login | None]:
    """Split `url` into the bare URL and its login."""
    match = _LOGIN.match(url)
    if not match:
        return url, None
    user, _, password = match[2].partition(":")
    return match[1] + url[match.end() :], Login(unquote(user), unquote(password))


def with_login(url: str, login: Login) -> str:
    scheme, _, rest = split_login(url)[0].partition("://")
    return f"{scheme}://{quote(login.user, safe='')}:{quote(login.password, safe='')}@{rest}"


def origin(url: str) -> tuple[str, str, int]:
    """Return a URL's scheme, host and port."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
