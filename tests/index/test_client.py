import subprocess
import sys
import threading
import time

import pytest

from gpuenv.base import cache
from gpuenv.base.errors import NetworkError
from gpuenv.index.client import IncompleteListingError
from tests.support.servers import redirect, sign_in_page, status
from tests.support.wheels import make_wheel, write_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")

DEMO = make_wheel("demo", "1.0")
LINK = f'<a href="{DEMO[0]}">'


def versions(files):
    return [file.version for file in files]


@pytest.fixture
def later(monkeypatch):
    now = time.time

    def set_clock(seconds):
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return set_clock


@pytest.mark.parametrize("as_json", [False, True])
def test_a_project_is_listed_from_html_and_json(server, connect, as_json):
    server.json = as_json
    url = server.publish(*make_wheel("my-demo", "1.0"), sidecar=True)
    server.publish(*make_wheel("my-demo", "2.0"), sha256=False, yanked=True)
    first, second = connect().project("My_Demo")
    assert (first.url, len(first.sha256), first.has_metadata, first.yanked) == (url, 64, True, False)
    assert (second.sha256, second.has_metadata, second.yanked) == (None, False, True)
    assert first.upload_time == ("2024-05-06T07:08:09Z" if as_json else None)
    assert server.requests[0].headers["User-Agent"].startswith("gpuenv/")


def test_a_flat_page_is_filtered_by_project(server, connect):
    url = server.add("/all.html", f'{LINK}<a href="demo_extra-3.0.tar.gz">')
    client = connect()
    assert versions(client.page(url, "Demo")) == ["1.0"]
    assert versions(client.page(url)) == ["1.0", "3.0"]
    assert client.page(url, "absent") == []
    assert len(server.requests) == 1


def test_links_are_relative_to_where_a_redirect_ends(server, other, connect):
    server.fail("/simple/demo/", redirect(other.add("/moved/", LINK)))
    assert connect().project("demo")[0].url == f"{other.url}/moved/{DEMO[0]}"


@pytest.mark.parametrize("code", [403, 404])
def test_a_missing_page_is_none(server, connect, code):
    server.fail_always("*", status(code, b"<Error><Code>AccessDenied</Code></Error>"))
    client = connect()
    assert client.page(f"{server.index_url}/demo/") is None
    assert client.project("demo") == []
    assert connect().project("demo") == []
    assert (len(server.requests), client.reporter.warnings) == (1, [])


def test_a_firewalls_403_is_warned_of_and_not_remembered(server, connect):
    server.publish(*DEMO)
    server.fail("*", status(403, b"blocked"))
    client = connect()
    assert client.project("demo") == []
    assert "403 Forbidden" in client.reporter.warnings[0]
    assert client.degraded_fetches == client.reporter.warnings
    with pytest.raises(NetworkError, match="offline"):
        connect(offline=True).project("demo")
    assert versions(connect().project("demo")) == ["1.0"]


def test_a_warm_run_makes_no_request_and_does_not_import_requests(server, connect):
    server.publish(*DEMO)
    client = connect()
    client.metadata(client.project("demo")[0])
    before = len(server.requests)
    script = """if True:
        import sys
        early = set(sys.modules)
        from gpuenv.index.client import IndexClient
        from gpuenv.settings.indexes import load_index_settings
        client = IndexClient(load_index_settings(index_url=sys.argv[1]))
        [file] = client.project("demo")
        client.metadata(file)
        print(file.version, sys.modules.keys() & {"requests", "ssl", "zipfile"} - early)
    """
    command = [sys.executable, "-c", script, server.index_url]
    assert subprocess.check_output(command, text=True) == "1.0 set()\n"
    assert len(server.requests) == before


@pytest.mark.parametrize(
    ("path", "control", "age", "statuses"),
    [
        ("/whl/demo/", None, 590, [200]),
        ("/whl/demo/", None, 610, [200, 304]),
        ("/whl/demo/", None, -3600, [200, 304]),
        ("/whl/demo/", "public, max-age=3600", 3000, [200]),
        ("/whl/demo/", "s-maxage=999, max-age=5", 10, [200, 304]),
        ("/whl/demo/", "no-cache", 0, [200, 304]),
        ("/whl/nightly/cpu/demo/", "max-age=600", 0, [200, 304]),
        ("/whl/test/demo/", None, 0, [200, 304]),
    ],
)
def test_freshness(server, connect, later, path, control, age, statuses):
    url = server.add(path, LINK, **({"Cache_Control": control} if control else {}))
    connect().page(url)
    later(age)
    assert versions(connect().page(url)) == ["1.0"]
    assert [seen.status for seen in server.requests] == statuses


