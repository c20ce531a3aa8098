"""The errors of HTTP requests, each with its message and hint."""

from collections.abc import Iterable

from gpuenv.base.errors import NetworkError
from gpuenv.base.text import printable, redact

TRY_AGAIN = "check the network and any proxy (HTTPS_PROXY), then try again"
TRUST_AUTHORITY = "for a private certificate authority, name its PEM file in SSL_CERT_FILE or PIP_CERT"
WITHOUT_TORCH_INDEX = "or name a mirror with `--torch-index`; `--torch-index none` uses PyPI's builds only"
_STATUS_HINTS = {
    401: "give the index's password to `uv auth login` or in ~/.netrc, or put "
    "`USER:PASSWORD@` before the host in its URL",
    403: "check the address, your password for it, and whether a firewall blocks its host",
    404: "check the address; if an index listed it, run `gpuenv cache refresh`",
    407: "the proxy wants a password: put `USER:PASSWORD@` before its host in HTTPS_PROXY",
    429: "the server limits requests; try again later",
}


class FetchError(NetworkError):
    def __init__(
        self, url: str, cause: str, *, hints: Iterable[str] = (TRY_AGAIN,), status: int | None = None
    ) -> None:
        self.cause = printable(redact(cause))
        self.status = status
        # A signed address is secret in more ways than `redact` knows.
        address = printable(redact(url).partition("?")[0])
        super().__init__(f"cannot fetch {address}: {self.cause}", hints=hints)


class InterceptedError(FetchError):
    def __init__(self, url: str, expected: str) -> None:
        super().__init__(
            url,
            f"the server sent a web page instead of {expected}",
            hints=["a proxy or a sign-in page may be in the way: open the address in a browser"],
        )


class TransientError(FetchError):
    """A failure that a retry may get past."""

    retry_after = ""
    """The server's `Retry-After` header."""


class TimedOutError(TransientError):
    """The server was too slow."""


class CutShortError(TransientError):
    def __init__(self, url: str) -> None:
        super().__init__(
            url,
            "the page may be cut short: neither its length nor its text marks its end",
            hints=["try again; if it persists, have the server or the proxy send Content-Length"],
        )


class UnreachableError(TransientError):
    """No connection could be made."""


def status_error(url: str, status: int) -> FetchError:
    from http import HTTPStatus

    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    transient = status in (408, 429) or (status >= 500 and status not in (501, 505))
    hint = _STATUS_HINTS.get(status, "the server has a fault; try again later" if transient else TRY_AGAIN)
    kind = TransientError if transient else FetchError
    return kind(url, f"the server answered {status} {phrase}".rstrip(), hints=[hint], status=status)


def offline_error(url: str) -> FetchError:
    return FetchError(
        url, "it is not in the cache, and gpuenv is offline", hints=["run once without `--offline`"]
    )


def unreadable_error(url: str, error: OSError | ValueError) -> FetchError:
    cause = getattr(error, "strerror", None) or str(error)
    return FetchError(url, cause, hints=["check the path and its permissions"])


def too_large_error(url: str, limit: int) -> FetchError:
    cause = f"it is larger than the limit of {limit / 2**20:.3g} MiB"
    return FetchError(url, cause, hints=["check the address"])


def means_missing(forbidden_body: bytes) -> bool:
    """Return whether a 403 is S3's answer for a missing file, as on PyTorch's index, rather than a block."""
    return b"AccessDenied" in forbidden_body


def looks_like_html(start: bytes) -> bool:
    return start[:512].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")


def size_text(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"
