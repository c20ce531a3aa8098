"""gpuenv's `requests.Session`. It is slow to import, so that waits for the first request."""

import ssl
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from http.cookiejar import DefaultCookiePolicy
from typing import Any, NamedTuple
from urllib.parse import urljoin

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import should_bypass_proxies

from gpuenv._version import __version__
from gpuenv.base.errors import InputError
from gpuenv.base.tasks import submit
from gpuenv.base.urls import origin
from gpuenv.net.faults import TRUST_AUTHORITY, FetchError, TimedOutError, TransientError, UnreachableError
from gpuenv.net.tls import TlsContexts, is_trusted
from gpuenv.settings.credentials import Credentials
from gpuenv.settings.model import IndexSettings

POOL_SIZE = 32
MAX_REDIRECTS = 10
FAULTS = (OSError, ValueError, urllib3.exceptions.HTTPError)


class Deadline(NamedTuple):
    """The seconds that each request of a chain of redirects may take."""

    connection: float | None
    answer: float


class Session(requests.Session):
    def __init__(self, settings: IndexSettings, credentials: Credentials, contexts: TlsContexts) -> None:
        super().__init__()
        self._settings, self._credentials = settings, credentials
        self.max_redirects = MAX_REDIRECTS
        self.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # threads cannot share a jar
        self.adapters = dict.fromkeys(("https://", "http://"), _Adapter(contexts))

    def open(
        self, url: str, headers: Mapping[str, str], deadline: Deadline, on_response: Callable[..., None]
    ) -> requests.Response:
        """Send a GET and follow its redirects. `on_response` sees each response before its body is read."""
        sent = {"User-Agent": f"gpuenv/{__version__}", "Accept": "*/*", "Accept-Encoding": "identity"}
        try:
            request = requests.Request(
                "GET", url, sent | dict(headers), hooks={"response": on_response}
            ).prepare()
            self.rebuild_auth(request, None)
            options: dict[str, Any] = {"timeout": deadline, "proxies": self.rebuild_proxies(request, None)}
            return self.send(request, stream=True, **options)
        except requests.TooManyRedirects as error:
            cause = f"it redirects more than {MAX_REDIRECTS} times"
            raise FetchError(url, cause, hints=["check the address"]) from error
        except InputError:
            raise
        except FAULTS as error:
            raise translate(url, error, deadline.answer) from error

    def get_redirect_target(self, resp: requests.Response) -> str | None:
        """Return where a redirect leads, which must be HTTPS if it came over HTTPS."""
        if not resp.is_redirect:
            return None
        try:
            target = urljoin(resp.url, super().get_redirect_target(resp))
            scheme = origin(target)[0]
        except ValueError:
            target, scheme = "an invalid address", ""
        plain_allowed = resp.url.startswith("http:") or (scheme and is_trusted(target, self._settings))
        if scheme == "https" or (scheme == "http" and plain_allowed):
            return target
        hints = ["to allow plain HTTP, name that host in `trusted-host`"] if scheme == "http" else []
        raise FetchError(resp.url, f"it redirects to {target}, which is not safe to follow", hints=hints)

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """Give a request its own host's login. requests would send netrc's default entry to any host."""
        prepared_request.url = self._credentials.adopt(prepared_request.url)
        prepared_request.headers.pop("Authorization", None)
        if login := self._credentials.to_send(prepared_request.url):
            prepared_request.prepare_auth((login.user.encode(), login.password.encode()))

    def rebuild_proxies(self, prepared_request: Any, proxies: Any) -> Any:
        """Choose the proxy anew for each host. NO_PROXY also applies to a proxy from the settings."""
        configured = {}
        if (proxy := self._settings.proxy) and not should_bypass_proxies(prepared_request.url, None):
            configured = {"http": proxy, "https": proxy}
        return super().rebuild_proxies(prepared_request, configured)  # type: ignore[no-untyped-call]


