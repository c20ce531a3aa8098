import shutil
import subprocess
import sys

from gpuenv.binaries.reader import read_library
from gpuenv.builder.relocation import RESERVED_RUN_PATH, relocate
from gpuenv.builder.toolchain.cuda_home import Toolchain
from gpuenv.builder.torch_build import TorchBuild


def link(path, code, *needed, run_path="$ORIGIN"):
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-Wl,-rpath,{run_path}", "-o", path]
    subprocess.run(["gcc", *flags, "-xc", "-", "-xnone", *needed], input=code.encode(), check=True)
    return path


def test_a_wheel_loads_after_its_toolchain_is_gone(bare_machine, tmp_path):
    site, tools, wheel = tmp_path / "site", tmp_path / "toolchains", tmp_path / "wheel"
    fortran = link(tools / "libgfortran.so.5", "int one() { return 1; }")
    blas = link(tools / "libopenblas.so.0", "int one(); int ten() { return 10 * one(); }", fortran)
    cudart = link(site / "nvidia/cuda_runtime/lib/libcudart.so.11.0", "int two() { return 2; }")
    code = "int ten(), two(); int answer() { return ten() + two(); }"
    extension = link(wheel / "demo/_C.so", code, blas, cudart, run_path=f"{tools}:/kept:{RESERVED_RUN_PATH}")
    (wheel / "demo-1.0.dist-info").mkdir()

    torch = TorchBuild(site / "torch", "1.13.1", None, (), 14, frozenset(), False)
    bundle = relocate(wheel, Toolchain(None, runtime_dirs=[tools]), torch, [tools])

    assert sorted(path.name for path in bundle.iterdir()) == [fortran.name, blas.name]
    library = read_library(extension)
    assert library.runpath + library.rpath == (
        "/kept",
        "$ORIGIN/../demo.libs",
        "$ORIGIN/../nvidia/cuda_runtime/lib",
    )
    shutil.rmtree(tools)
    shutil.copytree(wheel, site, dirs_exist_ok=True)
    load = "import ctypes; print(ctypes.CDLL('site/demo/_C.so').answer())"
    assert subprocess.check_output([sys.executable, "-Sc", load], text=True) == "12\n"
