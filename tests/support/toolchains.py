"""A machine without CUDA compilers."""

import os
import shutil
import sys
import tempfile

import pytest

from gpuenv.builder.toolchain import compilers


@pytest.fixture
def bare_machine(tmp_path_factory, monkeypatch):
    """A machine with g++ and git, on which no nvcc is found and none can be fetched."""
    if sys.platform != "linux" or not all(map(shutil.which, ("g++", "git"))):
        pytest.skip("needs Linux with g++ and git")
    tools = tmp_path_factory.mktemp("path") / "bin"
    tools.mkdir()
    for name in ("g++", "gcc", "as", "ld", "git", "sh", "sed", "basename", "uname", "env"):
        (tools / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setenv("GPUENV_CONDA_CHANNEL", "none")
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
    monkeypatch.setattr(tempfile, "tempdir", os.environ["TMPDIR"])
    monkeypatch.setattr(compilers, "USUAL_CUDA_HOMES", ())
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CXX", "CC", "MAX_JOBS"):
        monkeypatch.delenv(name, raising=False)
    return tools
