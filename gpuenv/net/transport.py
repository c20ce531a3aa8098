"""Sends HTTP requests with limits on size and time, retries them, and counts the traffic."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gpuenv.base.errors import InputError
from gpuenv.base.reporting import Reporter
from gpuenv.base.tasks import Once, submit
from gpuenv.base.text import redact
from gpuenv.base.urls import origin, split_login
from gpuenv.net import faults
from gpuenv.net.faults import FetchError, TimedOutError, TransientError, UnreachableError, size_text
from gpuenv.settings.credentials import Credentials
from gpuenv.settings.model import IndexSettings

if TYPE_CHECKING:
    import requests
    from urllib3 import BaseHTTPResponse, Retry

    from gpuenv.net.session import Session

T = TypeVar("T")

MAX_PARALLEL_REQUESTS = 24
MAX_RETRY_AFTER = 60
QUICK_SECONDS = 3
QUICK_ANSWER_FACTOR = 3
"""A host that accepts the connection gets longer: a mirror may have to fetch or build the page first."""
SLOWEST_BYTES_PER_SECOND = 2000
_QUICK_VARIABLE = "GPUENV_QUICK_TIMEOUT"
_CHUNK = 2**16
_SKIPPED_BYTES = 4096


class Traffic:
    requests = 0
    bytes = 0


class Reply(NamedTuple):
    """A response with its whole body."""

    url: str
    status: int
    headers: Mapping[str, str]
    body: bytes
    has_known_end: bool


class Response:
    """A response whose body has not been read. `url` is the address after redirects."""

    def __init__(self, url: str, raw: BaseHTTPResponse, timeout: float) -> None:
        self.url = url
        self.status = raw.status
        self.headers: Mapping[str, str] = raw.headers
        length = raw.headers.get("Content-Length", "")
        self.length = int(length) if length.isdecimal() and len(length) < 20 else None
        self.has_known_end = (
            self.length is not None or "chunked" in raw.headers.get("Transfer-Encoding", "").lower()
        )
        """False where the body ends with the connection, so that a cut looks like the end."""
        self.raw = raw
        self._timeout = timeout
        self._reading: Future[bytes] | None = None

    def chunks(self, *, decode: bool = False) -> Iterator[bytes]:
        from gpuenv.net.session import FAULTS, translate

        try:
            while chunk := self.raw.read1(_CHUNK, decode_content=decode):
                yield chunk
        except FAULTS as error:
            raise translate(self.url, error, self._timeout) from error

    def read(self, limit: int) -> bytes:
        """Return the decompressed body, or raise if it exceeds `limit` or arrives too slowly."""
        started = time.monotonic()
        self._reading = pending = submit(self._read, limit)
        # A single read can last for ever, on a server that drips bytes which decode to nothing.
        while not pending.done():
            left = started + self._timeout + self.raw.tell() / SLOWEST_BYTES_PER_SECOND - time.monotonic()
            if left <= 0:
                raise TimedOutError(
                    self.url, f"no answer within {self._timeout:g} s, or it arrives too slowly"
                )
            wait([pending], left)
        return pending.result()

    def _read(self, limit: int) -> bytes:
        too_large = faults.too_large_error(self.url, limit)
        if (self.length or 0) > limit:
            raise too_large
        body = bytearray()
        for chunk in self.chunks(decode=True):
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    def close(self) -> None:
        """Return the connection to the pool, or drop it if its body is long or half-read."""
        if self._reading and not self._reading.done():
            with suppress(OSError, RuntimeError, ValueError):
                self.raw.shutdown()  # closing would wait for the thread that reads
        elif self.raw.tell() == 0 and self.length is not None and self.length <= _SKIPPED_BYTES:
            with suppress(FetchError):
                next(self.chunks(), None)
        self.raw.close()
        self.raw.release_conn()


class Transport:
    def __init__(self, settings: IndexSettings, reporter: Reporter) -> None:
        self.settings = settings
        self.reporter = reporter
        self.credentials = Credentials(settings)
        self.traffic = Traffic()
        self.degraded_fetches: list[str] = []
        self.without_suffix_ranges: set[tuple[str, str, int]] = set()
        self.is_ready: Future[None] = Future()
        """Done once the HTTP library is loaded."""
        self._quick_seconds = _quick_seconds()
        self._once = Once()
        self._traffic_lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_PARALLEL_REQUESTS)
        self._unreachable: dict[tuple[str, str, int], FetchError] = {}
        self._torch_files_fail = False

    def report_degraded(self, message: str) -> None:
        """Warn of a fault that was worked around, and may have changed the answer."""
        if message not in self.degraded_fetches:
            self.degraded_fetches.append(message)
            self.reporter.warn(message)

    def fetch(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        *,
        limit: int,
        quick: bool = False,
        is_whole: Callable[[bytes], bool] | None = None,
    ) -> Reply:
        """Return the whole response, whatever its status, retrying transient failures.

        `is_whole` checks a body whose end the server does not mark.
        """

        def attempt() -> Reply:
            with self.request(url, {"Accept-Encoding": "gzip", **(headers or {})}, quick=quick) as response:
                body = response.read(limit)
            if is_whole and response.status == 200 and not (response.has_known_end or is_whole(body)):
                raise faults.CutShortError(url)
            return Reply(response.url, response.status, response.headers, body, response.has_known_end)

        return self.retrying(url, attempt, quick=quick)

    def retrying(self, url: str, attempt: Callable[[], T], *, quick: bool = False) -> T:
        """Call `attempt` until it succeeds or no try is left.

        A host that a quick request could not reach is not waited for by the next.
        """
        if quick and (earlier := self._unreachable.get(origin(url))):
            raise FetchError(url, earlier.cause, hints=earlier.hints)
        retry = None
        while True:
            try:
                return attempt()
            except TransientError as error:
                retry = self.pause(url, error, retry, quick=quick)

    def pause(self, url: str, error: TransientError, retry: Retry | None, *, quick: bool = False) -> Retry:
        """Wait before the next try and return the tries left, or raise `error`. None starts a new count."""
        from gpuenv.net.session import next_retry

        next_try = next_retry(retry, error, self.settings.retries, quick=quick)
        if next_try is None or next_try[1] > (self._quick_seconds * 2 / 3 if quick else MAX_RETRY_AFTER):
            if quick and isinstance(error, TimedOutError):
                error.hints.append(f"on a slow link, allow more seconds with {_QUICK_VARIABLE}=30")
            if quick and isinstance(error, TimedOutError | UnreachableError):
                self._unreachable[origin(url)] = error
            raise error
        retry, delay = next_try
        report = self.reporter.status if delay > 2 else self.reporter.detail
        report(f"{error.message}; trying again in {delay:.1f} s")
        time.sleep(delay)
        return retry

    @contextmanager
    def request(self, url: str, headers: Mapping[str, str], *, quick: bool = False) -> Iterator[Response]:
        """Make one try, following redirects. Raises TransientError for a status that is worth another."""
        if self.settings.offline:
            raise faults.offline_error(url)
        with ExitStack() as stack:
            yield self._from_either_host(
                url, lambda at: stack.enter_context(self._request(at, headers, quick))
            )

    def _from_either_host(self, url: str, send: Callable[[str], Response]) -> Response:
        """Send a request, to PyTorch's index itself if it is for PyTorch's file host and that fails."""
        second = self.settings.on_torch_index(url)
        if second == url:
            return send(url)
        if not self._torch_files_fail:
            with suppress(FetchError):
                if (response := send(url)).status not in (401, 403):
                    return response
            self._torch_files_fail = True
            self.reporter.detail(f"{origin(url)[1]} fails, so its files are taken from {origin(second)[1]}")
        try:
            if (response := send(second)).status in (401, 403):
                raise faults.status_error(second, response.status)
        except FetchError as error:
            error.details.append(f"{origin(url)[1]}, which the index links to, has failed too")
            error.hints.append(faults.WITHOUT_TORCH_INDEX)
            raise
        return response

    def _find_login(self, url: str, status: int) -> None:
        """Look for a stored password after a refusal. Some indexes hide their projects behind 403 or 404."""
        given, settings = self.credentials.login(url), self.settings
        if given and given.password:
            return
        named = (settings.index_url, *settings.extra_index_urls, *(r.page for r in settings.package_indexes))
        roots = (f"{split_login(index)[0].rstrip('/')}/" for index in named if index)
        service = max(filter(url.startswith, roots), key=len, default=None)
        if service is None and status != 401:
            return
        from gpuenv.net.logins import stored_login

        service = service or f"{url.partition('?')[0].rpartition('/')[0]}/"
        if login := self._once(
            ("login", service), stored_login, service, given.user if given else "", settings
        ):
            self.credentials.add_stored(service, login)

    @contextmanager
    def _request(self, url: str, headers: Mapping[str, str], quick: bool) -> Iterator[Response]:
        session = self._once("session", self._connect, url)
        from gpuenv.net.session import Deadline

        deadline = Deadline(None, self.settings.timeout)
        if quick:
            deadline = Deadline(self._quick_seconds, self._quick_seconds * QUICK_ANSWER_FACTOR)
        started = time.monotonic()

        def finish(response: Response) -> None:
            response.close()
            self._record(response, headers.get("Range"), time.monotonic() - started)

        def skip_redirect_body(answer: requests.Response, **_: object) -> None:
            if answer.is_redirect:  # requests would read it whole, however large
                finish(Response(answer.url, answer.raw, deadline.answer))

        address = self.credentials.adopt(url)

        def send() -> Response:
            with nullcontext() if quick else self._slots:
                answer = session.open(address, headers, deadline, skip_redirect_body)
            return Response(answer.url if answer.history else address, answer.raw, deadline.answer)

        sent = self.credentials.to_send(address)
        response = send()
        if response.status in (401, 403, 404):
            self._find_login(response.url, response.status)
            if self.credentials.to_send(response.url) not in (sent, self.credentials.login(response.url)):
                finish(response)
                response = send()
        try:
            error = faults.status_error(url, response.status) if response.status >= 400 else None
            if isinstance(error, TransientError):
                error.retry_after = response.headers.get("Retry-After", "")
                raise error
            yield response
        finally:
            finish(response)

    def _connect(self, first_url: str) -> Session:
        from gpuenv.net.tls import TlsContexts

        # OpenSSL reads the authorities on another core, in about the time that requests takes to import.
        contexts = TlsContexts(self.settings)
        secure = [url for url in (first_url, self.settings.index_url or "") if url.startswith("https:")]
        loading = [submit(contexts.for_url, url) for url in secure[:1]]
        from gpuenv.net.session import Session

        wait(loading)
        self.is_ready.set_result(None)
        return Session(self.settings, self.credentials, contexts)

    def _record(self, response: Response, span: str | None, seconds: float) -> None:
        address = " ".join(filter(None, (redact(response.url.partition("?")[0]), span)))
        with self._traffic_lock:  # this also keeps the threads' lines apart
            self.traffic.requests += 1
            self.traffic.bytes += response.raw.tell()
            summary = f"{response.status}, {size_text(response.raw.tell())} in {seconds * 1000:.0f} ms"
            total = f"requests so far: {self.traffic.requests}, {size_text(self.traffic.bytes)}"
            self.reporter.detail(f"GET {address}: {summary} ({total})")


def _quick_seconds() -> float:
    text = os.environ.get(_QUICK_VARIABLE, "").strip() or str(QUICK_SECONDS)
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", text) or float(text) == 0:
        raise InputError(f"{_QUICK_VARIABLE} is `{text}`", hints=["give a number of seconds, such as 30"])
    return float(text)
