"""Passwords, certificates and proxies: the client and uv must both get through, and leak nothing."""

import shutil
import sys
from pathlib import Path

import pytest

from gpuenv.base import cache
from gpuenv.base.errors import InputError, NetworkError
from gpuenv.base.text import redact
from gpuenv.settings.tools import run_uv
from tests.support.servers import redirect, refusing_url, serve, status
from tests.support.wheels import make_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")

DEMO = make_wheel("demo", "1.0")
LOGIN = "alice:s3cret/#@é"


def compiled(client, requirement="demo"):
    command = ["pip", "compile", "-", "--no-header", "--no-cache", "--python", sys.executable]
    return run_uv(command, client.settings, stdin=requirement)


def assert_both_get_through(client):
    [file] = client.project("demo")
    assert client.get(file.url) == DEMO[1]
    done = compiled(client)
    assert done.stdout == "demo==1.0\n", done.stderr


def cached_bytes():
    return b"".join(path.read_bytes() for path in cache.cache_dir().rglob("*") if path.is_file())


def test_a_password_in_the_url_is_used_and_kept_nowhere(server, connect):
    server.login = LOGIN
    server.publish(*DEMO)
    client = connect(index_url=server.with_login(server.index_url))
    assert_both_get_through(client)
    client.metadata(client.project("demo")[0])
    shown = repr([client.project("demo"), client.reporter.details, compiled(client, "absent")])
    assert b"demo-1.0" in cached_bytes()
    for secret in ("alice", "s3cret"):
        assert secret not in shown
        assert secret.encode() not in cached_bytes()


@pytest.mark.parametrize("login", [None, "alice:wr0ng"])
def test_a_missing_or_wrong_password_says_where_to_give_one(server, connect, login):
    server.login = LOGIN
    with pytest.raises(NetworkError, match="401 Unauthorized") as caught:
        connect(index_url=server.with_login(server.index_url, login) if login else server.index_url).project(
            "x"
        )
    assert "USER:PASSWORD@" in redact(caught.value.hints[0])
    assert "wr0ng" not in str(caught.value)


@pytest.mark.parametrize("entry", ["machine 127.0.0.1", "default"])
def test_netrc(server, connect, entry):
    server.login = "bob:pw"
    server.publish(*DEMO)
    (Path.home() / ".netrc").write_text(f"{entry} login bob password pw\n")
    assert_both_get_through(connect())


def test_netrc_has_the_password_of_a_user_named_in_the_url(server, connect):
    server.login = "bob:pw"
    server.publish(*DEMO)
    (Path.home() / ".netrc").write_text("machine 127.0.0.1 login bob password pw\n")
    assert_both_get_through(connect(index_url=server.index_url.replace("://", "://bob@")))


def test_netrcs_default_entry_is_for_the_users_indexes_only(server, connect):
    (Path.home() / ".netrc").write_text("default login bob password pw\n")
    connect().get(server.publish(*DEMO).replace("127.0.0.1", "localhost"))
    assert "Authorization" not in server.requests[0].headers


def test_a_password_follows_neither_a_redirect_nor_a_link_to_another_host(server, other, connect):
    server.login = LOGIN
    elsewhere = other.publish(*DEMO)
    server.add("/simple/demo/", f'<a href="{elsewhere}">')
    server.fail("/moved", redirect(elsewhere))
    client = connect(index_url=server.with_login(server.index_url))
    assert client.get(client.project("demo")[0].url) == client.get(f"{server.url}/moved") == DEMO[1]
    assert ["Authorization" in seen.headers for seen in server.requests + other.requests] == [1, 1, 0, 0]


def test_two_indexes_on_one_host_keep_their_own_passwords(server, connect):
    first, second = (server.with_login(f"{server.url}/{team}/simple", f"{team}:pw") for team in ("a", "ab"))
    connect(index_url=first, extra_index_urls=[second]).project("demo")
    sent = {seen.path: seen.headers["Authorization"] for seen in server.requests}
    assert sent == {"/a/simple/demo/": "Basic YTpwdw==", "/ab/simple/demo/": "Basic YWI6cHc="}


def test_secrets_in_links_work_but_are_not_cached(server, other, connect):
    other.login = "bob:t0ken"
    url = other.publish(*DEMO)
    server.add("/simple/demo/", f'<a href="{other.with_login(url)}">')
    server.add("/simple/signed/", '<a href="signed-1.0.zip?X-Amz-Signature=t0ken">')
    client = connect()
    assert client.project("demo")[0].url == url
    assert client.get(url) == DEMO[1]
    assert client.project("signed")[0].url.endswith("=t0ken")
    assert b"t0ken" not in cached_bytes()


def test_a_torch_mirrors_password_serves_for_direct_urls(server, other, connect):
    other.login = LOGIN
    url = other.add(f"/whl/cpu/{DEMO[0]}", DEMO[1])
    client = connect(torch_index=other.with_login(f"{other.url}/whl"))
    assert client.get(url) == DEMO[1]
    assert compiled(client, f"demo @ {url}").stdout == f"demo @ {url}\n"


