"""Answers that arrive in part, or never finish."""

import hashlib
import json

import pytest

from gpuenv.base.errors import NetworkError
from tests.support.servers import JSON_PAGE, status, trickle, without_length
from tests.support.wheels import make_wheel, metadata_text

pytestmark = pytest.mark.usefixtures("no_user_settings")

NAME = "demo-1.0-py3-none-any.whl"
METADATA = metadata_text("demo", "1.0", ["a", "b"]).encode()
CUT = METADATA[: METADATA.index(b"Requires-Dist: b")]
DIGEST = hashlib.sha256(METADATA).hexdigest()
LINKS = "\n".join(f'<a href="demo-{version}.tar.gz">demo</a>' for version in "12")
FILES = [{"url": f"demo-{version}.tar.gz"} for version in "12"]


@pytest.fixture
def demo(server):
    server.publish(*make_wheel("demo", "1.0", requires=["a", "b"]), sidecar=True)
    server.add(f"/files/{NAME}.metadata", METADATA)


def requirements(client):
    return client.metadata(client.project("demo")[0]).requires_dist


@pytest.mark.parametrize(
    "page",
    [
        f'<a href="/files/{NAME}" data-core-metadata="sha256={DIGEST}">',
        f"<a data-dist-info-metadata='sha256={DIGEST.upper()}' href='/files/{NAME}'>",
        json.dumps({"files": [{"url": f"/files/{NAME}", "core-metadata": {"sha256": DIGEST}}]}),
    ],
    ids=["usual", "other", "json"],
)
@pytest.mark.parametrize("body", [METADATA, CUT], ids=["whole", "cut"])
def test_a_metadata_file_counts_only_with_its_hash(server, connect, demo, page, body):
    server.add("/simple/demo/", page)
    server.add(f"/files/{NAME}.metadata", body)
    assert requirements(connect()) == requirements(connect(offline=True)) == ("a", "b")
    assert bool(server.paths("*.whl")) == (body == CUT)


def test_a_metadata_file_with_neither_hash_nor_length_gives_way_to_the_wheel(server, connect, demo):
    server.fail("*.metadata", without_length(until=b"Requires-Dist: b"))
    assert requirements(connect()) == ("a", "b")


def test_refreshing_forgets_metadata_that_could_not_be_checked(server, connect, demo, gpuenv):
    server.fail("*.metadata", status(200, CUT))
    requirements(connect())
    assert gpuenv("cache", "refresh", "--index-url", server.index_url).code == 0
    assert requirements(connect()) == ("a", "b")


@pytest.mark.parametrize(
    ("page", "kind"), [(f"<html>{LINKS}</html>", "text/html"), (json.dumps({"files": FILES}), JSON_PAGE)]
)
def test_a_page_without_a_length_must_show_its_end(server, connect, page, kind):
    server.add("/simple/demo/", page, Content_Type=kind)
    server.fail_always("*", without_length(until=b"demo-2"))
    with pytest.raises(NetworkError, match="cut short"):
        connect().project("demo")
    server.fail("*", without_length(until=b"demo-2"), without_length())
    assert [file.version for file in connect().project("demo")] == ["1", "2"]


@pytest.mark.parametrize(
    "start",
    [
        b"X-Padding: ",
        b"Transfer-Encoding: chunked\r\n\r\n1;",
        b"Content-Encoding: gzip\r\n\r\n\x1f\x8b\x08\x08" + bytes(6),
    ],
    ids=["in a header", "in a chunk's size", "in gzip's header"],
)
def test_an_answer_that_drips_for_ever_times_out(server, connect, monkeypatch, start):
    def drip(handler, answer):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n" + start)
        while not server.stopping.wait(0.02):
            handler.wfile.write(b"x")

    monkeypatch.setenv("UV_HTTP_TIMEOUT", "0.2")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    server.fail_always("*", drip)
    with pytest.raises(NetworkError, match=r"no answer within 0\.2 s"):
        connect().project("demo")


def test_a_page_that_drips_to_uv_times_out_too(gpuenv, server, demo, monkeypatch):
    monkeypatch.setenv("UV_HTTP_TIMEOUT", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    server.fail_always("/simple/a/", trickle(0.1))
    server.add("/simple/a/", LINKS * 4, Content_Type="text/html")
    server.publish(*make_wheel("b", "1.0"))
    result = gpuenv("resolve", "demo", "--gpu", "none", "--index-url", server.index_url)
    assert (result.code, "/simple/a/: no answer within 1 s" in result.err) == (3, True)
