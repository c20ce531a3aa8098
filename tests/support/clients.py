"""Fixtures for tests that talk to a loopback server."""

import os
import shutil

import pytest

from gpuenv.base.reporting import Reporter
from gpuenv.index.client import IndexClient
from gpuenv.settings.indexes import load_index_settings
from gpuenv.settings.model import IndexSettings
from tests.support.servers import make_certificates, serve


@pytest.fixture
def no_user_settings(isolated, monkeypatch, tmp_path_factory):
    """These tests talk to loopback only, so the machine's proxies, certificates and indexes are set aside."""
    for name in list(os.environ):
        kept = name in ("PIP_CONFIG_FILE", "UV_CACHE_DIR", "UV_PYTHON_DOWNLOADS")
        ours = name.startswith(("PIP_", "UV_", "SSL_", "NETRC")) or name.upper().endswith(
            ("_PROXY", "_CA_BUNDLE")
        )
        if ours and not kept:
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("UV_NO_SYSTEM_CONFIG", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "2")


class Recorder(Reporter):
    def __init__(self):
        self.warnings, self.details = [], []

    def warn(self, message):
        self.warnings.append(message)

    def detail(self, message):
        self.details.append(message)


@pytest.fixture
def connect(server):
    """Makes a client, as a new run of gpuenv would, with `server` as its index unless told otherwise."""

    def new_client(**options):
        return IndexClient(load_index_settings(**{"index_url": server.index_url, **options}), Recorder())

    return new_client


@pytest.fixture
def other():
    with serve() as running:
        yield running


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    return make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def client():
    """A client without any index."""
    return IndexClient(IndexSettings(index_url=None, torch_index=None, companion_indexes=False), Recorder())
