"""The client for indexes and the files on them. Any number of threads may share one."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, TypeVar

from packaging.utils import canonicalize_name

from gpuenv.base import cache, tasks
from gpuenv.base.errors import NetworkError, NoSolutionError
from gpuenv.base.reporting import SILENT, Reporter
from gpuenv.base.text import redact
from gpuenv.base.urls import as_url, is_local, local_path, project_page
from gpuenv.index.page_cache import ACCEPT, FRESH_SECONDS, Page, load_page, read_local_page
from gpuenv.index.pages import MAX_PAGE_BYTES
from gpuenv.model.links import DistFile, Metadata
from gpuenv.net import faults
from gpuenv.net.faults import FetchError
from gpuenv.net.ranges import HttpFile, LocalFile, RemoteFile, remote_size
from gpuenv.net.transport import Transport
from gpuenv.settings.model import IndexSettings, PackageIndex

T = TypeVar("T")
METADATA, HASHES, SIZES = "metadata", "hashes", "sizes"
UNCHECKED_METADATA = "unchecked-metadata"
"""The cache of metadata files without a listed hash; `cache refresh` clears it."""
_LOCAL_REQUIREMENT = r"(?i)[^@;]*@(?!\s*(?:(?:git\+)?https?|git\+ssh)://)"


class IncompleteListingError(NetworkError):
    """One of the user's indexes could not be read. `files` is what the others have."""

    def __init__(self, cause: NetworkError, files: list[DistFile]) -> None:
        super().__init__(cause.message, details=cause.details, hints=cause.hints)
        self.files = files


