import hashlib
import os
import random
import subprocess
import sys
import time

import pytest

from gpuenv.base.errors import NetworkError
from tests.support.servers import cut_after, hang, sign_in_page, status

pytestmark = pytest.mark.usefixtures("no_user_settings")

DATA = b"PK" + random.Random(0).randbytes(500_000)
HASH = hashlib.sha256(DATA).hexdigest()
DOWNLOAD = """
import pathlib, sys
from gpuenv.base.errors import GpuenvError
from gpuenv.index.client import IndexClient
from gpuenv.settings.indexes import load_index_settings
client = IndexClient(load_index_settings(index_url=sys.argv[1]))
try:
    [file] = client.project("demo")
    client.download(file.url, pathlib.Path(sys.argv[2]), file.sha256)
except GpuenvError as error:
    print(error)
    sys.exit(error.exit_code)
"""


@pytest.fixture
def url(server):
    return server.publish("demo-1.0-py3-none-any.whl", DATA)


@pytest.fixture
def wheel(tmp_path):
    return tmp_path / "new" / "demo.whl"


def start(server, wheel, preamble=""):
    command = [sys.executable, "-c", preamble + DOWNLOAD, server.index_url, wheel]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def assert_only_the_file(wheel):
    assert os.listdir(wheel.parent) == [wheel.name]
    assert wheel.read_bytes() == DATA


@pytest.mark.parametrize("sha256", [HASH, None])
@pytest.mark.parametrize("ranges", ["all", "none"])
def test_a_download_survives_more_breaks_than_there_are_retries(server, connect, url, wheel, sha256, ranges):
    server.ranges = ranges
    server.fail(
        "*", cut_after(1000), cut_after(2000, reset=True), cut_after(3000), cut_after(4000), status(502)
    )
    steps = []
    assert connect().download(url, wheel, sha256, steps.append) == HASH
    assert_only_the_file(wheel)
    assert sum(steps) == len(DATA)
    assert (server.requests[-1].size < len(DATA)) == (ranges == "all")


def test_a_file_replaced_in_mid_download_is_not_spliced(server, connect, wheel):
    def cut_and_replace(handler, answer):
        server.add("/file", DATA)
        cut_after(1000)(handler, answer)

    server.fail("*", cut_and_replace)
    connect().download(server.add("/file", DATA[::-1]), wheel)
    assert_only_the_file(wheel)


def test_a_file_that_is_there_is_fetched_again_only_if_it_is_wrong(server, connect, url, wheel):
    for _ in range(2):
        connect().download(url, wheel, f"sha256:{HASH}")
    assert len(server.requests) == 1
    wheel.write_bytes(b"damaged")
    connect().download(url, wheel, HASH)
    assert_only_the_file(wheel)


@pytest.mark.parametrize(
    ("fault", "sha256", "message"),
    [
        (status(200, b"PK other bytes"), HASH, "does not have the expected hash"),
        (sign_in_page(), HASH, "a web page instead of the file"),
        (sign_in_page(), None, "a web page instead of the file"),
        (status(404), HASH, "404 Not Found"),
        (cut_after(10), None, "broke off"),
    ],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(server, connect, url, wheel, fault, sha256, message):
    wheel.parent.mkdir()
    wheel.write_bytes(b"old")
    server.ranges = "none"
    server.fail_always("*", fault)
    with pytest.raises(NetworkError, match=message):
        connect().download(url, wheel, sha256)
    assert (os.listdir(wheel.parent), wheel.read_bytes()) == ([wheel.name], b"old")


@pytest.mark.parametrize("left", [b"garbage", DATA + b"too long", DATA], ids=["garbage", "long", "whole"])
def test_whatever_an_earlier_run_left_the_file_comes_out_right(connect, url, wheel, left):
    wheel.parent.mkdir()
    wheel.with_name(".demo.whl.part").write_bytes(left)
    connect().download(url, wheel, HASH)
    assert_only_the_file(wheel)


def test_a_download_works_where_no_lock_can_be_taken(connect, url, wheel):
    wheel.with_name(".demo.whl.lock").mkdir(parents=True)
    connect().download(url, wheel, HASH)
    assert wheel.read_bytes() == DATA


def test_a_killed_download_is_resumed(server, connect, url, wheel):
    server.fail("/files/*", hang(after=300_000))
    part = wheel.with_name(".demo.whl.part")
    with start(server, wheel) as process:
        while process.poll() is None and not (part.exists() and part.stat().st_size > 200_000):
            time.sleep(0.02)
        process.kill()
    assert not wheel.exists()
    connect().download(url, wheel, HASH)
    assert_only_the_file(wheel)
    assert server.requests[-1].size < 300_100


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on file size")
def test_a_full_disk_is_one_clear_error_and_the_next_run_succeeds(server, connect, url, wheel):
    limit = "import resource as r, sys; sys.dont_write_bytecode = True; r.setrlimit(r.RLIMIT_FSIZE, (9, 9))"
    with start(server, wheel, limit) as process:
        assert process.stdout.read().startswith(f"cannot write {wheel}: ")
    assert (process.returncode, wheel.exists()) == (3, False)
    connect().download(url, wheel, HASH)
    assert_only_the_file(wheel)


def test_eight_processes_share_a_cache_and_a_download(server, connect, url, wheel):
    server.delay = 0.2
    processes = [start(server, wheel) for _ in range(8)]
    assert [(process.communicate()[0], process.returncode) for process in processes] == [("", 0)] * 8
    assert_only_the_file(wheel)
    assert len(server.paths("/files/*")) == 1
    assert connect(offline=True).project("demo")[0].sha256 == HASH
