import os
import shutil
import sys
import tempfile

import pytest

from gpuenv.builder.toolchain import compilers
from tests.support.builds import DEMO, fake_toolkit_files, fake_torch_environment, write_tree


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


@pytest.fixture(scope="session")
def fake_toolkit(tmp_path_factory):
    """CUDA 12.9, which takes any g++ up to 14."""
    return write_tree(tmp_path_factory.mktemp("cuda"), fake_toolkit_files("12.9"))


@pytest.fixture(scope="session")
def fake_env(tmp_path_factory):
    return fake_torch_environment(tmp_path_factory.mktemp("env"))


@pytest.fixture
def demo(tmp_path):
    write_tree(tmp_path, {"gpuenv.toml": "[companions.demo.build]\ngpu_code = true\n"})
    return write_tree(tmp_path / "demo", DEMO)


@pytest.fixture
def build(gpuenv, bare_machine, fake_toolkit, fake_env, monkeypatch):
    """`gpuenv build` with the stand-ins for nvcc and torch; for an A30 unless a GPU is named."""
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit))

    def run(*arguments):
        gpu = [] if "--gpu" in arguments else ["--gpu", "A30"]
        return gpuenv("build", "-o", "out", "--python", fake_env, "--no-index", *gpu, *arguments)

    return run
