"""Passwords from `uv auth login` and from a keyring."""

import os
import subprocess
import sys

import pytest

from gpuenv.base.errors import NetworkError
from gpuenv.install.installer import installing
from gpuenv.model.plan import Package
from gpuenv.settings.tools import uv_executable
from tests.net.test_access import DEMO, assert_both_get_through, cached_bytes
from tests.support.environments import versions
from tests.support.servers import redirect, status

pytestmark = pytest.mark.usefixtures("no_user_settings")


@pytest.fixture
def log_in(server, tmp_path, monkeypatch, no_user_settings):
    monkeypatch.setenv("UV_CREDENTIALS_DIR", str(tmp_path / "store"))
    server.login = "alice:s3cret/#@"
    server.publish(*DEMO)

    def store(url, password="s3cret/#@"):
        command = [uv_executable(), "auth", "login", url, "--username=alice", f"--password={password}"]
        subprocess.run(command, check=True, capture_output=True)

    return store


@pytest.mark.parametrize("refusal", [401, 403, 404])
def test_uvs_store_is_used_and_its_password_kept_nowhere(server, connect, log_in, refusal):
    log_in(server.index_url)
    server.fail("/simple/demo/", status(refusal))
    client = connect()

    assert_both_get_through(client)

    assert "s3cret" not in repr([client.project("demo"), client.reporter.details])
    assert b"s3cret" not in cached_bytes()
    assert connect(offline=True).project("demo")


def test_a_wrong_stored_password_is_tried_once(server, connect, log_in):
    log_in(server.index_url, "stale")
    with pytest.raises(NetworkError, match="401"):
        connect().project("demo")
    assert len(server.requests) == 2


def test_a_stored_password_does_not_follow_a_redirect(server, other, connect, log_in):
    log_in(server.index_url)
    server.fail("/files/*", redirect(other.publish(*DEMO)))
    client = connect()

    assert client.get(client.project("demo")[0].url) == DEMO[1]
    assert "Authorization" not in other.requests[0].headers


@pytest.mark.big
def test_pip_gets_uvs_password(server, connect, log_in, shop, env):
    log_in(server.index_url)
    with installing(shop.plan(Package("demo", "1.0")), env, connect(), installer="pip"):
        assert versions(env) == {"demo": "1.0"}


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for keyring is a script")
@pytest.mark.parametrize("variable", ["UV_KEYRING_PROVIDER", "PIP_KEYRING_PROVIDER"])
def test_the_keyring_is_asked_only_when_told(server, connect, log_in, tmp_path, monkeypatch, variable):
    entry = ["get", server.url.removeprefix("http://"), "alice"]
    keyring = tmp_path / "keyring"
    keyring.write_text(
        f"#!{sys.executable} -S\nimport sys\nprint('s3cret/#@') if sys.argv[1:] == {entry} else sys.exit(1)"
    )
    keyring.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    index = server.index_url.replace("://", "://alice@")
    with pytest.raises(NetworkError, match="401"):
        connect(index_url=index).project("demo")

    monkeypatch.setenv(variable, "subprocess")

    assert_both_get_through(connect(index_url=index))
