"""A planted secret, given in each place that takes one, reaches no output, lock, log or cache file."""

import os
import re
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import gpuenv as api
from gpuenv.base.errors import NetworkError
from gpuenv.base.masking import expand, forget, hide_setting, mask
from gpuenv.base.text import redact
from gpuenv.settings.model import IndexSettings
from gpuenv.sources.git import Git
from tests.support.indexes import serve_indexes
from tests.support.locks import PYTHON, install_with, installed, run
from tests.support.servers import Answer
from tests.support.wheels import make_wheel

pytestmark = pytest.mark.usefixtures("no_user_settings")

SECRET = "Zq7s3cr3tXw9"
TARGET = ("--gpu", "T4", "--driver", "580.95", "--platform", "linux-x86_64", "--python-version", PYTHON)
LOCKS = ["lock.txt", "pylock.toml", "env.yml", "Dockerfile", "pyproject.toml"]
WHEEL = "demo-1.0-py3-none-any.whl"
# Each place's variables, files and arguments. {path} has the secret in its path, and {login} as a password.
PLACES = {
    "variable in a path": ({"T": SECRET}, {"r.txt": "-i {host}/${{T}}/simple\ndemo"}, []),
    "variable as a password": ({"T": SECRET}, {"r.txt": "-i http://me:${{T}}@{bare}/simple\ndemo"}, []),
    "variable as a URL": ({"T": "{path}/simple"}, {"r.txt": "-i ${{T}}\ndemo"}, []),
    "variable in a wheel's URL": ({"T": SECRET}, {"r.txt": f"demo @ {{host}}/${{{{T}}}}/files/{WHEEL}"}, []),
    "variable in a query": ({"T": SECRET}, {"r.txt": f"demo @ {{host}}/open/files/{WHEEL}?x=${{{{T}}}}"}, []),
    "password in a file": ({}, {"r.txt": "-i {login}/simple\ndemo"}, []),
    "password with a space": ({}, {}, ["-i", f"http://me:{SECRET} {SECRET}@{{bare}}/simple"]),
    "token that the shell filled in": ({"MY_TOKEN": SECRET}, {}, ["-i", "{path}/simple"]),
    "pip's variable": ({"PIP_INDEX_URL": "{path}/simple"}, {}, []),
    "uv's variable": ({"UV_DEFAULT_INDEX": "{login}/simple"}, {}, []),
    "pip.conf": ({"PIP_CONFIG_FILE": "in/p.conf"}, {"p.conf": "[global]\nindex-url = {path}/simple"}, []),
    "uv.toml": ({"UV_CONFIG_FILE": "in/uv.toml"}, {"uv.toml": 'find-links = ["{path}/simple/demo/"]'}, []),
    "gpuenv.toml": ({"GPUENV_CONFIG": "in/g.toml"}, {"g.toml": 'index-url = "{path}/simple"'}, []),
}


@pytest.fixture
def private(server, monkeypatch):
    """An index that wants the secret in the path or the password. Returns the ways to write its address."""
    server.publish(*make_wheel("demo", "1.0"))
    answer = server.answer

    def guarded(path, headers):
        inner = re.sub(rf"^/({SECRET}|open)", "", path)
        if inner == path and not headers["Authorization"]:
            return Answer(401, headers={"WWW-Authenticate": 'Basic realm="index"'})
        return answer(inner, headers)

    server.answer = guarded
    for name in [name for name in os.environ if "INDEX" in name and name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    bare = server.url.removeprefix("http://")
    return {
        "host": server.url,
        "bare": bare,
        "path": f"{server.url}/{SECRET}",
        "login": f"http://me:{SECRET}@{bare}",
    }


def plant(place, private, monkeypatch):
    """Returns the arguments that ask for the package."""
    variables, files, arguments = PLACES[place]
    Path("in").mkdir()
    for name, text in {"r.txt": "demo", **files}.items():
        Path("in", name).write_text(text.format(**private))
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(**private))
    if "@" in files.get("r.txt", "").partition("://")[0] or place == "uv.toml":
        arguments = ["-i", f"{private['host']}/open/none"]
    return ["-r", "in/r.txt", *(word.format(**private) for word in arguments)]


