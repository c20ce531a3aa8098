"""A CMake project that compiles for the CPU unless told otherwise, with real nvcc and NVIDIA's wheels."""

import subprocess
import sys

import pytest

from gpuenv.binaries.reader import read_library
from tests.support.builds import tar_of, write_tree

PROJECT = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "tiny"
        version = "1.0"
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(tiny CXX)
        option(TINY_CUDA "" OFF)
        if(TINY_CUDA)
          find_package(CUDAToolkit REQUIRED)
          enable_language(CUDA)
          add_library(tiny SHARED gpu.cu)
          target_link_libraries(tiny PRIVATE CUDA::cudart CUDA::cublas)
          add_library(driver SHARED driver.cpp)
          target_link_libraries(driver PRIVATE CUDA::cuda_driver)
          set_target_properties(tiny PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH TRUE)
          install(TARGETS tiny driver DESTINATION tiny/lib)
        endif()
    """,
    "gpu.cu": """
        #include <cublas_v2.h>
        __global__ void kernel(float* x) { *x = 1; }
        extern "C" int blas_major() { int major; cublasGetProperty(MAJOR_VERSION, &major); return major; }
    """,
    "driver.cpp": "#include <cuda.h>\nint start() { return cuInit(0); }\n",
    "tiny/__init__.py": """
        import ctypes
        lib = ctypes.CDLL(__path__[0] + "/lib/libtiny.so")
    """,
}
SETTINGS = """
    [companions.tiny]
    sdist = true
    cuda_libraries = ["nvidia-cuda-runtime", "nvidia-cublas"]
    build.gpu_code = true
    build.cmake_arguments = ["-DTINY_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES={numbers}"]
"""


@pytest.mark.compile
def test_a_cmake_project_is_built_for_the_gpus_and_loads_the_wheels_cublas(gpuenv, tmp_path):
    write_tree(tmp_path, {"gpuenv.toml": SETTINGS, "links/tiny-1.0.tar.gz": tar_of(PROJECT, "tiny-1.0")})
    target = ["--gpu", "A100", "--gpu", "RTX 5090", "--driver", "580", "--find-links", "links"]
    result = gpuenv("install", "tiny", "--venv", "env", "--python", sys.executable, *target, "--json")
    assert result.code == 0, result.err
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert not (site / "torch").exists()
    code = read_library(site / "tiny/lib/libtiny.so").code
    assert {str(arch.capability) for arch in code.sass} == {"8.0", "12.0"}
    script = "import tiny; print(tiny.lib.blas_major(), open('/proc/self/maps').read())"
    loaded = subprocess.check_output([tmp_path / "env/bin/python", "-c", script], text=True)
    assert loaded.startswith("13 ")
    assert f"{site}/nvidia/cu13/lib/libcublas.so.13" in loaded
    assert "Requires-Dist: nvidia-cublas==13.*" in (site / "tiny-1.0.dist-info/METADATA").read_text()
    assert gpuenv("build", "tiny", "--python", "env", *target, "--json").json["cached"]
    assert gpuenv("lock", "tiny", *target, "-o", "lock.txt", "--wheelhouse", "wheels").code == 0
    offline = ["--wheelhouse", "wheels", "--offline", *target[:6]]
    result = gpuenv("install", "-r", "lock.txt", "--venv", "other", *offline)
    assert result.code == 0, result.err
    subprocess.run([tmp_path / "other/bin/python", "-c", "import tiny"], check=True)
