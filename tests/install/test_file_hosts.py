"""Wheels on hosts that rename them, list no hash, or fail while the index answers."""

from dataclasses import replace

import pytest

from gpuenv.base.errors import NetworkError
from gpuenv.index.client import IndexClient
from gpuenv.install.pip_line import pip_command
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


def test_the_pip_line_knows_the_file_hosts_links(shop, hosts):
    index, _, url = hosts
    plan = shop.plan(Package("torchvision", "0.29.1+cu126", location=Location("wheel", url), in_stack=True))

    line = pip_command(plan, replace(shop.client.settings, index_url=index.index_url))

    assert "torchvision==0.29.1+cu126" in line
    assert f"--extra-index-url {index.url}/whl/cu126" in line


def test_a_renamed_wheel_is_installed_once_and_told_from_its_siblings(shop, server):
    def asset(abi):
        version = f"2.8.3+cu12torch2.8cxx11abi{abi}"
        url = server.add(
            f"/v2.8.3/flash_attn-{version}-py3-none-any.whl", make_wheel("flash-attn", "2.8.3")[1]
        )
        return Package("flash-attn", version, location=Location("wheel", url), in_stack=True)

    assert shop.install(asset("TRUE"))
    assert not shop.install(asset("TRUE"))
    assert shop.install(asset("FALSE"))


@pytest.mark.parametrize(("name", "version"), [("demo", "1.0"), ("torch", "2.9.0+cpu")])
def test_a_wheel_without_a_listed_hash_is_fetched_once(gpuenv, env, indexes, server, name, version):
    url = server.publish(*make_wheel(name, version), sha256=False)
    request = (f"{name} @ {url}", "--gpu", "none")

    result = gpuenv("install", *request, "--python", env.executable, "--no-verify")

    assert versions(env) == {name: version}, result.err
    assert len([seen for seen in server.requests if seen.size and "Range" not in seen.headers]) == 1
    assert "--hash=sha256:" in gpuenv("lock", *request).out
