"""The faults at which the real uv quietly chooses something else."""

import sys

import pytest

from gpuenv.base.errors import NetworkError
from gpuenv.index.uv import recheck_missing
from gpuenv.settings.tools import run_uv
from gpuenv.settings.uv_output import UV_LOG
from tests.support.servers import serve, sign_in_page, status, without_length
from tests.support.wheels import make_wheel, write_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")


@pytest.fixture(autouse=True)
def releases(server):
    server.publish(*make_wheel("demo", "1.0"))
    server.publish(*make_wheel("demo", "2.0", requires=["dep"]))
    for version in ("1.0", "2.0"):
        server.publish(*make_wheel("dep", version), sidecar=True)


def compiled(client, requirements="demo"):
    command = [
        "pip",
        "compile",
        "-",
        "--no-header",
        "--no-annotate",
        "--no-cache",
        "--python",
        sys.executable,
    ]
    done = run_uv(command, client.settings, stdin=requirements, environment=UV_LOG)
    recheck_missing(
        client, done.stderr, [pin.partition("==")[0] for pin in done.stdout.split() if "==" in pin]
    )
    return done.stdout.split()


def test_without_a_fault_nothing_is_asked(connect, certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates[0]))
    with serve(certificates[1]) as secure:
        secure.publish(*make_wheel("demo", "1.0"))
        client = connect(index_url=secure.index_url)
        assert compiled(client) == ["demo==1.0"]
    assert (client.traffic.requests, client.degraded_fetches) == (0, [])


def test_a_page_that_uv_got_cut_short_is_an_error(server, connect):
    server.fail_always("/simple/dep/", without_length(until=b"\n"))
    with pytest.raises(NetworkError, match="cut short"):
        compiled(connect())


def test_neither_python_nor_a_file_given_by_url_is_looked_for_on_an_index(server, connect, tmp_path):
    server.publish(*make_wheel("demo", "3.0", requires=["dep>=2"]))
    server.publish(*make_wheel("demo", "4.0", requires=["later"]))
    server.publish(*make_wheel("later", "1.0", requires_python=">=4"))
    client = connect()
    assert compiled(client, f"demo\ndep @ {write_wheel(tmp_path, 'dep', '0.1').as_uri()}")[0] == "demo==2.0"
    assert (server.paths("/simple/python/"), server.paths("/simple/dep/")) == ([], [])


@pytest.mark.parametrize(
    ("path", "fault", "message"),
    [
        ("/simple/dep/", sign_in_page(), "a web page instead of a list"),
        ("/simple/dep/", status(401), "401 Unauthorized"),
        ("/simple/dep/", status(403), "403 Forbidden"),
        ("/files/dep-2.0*", sign_in_page(), "a web page instead of the file"),
        ("/files/*", sign_in_page(), "a web page instead of the file"),
    ],
)
def test_a_fault_is_an_error_even_with_a_fresh_copy_of_the_page(server, connect, path, fault, message):
    connect().project("dep")
    server.fail_always(path, fault)
    with pytest.raises(NetworkError, match=message):
        compiled(connect())


@pytest.mark.parametrize("path", ["/files/dep-2.0*", "/files/dep-2.0*.metadata"])
def test_a_damaged_release_is_passed_over_aloud(server, connect, path):
    server.fail_always(path, status(200, b"damaged"))
    client = connect()
    assert compiled(client) == ["demo==2.0", "dep==1.0"]
    assert client.degraded_fetches == ["uv passed over dep 2.0, whose metadata it could not read"]


def test_a_project_that_is_really_missing_is_no_fault(server, connect):
    server.fail_always("/simple/dep/", status(404))
    client = connect()
    assert (compiled(client), client.degraded_fetches) == (["demo==1.0"], [])


@pytest.mark.parametrize("failing", ["server", "other"])
def test_one_of_two_indexes_fails(request, other, connect, failing):
    other.publish(*make_wheel("dep", "1.5"))
    request.getfixturevalue(failing).fail_always("/simple/dep/", status(403))
    client = connect(extra_index_urls=[other.index_url])
    assert len(compiled(client)) == 2
    assert "403 Forbidden" in client.degraded_fetches[0]
    request.getfixturevalue(failing).fail_always("/simple/dep/", status(401))
    with pytest.raises(NetworkError, match="401 Unauthorized"):
        compiled(connect(extra_index_urls=[other.index_url]))


def test_an_old_wheel_in_a_folder_does_not_hide_a_fault(server, connect, tmp_path):
    write_wheel(tmp_path, "dep", "0.1")
    server.fail_always("/simple/dep/", sign_in_page())
    with pytest.raises(NetworkError, match="a web page"):
        compiled(connect(find_links=[str(tmp_path)]))


def test_a_private_name_stays_with_the_first_index(server, other, connect, monkeypatch):
    monkeypatch.setenv("UV_INDEX", other.index_url)
    other.fail_always("/simple/dep/", status(403))
    with pytest.raises(NetworkError, match="403 Forbidden"):
        compiled(connect())
    assert server.paths("/simple/dep/") == []


def test_a_rejected_password_does_not_let_a_namesake_in(other, connect):
    other.fail_always("/simple/dep/", status(403))
    private = [other.with_login(other.index_url, "me:expired")]
    with pytest.raises(NetworkError, match="403 Forbidden"):
        compiled(connect(extra_index_urls=private))
    with pytest.raises(NetworkError, match="403 Forbidden"):
        connect(extra_index_urls=private).project("dep")
