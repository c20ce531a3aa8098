import gzip
import socket
import time
from email.utils import formatdate

import pytest

from gpuenv.base.errors import InputError, NetworkError
from gpuenv.index import page_cache
from gpuenv.index.pages import MAX_PAGE_BYTES
from tests.support.servers import cut_after, hang, redirect, refusing_url, sign_in_page, status, trickle
from tests.support.wheels import make_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")

FAULTS = {
    "500": (status(500), "500 Internal Server Error"),
    "502": (status(502), "502 Bad Gateway"),
    "429": (status(429), "429 Too Many Requests"),
    "silence": (hang(), "no answer within 0.5 s"),
    "silence in mid-body": (hang(after=10), "no answer within 0.5 s"),
    "trickle": (trickle(0.05), "too slowly|no answer"),
    "close": (cut_after(10), "broke off"),
    "reset": (cut_after(10, reset=True), "broke off"),
    "bad gzip": (status(200, b"not gzip", Content_Encoding="gzip"), "damaged"),
}


@pytest.fixture(autouse=True)
def demo(request, server, monkeypatch, no_user_settings):
    if "silence" in request.node.name or "trickle" in request.node.name:
        monkeypatch.setenv("UV_HTTP_TIMEOUT", "0.5")
    return server.publish(*make_wheel("demo", "1.0"))


@pytest.mark.parametrize("name", FAULTS)
def test_a_passing_fault_is_tried_again(server, connect, name):
    server.fail("*", FAULTS[name][0])
    assert len(connect().project("demo")) == 1
    assert len(server.requests) == 2


@pytest.mark.parametrize("name", FAULTS)
def test_a_lasting_fault_is_one_clear_error_and_is_not_cached(server, connect, name):
    fault, cause = FAULTS[name]
    server.fail_always("*", fault)
    with pytest.raises(NetworkError, match=f"^cannot fetch {server.index_url}/demo/: .*({cause})") as caught:
        connect().project("demo")
    assert (caught.value.exit_code, len(caught.value.hints)) == (3, 1)
    server.faults.clear()
    assert len(connect().project("demo")) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(server, connect, as_date):
    earliest = int(time.time()) + 2 if as_date else time.time() + 1
    server.fail("*", status(429, Retry_After=formatdate(earliest, usegmt=True) if as_date else "1"))
    assert len(connect().project("demo")) == 1
    assert time.time() >= earliest - 0.01


def test_a_long_retry_after_is_not_waited_for(server, connect):
    server.fail("*", status(429, Retry_After="3600"))
    with pytest.raises(NetworkError, match="429"):
        connect().project("demo")
    assert len(server.requests) == 1


def test_a_refused_connection(connect):
    with (
        refusing_url() as url,
        pytest.raises(NetworkError, match=r"no connection to 127\.0\.0\.1 \(.*refused"),
    ):
        connect(index_url=url).project("demo")


def test_quick_gives_up_on_a_silent_host_once_for_all_its_pages(server, connect, monkeypatch):
    monkeypatch.setenv("UV_HTTP_TIMEOUT", "600")
    monkeypatch.setenv("GPUENV_QUICK_TIMEOUT", "1")
    server.fail_always("/whl/*", hang())
    client = connect()
    for project in ("torch", "torchvision"):
        with pytest.raises(NetworkError, match="no answer within 3 s") as caught:
            client.page(f"{server.url}/whl/{project}/", quick=True)
        assert "GPUENV_QUICK_TIMEOUT" in caught.value.hints[-1]
    assert server.paths() == ["/whl/torch/"]
    assert len(client.project("demo")) == 1


def test_quick_waits_longer_for_a_host_that_has_the_request_than_for_a_connection(
    server, connect, monkeypatch
):
    monkeypatch.setenv("GPUENV_QUICK_TIMEOUT", "1")
    server.delay = 1.2
    assert len(connect().page(f"{server.index_url}/demo/", quick=True)) == 1
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(NetworkError, match="no connection within 1"),
    ):
        connect().page(f"https://127.0.0.1:{mute.getsockname()[1]}/", quick=True)


def test_a_bad_deadline_is_bad_input(connect, monkeypatch):
    monkeypatch.setenv("GPUENV_QUICK_TIMEOUT", "soon")
    with pytest.raises(InputError, match="GPUENV_QUICK_TIMEOUT"):
        connect()


def test_quick_survives_a_passing_fault(server, connect):
    server.fail("*", status(503), cut_after(5))
    assert len(connect().page(f"{server.index_url}/demo/", quick=True)) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [(sign_in_page(), "a web page instead of a list of packages"), (status(200), "an empty answer")],
)
def test_what_is_no_index_page_is_not_an_empty_project(server, connect, fault, message):
    server.fail("*", fault)
    with pytest.raises(NetworkError, match=message):
        connect().project("demo")
    assert len(connect().project("demo")) == 1


@pytest.mark.parametrize(
    ("target", "message"),
    [("/simple/demo/", "more than 10 times"), ("file:///srv/", "not safe"), ("http://[broken", "not safe")],
)
def test_bad_redirects(server, connect, target, message):
    server.fail_always("*", redirect(target))
    with pytest.raises(NetworkError, match=message):
        connect().project("demo")


def test_a_page_past_the_limit_is_refused_unread(server, connect):
    server.fail("*", status(200, b"<a>", Content_Length=MAX_PAGE_BYTES + 1))
    with pytest.raises(NetworkError, match="larger than the limit"):
        connect().project("demo")


def test_the_limit_counts_decompressed_bytes(server, connect):
    url = server.add("/small", gzip.compress(bytes(10**6)), Content_Encoding="gzip")
    assert connect().get(url, limit=10**6) == bytes(10**6)
    with pytest.raises(NetworkError, match="larger than the limit"):
        connect().get(url, limit=10**5)


def test_a_local_page_past_the_limit_is_not_cut_short(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(page_cache, "MAX_PAGE_BYTES", 30)
    (tmp_path / "links.html").write_text('<a href="demo-1.0.tar.gz"> <a href="demo-2.0.tar.gz">')
    with pytest.raises(NetworkError, match="larger than the limit"):
        connect().page(str(tmp_path / "links.html"))


def test_the_query_of_a_signed_address_is_not_shown(server, other, connect):
    server.fail_always("*", redirect(f"{other.add('/blob', 'x' * 100)}?jwt=s3cret"))
    other.fail_always("*", cut_after(1))
    with pytest.raises(NetworkError, match=f"^cannot fetch {other.url}/blob: "):
        connect().project("demo")


def test_the_body_of_a_redirect_is_not_read(server, connect):
    server.fail("/moved", status(302, bytes(10**7), Location=server.add("/file", b"content")))
    client = connect()
    assert client.get(f"{server.url}/moved") == b"content"
    assert (client.traffic.requests, client.traffic.bytes) == (2, len(b"content"))


def test_an_unreadable_retry_after_counts_as_none(server, connect):
    server.fail("*", status(429, Retry_After="soon"))
    assert len(connect().project("demo")) == 1