def next_retry(
    retry: urllib3.Retry | None, error: TransientError, retries: int, *, quick: bool
) -> tuple[urllib3.Retry, float] | None:
    """Count a failure, and return the tries left and the seconds to wait; None if no try is left.

    The `Retry` is not mounted on the adapter, where it would miss a body that breaks off or arrives damaged.
    """
    if retry is None:
        retry = urllib3.Retry(retries, read=1, backoff_factor=0.25, backoff_max=10)
        if quick:
            retry = retry.new(total=min(retries, 2), connect=1, read=0)
    kinds = {
        UnreachableError: urllib3.exceptions.ConnectTimeoutError,
        TimedOutError: urllib3.exceptions.ProtocolError,
    }
    try:
        retry = retry.increment("GET", error=kinds.get(type(error), OSError)())
    except urllib3.exceptions.MaxRetryError:
        return None
    with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return retry, max(retry.parse_retry_after(error.retry_after), retry.get_backoff_time())
    return retry, retry.get_backoff_time()


class _WatchedTimeout(urllib3.Timeout):
    """A timeout that sets an event once the request is sent.

    urllib3 has no hook between sending and waiting, but that is when it reads `read_timeout`.
    """

    def __init__(self, seconds: float, request_sent: threading.Event) -> None:
        super().__init__(connect=seconds, read=seconds)
        self._seconds, self._request_sent = seconds, request_sent

    def clone(self) -> urllib3.Timeout:
        return _WatchedTimeout(self._seconds, self._request_sent)

    @property
    def read_timeout(self) -> float:
        self._request_sent.set()
        return self._seconds


class _Adapter(HTTPAdapter):
    """Shares one TLS context among all connections, and holds each request to its `Deadline`."""

    def __init__(self, contexts: TlsContexts) -> None:
        super().__init__(pool_connections=POOL_SIZE, pool_maxsize=POOL_SIZE)
        self._contexts = contexts

    def send(self, request: Any, *_: Any, timeout: Any = None, **options: Any) -> requests.Response:
        url, (connection, answer) = request.url, timeout
        # The context is made here: inside `send`, a bad certificate file would pass for a bad URL.
        if url.startswith("https:") and not self._contexts.for_url(url).check_hostname:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        # A name lookup, a host with many addresses or dripping headers can outlast any socket's time-out.
        request_sent = threading.Event()
        options["timeout"] = _WatchedTimeout(answer, request_sent)
        pending = submit(partial(super().send, request, **options))
        pending.add_done_callback(lambda _: request_sent.set())
        if not request_sent.wait(connection):
            raise TimedOutError(url, f"no connection within {connection:g} s")
        if not wait([pending], answer + 1).done:
            raise TimedOutError(url, f"no answer within {answer:g} s")
        try:
            return pending.result()
        except FAULTS as error:
            raise translate(url, error, answer) from error

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        scheme, host, port = origin(request.url)
        address = {"scheme": scheme, "host": host, "port": port}
        if scheme != "https":
            return address, {}
        context = self._contexts.for_url(request.url)
        return address, {"ssl_context": context, "cert_reqs": context.verify_mode}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """Do nothing: the shared context has the certificates, which requests would parse per connection."""


def _causes(error: BaseException) -> list[BaseException]:
    """Return `error` and every exception wrapped in it, the innermost last."""
    found = [error]
    for outer in found:
        inner = (*outer.args, getattr(outer, "reason", None), outer.__cause__)
        found += [cause for cause in inner if isinstance(cause, BaseException) and cause not in found]
    return found


def translate(url: str, error: BaseException, timeout: float) -> FetchError:
    """Convert an exception from requests, urllib3 or ssl into a `FetchError`."""
    causes = _causes(error)

    def has(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    innermost = causes[-1]
    detail = getattr(innermost, "strerror", None) or str(innermost)
    if has(ssl.SSLCertVerificationError):
        return FetchError(
            url,
            f"its certificate is not trusted ({getattr(innermost, 'verify_message', detail)})",
            hints=[TRUST_AUTHORITY],
        )
    if has(urllib3.exceptions.ProxyError):
        return UnreachableError(url, f"the proxy failed ({detail})")
    if has(urllib3.exceptions.NewConnectionError):
        return UnreachableError(url, f"no connection to {origin(url)[1]} ({detail})")
    if has(TimeoutError, urllib3.exceptions.TimeoutError):
        return TimedOutError(url, f"no answer within {timeout:g} s")
    if has(ssl.SSLError):
        return TransientError(url, f"the secure connection failed ({detail})")
    if isinstance(error, ValueError):
        return FetchError(url, f"the address, or the proxy's, is not usable ({detail})")
    if has(urllib3.exceptions.DecodeError):
        return TransientError(url, "the answer arrived damaged")
    return TransientError(url, "the connection broke off")
