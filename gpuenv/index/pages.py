"""Reads index pages: the simple API as HTML or JSON, flat lists of links, and folders."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from gpuenv.base.urls import escaped, is_local
from gpuenv.model.links import DistFile, WheelName

MAX_PAGE_BYTES = 128 * 2**20
MAX_FILENAME = 255
MAX_BASE = 2048
"""Every link repeats the `<base>` address, so a long one would multiply the size of a page."""

Listing = dict[str, list[DistFile]]
"""A page's files by normalized project name."""

# html.parser takes several times as long over the 3,000 links of one PyTorch page.
_TAG = r"""(?i)<(a|base)\s([^<>"']*(?:(?:"[^"]*"|'[^']*')[^<>"']*)*)>"""
_ATTRIBUTE = r"""([^\s=]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*)))?"""
# Nearly every anchor has only these, and one match reads them in half the time.
_USUAL_ATTRIBUTES = (
    r'href="([^"]*)"(?: data-(?:upload-time="([^"]*)"|requires-python="([^"]*)"'
    r'|core-metadata="([^"]+)"|dist-info-metadata="([^"]+)"))* ?'
)
_COMMENT = r"(?s)<!--.*?(?:-->|\Z)"
_EMPTY_INDEX = r"(?i)links for |index of |directory listing|simple index|pypi:repository-version"
_REDIRECT_OR_FORM = r"(?i)<(?:script|i?frame|form)\b|http-equiv=[\"']?refresh"
_FILENAME = re.compile(r"([A-Za-z0-9][A-Za-z0-9._+!-]*)\.(whl|tar\.gz|tgz|tar\.bz2|tar\.xz|zip)")
_PLAIN_FOLDERS = re.compile(r"(https://[a-z0-9.-]+/|/|(?:\.\./)+)((?:\w+/)+)")


class NotAnIndexError(ValueError):
    """The page is something else, such as a proxy's notice."""


class _Link(NamedTuple):
    href: str
    filename: str | None = None
    sha256: str | None = None
    size: int | None = None
    upload_time: str | None = None
    requires_python: str | None = None
    yanked: bool = False
    metadata: str | None = None
    """What the page says of the metadata file (PEP 658): `true`, `false` or a hash."""


@lru_cache(maxsize=4096)
def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def name_and_version(filename: str) -> tuple[str, str] | None:
    """Return the project and version in a wheel's or sdist's name; None for a path or any other name."""
    match = _FILENAME.fullmatch(filename) if len(filename) <= MAX_FILENAME else None
    if not match:
        return None
    if match[2] == "whl":
        try:
            name, version = WheelName.parse(filename)[:2]
        except ValueError:
            return None
    else:
        name, _, version = match[1].rpartition("-")
    return (canonicalize_name(name), version) if name and _is_version(version) else None


def parse_page(body: bytes, url: str) -> Listing:
    """Return the files on the page at `url`. Only a local page may link to local files."""
    text = body.decode("utf-8-sig", errors="replace")
    if text.lstrip().startswith("{"):
        return _listing(_json_links(text), url, is_local(url))
    base, links = _html_links(text, url)
    listing = _listing(links, base, is_local(url))
    if not listing and not _is_empty_index(text, url):
        raise NotAnIndexError
    return listing


def shows_its_end(body: bytes) -> bool:
    """Return whether the text proves a page complete. A truncated list of links is still valid HTML."""
    if not body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return re.search(rb"(?i)</(?:body|html)\s*>", body) is not None
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        return False
    return True


def list_folder(folder: Path) -> Listing:
    with os.scandir(folder) as entries:
        files = sorted((entry for entry in entries if entry.is_file()), key=lambda entry: entry.name)
    links = [_Link(quote(os.fsencode(file.name)), size=file.stat().st_size) for file in files]
    return _listing(links, f"{folder.as_uri()}/", local=True)


def _is_empty_index(text: str, url: str) -> bool:
    """Return whether a page without files looks like an index: only links and a usual heading."""
    if re.search(_EMPTY_INDEX, text):
        return True
    prose = re.sub(r"<[^<>]*>", " ", re.sub(r"(?i)<a\s[^<>]*>[^<]*", "", re.sub(_COMMENT, "", text)))
    return not re.search(_REDIRECT_OR_FORM, text) and all(word in url for word in prose.split(None, 20)[:20])