@pytest.mark.parametrize("variable", ["PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_TRUSTED_HOST"])
def test_a_private_authority(connect, certificates, monkeypatch, variable):
    authority, host = certificates
    monkeypatch.setenv(variable, "127.0.0.1" if variable == "PIP_TRUSTED_HOST" else str(authority))
    with serve(host) as secure:
        secure.publish(*DEMO)
        assert_both_get_through(connect(index_url=secure.index_url))


def test_a_folder_of_authorities_counts_and_a_stale_file_does_not(
    connect, certificates, monkeypatch, tmp_path
):
    authority, host = certificates
    shutil.copy(authority, tmp_path)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    with serve(host) as secure:
        secure.publish(*DEMO)
        assert_both_get_through(connect(index_url=secure.index_url))


def test_an_unknown_authority_or_a_wrong_name_is_refused(connect, certificates, monkeypatch):
    authority, host = certificates
    with serve(host) as secure:
        with pytest.raises(NetworkError, match="certificate is not trusted") as caught:
            connect(index_url=secure.index_url).project("demo")
        assert "SSL_CERT_FILE" in caught.value.hints[0]
        monkeypatch.setenv("PIP_CERT", str(authority))
        with pytest.raises(NetworkError, match=r"not trusted.*localhost"):
            connect(index_url=secure.index_url.replace("127.0.0.1", "localhost")).project("demo")
        assert secure.requests == []


def test_a_client_certificate(connect, certificates, monkeypatch):
    authority, host = certificates
    monkeypatch.setenv("PIP_CERT", str(authority))
    with serve(host, client_authority=authority) as secure:
        secure.publish(*DEMO)
        with pytest.raises(NetworkError):
            connect(index_url=secure.index_url).project("demo")
        monkeypatch.setenv("PIP_CLIENT_CERT", str(host))
        assert_both_get_through(connect(index_url=secure.index_url))


def test_a_missing_certificate_file_is_bad_input(server, connect, monkeypatch):
    monkeypatch.setenv("PIP_CERT", "absent.pem")
    with pytest.raises(InputError, match=r"cannot load the certificate .*absent\.pem"):
        connect(index_url=server.index_url.replace("http:", "https:")).project("demo")


def test_https_is_not_left_for_plain_http(server, connect, certificates, monkeypatch):
    monkeypatch.setenv("PIP_CERT", str(certificates[0]))
    with serve(certificates[1]) as secure, pytest.raises(NetworkError, match="not safe to follow"):  # noqa: PT012
        secure.fail("*", redirect(server.index_url))
        connect(index_url=secure.index_url).project("demo")
    assert server.requests == []


@pytest.mark.parametrize("variable", ["PIP_PROXY", "http_proxy"])
def test_a_proxy(server, connect, monkeypatch, variable):
    server.publish(*DEMO)
    monkeypatch.setenv(variable, server.with_login(server.url, "bob:pw"))
    with refusing_url() as behind:
        assert_both_get_through(connect(index_url=f"{behind}/simple"))
    assert {seen.headers.get("Proxy-Authorization") for seen in server.requests[:2]} == {"Basic Ym9iOnB3"}


def test_a_dead_proxy_is_named_and_no_proxy_goes_round_it(server, connect, monkeypatch):
    server.publish(*DEMO)
    with refusing_url() as proxy:
        monkeypatch.setenv("PIP_PROXY", server.with_login(proxy, "bob:t0ken"))
        with pytest.raises(NetworkError, match="the proxy failed") as caught:
            connect().project("demo")
        assert "t0ken" not in str(caught.value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert_both_get_through(connect())


def test_a_proxy_that_wants_a_password(server, connect):
    server.fail("*", status(407))
    with pytest.raises(NetworkError, match="407") as caught:
        connect().project("demo")
    assert "HTTPS_PROXY" in caught.value.hints[0]


def test_netrcs_default_entry_does_not_follow_a_redirect(server, other, connect):
    (Path.home() / ".netrc").write_text("default login bob password pw\n")
    server.fail("/moved", redirect(other.publish(*DEMO).replace("127.0.0.1", "localhost")))
    assert connect().get(f"{server.url}/moved") == DEMO[1]
    assert ["Authorization" in seen.headers for seen in server.requests + other.requests] == [True, False]


def test_a_redirect_to_a_host_in_no_proxy_leaves_the_proxy(server, other, connect, monkeypatch):
    monkeypatch.setenv("PIP_PROXY", server.with_login(server.url, "bob:pw"))
    monkeypatch.setenv("no_proxy", "localhost")
    server.fail("*", redirect(other.publish(*DEMO).replace("127.0.0.1", "localhost")))
    with refusing_url() as behind:
        assert connect().get(f"{behind}/moved") == DEMO[1]
    assert ["Proxy-Authorization" in seen.headers for seen in server.requests + other.requests] == [
        True,
        False,
    ]
