"""Fixtures for tests that read requirement files and write locks."""

from pathlib import Path

import pytest

from gpuenv.formats.read.inputs import read_inputs
from tests.support.indexes import serve_indexes


@pytest.fixture(scope="session")
def _warm(tmp_path_factory):
    with serve_indexes() as served:
        yield served, tmp_path_factory.mktemp("warm-cache")


@pytest.fixture
def warm_indexes(_warm, monkeypatch):
    """Like `indexes`, but shared, cache included. A test may add only projects of its own."""
    served, cache = _warm
    monkeypatch.setenv("GPUENV_CACHE_DIR", str(cache))
    monkeypatch.setenv("GPUENV_TORCH_INDEX", served.torch_url)
    monkeypatch.setenv("UV_DEFAULT_INDEX", served.pypi_url)
    monkeypatch.setenv("PIP_INDEX_URL", served.pypi_url)
    for name in ("UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    served.requests.clear()
    return served


@pytest.fixture
def write():
    def write(name, content=""):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    """The inputs from one file with this content."""

    def read(content, name="requirements.txt", **options):
        return read_inputs(files=[write(name, content)], **options)

    return read
