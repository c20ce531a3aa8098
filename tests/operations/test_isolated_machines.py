"""Whole commands in namespaces of their own: no route out, a read-only home, a full disk."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.indexes import indexes  # noqa: F401
from tests.support.wheels import make_wheel

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("no_user_settings")]

TARGET = ["--gpu", "A100", "--driver", "580.95"]
GPUENV = [sys.executable, "-m", "gpuenv"]
ORIGINAL_ENVIRONMENT = dict(os.environ)


@pytest.fixture(autouse=True)
def namespaces():
    probe = ["unshare", "--net", "--mount", "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("needs unshare, and the right to make namespaces")


def cut_off(*command):
    """Run on a machine that has no network device but a dead loopback, and has never had a cache."""
    empty = {
        name: os.path.abspath(f"node-{name}")
        for name in ("GPUENV_CACHE_DIR", "UV_CACHE_DIR", "PIP_CACHE_DIR")
    }
    done = subprocess.run(
        ["unshare", "--net", *command], env=os.environ | empty, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_cut_off(installer):
    assert cut_off(sys.executable, "-c", "import socket; print(socket.if_nameindex())").count("eth") == 0
    if installer == "plain pip":
        subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
        cut_off("env/bin/pip", "install", "--no-index", "-r", "wheels/requirements.txt")
    else:
        options = ["--offline", "--wheelhouse", "wheels", "--venv", "env", "--installer", installer]
        cut_off(*GPUENV, "install", "-r", "gpu.lock", *options, *TARGET)


@pytest.mark.parametrize("installer", ["plain pip", "uv", "pip"])
def test_a_stack_from_both_indexes_installs_with_no_network(gpuenv, indexes, installer):  # noqa: F811
    request = ["torch==2.7.1", "torchvision", "--variant", "cu118"]
    locked = gpuenv("lock", *request, *TARGET, "-o", "gpu.lock", "--wheelhouse", "wheels")
    assert locked.code == 0, locked.err
    install_cut_off(installer)
    script = "import torch, torchvision; print(torch.__version__, torchvision.__version__)"
    assert cut_off("env/bin/python", "-c", script) == "2.7.1+cu118 0.22.1+cu118\n"


@pytest.mark.parametrize("installer", ["plain pip", "uv", "pip"])
def test_real_source_only_packages_install_with_no_network(gpuenv, monkeypatch, installer):
    """docopt is pure Python. crcmod has C, and its wheel from here would not suit glibc 2.17."""
    for name, value in ORIGINAL_ENVIRONMENT.items():
        if name not in os.environ:  # this machine's way to PyPI
            monkeypatch.setenv(name, value)
    request = ["docopt==0.6.2", "crcmod==1.7", "--glibc", "2.17"]
    locked = gpuenv("lock", *request, *TARGET, "-o", "gpu.lock", "--wheelhouse", "wheels")
    assert locked.code == 0, locked.err
    assert list(json.loads(Path("wheels/wheelhouse.json").read_text())["built"]) == [
        "docopt-0.6.2-py2.py3-none-any.whl"
    ]
    install_cut_off(installer)
    assert cut_off("env/bin/python", "-c", "import crcmod, docopt; print(docopt.__version__)") == "0.6.2\n"


def with_tmpfs(folder, options, *command):
    Path(folder).mkdir(exist_ok=True)
    script = 'mount -t tmpfs -o "$1" tmpfs "$2" && shift 2 && exec "$@"'
    mounting = ["unshare", "--mount", "sh", "-c", script, "sh", options, folder]
    return subprocess.run([*mounting, *command], capture_output=True, text=True)


def test_a_read_only_home(server, monkeypatch, tmp_path):
    server.publish(*make_wheel("demo", "1.0"))
    for name in ("GPUENV_CACHE_DIR", "UV_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = with_tmpfs(Path.home(), "ro", *GPUENV, "lock", "demo", "--index-url", server.index_url, *TARGET)
    assert (done.returncode, done.stderr.count("cannot write to the cache")) == (0, 1), done.stderr
    assert "demo==1.0" in done.stdout


def test_a_full_disk_under_the_cache_or_the_wheelhouse(server, monkeypatch):
    server.publish(*make_wheel("demo", "1.0", files={"demo/noise": os.urandom(100_000)}))
    monkeypatch.setenv("GPUENV_CACHE_DIR", "small/cache")
    lock = [*GPUENV, "lock", "demo", "--index-url", server.index_url, *TARGET, "-o", "gpu.lock"]
    done = with_tmpfs("small", "nr_inodes=2", *lock, "--wheelhouse", "wheels")
    assert done.returncode == 0, done.stderr
    before = Path("gpu.lock").read_text()
    done = with_tmpfs("small", "size=32k", *lock, "--wheelhouse", "small/wheels")
    assert (done.returncode, done.stderr.count("error:")) == (3, 1), done.stderr
    assert "No space left on device" in done.stderr
    assert Path("gpu.lock").read_text() == before
