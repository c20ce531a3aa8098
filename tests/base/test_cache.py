import os
import tempfile
from pathlib import Path

import pytest

from gpuenv.base import cache, store
from gpuenv.base.files import cache_home
from gpuenv.base.reporting import SILENT
from gpuenv.index.uv import stub_wheel
from tests.support.servers import status
from tests.support.wheels import make_wheel, write_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def test_values_come_back_until_they_are_too_old():
    cache.store("kind", "../any key\n", {"a": [1, "é"]})
    [entry] = (cache.cache_dir() / "kind").iterdir()
    os.utime(entry, (0, entry.stat().st_mtime - 100))
    assert cache.load("kind", "../any key\n") == cache.load("kind", "../any key\n", 200) == {"a": [1, "é"]}
    assert cache.load("kind", "../any key\n", 50) is None
    assert cache.load("kind", "another") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data.replace(b"123]", b"124]"),
        lambda data: b"{}",
    ],
)
def test_a_corrupt_entry_is_a_missing_one(damage):
    cache.store("kind", "key", [123])
    [entry] = (cache.cache_dir() / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load("kind", "key") is None
    cache.store("kind", "key", [5])
    assert cache.load("kind", "key") == [5]


def test_a_store_that_fails_is_no_error():
    (cache.cache_dir() / "kind").write_text("in the way")
    cache.store("kind", "key", 1)
    assert cache.load("kind", "key") is None


def test_the_default_folder(monkeypatch):
    monkeypatch.delenv("GPUENV_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert (cache.cache_dir(), cache.cache_warning()) == (Path.home() / ".cache/gpuenv", None)
    assert cache_home("win32") == Path.home() / "AppData/Local"


@pytest.fixture
def unwritable_home(monkeypatch, tmp_path):
    monkeypatch.delenv("GPUENV_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (Path.home() / ".cache").write_text("not even root can make a folder here")


def test_a_read_only_home_gets_a_private_temporary_cache_and_a_warning(
    unwritable_home, server, connect, tmp_path
):
    server.publish(*make_wheel("demo", "1.0"))
    client = connect()
    assert client.project("demo") == connect(offline=True).project("demo")
    assert "set GPUENV_CACHE_DIR" in client.reporter.warnings[0]
    assert (cache.cache_dir().parent, cache.cache_dir().stat().st_mode & 0o077) == (tmp_path, 0)


@pytest.mark.skipif(os.name == "nt", reason="the temporary folder is the user's own there")
def test_a_temporary_cache_that_others_can_write_is_not_used(unwritable_home, tmp_path):
    planted = tmp_path / f"gpuenv-cache-{os.getuid()}"
    planted.mkdir()
    planted.chmod(0o777)
    assert cache.cache_dir() != planted


@pytest.fixture
def filled():
    cache.store("pages", "key", "value")
    stub_wheel("torch", "1.0", [], Path())
    store.ensure(
        store.entry_path("builds", "demo", 1), lambda folder: write_wheel(folder, "demo", "1.0"), SILENT
    )
    store.ensure(store.entry_path("toolchains", "cuda", 1), lambda folder: (folder / "nvcc").touch(), SILENT)


def entries(gpuenv):
    return {part: usage["entries"] for part, usage in gpuenv("cache", "--json").json["parts"].items()}


def test_show(gpuenv, filled):
    assert entries(gpuenv) == {"index": 2, "builds": 1, "toolchains": 1, "sources": 0}
    shown = gpuenv("cache", "show", "--json").json
    [wheel] = shown["wheels"]
    assert shown["parts"]["builds"]["bytes"] == os.path.getsize(wheel)
    assert "demo-1.0-py3-none-any.whl" in gpuenv("cache").out
    assert gpuenv("cache", "dir").out == f"{shown['path']}\n"


def test_clear_takes_one_part_or_all_and_only_what_is_ours(gpuenv, filled, tmp_path):
    theirs = ["notes.txt", "pages/notes.json", "builds/project/main.c", "photos/a.entry"]
    for name in theirs:
        (cache.cache_dir() / name).parent.mkdir(exist_ok=True)
        (cache.cache_dir() / name).write_text("mine")
    (tmp_path / "precious").write_text("mine")
    store.entry_path("builds", "link", 2).symlink_to(tmp_path)
    assert gpuenv("cache", "clear", "index", "--json").json["removed"]["index"]["entries"] == 2
    assert entries(gpuenv) == {"index": 0, "builds": 2, "toolchains": 1, "sources": 0}
    assert gpuenv("cache", "clear").code == 0
    assert not any(entries(gpuenv).values())
    left = [name for name in files_in(cache.cache_dir()) if not Path(name).name.startswith(".")]
    assert (left, files_in(tmp_path)) == (sorted(theirs), ["precious"])


def test_refresh_finds_new_files_and_keeps_the_copy_when_it_fails(gpuenv, server, connect):
    server.login = "me:pw"
    index = server.with_login(server.index_url)
    server.publish(*make_wheel("demo", "1.0"))
    connect(index_url=index).project("demo")
    server.publish(*make_wheel("demo", "2.0"))
    assert gpuenv("cache", "refresh", "--index-url", index, "--json").json["refreshed"] == 1
    server.fail_always("*", status(503))
    failed = gpuenv("cache", "refresh", "--index-url", index)
    assert (failed.code, failed.err.splitlines()[0]) == (
        3,
        "error: 1 of 1 cached pages could not be refreshed",
    )
    assert len(connect(index_url=index, offline=True).project("demo")) == 2


@pytest.mark.parametrize(
    "arguments", [["purge"], ["clear", ".."], ["show", "index"], ["refresh", "--offline", "--no-index"]]
)
def test_bad_arguments(gpuenv, filled, arguments):
    assert gpuenv("cache", *arguments).code == 2
    assert entries(gpuenv)["index"] == 2
