import pytest

from gpuenv.index.catalog import Catalog
from gpuenv.index.client import IndexClient
from gpuenv.model.target import Platform
from gpuenv.settings.model import IndexSettings


@pytest.fixture
def catalog(indexes):
    """Makes a catalog of the loopback indexes; keywords change its sources."""

    def make(platform=Platform.LINUX_X86_64, **settings):
        values = {"index_url": indexes.pypi_url, "torch_index": indexes.torch_url} | settings
        return Catalog(IndexClient(IndexSettings(**values)), platform)

    return make