def test_revalidation_renews_a_page_and_finds_new_files(server, connect, later):
    server.publish(*DEMO)
    for age in (0, 700, 800):
        later(age)
        connect().project("demo")
    server.publish(*make_wheel("demo", "2.0"))
    later(1400)
    assert versions(connect().project("demo")) == ["1.0", "2.0"]
    assert [seen.status for seen in server.requests] == [200, 304, 200]


@pytest.mark.parametrize("fault", [status(503), status(403), sign_in_page()])
def test_a_stale_copy_comes_with_a_warning(server, connect, later, fault):
    server.publish(*DEMO)
    connect().project("demo")
    later(700)
    server.fail_always("*", fault)
    client = connect()
    assert versions(client.project("demo")) == ["1.0"]
    [warning] = client.reporter.warnings
    assert "may be out of date" in warning


def test_offline_uses_any_copy_and_never_asks(server, connect, later):
    url = server.publish(*DEMO)
    connect().project("demo")
    later(10**7)
    client = connect(offline=True)
    assert versions(client.project("demo")) == ["1.0"]
    for action in (lambda: client.project("absent"), lambda: client.open(url), lambda: client.get(url)):
        with pytest.raises(NetworkError, match="offline"):
            action()
    assert len(server.requests) == 1


def test_a_corrupt_entry_is_fetched_again(server, connect):
    server.publish(*DEMO)
    connect().project("demo")
    [entry] = cache.cache_dir().glob("pages/*")
    entry.write_bytes(entry.read_bytes().replace(b'"1.0"', b'"7.0"'))
    assert versions(connect().project("demo")) == ["1.0"]


def test_local_folders_pages_and_indexes(tmp_path, connect):
    write_wheel(tmp_path / "my wheels #1", "demo", "1.0+cpu")
    wheel = write_wheel(tmp_path / "pool", "demo", "2.0")
    (tmp_path / "simple/demo").mkdir(parents=True)
    (tmp_path / "simple/demo/index.html").write_text(f'<a href="../../pool/{wheel.name}">')
    (tmp_path / "links.html").write_text('<a href="demo-3.0.tar.gz">')
    client = connect(index_url="simple", find_links=["my wheels #1", "links.html"], offline=True)
    files = client.project("demo")
    assert versions(files) == ["1.0+cpu", "3.0", "2.0"]
    assert client.get(files[2].url) == wheel.read_bytes()
    assert client.metadata(files[0]).requires_dist == ()
    assert client.project("absent") == []


def test_an_index_that_fails_is_not_passed_over(server, other, connect):
    server.publish(*DEMO)
    other.fail_always("*", status(500))
    with pytest.raises(IncompleteListingError, match="500") as caught:
        connect(extra_index_urls=[other.index_url]).project("demo")
    assert versions(caught.value.files) == ["1.0"]


def test_threads_share_one_request_for_a_page(server, connect):
    server.publish(*DEMO)
    server.delay = 0.05
    client = connect()
    futures = [client.submit(client.project, "demo") for _ in range(20)]
    assert all(versions(future.result()) == ["1.0"] for future in futures)
    assert len(server.requests) == 1


def test_requests_run_at_the_same_time(server, connect):
    everybody = threading.Barrier(8, timeout=20)
    server.fail_always("*", lambda handler, answer: (everybody.wait(), handler.deliver(answer)))
    client = connect()
    futures = [client.submit(client.project, f"demo{number}") for number in range(8)]
    assert [future.result() for future in futures] == [[]] * 8


def test_one_connection_serves_many_requests_and_they_are_counted(server, connect):
    server.publish(*DEMO)
    client = connect()
    [file] = client.project("demo")
    client.project("absent")
    client.metadata(file)
    client.get(file.url)
    assert len({seen.port for seen in server.requests}) == 1
    assert (client.traffic.requests, client.traffic.bytes) == (4, sum(seen.size for seen in server.requests))
    assert "requests so far: 4," in client.reporter.details[-1]


def test_tasks_may_wait_for_tasks(connect):
    client = connect()

    def depth(left):
        return left and 1 + client.submit(depth, left - 1).result(timeout=30)

    assert depth(100) == 100


def test_a_background_task_does_not_delay_the_exit():
    script = "import time; from gpuenv.base.tasks import submit; submit(time.sleep, 600)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60, check=False).returncode == 0
