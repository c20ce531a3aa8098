"""Real nvcc, real torch and real packages. All of them take about an hour on two cores."""

import importlib.util
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from gpuenv.binaries.wheel import read_wheel_file
from gpuenv.builder.toolchain import compilers
from tests.support.builds import (
    BINDING,
    KERNEL,
    SM_75_ONLY,
    cuda_13_home,
    gpu_code,
    snapshot,
    torch_environment,
    write_tree,
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("real")


@pytest.fixture(autouse=True)
def one_cache(isolated, shared, monkeypatch):
    monkeypatch.setenv("GPUENV_CACHE_DIR", str(shared / "cache"))


@pytest.fixture(scope="module")
def torch_214(shared):
    return torch_environment(shared / "torch-2.14", sys.executable, "torch==2.14.1", "numpy")


@pytest.fixture(scope="module")
def torch_27(shared):
    return torch_environment(shared / "torch-2.7", sys.executable, "torch==2.7.1", "numpy")


@pytest.fixture
def python(request):
    """One that has torch: this one on a GPU machine without a network."""
    has_torch = importlib.util.find_spec("torch")
    return sys.executable if has_torch else request.getfixturevalue("torch_214") / "bin" / "python"


@pytest.fixture
def build(gpuenv):
    def run(source, env, *options):
        result = gpuenv("build", source, "--python", env, "-o", "out", "--json", *options)
        assert result.code == 0, result.err
        return Path(result.json["wheel"]), result.err

    return run


def run_with(python, wheel, code):
    """Run code with a wheel unpacked in the current folder."""
    folder = Path(f"site-{time.monotonic_ns()}")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return subprocess.run([python, "-Bc", code], cwd=folder, capture_output=True, text=True)


def assert_imports(env, wheel, code):
    finished = run_with(env / "bin" / "python", wheel, code)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.compile
def test_sm_75_becomes_a30_and_h100_with_cuda_13_from_pypi(build, torch_214, tmp_path, monkeypatch):
    monkeypatch.setattr(compilers, "USUAL_CUDA_HOMES", ())
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    wheel, progress = build(
        write_tree(tmp_path / "doubler", SM_75_ONLY), torch_214, "--gpu", "A30", "--gpu", "H100"
    )
    assert gpu_code(wheel) == {"8.0, 9.0, 9.0 PTX"}
    assert "cache/toolchains/cuda-13.0" in progress
    assert "/2] kernel.cu" in progress
    assert_imports(torch_214, wheel, "import doubler")


@pytest.mark.compile
@pytest.mark.parametrize("glibc", [[], ["--glibc", "2.28"]], ids=["own-g++", "fetched-g++"])
def test_p40_and_a30_with_cuda_12_from_conda_forge(build, torch_27, tmp_path, monkeypatch, glibc):
    if any(cuda.version.major == 12 for cuda in compilers.find_cuda()):
        pytest.skip("this machine has CUDA 12")
    if glibc:
        monkeypatch.setenv("GPUENV_CACHE_DIR", str(tmp_path / "a spaced cache"))
    source = write_tree(tmp_path / "doubler", SM_75_ONLY)
    wheel, progress = build(source, torch_27, "--gpu", "Tesla P40", "--gpu", "A30", *glibc)
    assert gpu_code(wheel) == {"6.1, 8.0, 8.0 PTX"}
    assert "cache/toolchains/cuda-12.6" in progress
    (library,) = read_wheel_file(wheel)
    assert not [
        entry for entry in library.rpath + library.runpath if "toolchains" in entry or "reserved" in entry
    ]
    if glibc:
        assert "cache/toolchains/gxx" in progress
        assert library.glibc <= (2, 17)
    assert_imports(torch_27, wheel, "import doubler")


@pytest.mark.compile
def test_the_traps_of_pytorch3d(build, torch_214, tmp_path):
    """A quiet CPU build, a C++ standard that torch refuses, CC as -ccbin, and a template in another file."""
    setup = """
        import os, runpy, torch
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

        flags = {"cxx": ["-std=c++17"], "nvcc": ["-std=c++17", "-ccbin=" + os.environ.get("CC", "cc")]}
        if os.getenv("FORCE_CUDA") == "1":
            sources = [os.path.abspath(name) for name in ("binding.cpp", "kernel.cu", "templated.cu")]
            extension = CUDAExtension("pytorch3d._C", sources, extra_compile_args=flags)
        else:
            extension = CppExtension("pytorch3d._C", ["binding.cpp"], extra_compile_args=flags)
        version = runpy.run_path("pytorch3d/__init__.py")["__version__"]
        setup(name="pytorch3d", version=version, packages=["pytorch3d"], ext_modules=[extension],
              cmdclass={"build_ext": BuildExtension})
    """
    standard = 'static_assert(__cplusplus >= 202002L, "as in ATen.h");\n'
    template = "template <bool> __global__ void render(float* x)"
    files = {
        "setup.py": setup,
        "pytorch3d/__init__.py": '__version__ = "0.7.9"\n',
        "binding.cpp": standard + BINDING,
        "kernel.cu": f"{standard}{KERNEL}{template};\nvoid draw(float* x) {{ render<true><<<1, 1>>>(x); }}\n",
        "templated.cu": f"{template} {{ *x = 1; }}\ntemplate __global__ void render<true>(float*);\n",
    }
    wheel, _ = build(write_tree(tmp_path / "pytorch3d", files), torch_214, "--gpu", "RTX 5090")
    assert gpu_code(wheel) == {"12.0, 12.0 PTX"}
    assert_imports(torch_214, wheel, "import torch, pytorch3d._C")


@pytest.mark.compile
def test_the_traps_of_lietorch(build, torch_27, tmp_path):
    """torch as a build requirement, an empty submodule, old architectures, and a check for a visible GPU."""
    setup = """
        import os, torch
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        assert torch.cuda.is_available() and torch.__version__.startswith("2.7.1")
        flags = ["-O2"] + [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (60, 61, 70, 75)]
        flags.append("-gencode=arch=compute_75,code=compute_75")
        extension = CUDAExtension("_C", ["binding.cpp", "kernel.cu"], include_dirs=[os.path.abspath("eigen")],
                                  extra_compile_args={"cxx": ["-O2"], "nvcc": flags})
        setup(packages=["lietorch"], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
    """
    files = {
        "setup.py": setup,
        "pyproject.toml": """
            [build-system]
            requires = ["setuptools", "torch", "wheel"]
            build-backend = "setuptools.build_meta:__legacy__"
            [project]
            name = "lietorch"
            version = "0.3"
        """,
        "lietorch/__init__.py": "",
        "eigen/.keep": "",
        "binding.cpp": BINDING,
        "kernel.cu": "#include <Eigen/Dense>\n" + KERNEL,
    }
    before = snapshot(torch_27)
    wheel, _ = build(write_tree(tmp_path / "lietorch", files), torch_27, "--gpu", "GTX TITAN X")
    assert gpu_code(wheel) == {"5.2, 5.2 PTX"}
    assert snapshot(torch_27) == before
    assert_imports(torch_27, wheel, "import torch, _C")


@pytest.mark.compile
def test_a_real_extension_that_would_not_import_is_refused(gpuenv, torch_214, tmp_path):
    """The binding calls `launch`, whose definition has another signature."""
    kernel = "__global__ void k() {}\nconst char* launch(float*, long) { k<<<1, 1>>>(); return nullptr; }\n"
    source = write_tree(tmp_path / "doubler", SM_75_ONLY | {"kernel.cu": kernel})
    result = gpuenv("build", source, "--python", torch_214, "--gpu", "A30")
    assert (result.code, "_Z6launchPfi" in result.err) == (1, True), result.err


@pytest.mark.compile
def test_the_second_setup_call_of_droid_slam_is_left_out(build, torch_214, tmp_path):
    setup = """
        from setuptools import setup
        setup(name="droid_backends", py_modules=["droid"])
        setup(name="lietorch", py_modules=["lie"])
    """
    source = write_tree(tmp_path / "slam", {"setup.py": setup, "droid.py": "", "lie.py": ""})
    wheel, progress = build(source, torch_214, "--gpu", "A30")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if name.endswith(".py")] == ["droid.py"]
    assert "also builds lietorch" in progress


