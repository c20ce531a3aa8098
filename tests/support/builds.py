"""Sources, environments and compilers for the tests of building."""

import io
import os
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

from gpuenv.binaries.wheel import read_wheel_file
from gpuenv.builder.toolchain.compilers import find_cuda
from tests.support.elf import make_library

REPOSITORY = Path(__file__).parents[2]


def write_tree(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(content).encode() if isinstance(content, str) else content)
        if path.read_bytes().startswith(b"#!"):
            path.chmod(0o755)
    return folder


def tar_of(files, top):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz", preset=0) as archive:
        for name, text in files.items():
            data = textwrap.dedent(text).encode()
            info = tarfile.TarInfo(f"{top}/{name}")
            info.size, info.mode = len(data), 0o755
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def git(folder, *arguments):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "protocol.file.allow=always"]
    done = subprocess.run(
        ["git", *settings, *arguments], cwd=folder, check=True, capture_output=True, text=True
    )
    return done.stdout.strip()


def commit_tree(folder, files):
    write_tree(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "change")
    return git(folder, "rev-parse", "HEAD")


def redirect_git(folder, monkeypatch):
    """`https://git.invalid/NAME` becomes the repository `folder/NAME`."""
    rules = f"""
        [url "{folder.as_uri()}/"]
        insteadOf = https://git.invalid/
        [protocol "file"]
        allow = always
    """
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(write_tree(folder, {"gitconfig": rules}) / "gitconfig"))


def gpu_code(wheel):
    """The forms of each library that has kernels, such as `8.0, 9.0, 9.0 PTX`."""
    own = [library for library in read_wheel_file(Path(wheel)) if ".libs/" not in library.path]
    return {str(unit.code) for library in own for unit in library.kernels}


def snapshot(folder):
    return {str(path): path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


# A real extension with a kernel. It keeps clear of torch/extension.h, which takes a minute to compile.

KERNEL = """
    #include <c10/cuda/CUDAStream.h>

    __global__ void twice(float* values, int count) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < count) values[i] *= 2;
    }

    const char* launch(float* values, int count) {
        twice<<<(count + 63) / 64, 64, 0, c10::cuda::getCurrentCUDAStream()>>>(values, count);
        cudaError_t status = cudaGetLastError();
        return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
    }
"""
BINDING = """
    #include <Python.h>

    const char* launch(float* values, int count);

    static PyObject* twice(PyObject*, PyObject* arguments) {
        unsigned long long address;
        int count;
        if (!PyArg_ParseTuple(arguments, "Ki", &address, &count)) return nullptr;
        if (auto error = launch((float*)address, count)) return PyErr_Format(PyExc_RuntimeError, error);
        Py_RETURN_NONE;
    }

    static PyMethodDef methods[] = {{"twice", twice, METH_VARARGS}, {}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
    PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""
SM_75_ONLY = {
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        flags = {"cxx": [], "nvcc": ["-gencode", "arch=compute_75,code=sm_75"]}
        setup(
            name="doubler",
            version="1.0",
            packages=["doubler"],
            ext_modules=[CUDAExtension("doubler._C", ["binding.cpp", "kernel.cu"], extra_compile_args=flags)],
            cmdclass={"build_ext": BuildExtension},
        )
    """,
    "doubler/__init__.py": "import torch\nfrom doubler._C import twice\n",
    "kernel.cu": KERNEL,
    "binding.cpp": BINDING,
}


def cuda_13_home():
    """For builds without gpuenv, where torch guesses it wrongly from an nvcc on PATH."""
    return str(next(cuda for cuda in find_cuda() if cuda.version.major == 13).tools_dir.parent)


def torch_environment(folder, python, *requirements):
    """A real environment, from PyPI."""
    variables = os.environ | {"UV_PYTHON_DOWNLOADS": "never"}
    uv = [sys.executable, "-m", "uv", "-q"]
    subprocess.run([*uv, "venv", "-p", python, folder], check=True, env=variables)
    subprocess.run([*uv, "pip", "install", "-p", folder, *requirements], check=True, env=variables)
    return folder


# For the quick tests, which have neither CUDA nor torch: an nvcc that writes a library with the code that it
# was asked for, the few files of torch that gpuenv reads, and a project that needs no setuptools.

TORCH_SYMBOL = "_ZN3c104cuda20getCurrentCUDAStreamEa"
_FAKE_NVCC = """\
#!{python} -B
import re, sys
words = sys.argv[1:]
if "--version" in words:
    print("Cuda compilation tools, release {version}, V{version}.1")
elif "-o" in words:
    sys.path.insert(0, {repository!r})
    from tests.support.elf import make_library
    source = open(words[words.index("-c") + 1]).read()
    if "#error" in source:
        sys.exit("k.cu(3): warning: unused\\nk.cu:7:10: fatal error: THC/THC.h: No such file or directory")
    codes = re.findall(r"code=(sm|compute)_(\\d+)(\\d)", " ".join(words))
    unit = " ".join("ptx" * (kind == "compute") + major + "." + minor for kind, major, minor in codes)
    symbols, needed = re.findall(r"_Z\\w+", source), re.findall(r"lib\\S+", source)
    library = make_library(unit, undefined=symbols, needed=needed)
    open(words[words.index("-o") + 1], "wb").write(library)
"""
_BACKEND = """
    import os, runpy, subprocess, zipfile

    def build_wheel(folder, settings=None):
        if os.path.exists("before.py"):
            runpy.run_path("before.py")
        nvcc = os.path.join(os.environ["CUDA_HOME"], "bin", "nvcc")
        command = [nvcc, "-gencode=arch=compute_75,code=sm_75", "-c", "kernel.cu", "-o", "_C.so"]
        if not os.path.exists("_C.so"):
            print("[1/1]", *command)
            subprocess.run(command, check=True)
        metadata = "Metadata-Version: 2.1\\nName: demo\\nVersion: 1.0\\n"
        with zipfile.ZipFile(os.path.join(folder, "demo-1.0-py3-none-any.whl"), "w") as wheel:
            wheel.write("_C.so", "demo/_C.so")
            wheel.write("src/demo/__init__.py", "demo/__init__.py")
            wheel.writestr("demo-1.0.dist-info/METADATA", metadata)
            wheel.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: false\\n")
"""
DEMO = {
    "pyproject.toml": """
        [build-system]
        requires = ["torch>=99"]
        build-backend = "backend"
        backend-path = ["."]
        [project]
        name = "demo"
        version = "1.0"
    """,
    "backend.py": _BACKEND,
    "kernel.cu": f"{TORCH_SYMBOL} libc10.so",
    "src/demo/__init__.py": "ANSWER = 1\n",
}


def fake_toolkit_files(version):
    nvcc = _FAKE_NVCC.format(python=sys.executable, version=version, repository=str(REPOSITORY))
    headers = ("cuda_runtime.h", "cublas_v2.h", "cusparse.h", "cusolverDn.h")
    return {"bin/nvcc": nvcc, "lib/libcudart_static.a": "", **{f"include/{name}": "" for name in headers}}


def fake_torch_environment(folder, version="2.7.1", cuda="12.6"):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    files = {
        f"torch-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        "torch/__init__.py": "",
        "torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\n",
        "torch/include/ATen/ATen.h": "#error C++17 or later compatible compiler is required\n",
        "torch/utils/cpp_extension.py": "supported_arches = ['6.1', '7.5', '8.0',\n '8.6', '9.0', '9.0a']\n",
        "torch/lib/libc10.so": make_library(exported=[TORCH_SYMBOL]),
    }
    write_tree(next(folder.glob("lib/*/site-packages")), files)
    return folder
