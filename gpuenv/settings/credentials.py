"""Keeps passwords apart from URLs and sends each only to its own host; lists the CA bundles."""

import os
from functools import cached_property
from itertools import takewhile

from gpuenv.base.files import home
from gpuenv.base.urls import Login, is_local, origin, split_login
from gpuenv.settings.model import IndexSettings

_WHOLE_BUNDLE_BYTES = 2**16


def authority_files(cert: str) -> list[str]:
    """Return the CA files to trust. As in pip, a private CA adds to certifi's; a full bundle does not."""
    if not os.path.isfile(cert) or os.path.getsize(cert) >= _WHOLE_BUNDLE_BYTES:
        return [cert]
    import certifi

    return [cert, certifi.where()]


def _shared_folders(first: str, second: str) -> int:
    pairs = zip(first.split("/")[1:], second.split("/")[1:], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Credentials:
    def __init__(self, settings: IndexSettings) -> None:
        self._logins: dict[tuple[str, str, int], dict[str, Login]] = {}
        self._stored: dict[tuple[str, str, int], dict[str, Login]] = {}
        named = (
            settings.index_url,
            *settings.extra_index_urls,
            *settings.find_links,
            *settings.mirrors.values(),
        )
        named += tuple(route.page for route in settings.package_indexes)
        self._index_hosts = {origin(self.adopt(url))[1] for url in named if url and not is_local(url)}
        if settings.torch_index:
            self.adopt(settings.torch_index)

    def adopt(self, url: str) -> str:
        """Return `url` without its credentials, and remember them for its host."""
        bare, login = split_login(url)
        if login:
            key = origin(bare)
            self._logins[key] = self._logins.get(key, {}) | {bare: login}
        return bare

    def add_stored(self, url: str, login: Login) -> None:
        """Remember a login from uv's store or the keyring, for the host of `url`."""
        self._stored[origin(url)] = self._stored.get(origin(url), {}) | {url: login}

    def to_send(self, url: str) -> Login | None:
        """Return the login that a request carries: one given with its password, else a stored one."""
        given, stored = self.login(url), self._stored.get(origin(url))
        if stored and not (given and given.password):
            return stored[max(stored, key=lambda address: _shared_folders(address, url))]
        return given

    def login(self, url: str) -> Login | None:
        """Return the login of the most similar URL with the same origin, else the netrc file's."""
        scheme, host, port = origin(url)
        known = self._logins.get((scheme, host, port))
        if not known and (scheme, port) == ("https", 443):
            known = self._logins.get(("http", host, 80))
        if known:
            login = known[max(known, key=lambda address: _shared_folders(address, url))]
            stored = None if login.password else self._netrc.get(host)
            return stored if stored and stored.user == login.user else login
        # netrc's catch-all entry must not follow a link or a redirect to just any host.
        return self._netrc.get(host) or (self._netrc.get("default") if host in self._index_hosts else None)

    @cached_property
    def _netrc(self) -> dict[str, Login]:
        named = os.environ.get("NETRC")
        for path in [os.path.expanduser(named)] if named else [home() / ".netrc", home() / "_netrc"]:
            if os.path.isfile(path):
                import netrc

                try:
                    hosts = netrc.netrc(os.fspath(path)).hosts
                except (netrc.NetrcParseError, OSError, UnicodeError):
                    return {}
                return {
                    host.lower(): Login(user or account or "", password or "")
                    for host, (user, account, password) in hosts.items()
                }
        return {}
