"""Real uv and pip must see the same packages as the client."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from gpuenv.base.errors import NetworkError
from gpuenv.settings.tools import pip_environment, run_uv
from tests.support.servers import status
from tests.support.wheels import make_wheel, write_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")


def compiled(client, requirement="demo", *options):
    command = ["pip", "compile", "-", "--no-header", "--python", sys.executable, *options]
    return run_uv(command, client.settings, stdin=requirement)


def newest(client, name):
    ours = max(Version(file.version) for file in client.project(name))
    assert compiled(client, name, "--no-cache").stdout == f"{name}=={ours}\n"
    return str(ours)


@pytest.fixture
def both(server, other):
    server.publish(*make_wheel("demo", "2.0"))
    server.publish(*make_wheel("public", "1.0"))
    other.publish(*make_wheel("demo", "1.0"))


@pytest.mark.parametrize(("variable", "version"), [("PIP_EXTRA_INDEX_URL", "2.0"), ("UV_INDEX", "1.0")])
def test_extra_indexes_follow_the_rule_of_their_tool(
    both, server, other, connect, monkeypatch, variable, version
):
    monkeypatch.setenv(variable, other.index_url)
    assert (newest(connect(), "demo"), newest(connect(), "public")) == (version, "1.0")
    assert bool(server.paths("/simple/demo/")) == (version == "2.0")


def test_a_refusing_first_index_does_not_let_a_namesake_in(both, other, connect, monkeypatch):
    monkeypatch.setenv("UV_INDEX", other.index_url)
    other.fail_always("*", status(403))
    with pytest.raises(NetworkError, match="403"):
        connect().project("demo")
    assert compiled(connect(), "demo", "--no-cache").returncode != 0


def test_a_partial_local_index_hides_neither_versions_nor_platforms(both, connect, monkeypatch, tmp_path):
    old = write_wheel(tmp_path / "simple/demo", "demo", "1.0")
    foreign = write_wheel(tmp_path / "simple/demo", "demo", "2.0", tag="cp39-cp39-win32")
    (old.parent / "index.html").write_text("".join(f'<a href="{w.name}">w</a>' for w in (old, foreign)))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", (tmp_path / "simple").as_uri())
    assert newest(connect(), "demo") == "2.0"


@pytest.mark.parametrize("first_index", [False, True])
@pytest.mark.parametrize("local", ["0.5", "3.0"])
def test_find_links_add_to_the_index(both, connect, monkeypatch, tmp_path, first_index, local):
    write_wheel(tmp_path / "a, é", "demo", local)
    monkeypatch.setenv("UV_INDEX_STRATEGY", "first-index" if first_index else "unsafe-best-match")
    assert newest(connect(find_links=["a, é"]), "demo") == max(local, "2.0")
    assert newest(connect(find_links=["a, é"], no_index=True), "demo") == local


def test_uv_ignores_settings_that_would_change_the_answer(both, other, connect, monkeypatch):
    client = connect()
    Path("limits.txt").write_text("demo<2")
    Path("uv.toml").write_text(f"index-url = '{other.index_url}'\nexclude-newer = '2000-01-01'")
    monkeypatch.setenv("UV_CONSTRAINT", "limits.txt")
    monkeypatch.setenv("UV_INDEX", other.index_url)
    monkeypatch.setenv("UV_TORCH_BACKEND", "not even valid")
    assert newest(client, "demo") == "2.0"
    assert other.requests == []


def test_uv_keeps_the_users_cache_and_gets_one_under_a_read_only_home(monkeypatch, tmp_path):
    monkeypatch.delenv("UV_CACHE_DIR")
    Path("uv.toml").write_text("cache-dir = 'mine'")
    assert run_uv(["cache", "dir"], None).stdout.strip() in ("mine", str(tmp_path / "mine"))
    Path("uv.toml").write_text("cache-dir = 'uv.toml/impossible'")
    assert Path(run_uv(["cache", "dir"], None).stdout.strip()) == Path(os.environ["GPUENV_CACHE_DIR"], "uv")


def test_offline_uv_asks_nobody_and_failure_is_a_return_code(both, server, connect):
    done = compiled(connect(offline=True), "demo", "--no-cache")
    assert (done.returncode, server.requests) == (1, [])
    assert "demo" in done.stderr


def test_pip_gets_our_sources_and_passwords_and_nothing_else(server, other, connect, monkeypatch):
    server.login, other.login = "me:p w", "you:pw"
    server.publish(*make_wheel("demo", "2.0"))
    url = other.add("/whl/cpu/stack-1.0-py3-none-any.whl", make_wheel("stack", "1.0", requires=["demo"])[1])
    client = connect(
        index_url=server.with_login(server.index_url), torch_index=other.with_login(f"{other.url}/whl")
    )
    monkeypatch.setenv("PIP_REQUIRE_HASHES", "1")
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-cache-dir", "-d", "out", url]
    subprocess.run(command, env=pip_environment(client.settings), check=True)
    assert sorted(os.listdir("out")) == ["demo-2.0-py3-none-any.whl", "stack-1.0-py3-none-any.whl"]


def test_offline_pip_gets_local_sources_only(server, connect, tmp_path):
    environment = pip_environment(connect(find_links=[server.url, "."], offline=True).settings)
    assert (environment["PIP_NO_INDEX"], environment["PIP_FIND_LINKS"]) == ("1", tmp_path.as_uri())
    assert server.url not in str(environment)


@pytest.mark.parametrize("is_pypi", [True, False])
def test_only_pypis_files_are_taken_never_to_change(server, connect, monkeypatch, is_pypi):
    server.publish(*make_wheel("demo", "1.0"))
    if is_pypi:
        monkeypatch.setattr("gpuenv.settings.tools.pypi_url", lambda: server.index_url.rstrip("/"))
    client = connect()
    compiled(client)
    before = len(server.paths("*.whl"))

    assert compiled(client).stdout == "demo==1.0\n"
    assert (len(server.paths("*.whl")) == before) == is_pypi
