"""One request over a pooled connection. Importing this is slow, so it waits for the first real request."""

import base64
import ssl
import threading
from collections.abc import Mapping
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, should_bypass_proxies

from gpuenv._version import __version__
from gpuenv.base.urls import Login, origin
from gpuenv.net.faults import TRUST_AUTHORITY, FetchError, TimedOutError, TransientError, UnreachableError
from gpuenv.net.tls import TlsContexts
from gpuenv.settings.model import IndexSettings

POOL_SIZE = 32
FAULTS = (OSError, ValueError, urllib3.exceptions.HTTPError)


class _WatchedTimeout(urllib3.Timeout):
    """urllib3 has no hook between sending and waiting, but that is when it asks for the read time-out."""

    def __init__(self, seconds: float, asked: threading.Event) -> None:
        super().__init__(connect=seconds, read=seconds)
        self._seconds, self._asked = seconds, asked

    def clone(self) -> urllib3.Timeout:
        return _WatchedTimeout(self._seconds, self._asked)

    @property
    def read_timeout(self) -> float:
        self._asked.set()
        return self._seconds


class Connections(HTTPAdapter):
    """A bare adapter, not a session: it is thread-safe, and follows no redirect behind our back."""

    def __init__(self, settings: IndexSettings, contexts: TlsContexts) -> None:
        super().__init__(pool_connections=POOL_SIZE, pool_maxsize=POOL_SIZE)
        self._settings = settings
        self._contexts = contexts
        self._proxies: dict[tuple[str, str, int], dict[str, str]] = {}

    def get(
        self,
        url: str,
        headers: Mapping[str, str],
        login: Login | None,
        timeout: float,
        asked: threading.Event | None = None,
    ) -> urllib3.BaseHTTPResponse:
        """`asked` is set once there is a connection and the request has gone out."""
        sent = {
            "User-Agent": f"gpuenv/{__version__}",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
            **headers,
        }
        if login:
            sent["Authorization"] = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
        # The context is made here: inside `send`, a bad certificate file would pass for a bad URL.
        if url.startswith("https:") and not self._contexts.for_url(url).check_hostname:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        try:
            request = requests.PreparedRequest()
            request.prepare(method="GET", url=url, headers=sent)
            limits: Any = _WatchedTimeout(timeout, asked) if asked else timeout
            answer = self.send(request, stream=True, timeout=limits, proxies=self._proxies_for(url))
        except FAULTS as error:
            raise translate(url, error, timeout) from error
        raw: urllib3.BaseHTTPResponse = answer.raw
        return raw

    def _proxies_for(self, url: str) -> dict[str, str]:
        if (key := origin(url)) not in self._proxies:
            if proxy := self._settings.proxy:
                self._proxies[key] = {} if should_bypass_proxies(url, None) else {"all": proxy}
            else:
                self._proxies[key] = get_environ_proxies(url)
        return self._proxies[key]

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        scheme, host, port = origin(request.url)
        address = {"scheme": scheme, "host": host, "port": port}
        if scheme != "https":
            return address, {}
        context = self._contexts.for_url(request.url)
        return address, {"ssl_context": context, "cert_reqs": context.verify_mode}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The shared context has the certificates; requests would parse them again for each connection."""


def _causes(error: BaseException) -> list[BaseException]:
    """`error` and everything wrapped in it, the innermost last."""
    found = [error]
    for outer in found:
        inner = (*outer.args, getattr(outer, "reason", None), outer.__cause__)
        found += [cause for cause in inner if isinstance(cause, BaseException) and cause not in found]
    return found


def translate(url: str, error: BaseException, timeout: float) -> FetchError:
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