class IndexClient:
    def __init__(self, settings: IndexSettings, reporter: Reporter = SILENT, *, fresh: bool = False) -> None:
        """Create a client. With `fresh`, every cached page is revalidated."""
        self.settings = settings
        self.reporter = reporter
        self._transport = Transport(settings, reporter)
        self.traffic = self._transport.traffic
        self.report_degraded = self._transport.report_degraded
        self.degraded_fetches = self._transport.degraded_fetches
        """The faults that were worked around. An answer found despite one must say so, and is not cached."""
        self._fresh = fresh
        self.once = tasks.Once()
        """Memoizes work for the length of a run, across threads."""
        for note in filter(None, (*settings.notes, cache.cache_warning())):
            reporter.warn(note)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run in the background. This never delays the program's exit, and tasks may wait for tasks."""
        return tasks.submit(function, *arguments)

    def let_start(self, pending: Iterable[Future[Any]]) -> None:
        """Wait until the tasks are done or can send requests, since other work would delay their imports."""
        for task in pending:
            wait([task, self._transport.is_ready], return_when=FIRST_COMPLETED)

    def project(self, name: str) -> list[DistFile]:
        """Return a project's files on the user's indexes and find-links, one per name, with yanked ones."""
        name = canonicalize_name(name)
        return list(self.once(("project", name), self._project, name))

    def routed_files(self, route: PackageIndex) -> list[DistFile]:
        """Return a package's files on the index that it is pinned to, or raise if there are none."""
        page = self._page(route.page)
        if page.status == 403:
            raise faults.status_error(page.url, page.status)
        if not (files := page.files(route.name)):
            raise NoSolutionError(
                f"{route.name} is not on the index that the project sends it to",
                details=[f"no files at {redact(page.url)}"],
                hints=["correct the package's source, or the index's URL, in pyproject.toml"],
            )
        return files

    def page(self, url: str, project: str | None = None, *, quick: bool = False) -> list[DistFile] | None:
        """Return the files on a page or in a folder; None if it is missing. `quick` gives up in seconds."""
        page = self._page(url, quick)
        return page.files(project and canonicalize_name(project)) if page.status == 200 else None

    def refresh(self, url: str) -> Page:
        """Revalidate a page now, whatever the age of the cached copy."""
        url = self._address(url)
        if is_local(url):
            return self._page(url)
        return self.once(("refresh", url), lambda: load_page(self._transport, url, refresh=True))

    def has_whole_page(self, url: str) -> bool:
        """Return whether a page exists, and raise if it is truncated."""
        if is_local(url):
            return self._page(url).status == 200
        headers = {"Accept": ACCEPT, "Accept-Encoding": "gzip"}
        with self._transport.request(self._address(url), headers) as response:
            if response.has_known_end or response.status != 200:
                return response.status == 200
        return self.refresh(url).status == 200

    def metadata(self, file: DistFile) -> Metadata:
        """Return a file's metadata. A remote file's requirements on local paths are dropped, for safety."""
        metadata = self.once(("metadata", file.url), self._metadata, file)
        requires = metadata.requires_dist
        local = [line for line in requires if "@" in line and re.match(_LOCAL_REQUIREMENT, line)]
        if not local or is_local(file.url):
            return metadata
        self.reporter.warn(f"{file.filename} requires a file on this machine, which is ignored: {local[0]}")
        ignored = set(local)
        return metadata._replace(requires_dist=tuple(line for line in requires if line not in ignored))

    def open(self, url: str, size: int | None = None) -> RemoteFile:
        """Open a URL as a seekable file. Passing its size can save a request."""
        url = self._address(url)
        return LocalFile(url) if is_local(url) else HttpFile(self._transport, url, size)

    def size_of(self, url: str) -> int | None:
        """Return a file's size: None if it is missing, 0 if the server hides it. Gives up in seconds."""
        url = self._address(url)
        if is_local(url):
            return os.path.getsize(local_path(url)) if os.path.isfile(local_path(url)) else None
        return self.once(("size", url), self._size, url)

    def get(self, url: str, *, limit: int = MAX_PAGE_BYTES) -> bytes:
        """Fetch a small file, bypassing the cache."""
        url = self._address(url)
        if is_local(url):
            with LocalFile(url) as file:
                return file.read()
        reply = self._transport.fetch(url, {"Accept-Encoding": "identity"}, limit=limit)
        if reply.status != 200:
            raise faults.status_error(url, reply.status)
        return reply.body

    def download(
        self,
        url: str,
        destination: Path,
        sha256: str | None = None,
        advance: Callable[[int], None] | None = None,
    ) -> str:
        """Fetch a file unless `destination` has that hash already, and return its sha256."""
        from gpuenv.net.downloads import download

        return download(self._transport, self._address(url), destination, sha256, advance)

    def sha256(self, file: DistFile) -> str:
        """Return a file's listed hash; without one, download the file once and cache its hash."""
        return file.sha256 or self.once(("sha256", file.url), self._sha256, file)

    def _address(self, url: str) -> str:
        return self._transport.credentials.adopt(as_url(url).partition("#")[0])

    def _page(self, url: str, quick: bool = False) -> Page:
        url = self._address(url)
        if is_local(url):
            return self.once(("page", url), read_local_page, url)
        if self._fresh:
            return self.refresh(url)
        return self.once(("page", url, quick), lambda: load_page(self._transport, url, quick=quick))

    def _project(self, name: str) -> list[DistFile]:
        routes = [route for route in self.settings.package_indexes if route.name == name]
        if unconditional := [route for route in routes if not route.marker]:
            return self.routed_files(unconditional[-1])
        # The resolver evaluates the markers.
        routed = [file for route in routes for file in self._index_files(route.page, name)]
        return routed + self.search(name)

    def search(self, name: str) -> list[DistFile]:
        """Return a project's files on the general indexes and find-links, ignoring any index pin."""
        settings = self.settings
        indexes = [*settings.extra_index_urls, settings.index_url] if settings.index_url else []
        pages = list(dict.fromkeys(project_page(index, name) for index in indexes))
        searches: list[tuple[Any, ...]] = [(self._linked_files, url, name) for url in settings.find_links]
        if settings.first_index:
            searches.append((self._first_index_files, pages, name))
        else:
            searches += [(self._index_files, url, name) for url in pages]
        pending = [self.submit(*search) for search in searches]
        files: dict[str, DistFile] = {}
        errors = []
        for future in pending:
            try:
                for file in future.result():
                    first = files.setdefault(file.filename, file)
                    if file.upload_time and not first.upload_time:
                        files[file.filename] = first._replace(upload_time=file.upload_time)
            except NetworkError as error:
                errors.append(error)
        if errors:
            raise IncompleteListingError(errors[0], list(files.values())) from errors[0]
        return list(files.values())

    def _linked_files(self, url: str, name: str) -> list[DistFile]:
        page = self._page(url)
        if page.status != 200:
            self.report_degraded(f"the find-links page {redact(url)} is missing or refused ({page.status})")
        return page.files(name)

    def _index_files(self, url: str, name: str) -> list[DistFile]:
        return self._page(url).files(name)

    def _first_index_files(self, urls: list[str], name: str) -> list[DistFile]:
        """Return the files of the first index with the project, so a private name reaches no later one."""
        for url in urls[:-1]:
            page = self._page(url)
            if page.status == 403:  # a rejected password must not let in a public package of the same name
                raise faults.status_error(url, page.status)
            if page.status == 200:
                return page.files(name)
        return self._index_files(urls[-1], name) if urls else []

    def _metadata(self, file: DistFile) -> Metadata:
        url = self._address(file.url)
        key = f"{url.partition('?')[0] if file.sha256 else url} {file.sha256}"
        kind = UNCHECKED_METADATA if file.has_metadata and not file.metadata_sha256 else METADATA
        if not is_local(url) and (cached := cache.load(METADATA, key) or cache.load(UNCHECKED_METADATA, key)):
            return Metadata(tuple(cached[0]), cached[1])
        from gpuenv.index.metadata import MAX_METADATA_BYTES, parse_metadata, wheel_metadata

        metadata = None
        if file.has_metadata and not is_local(url):
            path, mark, query = url.partition("?")
            reply = self._transport.fetch(f"{path}.metadata{mark}{query}", limit=MAX_METADATA_BYTES)
            is_whole = reply.has_known_end
            if file.metadata_sha256:
                is_whole = hashlib.sha256(reply.body).hexdigest() == file.metadata_sha256
            metadata = parse_metadata(reply.body) if reply.status == 200 and is_whole else None
        if metadata is None:
            if not file.is_wheel:
                raise FetchError(url, "the index has no intact metadata for this source package", hints=[])
            with self.open(url, file.size) as wheel:
                metadata = wheel_metadata(wheel)
        if not is_local(url) and not any(redact(line) != line for line in metadata.requires_dist):
            cache.store(kind, key, metadata)
        return metadata

    def _size(self, url: str) -> int | None:
        offline = self.settings.offline
        cached = cache.load(SIZES, url, None if offline else FRESH_SECONDS)
        if cached is None:
            cached = [remote_size(self._transport, url)]
            if cached[0] is not None or not self._transport.credentials.login(url):
                cache.store(SIZES, url, cached)
        return None if cached[0] is None else int(cached[0])

    def _sha256(self, file: DistFile) -> str:
        from gpuenv.net.downloads import hash_url

        url = self._address(file.url)
        if is_local(url):
            try:
                stat = os.stat(local_path(url))
            except OSError as error:
                raise faults.unreadable_error(url, error) from error
            key = f"{url} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        else:
            key = f"{url} {file.size} {file.upload_time}"
        if cached := cache.load(HASHES, key):
            return str(cached)
        if is_local(url) or self.settings.offline:
            digest = hash_url(self._transport, url)
        else:
            warning = f"the index gives no hash for {file.filename}, so it is downloaded once to get one"
            self.reporter.warn(warning)
            with self.reporter.progress(f"Hashing {file.filename}", file.size) as advance:
                digest = hash_url(self._transport, url, advance)
        cache.store(HASHES, key, digest)
        return digest
