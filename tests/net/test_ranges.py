import hashlib
import io
import random
import zipfile

import pytest

from gpuenv.base.errors import NetworkError
from gpuenv.index.metadata import parse_metadata
from gpuenv.model.links import DistFile, Metadata
from gpuenv.net.ranges import MAX_WHOLE_FILE_BYTES
from tests.support.servers import cut_after, redirect, sign_in_page, status
from tests.support.wheels import make_wheel, metadata_text, write_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")

NAME = "demo-1.0-py3-none-any.whl"
DECLARED = Metadata(("numpy>=1", "torch==2.7.1"), ">=3.9")
DATA = b"PK" + random.Random(0).randbytes(600_000)


def wheel(before=0, after=0, padding=0):
    """A wheel with METADATA between other members, the last of them `padding` bytes long."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for number in range(before):
            archive.writestr(f"demo/module_{number:040}.py", "")
        archive.writestr(
            "demo-1.0.dist-info/METADATA", metadata_text("demo", "1.0", *DECLARED), zipfile.ZIP_DEFLATED
        )
        for number in range(after):
            archive.writestr(f"demo/later_{number:040}.py", "")
        archive.writestr("demo/vendored-2.0.dist-info/METADATA", metadata_text("vendored", "2.0"))
        archive.writestr("demo-1.0.dist-info/RECORD", bytes(padding))
    return buffer.getvalue()


def fetch_metadata(client):
    return client.metadata(client.project("demo")[0])


def test_a_metadata_file_is_used_and_remembered(server, connect):
    server.publish(NAME, wheel(), sidecar=True)
    assert fetch_metadata(connect()) == fetch_metadata(connect(offline=True)) == DECLARED
    assert server.paths("/files/*") == [f"/files/{NAME}.metadata"]


@pytest.mark.parametrize("fault", [status(404), status(403), sign_in_page()])
def test_a_broken_metadata_file_gives_way_to_the_wheel(server, connect, fault):
    server.publish(NAME, wheel(), sidecar=True)
    server.fail("*.metadata", fault)
    assert fetch_metadata(connect()) == DECLARED


@pytest.mark.parametrize(
    ("shape", "ranges", "size_listed", "requests"),
    [
        ({}, "all", False, 1),
        ({}, "none", False, 1),
        ({"before": 3000}, "all", False, 2),
        ({"before": 3000}, "no-suffix", True, 2),
        ({"before": 3000}, "no-suffix", False, 4),
        ({"before": 3000}, "ignore-suffix", False, 4),
        ({"before": 3000}, "none", False, 1),
        ({"after": 3000}, "all", False, 3),
    ],
)
def test_round_trips_for_a_wheels_metadata(server, connect, shape, ranges, size_listed, requests):
    server.ranges, server.json = ranges, size_listed
    server.publish(NAME, wheel(**shape))
    assert fetch_metadata(connect()) == DECLARED
    assert len(server.paths("/files/*")) == requests


@pytest.mark.parametrize("ranges", ["all", "none"])
def test_a_big_wheel_is_never_fetched_whole(server, connect, ranges):
    server.ranges = ranges
    server.publish(NAME, wheel(padding=MAX_WHOLE_FILE_BYTES))
    client = connect()
    if ranges == "all":
        assert fetch_metadata(client) == DECLARED
    else:
        with pytest.raises(NetworkError, match="does not send parts of files"):
            fetch_metadata(client)
    assert client.traffic.bytes < 200_000


@pytest.mark.parametrize(
    ("body", "message"),
    [(b"<html>Sign in</html>", "a web page instead"), (DATA, "not a wheel"), (wheel()[:-300], "not a wheel")],
    ids=["html", "noise", "cut"],
)
def test_what_is_not_a_wheel(server, connect, body, message):
    server.publish(NAME, body)
    with pytest.raises(NetworkError, match=message):
        fetch_metadata(connect())


def test_metadata_ends_where_the_description_starts():
    text = b"Name: a\nVersion: 1\nLicense: x\n \n y\nrequires-dist: b;\n os_name=='nt'\n\nRequires-Dist: c"
    assert parse_metadata(text.replace(b"\n", b"\r\n")) == Metadata(("b; os_name=='nt'",))


@pytest.mark.parametrize("ranges", ["all", "no-suffix", "none", "local"])
def test_a_remote_file_reads_like_a_local_one(server, connect, tmp_path, ranges):
    server.ranges = ranges
    (tmp_path / "file").write_bytes(DATA)
    chance, reference = random.Random(1), io.BytesIO(DATA)
    with connect().open(
        (tmp_path / "file").as_uri() if ranges == "local" else server.add("/file", DATA)
    ) as file:
        assert file.size == len(DATA)
        for _ in range(40):
            start, count = chance.randrange(len(DATA) + 9), chance.choice([0, 1, 999, 70_000, 200_000])
            if chance.random() < 0.5:
                assert file.seek(start) == reference.seek(start)
            assert (file.read(count), file.tell()) == (reference.read(count), reference.tell())
            assert b"".join(file.stream(start, start + count)) == DATA[start : start + count]
        file.seek(-5, io.SEEK_END)
        assert file.read() == DATA[-5:]


def test_a_stream_goes_on_from_where_it_broke(server, connect):
    file = connect().open(server.add("/file", DATA))
    server.fail("*", cut_after(1000), status(503), cut_after(1000), cut_after(1000), status(416))
    assert b"".join(file.stream(10, 9000)) == DATA[10:9000]
    assert server.requests[-1].headers["Range"] == "bytes=3010-8999"


def test_a_redirect_is_followed_once_and_again_when_it_expires(server, other, connect):
    server.fail_always("/file", redirect(other.add("/signed", DATA)))
    file = connect().open(f"{server.url}/file")
    assert b"".join(file.stream(0, 9)) == DATA[:9]
    assert len(server.requests) == 1
    other.fail("*", status(403))
    assert b"".join(file.stream(9, 19)) == DATA[9:19]
    assert len(server.requests) == 2


def test_a_file_that_changes_while_it_is_read(server, connect):
    file = connect().open(server.add("/file", DATA))
    server.add("/file", DATA + b"more")
    with pytest.raises(NetworkError, match="changed"):
        file.read(10)


def test_a_missing_hash_is_warned_of_computed_once_and_remembered(server, connect):
    server.publish(NAME, DATA, sha256=False)
    clients = connect(), connect()
    hashes = {client.sha256(client.project("demo")[0]) for client in clients}
    assert hashes == {hashlib.sha256(DATA).hexdigest()}
    assert "gives no hash" in clients[0].reporter.warnings[0]
    assert (clients[1].reporter.warnings, len(server.paths("/files/*"))) == ([], 1)


def test_a_local_files_hash_follows_its_contents(connect, tmp_path):
    for content in (b"one", b"other"):
        (tmp_path / NAME).write_bytes(content)
        file = DistFile(NAME, (tmp_path / NAME).as_uri(), "1.0")
        assert connect().sha256(file) == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("ranges", ["all", "none"])
def test_probing_for_a_file_that_no_page_lists(server, other, connect, tmp_path, ranges):
    other.ranges = ranges
    server.fail("/asset", redirect(other.add("/blob", DATA)))
    for client in (connect(), connect(offline=True)):
        assert client.size_of(f"{server.url}/asset") == len(DATA)
        assert client.size_of(f"{server.url}/absent") is None
        assert client.size_of((tmp_path / "absent").as_uri()) is None
    server.fail("/blocked", sign_in_page())
    with pytest.raises(NetworkError, match="a web page"):
        connect().size_of(f"{server.url}/blocked")


def test_a_probe_takes_only_s3s_403_for_a_missing_file(server, connect):
    server.fail("/s3", status(403, b"<Error><Code>AccessDenied</Code></Error>"))
    assert connect().size_of(f"{server.url}/s3") is None
    server.fail("/asset", status(403, b"blocked"))
    url = server.add("/asset", DATA)
    with pytest.raises(NetworkError, match="403 Forbidden"):
        connect().size_of(url)
    assert connect().size_of(url) == len(DATA)


@pytest.mark.parametrize("place", ["file:///srv/x", "/srv/x", "../x", "git+file:///srv/x"])
def test_a_remote_wheel_cannot_require_a_local_file(server, connect, tmp_path, place):
    harmless = ("a @ https://a.test/a.zip", "b@git+ssh://git@b.test/b", "c ; platform_release == 'x@y'")
    requires = (*harmless, f"x @ {place}")
    server.publish(*make_wheel("demo", "1.0", requires=requires))
    for client in (connect(), connect()):
        assert client.metadata(client.project("demo")[0]).requires_dist == harmless
        assert place in client.reporter.warnings[0]
    local = write_wheel(tmp_path, "demo", "1.0", requires=requires)
    assert connect().metadata(DistFile(NAME, local.as_uri(), "1.0")).requires_dist == requires