@pytest.mark.compile
def test_the_traps_of_tiny_cuda_nn_and_of_gaussian_splatting(build, torch_214, tmp_path):
    """Files above setup.py, `-lcuda`, a library for each GPU, forgotten headers and `tensor.type()`."""
    setup = """
        import os
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        os.environ["TORCH_CUDA_ARCH_LIST"] = ""
        extensions = [
            CUDAExtension(
                f"tinycudann_{n}._C", ["binding.cpp", "../../src/kernel.cu"], libraries=["cuda", "nvrtc"],
                extra_compile_args={
                    "cxx": ["-std=c++17"], "nvcc": ["-std=c++17", f"-gencode=arch=compute_{n},code=sm_{n}"]
                },
            )
            for n in os.environ["TCNN_CUDA_ARCHITECTURES"].split(",")
        ]
        setup(name="tinycudann", ext_modules=extensions, cmdclass={"build_ext": BuildExtension})
    """
    uses = """
        #include <ATen/Dispatch.h>
        #include <ATen/core/DeprecatedTypeProperties.h>
        #include <cuda.h>
        #include <nvrtc.h>
        void uses(const at::DeprecatedTypeProperties& type, int* n) {
            AT_DISPATCH_FLOATING_TYPES(type, "uses", [&] { cuInit(sizeof(scalar_t)); nvrtcVersion(n, n); });
        }
    """
    files = {
        "bindings/torch/setup.py": setup,
        "bindings/torch/binding.cpp": BINDING + uses,
        "src/kernel.cu": """
            static_assert(__cplusplus == 201703L, "as with its copy of fmt");
            std::uintptr_t address;
            __global__ void fill(float* x) { *x = FLT_MAX; }
            const char* launch(float* x, int n) { fill<<<1, n>>>(x); return nullptr; }
        """,
    }
    source = write_tree(tmp_path / "tiny cuda nn", files) / "bindings/torch"
    wheel, _ = build(source, torch_214, "--gpu", "A30", "--gpu", "H100")
    assert gpu_code(wheel) == {"8.0", "9.0"}
    for library in read_wheel_file(wheel):
        assert {"libcuda.so.1", "libnvrtc.so.13"} <= set(library.needed)