def leaking_files():
    files = [*Path().rglob("*"), *Path(os.environ["GPUENV_CACHE_DIR"]).rglob("*")]
    ours = [path for path in files if path.is_file() and path.parts[0] not in ("in", "venv")]
    return [path for path in ours if SECRET.encode() in path.read_bytes() or SECRET in str(path)]


@pytest.mark.parametrize("place", PLACES)
def test_nothing_shown_or_stored_has_the_secret(gpuenv, private, server, monkeypatch, place):
    request = [*plant(place, private, monkeypatch), *TARGET, "-v"]
    Path("pyproject.toml").write_text('[project]\nname = "a"\nversion = "1"\ndependencies = []\n')
    commands = [["lock", *request, "-o", name] for name in LOCKS]
    commands += [["lock", *request, "--json", "--wheelhouse", "wheels"], ["resolve", *request]]
    commands += [["resolve", *request, "--json"]]
    results = [gpuenv(*command) for command in commands]
    assert [result.err for result in results if result.code] == []
    results += [checked := gpuenv("check", "lock.txt", *TARGET)]
    # A password that only the input file held is not in the lock, so the index refuses `check`.
    assert checked.code == (3 if place in ("password in a file", "password with a space") else 0)
    assert leaking_files() == []

    gpuenv("cache", "clear")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    server.fail_always("*", lambda handler, answer: handler.send_error(401))
    results += [failed := gpuenv("lock", *request, "--json", "--wheelhouse", "more")]
    assert failed.code != 0
    assert [line for r in results for line in (r.out + r.err).splitlines() if SECRET in line] == []


@pytest.mark.parametrize("place", ["variable in a path", "pip's variable"])
@pytest.mark.parametrize("name", ["lock.txt", "pylock.toml"])
def test_a_lock_without_the_secret_installs(gpuenv, private, monkeypatch, place, name):
    assert gpuenv("lock", *plant(place, private, monkeypatch), *TARGET, "-o", name).code == 0
    result = gpuenv("install", "-r", name, *TARGET, "--venv", "venv", "--no-verify", "-v")
    assert (installed("venv"), SECRET in result.out + result.err) == ({"demo": "1.0"}, False), result.err
    if (place, name) == ("variable in a path", "lock.txt"):
        assert install_with("uv", name) == {"demo": "1.0"}


def test_a_dockerfile_takes_the_secret_from_the_build(gpuenv, private, monkeypatch):
    arguments = ("lock", *plant("variable in a path", private, monkeypatch), *TARGET, "-o", "Dockerfile")
    assert gpuenv(*arguments).code == 0
    _, body, step = re.split(r"GPUENV_LOCK.*\n", Path("Dockerfile").read_text())
    Path("gpuenv-requirements.txt").write_text(body)
    Path("in/T").write_text(SECRET)
    monkeypatch.delenv("T")
    command = step.removeprefix("RUN --mount=type=secret,id=T,required ").replace("/run/secrets", "in")
    run("sh", "-c", command.replace("pip install", f"{sys.executable} -m pip install --target site"))
    assert list(Path("site").glob("demo-1.0.dist-info"))


def test_cached_pages_serve_whoever_has_the_token(gpuenv, private, server, monkeypatch):
    arguments = ("lock", *plant("pip's variable", private, monkeypatch), *TARGET, "--format", "pylock")
    first = gpuenv(*arguments)
    server.requests.clear()
    assert (gpuenv(*arguments).out, server.requests) == (first.out, [])
    assert f"/${{TOKEN_127_0_0_1}}/files/{WHEEL}" in first.out


