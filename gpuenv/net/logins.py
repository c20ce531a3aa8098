"""Asks uv's credential store and the keyring for the password of a host that has refused a request."""

import base64
import json
import shutil
from dataclasses import replace
from urllib.parse import urlsplit

from gpuenv.base import process
from gpuenv.base.urls import Login, is_local, split_login, with_login
from gpuenv.settings.model import IndexSettings
from gpuenv.settings.tools import run_uv

KEYRING_SECONDS = 120
"""Time enough to unlock it."""


def stored_login(url: str, user: str, settings: IndexSettings) -> Login | None:
    """Return the login for `url` from `uv auth login`, or else from the keyring. `user` may be empty."""
    login = _from_uv(with_login(url, Login(user, "")) if user else url)
    if login is None and user and settings.keyring:
        return _from_keyring(url, user)
    return login


def with_stored_logins(settings: IndexSettings) -> IndexSettings:
    """Return settings whose URLs hold their stored passwords, for pip, which cannot read uv's store."""

    def completed(url: str) -> str:
        bare, given = split_login(url)
        if is_local(url) or "://" not in url or (given and given.password):
            return url
        login = stored_login(bare, given.user if given else "", settings)
        return with_login(bare, login) if login else url

    return replace(
        settings,
        index_url=settings.index_url and completed(settings.index_url),
        extra_index_urls=tuple(map(completed, settings.extra_index_urls)),
        find_links=tuple(map(completed, settings.find_links)),
        torch_index=settings.torch_index and completed(settings.torch_index),
        mirrors={name: completed(url) for name, url in settings.mirrors.items()},
        package_indexes=tuple(r._replace(page=completed(r.page)) for r in settings.package_indexes),
    )


def _from_uv(url: str) -> Login | None:
    # `uv auth token` would need the user's name and the exact address that was stored.
    answer = run_uv(["auth", "helper", "--protocol=bazel", "get"], None, stdin=json.dumps({"uri": url}))
    try:
        header = json.loads(answer.stdout)["headers"]["Authorization"][0]
        pair = base64.b64decode(header.removeprefix("Basic "), validate=True).decode()
    except (ValueError, LookupError):
        return None
    user, _, password = pair.partition(":")
    return Login(user, password)


def _from_keyring(url: str, user: str) -> Login | None:
    """Look under the names that pip and uv use: the index's URL, then its host."""
    if (keyring := shutil.which("keyring")) is None:
        return None
    parts = urlsplit(url)
    for service in (url, url.rstrip("/"), parts.netloc, f"{parts.scheme}://{parts.netloc}"):
        answer = process.run([keyring, "get", service, user], timeout=KEYRING_SECONDS)
        if answer.returncode == 0 and (password := answer.stdout.rstrip("\r\n")):
            return Login(user, password)
    return None