def _html_links(text: str, url: str) -> tuple[str, list[_Link]]:
    from html import unescape

    links, base = [], None
    match_usual = re.compile(_USUAL_ATTRIBUTES).fullmatch
    for tag, inside in re.findall(_TAG, re.sub(_COMMENT, "", text)):
        if len(tag) > 1:
            href = unescape(_attributes(inside).get("href", "")).strip()
            if len(href) > MAX_BASE:
                raise NotAnIndexError
            base = base or (href and _join_url(url, href))  # as in a browser, only the first counts
        elif usual := match_usual(inside):
            href, uploaded, python, core, dist_info = usual.groups()
            href, python = unescape(href).strip(), python and unescape(python)
            links.append(_Link(href, None, None, None, uploaded, python, False, core or dist_info))
        else:
            links.append(_link_from_attributes(_attributes(inside)))
    return base or url, links


def _attributes(inside: str) -> dict[str, str]:
    found = re.findall(_ATTRIBUTE, inside)
    return {name.lower(): double or single or bare for name, double, single, bare in found}


def _link_from_attributes(found: dict[str, str]) -> _Link:
    from html import unescape

    size = found.get("data-size", "")
    return _Link(
        unescape(found.get("href", "")).strip(),
        size=int(size) if size.isdecimal() and len(size) < 20 else None,
        upload_time=found.get("data-upload-time"),
        requires_python=unescape(found.get("data-requires-python", "")),
        yanked="data-yanked" in found,
        metadata=found.get("data-core-metadata", found.get("data-dist-info-metadata")),
    )


def _json_links(text: str) -> Iterator[_Link]:
    try:
        document = json.loads(text)
        if not str(document.get("meta", {}).get("api-version", "1.0")).startswith("1."):
            raise NotAnIndexError
        for file in [] if "projects" in document else document["files"]:
            yield _Link(
                str(file["url"]),
                _typed(file.get("filename"), str),
                _typed((file.get("hashes") or {}).get("sha256"), str),
                _typed(file.get("size"), int),
                _typed(file.get("upload-time"), str),
                _typed(file.get("requires-python"), str),
                bool(file.get("yanked")),
                _json_metadata(file.get("core-metadata", file.get("dist-info-metadata"))),
            )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise NotAnIndexError from error


def _json_metadata(value: Any) -> str:
    if isinstance(value, dict) and "sha256" in value:
        return f"sha256={value['sha256']}"
    return "false" if value in (None, False) else "true"


def _typed(value: Any, kind: type) -> Any:
    return value if type(value) is kind else None


def _join_url(base: str, reference: str) -> str | None:
    try:
        url = urljoin(base, reference)
        parts = urlsplit(url)
        return url if parts.scheme == "file" or (parts.hostname and parts.port != 0) else None
    except ValueError:
        return None


def _listing(links: Iterable[_Link], base: str, local: bool) -> Listing:
    schemes = ("https://", "http://", "file:") if local else ("https://", "http://")
    find_hash = re.compile(r"(?:^|&)sha256=([0-9a-fA-F]{64})(?:&|$)").search
    folders: dict[str, str | None] = {}
    listing: Listing = {}
    for link in links:
        address, _, fragment = link.href.partition("#")
        path, mark, query = address.partition("?")
        folder, slash, leaf = path.rpartition("/")
        filename = link.filename or unquote(leaf.replace("%2B", "+"))
        if not (identity := name_and_version(filename)):
            continue
        if (key := folder + slash) not in folders:
            folders[key] = _folder_url(base, key)
        if not (root := folders[key]) or not root.startswith(schemes):
            continue
        digest = find_hash(f"sha256={link.sha256}" if link.sha256 else fragment)
        metadata_digest = find_hash(link.metadata or "")
        listing.setdefault(identity[0], []).append(
            DistFile(
                filename,
                escaped(root + leaf + mark + query),
                identity[1],
                digest[1].lower() if digest else None,
                link.size,
                link.upload_time,
                link.requires_python or None,
                link.yanked,
                link.metadata not in (None, "false"),
                metadata_digest[1].lower() if metadata_digest else None,
            )
        )
    return listing


def _folder_url(base: str, reference: str) -> str | None:
    """Resolve a folder against `base`. urljoin is slow, so PyPI's folders share one call for their prefix."""
    if plain := _PLAIN_FOLDERS.fullmatch(reference):
        start = _join_url_cached(base, plain[1])
        return start and start + plain[2]
    return _join_url(base, reference or ".")


_join_url_cached = lru_cache(maxsize=64)(_join_url)