def test_a_token_in_the_torch_index(gpuenv, monkeypatch):
    with serve_indexes() as served:
        answer = served.answer
        served.answer = lambda path, accept: answer(path.removeprefix(f"/{SECRET}"), accept)
        monkeypatch.setenv("UV_DEFAULT_INDEX", served.pypi_url)
        monkeypatch.setenv("GPUENV_TORCH_INDEX", re.sub(r"(:\d+)", rf"\1/{SECRET}", served.torch_url))
        Path("pyproject.toml").write_text('[project]\nname = "a"\nversion = "1"\ndependencies = []\n')
        request = ("torch==2.5.1+cu118", *TARGET, "-v")
        results = [gpuenv("lock", *request, "-o", name) for name in LOCKS]
        results += [gpuenv("resolve", *request), gpuenv("lock", "-o", "pyproject.toml")]
        results += [gpuenv("install", "-r", "lock.txt", *TARGET, "--venv", "venv", "--no-verify")]
    assert [result.err for result in results if result.code or SECRET in result.out + result.err] == []
    assert (installed("venv")["torch"], leaking_files()) == ("2.5.1+cu118", [])


@pytest.mark.parametrize(
    ("line", "variable"),
    [
        ("-i {bare}/${{T}}/simple", "T"),
        (f"-i http://me:a {SECRET}@{{bare}}/simple", "T"),
        (f"http://me:{SECRET} a@{{bare}}/simple", "PIP_EXTRA_INDEX_URL"),
        ("{path}/missing.txt", "PIP_CONSTRAINT"),
    ],
)
def test_a_mistake_is_quoted_without_the_secret(gpuenv, private, monkeypatch, line, variable):
    line, in_file = line.format(**private), variable == "T"
    monkeypatch.setenv(variable, SECRET if in_file else line)
    Path("r.txt").write_text(f"demo\n{line}" if in_file else "demo")
    result = gpuenv("resolve", "-r", "r.txt", "-i", f"{private['host']}/open/simple", *TARGET, "--json")
    assert (result.code in (2, 3), SECRET in result.out + result.err) == (True, False), result.err


def test_a_checkout_does_not_hold_the_token(monkeypatch):
    monkeypatch.setenv("T", SECRET)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    url = expand("http://me:${T}@127.0.0.1:1/${T}/lab/tool.git")
    git = Git(url, IndexSettings())
    with pytest.raises(NetworkError):
        git.check_out("0" * 40, Path("tree"))
    assert (Path("tree/.git/config").is_file(), leaking_files()) == (True, [])
    assert git._run("ls-remote", "--get-url", "origin", cwd=Path("tree")).stdout.strip() == url


def test_the_librarys_errors_have_no_secret(private, server, monkeypatch):
    plant("pip's variable", private, monkeypatch)
    server.fail_always("*", lambda handler, answer: handler.send_error(401))
    with pytest.raises(api.GpuenvError) as raised:
        api.resolve("demo", gpus="T4", driver="580.95", python_version=PYTHON)
    assert private["bare"] in str(raised.value)
    assert SECRET not in f"{raised.value!r} {raised.value} {raised.value.hints}"


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/artifactory/api/pypi/ml-team/simple", None),
        ("/api/v4/projects/1234/packages/pypi/simple", None),
        ("/MyOrg/_packaging/Feed/pypi/simple/", None),
        ("/root/pypi/+simple/", None),
        (f"/whl/{quote('torch-2.1.0+cu118.html')}", None),
        ("/aB3dE6gH9jK2mN5p/lab/python/simple", "/${TOKEN_H_EXAMPLE}/lab/python/simple"),
        ("/t/abc/simple?code=a1b2", "/t/${TOKEN_H_EXAMPLE}/simple?code=${TOKEN_H_EXAMPLE_2}"),
    ],
)
def test_ordinary_words_in_a_setting_are_no_token(path, shown):
    forget()
    hide_setting(f"https://h.example{path}")
    assert mask(f"at https://h.example{path}") == f"at https://h.example{shown or path}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:a b@h/simple", "https://h/simple"),
        ("git+https://me:a/b@h/x", "git+https://h/x"),
        ("https://me:${T}@b@h/x", "https://h/x"),
        ("https://me:${T}@h/x?token=${T}", None),
        ("git+https://h:8443/x@main", None),
        ("http://h:8080 has no x @ y", None),
    ],
)
def test_a_password_that_nobody_escaped(text, shown):
    assert redact(text) == (shown or text)
