"""Mirrors of PyTorch's index, in each layout that is met in the wild."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from gpuenv.compat.variants import UNREAD
from gpuenv.index.catalog import Catalog
from gpuenv.index.client import IndexClient
from gpuenv.model.target import Platform
from gpuenv.settings.model import IndexSettings
from tests.support.servers import serve, status

TAG = "cp312-cp312-linux_aarch64"
FILES = {
    "cpu": [f"torch-2.5.1-{TAG}.whl", f"torchvision-0.20.1-{TAG}.whl"],
    "cu124": [f"torch-2.5.1-{TAG}.whl", f"torchvision-0.20.1-{TAG}.whl"],
    "cu140": [f"torch-2.30.0+cu140-{TAG}.whl"],
    "cu124_full": [f"torch-2.5.1+cu124-{TAG}.whl"],
    "cpu-cxx11-abi": [f"torch-2.5.1+cpu.cxx11.abi-{TAG}.whl"],
}
ROOT_FILE = "torch-2.0.1-cp311-cp311-manylinux2014_aarch64.whl"
TORCH = {("2.5.1", "cpu"), ("2.5.1", "cu124"), ("2.30.0+cu140", "cu140")}


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=tmp_path)) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/whl"
        server.shutdown()


def add_link(page, href):
    page.parent.mkdir(parents=True, exist_ok=True)
    with page.open("a") as file:
        file.write(f'<a href="{href}">link</a>\n')


def found(root, name):
    catalog = Catalog(IndexClient(IndexSettings(index_url=None, torch_index=root)), Platform.LINUX_AARCH64)
    builds = catalog.builds(name)
    assert catalog.torch_index_error is None
    assert len(set(builds)) == len(builds)
    return {(build.label, build.variant) for build in builds}


@pytest.mark.parametrize(
    "page",
    [
        "{project}/index.html",
        "{variant}/{project}/index.html",
        "{variant}/simple/{project}/index.html",
        "{variant}/index.html",
        "torch_stable.html",
    ],
)
def test_layouts(mirror, tmp_path, page):
    for variant, names in FILES.items():
        for name in names:
            path = tmp_path / "whl" / page.format(variant=variant, project=name.split("-")[0])
            add_link(path, f"/whl/{variant}/{quote(name)}")
    for torch_page in {page.format(variant=variant, project="torch") for variant in FILES}:
        add_link(tmp_path / "whl" / torch_page, f"/whl/{ROOT_FILE}")
    assert found(mirror, "torch") == TORCH | {("2.0.1", "cpu")}
    assert found(mirror, "torchvision") == {("0.20.1", "cpu"), ("0.20.1", "cu124")}
    assert found(mirror, "torchaudio") == set()


def test_known_variants_are_tried_where_the_root_has_no_listing(mirror, tmp_path):
    add_link(tmp_path / "whl/index.html", "/about")
    add_link(tmp_path / "whl/cu124/index.html", f"torch-2.5.1&#43;cu124-{TAG}.whl")
    assert found(mirror, "torch") == {("2.5.1+cu124", "cu124")}


def test_a_proxy_that_hides_the_folders(mirror, tmp_path):
    for name in (f"torch-2.30.0%2Bcu140-{TAG}.whl", f"torch-2.5.1-{TAG}.whl"):
        add_link(tmp_path / "whl/torch/index.html", f"/packages/0a1b/{name}")
    assert found(mirror, "torch") == {("2.30.0+cu140", "cu140"), ("2.5.1", UNREAD)}


@pytest.mark.parametrize("as_url", [True, False])
def test_a_folder_on_disk(tmp_path, as_url):
    for variant, names in FILES.items():
        (tmp_path / variant).mkdir()
        for name in names:
            (tmp_path / variant / name).touch()
    assert found(tmp_path.as_uri() if as_url else str(tmp_path), "torch") == TORCH


def test_a_root_that_fails_for_now_is_warned_of_and_asked_again():
    with serve() as server:
        server.add("/whl/", '<a href="cu124/"> <a href="cu140/">')
        for variant in ("cu124", "cu140"):
            server.add(f"/whl/{variant}/torch/", f'<a href="../{quote(FILES[variant][0])}">')
        server.fail("/whl/", status(503))
        settings = IndexSettings(index_url=None, torch_index=f"{server.url}/whl", retries=0)
        for variants, doubts in (({"cu124"}, 1), ({"cu124", "cu140"}, 0)):
            client = IndexClient(settings)
            builds = Catalog(client, Platform.LINUX_AARCH64).builds("torch")
            assert ({build.variant for build in builds}, len(client.degraded_fetches)) == (variants, doubts)
