"""Fetches index pages, and caches them parsed until they are stale."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gpuenv.base import cache
from gpuenv.base.files import read_past
from gpuenv.base.text import redact
from gpuenv.base.urls import local_path
from gpuenv.index.pages import (
    MAX_PAGE_BYTES,
    Listing,
    NotAnIndexError,
    list_folder,
    parse_page,
    shows_its_end,
)
from gpuenv.model.links import DistFile
from gpuenv.net import faults
from gpuenv.net.faults import FetchError
from gpuenv.net.transport import Reply, Transport

PAGES = "pages"
FRESH_SECONDS = 600
MISSING_FRESH_SECONDS = 60
ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"


class Page(NamedTuple):
    url: str
    status: int
    """200, or why there is no page: 403, 404 or 410."""
    projects: Mapping[str, list[Any]]
    """The fields of each file, by project."""
    checked: float = 0
    lifetime: float = 0
    validators: Mapping[str, str] = {}
    """The request headers that ask whether the page has changed."""

    def files(self, project: str | None) -> list[DistFile]:
        groups = self.projects.values() if project is None else [self.projects.get(project, [])]
        return [DistFile._make(row) for rows in groups for row in rows]


def read_local_page(url: str) -> Page:
    """Read an HTML or JSON file, or list a folder along with the links in its index.html."""
    path = local_path(url)
    try:
        listing: Listing = {}
        if os.path.isdir(path):
            listing, path = list_folder(path), path / "index.html"
            if not os.path.isfile(path):
                return Page(url, 200, listing)
        with path.open("rb") as file:
            body = read_past(file, MAX_PAGE_BYTES)
        if len(body) > MAX_PAGE_BYTES:
            raise faults.too_large_error(url, MAX_PAGE_BYTES)
        linked = parse_page(body, path.as_uri())
    except (FileNotFoundError, NotADirectoryError):
        return Page(url, 404, {})
    except NotAnIndexError as error:
        if listing:
            return Page(url, 200, listing)
        raise FetchError(url, "it is not a list of packages", hints=["check the path"]) from error
    except (OSError, ValueError) as error:
        raise faults.unreadable_error(url, error) from error
    for project, files in listing.items():
        known = {file.filename for file in linked.setdefault(project, [])}
        linked[project] += [file for file in files if file.filename not in known]
    return Page(url, 200, linked)


def cached_page(entry: Any) -> Page | None:
    return Page(*entry) if isinstance(entry, list) and len(entry) == len(Page._fields) else None


def load_page(transport: Transport, url: str, *, quick: bool = False, refresh: bool = False) -> Page:
    """Return a page from the cache or the server. `refresh` revalidates, and never falls back on a copy."""
    login = transport.credentials.login(url)
    key = f"{url} {login.user if login else ''}"
    cached = cached_page(cache.load(PAGES, key))
    is_fresh = cached and (transport.settings.offline or 0 <= time.time() - cached.checked < cached.lifetime)
    if cached and is_fresh and not refresh:
        return cached
    try:
        headers = {"Accept": ACCEPT, **(cached.validators if cached else {})}
        reply = transport.fetch(url, headers, limit=MAX_PAGE_BYTES, quick=quick, is_whole=shows_its_end)
        login = transport.credentials.to_send(url)
        blocked = reply.status == 403 and (login is not None or not faults.means_missing(reply.body))
        # A rejected password must not let in a public package of the same name.
        is_rejected = blocked and login is not None and not faults.means_missing(reply.body)
        if is_rejected or (blocked and cached and cached.status == 200):
            raise faults.status_error(url, reply.status)
        page = _page_from_reply(url, reply, cached)
    except FetchError as error:
        if not cached or cached.status != 200 or refresh or error.status == 401:
            raise
        day = time.strftime("%Y-%m-%d %H:%M", time.localtime(cached.checked))
        transport.report_degraded(f"{error.message}; using the copy from {day}, which may be out of date")
        return cached
    if blocked:
        host = urlsplit(url).netloc
        warning = f"{host} answered 403 Forbidden; the pages it refused are taken to be missing"
        transport.report_degraded(warning)
        return page
    if not _holds_secrets(page):
        cache.store(PAGES, key, page)
        return page
    adopt = transport.credentials.adopt
    projects = {name: [f._replace(url=adopt(f.url)) for f in page.files(name)] for name in page.projects}
    return page._replace(projects=projects)


def _page_from_reply(url: str, reply: Reply, cached: Page | None) -> Page:
    now = time.time()
    if reply.status == 304 and cached:
        lifetime = cached.lifetime if "Cache-Control" not in reply.headers else _lifetime(url, reply)
        return cached._replace(checked=now, lifetime=lifetime)
    if reply.status in (403, 404, 410):
        return Page(url, reply.status, {}, now, min(_lifetime(url, reply), MISSING_FRESH_SECONDS))
    if reply.status != 200:
        raise faults.status_error(url, reply.status)
    if not reply.body.strip():
        raise FetchError(url, "the server sent an empty answer")
    try:
        listing = parse_page(reply.body, reply.url)
    except NotAnIndexError as error:
        raise faults.InterceptedError(url, "a list of packages") from error
    conditions = (
        {"ETag": "If-None-Match"} if "ETag" in reply.headers else {"Last-Modified": "If-Modified-Since"}
    )
    validators = {header: reply.headers[name] for name, header in conditions.items() if name in reply.headers}
    return Page(url, 200, listing, now, _lifetime(url, reply), validators)


def _lifetime(url: str, reply: Reply) -> float:
    control = reply.headers.get("Cache-Control", "").lower()
    if re.search(r"/(nightly|test)/.", url) or "no-cache" in control or "no-store" in control:
        return 0
    max_age = re.search(r"(?<![\w-])max-age=\"?(\d{1,9})", control)
    return int(max_age[1]) if max_age else FRESH_SECONDS


def _holds_secrets(page: Page) -> bool:
    urls = [page.url, *(row[1] for rows in page.projects.values() for row in rows)]
    return any(redact(url) != url for url in urls if "@" in url or "?" in url)