@pytest.mark.compile
def test_a_build_by_hand_with_the_printed_settings(gpuenv, torch_27, tmp_path):
    settings = gpuenv(
        "build", "--print-env", "--shell", "bash", "--python", torch_27, "--gpu", "Tesla P40"
    ).out
    assert "CUDA_HOME" in settings
    source = write_tree(tmp_path / "doubler", SM_75_ONLY)
    subprocess.run(
        ["bash", "-ec", f"{settings}{torch_27}/bin/python -B setup.py -q bdist_wheel"], cwd=source, check=True
    )
    assert gpu_code(next(source.glob("dist/*.whl"))) == {"6.1, 6.1 PTX"}


@pytest.mark.compile
def test_torch_scatter_is_installed_and_then_comes_from_the_cache(gpuenv, tmp_path):
    request = ["install", "torch==2.7.1", "torch-scatter==2.1.2", "--gpu", "A100", "--driver", "570"]
    first, second = (gpuenv(*request, "--venv", tmp_path / name) for name in ("first", "second"))
    assert (first.code, second.code) == (0, 0), first.err + second.err
    assert "Compiling torch-scatter for 8.0" in first.err
    assert "Using the cached build" in second.err
    assert "Compiling" not in second.err
    code = """if True:
        import torch, torch_scatter
        print(torch_scatter.scatter_max(torch.arange(3.0), torch.tensor([0, 0, 1]))[0].tolist())
    """
    assert subprocess.check_output([tmp_path / "second/bin/python", "-c", code], text=True) == "[1.0, 2.0]\n"


@pytest.mark.compile
def test_minkowski_engine_with_cuda_11(build, tmp_path):
    pythons = [shutil.which("python3.9"), *Path.home().glob(".pyenv/versions/3.9*/bin/python")]
    if not any(cuda.version.major == 11 for cuda in compilers.find_cuda()) or not pythons[-1]:
        pytest.skip("needs Python 3.9, and CUDA 11 such as Debian's nvidia-cuda-toolkit")
    env = torch_environment(tmp_path / "env", pythons[-1], "torch==1.13.1", "numpy<2")
    wheel, _ = build("MinkowskiEngine==0.5.4", env, "--gpu", "A100")
    assert gpu_code(wheel) == {"8.0, 8.0 PTX"}
    convolve = """if True:
        import torch, MinkowskiEngine as me
        points = me.SparseTensor(torch.ones(2, 1), torch.IntTensor([[0, 0, 0], [0, 0, 1]]))
        assert me.MinkowskiConvolution(1, 4, kernel_size=3, dimension=2)(points).F.shape == (2, 4)
    """
    assert_imports(env, wheel, convolve)


@pytest.mark.gpu
def test_on_a_real_gpu_pips_build_dies_and_ours_launches(build, python, tmp_path, monkeypatch):
    source = write_tree(tmp_path / "doubler", SM_75_ONLY)
    ours, _ = build(source, python, "--gpu", "A30", "--gpu", "H100", "--driver", "580")
    assert gpu_code(ours) == {"8.0, 9.0, 9.0 PTX"}
    monkeypatch.setenv("CUDA_HOME", cuda_13_home())
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "wheel",
        "-q",
        "--no-build-isolation",
        "--no-deps",
    ]
    subprocess.run([*pip, "--no-index", "-w", "plain", source], check=True)
    launch = """if True:
        import torch, doubler
        x = torch.ones(3, device="cuda")
        doubler.twice(x.data_ptr(), 3)
        print(x.tolist())
    """
    assert "no kernel image" in run_with(python, next(Path("plain").glob("*.whl")), launch).stderr
    finished = run_with(python, ours, launch)
    assert finished.stdout == "[2.0, 2.0, 2.0]\n", finished.stderr


@pytest.mark.gpu
def test_on_a_real_gpu_an_extension_linked_with_the_driver_reaches_it(build, python, tmp_path):
    """The empty library that `-lcuda` may be linked against must not be the one that is loaded."""
    ask = '#include <cuda.h>\nextern "C" int driver() { int n = 0; cuDriverGetVersion(&n); return n; }\n'
    files = SM_75_ONLY | {
        "setup.py": SM_75_ONLY["setup.py"].replace("extra_compile", 'libraries=["cuda"], extra_compile'),
        "binding.cpp": BINDING + ask,
    }
    wheel, _ = build(write_tree(tmp_path / "doubler", files), python)
    code = "import ctypes, doubler; print(ctypes.CDLL(doubler._C.__file__).driver())"
    finished = run_with(python, wheel, code)
    assert int(finished.stdout or 0) >= 13000, finished.stderr
