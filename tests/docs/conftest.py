import pytest

from gpuenv.doctor import loader
from gpuenv.hardware.local import driver
from tests.support.nvml import FakeComputer, FakeGpu


@pytest.fixture
def computer(tmp_path_factory, monkeypatch):
    """The reader's: an A100 behind a stand-in nvidia-smi, an empty home, and no CUDA toolkit."""
    root = tmp_path_factory.mktemp("root")
    computer = FakeComputer(root, None, monkeypatch)
    computer.smi(FakeGpu("NVIDIA A100-SXM4-80GB", "8.0"), driver="580.95.05", cuda="13.0")
    monkeypatch.setenv("HOME", str(root / "home"))
    monkeypatch.setenv("CUDA_HOME", str(root / "no-cuda"))
    # The commands run in this process, which would find the real machine's libraries.
    monkeypatch.setattr(driver, "_has_nvml", lambda: False)
    monkeypatch.setattr(loader, "_CACHE_FILE", str(root / "no-cache"))
    monkeypatch.setattr(loader, "_DEFAULT_FOLDERS", ())
    return computer
