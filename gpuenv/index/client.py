"""The one way in to indexes and the files on them. Any number of threads may share a client."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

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

if TYPE_CHECKING:
    from gpuenv.net.downloads import Advance

__all__ = ["IncompleteListingError", "IndexClient", "RemoteFile"]

T = TypeVar("T")
METADATA, HASHES, SIZES = "metadata", "hashes", "sizes"
UNCHECKED_METADATA = "unchecked-metadata"
"""From metadata files without a listed hash; `cache refresh` forgets it."""
_LOCAL_REQUIREMENT = r"(?i)[^@;]*@(?!\s*(?:(?:git\+)?https?|git\+ssh)://)"


class IncompleteListingError(NetworkError):
    """One of the user's indexes could not be read. `files` is what the others have."""

    def __init__(self, cause: NetworkError, files: list[DistFile]) -> None:
        super().__init__(cause.message, details=cause.details, hints=cause.hints)
        self.files = files


class IndexClient:
    def __init__(self, settings: IndexSettings, reporter: Reporter = SILENT, *, fresh: bool = False) -> None:
        """With `fresh`, no page is taken from the cache without asking its server."""
        self.settings = settings
        self.reporter = reporter
        self._transport = Transport(settings, reporter)
        self.traffic = self._transport.traffic
        self.report_degraded = self._transport.report_degraded
        self.degraded_fetches = self._transport.degraded_fetches
        """The faults that were worked around. An answer found despite one must say so, and is not kept."""
        self._fresh = fresh
        self.once = tasks.Once()
        """For all that is worked out once in a run."""
        for note in filter(None, (*settings.notes, cache.cache_warning())):
            reporter.warn(note)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run in the background. This never delays the program's exit, and tasks may wait for tasks."""
        return tasks.submit(function, *arguments)

    def let_start(self, pending: Iterable[Future[Any]]) -> None:
        """Wait until tasks are done or can send requests; work beside them would only delay that."""
        for task in pending:
            wait([task, self._transport.is_ready], return_when=FIRST_COMPLETED)

    def project(self, name: str) -> list[DistFile]:
        """A project's files on the user's find-links and indexes, yanked ones too, each file name once."""
        name = canonicalize_name(name)
        return list(self.once(("project", name), self._project, name))

    def routed_files(self, route: PackageIndex) -> list[DistFile]:
        """A package's files on the index that it is sent to. Without any, no other index may step in."""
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
        """The files on a page or in a folder; None if there is no such page. `quick` gives up in seconds."""
        page = self._page(url, quick)
        return page.files(project and canonicalize_name(project)) if page.status == 200 else None

    def refresh(self, url: str) -> Page:
        """Ask the server about a page now, whatever the age of the cached copy."""
        url = self._address(url)
        if is_local(url):
            return self._page(url)
        return self.once(("refresh", url), lambda: load_page(self._transport, url, refresh=True))

    def has_whole_page(self, url: str) -> bool:
        """Whether a page exists; a cut one is an error. Only one without a marked end is read."""
        if is_local(url):
            return self._page(url).status == 200
        with self._transport.request(
            self._address(url), {"Accept": ACCEPT, "Accept-Encoding": "gzip"}
        ) as response:
            if response.has_known_end or response.status != 200:
                return response.status == 200
        return self.refresh(url).status == 200

    def metadata(self, file: DistFile) -> Metadata:
        """Without the requirements by which a remote file would have a local one read, or built."""
        metadata = self.once(("metadata", file.url), self._metadata, file)
        local = [
            line for line in metadata.requires_dist if "@" in line and re.match(_LOCAL_REQUIREMENT, line)
        ]
        if not local or is_local(file.url):
            return metadata
        self.reporter.warn(f"{file.filename} requires a file on this machine, which is ignored: {local[0]}")
        ignored = set(local)
        return metadata._replace(
            requires_dist=tuple(line for line in metadata.requires_dist if line not in ignored)
        )

    def open(self, url: str, size: int | None = None) -> RemoteFile:
        """A seekable file. Knowing its size can save a request."""
        url = self._address(url)
        return LocalFile(url) if is_local(url) else HttpFile(self._transport, url, size)

    def size_of(self, url: str) -> int | None:
        """None if there is no such file, and 0 if the server hides its size. Gives up in seconds."""
        url = self._address(url)
        if is_local(url):
            return os.path.getsize(local_path(url)) if os.path.isfile(local_path(url)) else None
        return self.once(("size", url), self._size, url)

    def get(self, url: str, *, limit: int = MAX_PAGE_BYTES) -> bytes:
        """A small file, not cached."""
        url = self._address(url)
        if is_local(url):
            with LocalFile(url) as file:
                return file.read()
        reply = self._transport.fetch(url, {"Accept-Encoding": "identity"}, limit=limit)
        if reply.status != 200:
            raise faults.status_error(url, reply.status)
        return reply.body

    def download(
        self, url: str, destination: Path, sha256: str | None = None, advance: Advance | None = None
    ) -> str:
        """Fetch a file unless `destination` has that hash already, and return its sha256."""
        from gpuenv.net.downloads import download

        return download(self._transport, self._address(url), destination, sha256, advance)

    def sha256(self, file: DistFile) -> str:
        """The listed hash; without one, the file is read once and its hash remembered."""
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
        if everywhere := [route for route in routes if not route.marker]:
            return self.routed_files(everywhere[-1])
        # Which marker holds is for the resolver to say.
        return [
            *(file for route in routes for file in self._index_files(route.page, name)),
            *self.search(name),
        ]

    def search(self, name: str) -> list[DistFile]:
        """A project's files on the general indexes and find-links, wherever the project itself is sent."""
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
        """One index after the other, so that a private project's name is never sent to a public index."""
        for url in urls[:-1]:
            page = self._page(url)
            if page.status == 403:  # a rejected password must not let a public namesake in
                raise faults.status_error(url, page.status)
            if page.status == 200:
                return page.files(name)
        return self._index_files(urls[-1], name) if urls else []

    def _metadata(self, file: DistFile) -> Metadata:
        url = self._address(file.url)
        key = f"{url.partition('?')[0] if file.sha256 else url} {file.sha256}"
        kind = UNCHECKED_METADATA if file.has_metadata and not file.metadata_sha256 else METADATA
        if not is_local(url) and (kept := cache.load(METADATA, key) or cache.load(UNCHECKED_METADATA, key)):
            return Metadata(tuple(kept[0]), kept[1])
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
        kept = cache.load(SIZES, url, None if offline else FRESH_SECONDS)
        if kept is None:
            kept = [remote_size(self._transport, url)]
            if kept[0] is not None or not self._transport.credentials.login(url):
                cache.store(SIZES, url, kept)
        return None if kept[0] is None else int(kept[0])

    def _sha256(self, file: DistFile) -> str:
        from gpuenv.net.downloads import hash_url

        url = self._address(file.url)
        if is_local(url):
            try:
                found = os.stat(local_path(url))
            except OSError as error:
                raise faults.unreadable_error(url, error) from error
            key = f"{url} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
        else:
            key = f"{url} {file.size} {file.upload_time}"
        if kept := cache.load(HASHES, key):
            return str(kept)
        if is_local(url) or self.settings.offline:
            digest = hash_url(self._transport, url)
        else:
            self.reporter.warn(
                f"the index gives no hash for {file.filename}, so it is downloaded once to get one"
            )
            with self.reporter.progress(f"Hashing {file.filename}", file.size) as advance:
                digest = hash_url(self._transport, url, advance)
        cache.store(HASHES, key, digest)
        return digest
