"""`gpuenv build`, stopped before each thing that it writes or starts, in a real process."""

import hashlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuenv.base import store
from tests.support.builds import DEMO, commit_tree, gpu_code, redirect_git, snapshot, tar_of, write_tree

WHEEL = "demo-1.0-py3-none-any.whl"

# Signals itself before its nth step. Filling one scratch folder is one step, as is asking the compilers.
# The cache's small entries are left to the same test of `lock`.
SIGNALLED = """
import itertools, os, re, sys
from gpuenv.cli.main import main
step, number, counter, last = int(sys.argv.pop(1)), int(sys.argv.pop(1)), itertools.count(), None
def hook(event, arguments):
    global last
    opens = event == "open" and isinstance(arguments[0], str) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not (opens or event in ("os.rename", "os.mkdir", "shutil.rmtree", "subprocess.Popen")):
        return
    path = str(arguments[0])
    if path == os.devnull or ".entry." in path or (event == "os.mkdir" and os.path.isdir(path)):
        return
    scratch = event in ("open", "os.mkdir") and re.match(r".*?/(gpuenv-build-[^/]+|[^/]+\\.tmp)/", path)
    asks = event == "subprocess.Popen" and path.endswith(("nvcc", "g++"))
    this = scratch[0] if scratch else "asks" if asks else object()
    if this != last and next(counter) == step:
        os.write(2, f"signalled at {event} {path}\\n".encode())
        os.kill(os.getpid(), number)
    last = this
sys.addaudithook(hook)
main()
"""


@pytest.fixture
def source(request, demo, tmp_path, monkeypatch):
    if request.param == "sdist":
        data = tar_of(DEMO, "demo-1.0")
        url = request.getfixturevalue("server").add("/demo-1.0.tar.xz", data)
        return f"{url}#sha256={hashlib.sha256(data).hexdigest()}"
    if request.param == "git":
        commit_tree(tmp_path / "hub/demo", DEMO)
        redirect_git(tmp_path / "hub", monkeypatch)
        return "git+https://git.invalid/demo"
    return "./demo"


def leftovers():
    unfinished = filter(Path.is_dir, Path(os.environ["GPUENV_CACHE_DIR"]).rglob("*.tmp"))
    return [*unfinished, *Path(os.environ["TMPDIR"]).iterdir(), *Path("out").glob(".*")]


@pytest.mark.compile
@pytest.mark.parametrize(
    ("source", "number"),
    [("folder", signal.SIGINT), *((source, signal.SIGKILL) for source in ("folder", "sdist", "git"))],
    indirect=["source"],
)
def test_a_build_can_be_stopped_at_any_step(build, demo, fake_env, source, number):
    out = Path("out")
    arguments = ["build", source, "-o", out, "--python", fake_env, "--no-index", "--gpu", "A30"]
    users_files = snapshot(demo) | snapshot(fake_env)
    for step in itertools.count():
        for folder in (os.environ["GPUENV_CACHE_DIR"], out):
            shutil.rmtree(folder, ignore_errors=True)
        command = [sys.executable, "-Bc", SIGNALLED, step, int(number), *arguments]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        where, _, said = done.stderr.partition("signalled")[2].partition("\n")
        if not where:
            assert done.returncode == 0, done.stderr
            break
        if number == signal.SIGINT:
            assert (done.returncode, said, leftovers()) == (130, "error: interrupted\n", []), where
        else:
            assert (done.returncode, said) == (-number, ""), where
        assert all(gpu_code(wheel) == {"8.0, 8.0 PTX"} for wheel in out.glob("*.whl")), where
        assert snapshot(demo) | snapshot(fake_env) == users_files, where

        again = build(source)
        assert again.code == 0, (where, again.err)
        assert (gpu_code(out / WHEEL), leftovers()) == ({"8.0, 8.0 PTX"}, []), where
        if source != "./demo" and where.endswith("nvcc"):
            break  # the source is here, and the rest is as for a folder
    assert step > 10


@pytest.mark.parametrize("names", [[], ["starting"], ["lock", "objects"]])
def test_the_work_folder_of_a_dead_process_is_removed_and_a_living_ones_is_not(tmp_path, names):
    with subprocess.Popen([sys.executable, "-Sc", ""]) as ended:
        pass
    with store.work_folder(tmp_path) as living:
        dead = living.with_name(living.name.replace(f"-{os.getpid()}.", f"-{ended.pid}."))
        starting = living.with_suffix(".new")
        for folder in (dead, starting):
            folder.mkdir()
        write_tree(dead, dict.fromkeys(names, ""))
        with store.work_folder(tmp_path) as new:
            assert set(tmp_path.glob(".gpuenv-build-*")) == {living, starting, new}
