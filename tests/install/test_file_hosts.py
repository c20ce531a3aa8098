"""Wheels on hosts that rename them, list no hash, or fail while the index answers."""

import pytest

from gpuenv.base.errors import NetworkError
from gpuenv.index.client import IndexClient
from gpuenv.model.plan import Package
from gpuenv.model.request import Location
from gpuenv.settings.model import IndexSettings
from tests.support.environments import versions
from tests.support.servers import refusing_url, serve, status
from tests.support.wheels import make_wheel

VISION = make_wheel("torchvision", "0.29.1+cu126")
PATH = f"/whl/cu126/{VISION[0]}"


@pytest.fixture
def hosts(shop, monkeypatch):
    """PyTorch's index and its file host, each with the same wheel."""
    with serve() as index, serve() as files:
        monkeypatch.setattr("gpuenv.settings.model.TORCH_FILES", f"{files.url}/whl")
        index.add(PATH, VISION[1])
        settings = IndexSettings(index_url=None, torch_index=f"{index.url}/whl", retries=0)
        shop.client = IndexClient(settings, shop.reporter)
        yield index, files, files.add(PATH, VISION[1])


@pytest.mark.parametrize("fault", [None, 403, 503])
def test_the_index_serves_what_its_file_host_does_not(shop, env, hosts, fault):
    index, files, url = hosts
    if fault:
        files.fail_always("*", status(fault))

    assert shop.client.get(url) == VISION[1]
    shop.install(Package("torchvision", "0.29.1+cu126", location=Location("wheel", url)))

    assert versions(env) == {"torchvision": "0.29.1+cu126"}
    assert bool(index.requests) == bool(fault)


def test_with_both_hosts_down_the_way_to_pypi_is_named(shop, hosts, monkeypatch):
    hosts[0].fail_always("*", status(503))
    with refusing_url() as down:
        monkeypatch.setattr("gpuenv.settings.model.TORCH_FILES", f"{down}/whl")
        package = Package("torchvision", "0.29.1+cu126", location=Location("wheel", down + PATH))
        for attempt in (lambda: shop.client.get(down + PATH), lambda: shop.install(package)):
            with pytest.raises(NetworkError) as caught:
                attempt()
            assert "--torch-index none" in caught.value.hints[-1]
