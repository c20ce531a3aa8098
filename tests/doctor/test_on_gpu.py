"""On a real GPU, with a working CUDA torch beside the Python that runs the tests."""

import shutil
import subprocess
import sys

import pytest

from gpuenv.environment.discovery import find_environment
from gpuenv.hardware.local.machine import detect_local
from tests.doctor.sites import Site
from tests.support.environments import make_venv

pytestmark = pytest.mark.gpu

KERNEL = """
#include <c10/cuda/CUDAException.h>
#include <string>

__global__ void fill(float* values) { values[threadIdx.x] = 7; }

extern "C" const char* launch(float* values) {
  static std::string error;
  try {
    fill<<<1, 4>>>(values);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return nullptr;
  } catch (const std::exception& failure) {
    return (error = failure.what()).c_str();
  }
}
"""
MODULE = """
import ctypes, os, torch

def check(error, function, arguments):
    if error:
        raise RuntimeError(error.decode())

_C = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "_C.so"))
_C.launch.restype, _C.launch.errcheck = ctypes.c_char_p, check

def sevens():
    values = torch.zeros(4, device="cuda")
    _C.launch(ctypes.c_void_p(values.data_ptr()))
    return values.tolist()
"""


def with_extension(folder, architecture):
    """A venv that sees this Python's torch, and holds an extension compiled against it."""
    torch = find_environment(sys.executable).distributions()["torch"].root / "torch"
    site = Site(make_venv(folder / "venv"))
    (site.folder / "torch.pth").write_text(str(torch.parent))
    (folder / "fill.cu").write_text(KERNEL)
    command = [
        "nvcc",
        "-shared",
        "-std=c++20",
        "-Xcompiler=-fPIC",
        "-cudart=shared",
        "fill.cu",
        "-o",
        "_C.so",
    ]
    command += [f"-gencode=arch=compute_{architecture},code=sm_{architecture}", f"-I{torch}/include"]
    subprocess.run([*command, f"-L{torch}/lib", "-lc10", "-lc10_cuda"], cwd=folder, check=True)
    site.add("sevens", "1.0", {"sevens/__init__.py": MODULE, "sevens/_C.so": (folder / "_C.so").read_bytes()})
    return site.env


def test_the_healthy_environment_is_clean_and_launches_a_kernel(diagnose):
    result = diagnose(sys.executable, "--run", "--strict", gpu=None)
    assert result.problems == []
    assert "torch" in result.json["verified"]["imported"]
    launched = [gpu["capability"] for gpu in result.json["verified"]["launched"]]
    assert launched == [str(gpu.capability) for gpu in detect_local().gpus] != []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("fits", [True, False])
def test_the_verdict_on_an_extension_is_what_the_gpu_does(diagnose, gpuenv, tmp_path, fits):
    major, minor = detect_local().gpus[0].capability
    env = with_extension(tmp_path, f"{major}{minor}" if fits else "80" if major != 8 else "90")
    launch = [env.executable, "-c", "import sevens; print(sevens.sevens())"]
    real = subprocess.run(launch, capture_output=True, text=True)
    found = diagnose(env.prefix, gpu=None).found
    if fits:
        assert (real.stdout, found) == ("[7.0, 7.0, 7.0, 7.0]\n", [])
    else:
        assert "no kernel image" in real.stderr
        assert found == [("no-kernel", "sevens")]
        explained = gpuenv("explain", "--json", stdin=real.stderr).json["problems"]
        assert [(problem["code"], problem["package"]) for problem in explained] == found
