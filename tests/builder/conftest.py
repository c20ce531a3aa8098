import pytest

from tests.support.builds import DEMO, fake_toolkit_files, fake_torch_environment, write_tree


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
