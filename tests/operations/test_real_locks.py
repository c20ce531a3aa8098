"""Locks of real packages from PyPI."""

import shutil
import sys
from pathlib import Path

import pytest

from gpuenv.formats.read.lockfile import read_lock
from tests.support.builds import SM_75_ONLY, gpu_code, write_tree
from tests.support.locks import PYTHON, install_with, run, versions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stacks are Linux's")


@pytest.mark.big
@pytest.mark.parametrize("name", ["requirements.lock", "pylock.toml"])
def test_uv_installs_a_real_stack_for_a_p40(gpuenv, name):
    target = ("--gpu", "Tesla P40", "--driver", "535.183", "--python-version", PYTHON)
    assert gpuenv("lock", "torch", "torchvision", *target, "-o", name).code == 0
    assert install_with("uv", name) == versions(name)
    code = "import torch, torchvision; print(torch.__version__, torch._C._cuda_getArchFlags())"
    assert run("venv-uv/bin/python", "-c", code).stdout.startswith("2.7.1+cu126 sm_50 sm_60")
    assert gpuenv("check", name, "--gpu", "RTX 5090").code == 1


@pytest.mark.compile
def test_a_wheelhouse_holds_a_source_build_for_the_target(gpuenv):
    write_tree(Path("doubler"), SM_75_ONLY)
    target = ("--gpu", "A30", "--driver", "580.95", "--python-version", PYTHON)
    result = gpuenv(
        "lock", "./doubler", "torch==2.14.1", *target, "-o", "Dockerfile", "--wheelhouse", "wheels"
    )
    try:
        assert result.code == 0, result.err
        assert [p.name for p in read_lock(Path("Dockerfile")).packages if p.source == "build"] == ["doubler"]
        assert "--no-index -r ./wheels/requirements.txt" in Path("Dockerfile").read_text()
        assert gpu_code(next(Path("wheels").glob("doubler-*.whl"))) == {"8.0, 8.0 PTX"}
        assert "doubler==1.0" in Path("wheels/requirements.txt").read_text()
        assert not list(Path("wheels").glob(".building*"))
    finally:
        shutil.rmtree("wheels", ignore_errors=True)
