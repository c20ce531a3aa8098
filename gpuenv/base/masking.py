"""Keeps the secrets in URLs out of everything that is shown or stored.

`text.redact` knows a password by its place in a URL. A token in a path has no such place, so this module
remembers which parts of URLs came from a variable or a setting, and writes them as `${VARIABLE}`.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from gpuenv.base.errors import InputError
from gpuenv.base.text import redact
from gpuenv.base.urls import escaped, split_login

VARIABLE = re.compile(r"\$\{([A-Za-z0-9_]+)\}")

_URL = re.compile(r"(?:https?|ssh)://[^\s'\"`<>]+")
_WRITTEN_URL = re.compile(r"(?:(?:https?|ssh)://|\$\{)[^\s'\"`<>]{0,4096}")
_HOST = re.compile(r"\w+://(?:[^/]*@)?([^/:?#]*)")
_PART = re.compile(r"(?<=[/=])(?<!://)[^/?&#=,;()]+(?<![.:])")
_PLAIN_WORD = re.compile(
    r"[a-z]{0,12}|([A-Z][a-z]{1,11}){1,2}|PyPI|\d{1,8}|x86|(aarch|amd|arm)64"
    r"|(v|cu|cuda|rocm|gfx|cp|py|pip|python|torch|el|rhel|ubuntu)\d{1,4}"
)
_SECRET_NAME = re.compile(r"(?i)token|secret|passw|credential|(^|[_-])(key|tok|pat)($|[_-])")
_SEAL = re.compile(rb"<secret [0-9a-f]{16}>")
_ANY_HOST_LENGTH = 12  # a shorter token may be an ordinary name on another host


class _Token(NamedTuple):
    variable: str
    host: str | None
    """None for any."""


_starts: dict[str, str] = {}
"""The start of each URL that held a variable, and how it was written."""
_tokens: dict[str, _Token] = {}


def forget() -> None:
    """Forget every secret, for the next command in this process."""
    _starts.clear()
    _tokens.clear()


def _may_be_token(part: str) -> bool:
    """Return whether a part of a path or query is anything but ordinary words and versions."""
    words = re.split(r"[-_.+~ ]", unquote(part))
    return bool(_SECRET_NAME.search(part)) or not all(map(_PLAIN_WORD.fullmatch, words))


def _host(url: str) -> str:
    match = _HOST.match(url)
    return match[1].lower() if match else ""


def hide_environment() -> None:
    """Remember variables such as API_TOKEN, which a shell may have put into a URL."""
    for name in sorted(filter(_SECRET_NAME.search, os.environ)):
        value = os.environ[name]
        if len(value) >= 8 and _PART.fullmatch(f"/{value}", 1) and _may_be_token(value):
            _tokens.setdefault(escaped(value), _Token(name, None))


def hide_setting(url: str) -> None:
    """Remember each possible token in a URL from the environment or a configuration file."""
    if not _URL.match(url):
        return
    host, url = _host(url), escaped(split_login(url)[0])
    for part in _PART.finditer(url):
        announced = url.endswith(("/t/", "/auth/", "/token/"), 0, part.start())
        if part[0] not in _tokens and part[0] != "token" and (announced or _may_be_token(part[0])):
            count = sum(token.host == host for token in _tokens.values())
            name = re.sub(r"[^A-Z0-9]", "_", f"TOKEN_{host.upper()}") + (f"_{count + 1}" if count else "")
            _tokens[part[0]] = _Token(name, host)


def expand(text: str, is_fixed: Callable[[str], bool] = lambda url: False) -> str:
    """Return `text` with each `${VARIABLE}` filled in, and remember how its URLs were written.

    A URL that `is_fixed` gets back only the variables that may be secret.
    """
    if "${" not in text:
        return text
    text = _URL.sub(_with_tokens_of_settings, text)
    for written in _WRITTEN_URL.findall(text):
        for variable in VARIABLE.finditer(written):
            _remember(written, variable, is_fixed)
    return VARIABLE.sub(_value, text)


@contextmanager
def quoted_as_written(line: str) -> Iterator[None]:
    """Put the secret variables of `line` back into an error about it, which may quote what is no URL."""
    try:
        yield
    except InputError as error:
        for variable in VARIABLE.finditer(line):
            value = os.environ.get(variable[1])
            if value and _is_secret(variable[1], value):
                error.message = error.message.replace(value, variable[0])
        raise


def _is_secret(name: str, value: str) -> bool:
    return "/" not in value and bool(_SECRET_NAME.search(name) or _may_be_token(value))


def _with_tokens_of_settings(match: re.Match[str]) -> str:
    url = match[0]
    for value, token in _tokens.items():
        if token.host == _host(url) and not os.environ.get(token.variable):
            url = url.replace(f"${{{token.variable}}}", value)
    return url


def _value(variable: re.Match[str]) -> str:
    if not os.environ.get(variable[1]):
        raise InputError(f"the environment variable {variable[1]} is not set", hints=["set it and run again"])
    return os.environ[variable[1]]


def _remember(written: str, variable: re.Match[str], is_fixed: Callable[[str], bool]) -> None:
    if re.search(r"://[^/]*/.*@$", written[: variable.start()]):  # a git branch, which is locked as a commit
        return
    rest, slash, _ = written[variable.end() :].partition("/")
    written = written[: variable.end()] + rest + slash
    start, value = VARIABLE.sub(_value, written), _value(variable)
    if not _URL.match(start):
        return
    hide_setting(value)
    is_secret = _is_secret(variable[1], value)
    if is_secret and len(value) >= _ANY_HOST_LENGTH:
        _tokens[escaped(value)] = _Token(variable[1], None)
    if is_secret or redact(start) != start or not is_fixed(start):
        forms = {start: written}
        if "://" in written:  # the links of an index page come without the login
            forms.setdefault(split_login(start)[0], split_login(written)[0])
        for url, form in forms.items():
            if url != form:
                _starts.setdefault(url, form)
                _starts.setdefault(escaped(url), form)


def _as_written(match: re.Match[str]) -> str:
    url, host = match[0], _host(match[0])
    if start := max(filter(url.startswith, list(_starts)), key=len, default=None):
        url = _starts[start] + url[len(start) :]

    def hidden(part: re.Match[str]) -> str:
        token = _tokens.get(part[0])
        if token and (token.host in (None, host) or len(part[0]) >= _ANY_HOST_LENGTH):
            return f"${{{token.variable}}}"
        return part[0]

    return _PART.sub(hidden, url)


def mask(text: str) -> str:
    """Return `text` as it may be shown or written: with variables in place of secrets, or without them."""
    return redact(_URL.sub(_as_written, text) if _starts or _tokens else text)


def mask_json(value: Any) -> Any:
    """Return a JSON value with each of its strings masked."""
    if isinstance(value, dict):
        return {key: mask_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_json(item) for item in value]
    return mask(value) if isinstance(value, str) else value


def _seals() -> dict[bytes, bytes]:
    """Return each secret by its stand-in, the longest first."""
    from hashlib import sha256

    secrets = (text.encode(errors="replace") for text in sorted([*_starts, *_tokens], key=len, reverse=True))
    return {b"<secret %s>" % sha256(text).hexdigest()[:16].encode(): text for text in secrets}


def seal(data: bytes) -> bytes:
    """Return `data` for the cache, where only a process that knows the same secrets can put them back."""
    if seals := {secret: stand_in for stand_in, secret in _seals().items() if secret in data}:
        return re.sub(b"|".join(map(re.escape, seals)), lambda match: seals[match[0]], data)
    return data


def unseal(data: bytes) -> bytes:
    """Undo `seal`. Raises KeyError for a secret that this process was not given."""
    if b"<secret " not in data:
        return data
    secrets = _seals()
    return _SEAL.sub(lambda match: secrets[match[0]], data)
