"""Compiles two ATen kernels for one GPU with gpuenv, and by hand for that GPU and for torch's whole list.

It uses this Python's torch if it has one, else torch 2.14.1 from PyPI, and needs CUDA 13.
"""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks._harness import print_table, print_targets
from tests.support.builds import SM_75_ONLY, cuda_13_home, gpu_code, torch_environment, write_tree

ON_REQUEST = True
RUNS = 3

ATEN_KERNEL = """
    #include <ATen/ATen.h>
    #include <ATen/cuda/CUDAContext.h>

    template <typename T> __global__ void NAME_kernel(T* values, int64_t count) {
        int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < count) values[i] = values[i] * values[i];
    }

    void NAME(at::Tensor x) {
        AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "NAME", [&] {
            auto stream = at::cuda::getCurrentCUDAStream();
            NAME_kernel<<<(x.numel() + 63) / 64, 64, 0, stream>>>(x.data_ptr<scalar_t>(), x.numel());
        });
    }
"""
PROJECT = {
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        extension = CUDAExtension("doubler._C", ["first.cu", "second.cu"])
        setup(name="doubler", version="1.0", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
    """,
    "first.cu": ATEN_KERNEL.replace("NAME", "first"),
    "second.cu": ATEN_KERNEL.replace("NAME", "second"),
}
ASK_TORCH = """
import glob, os, re, torch
flags = re.findall(r"(sm|compute)_(\\d+)(\\d)", torch._C._cuda_getArchFlags())
print(torch.__version__)
print(";".join(f"{major}.{minor}" + "+PTX" * (kind == "compute") for kind, major, minor in flags))
print(os.pathsep.join(glob.glob(os.path.join(torch.__path__[0], "..", "nvidia", "*", "include"))))
"""


def seconds(command, folder, **variables):
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return time.perf_counter() - start


def measure(root, python):
    version, whole_list, headers = subprocess.check_output([python, "-c", ASK_TORCH], text=True).split("\n")[
        :3
    ]
    common = {"MAX_JOBS": "1", "GPUENV_CACHE_DIR": str(root / "cache"), "GPUENV_CUDA_ARCHIVES": "none"}

    def with_gpuenv(source):
        options = ["--python", python, "--gpu", "A100", "--driver", "580", "-o", root / "ours"]
        return seconds([sys.executable, "-m", "gpuenv", "build", source, *options], None, **common)

    def by_hand(architectures):
        source = write_tree(root / "by-hand", PROJECT)
        settings = {"TORCH_CUDA_ARCH_LIST": architectures, "CPATH": headers, **common}
        settings["CUDA_HOME"] = cuda_13_home()
        taken = seconds([python, "setup.py", "bdist_wheel"], source, **settings)
        code = gpu_code(next(source.glob("dist/*.whl")))
        shutil.rmtree(source)
        return taken, *code

    with_gpuenv(write_tree(root / "warm-up", SM_75_ONLY))  # fills the disk's cache, and tries the compilers
    turns = []
    for turn in range(RUNS):
        project = write_tree(root / "project", PROJECT | {"turn": str(turn)})  # so that it is not cached
        turns.append((with_gpuenv(project), by_hand("8.0+PTX")))
    ours, (one, one_code) = map(statistics.median_low, zip(*turns, strict=True))
    (our_code,) = gpu_code(next((root / "ours").glob("*.whl")))
    again = with_gpuenv(project)
    whole, whole_code = by_hand(whole_list)
    print_table(
        [f"one job, torch {version}", "GPU code", "seconds"],
        [
            ["`setup.py`, torch's whole list", whole_code, f"{whole:.1f}"],
            ["`setup.py`, one GPU", one_code, f"{one:.1f}"],
            ["`gpuenv build`", our_code, f"{ours:.1f}"],
            ["`gpuenv build`, cached", our_code, f"{again:.1f}"],
        ],
    )
    print_targets(
        [("gpuenv / the whole list", ours / whole, 0.5), ("gpuenv / one GPU by hand", ours / one, 1.05)]
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        python = sys.executable
        if not importlib.util.find_spec("torch"):
            python = (
                torch_environment(Path(folder, "env"), python, "torch==2.14.1", "numpy") / "bin" / "python"
            )
        measure(Path(folder), python)
