"""Environments whose libraries are laid out and linked like those of the real wheels, but are tiny."""

import io
import zipfile

from gpuenv.compat import Variant
from tests.support.elf import make_library
from tests.support.environments import torch_files
from tests.support.wheels import make_wheel

EVERY_GPU = "7.0 7.5 8.0 8.6 9.0"
ERROR = "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
OLD_ABI_ERROR = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
EMPTY = "_ZN2at4_ops5empty4callEv"
JIT_LINK = "__nvJitLinkComplete_12_4"
# Named like the real ones, with numbers that no CUDA on this machine can have.
CUDART, NVJITLINK, CUSPARSE = "libcudart.so.12.99", "libnvJitLink.so.12.99", "libcusparse.so.12.99"
_WHEEL_FOLDERS = ("cuda_runtime", "cusparse", "cudnn")


def cudnn_files(folder="nvidia/cudnn/lib", suffix="", *, units=(), mark=b""):
    parts = {
        f"{folder}/libcudnn_{part}.so.9{suffix}": make_library(*units, runpath="$ORIGIN", rodata=mark)
        for part in ("graph", "ops")
    }
    return parts | {f"{folder}/libcudnn.so.9{suffix}": make_library(runpath="$ORIGIN", rodata=mark)}


class Site:
    def __init__(self, env):
        self.env, self.folder = env, env.own_site_dirs[0]

    def add(self, name, version, files=None, *, requires=(), tag="py3-none-any", info=()):
        """Unpack a wheel as an installer would. `info` adds files to its `.dist-info`."""
        data = make_wheel(name, version, files=files, requires=requires, tag=tag)[1]
        zipfile.ZipFile(io.BytesIO(data)).extractall(self.folder)
        for filename, text in dict(info).items():
            (self.folder / f"{name.replace('-', '_')}-{version}.dist-info" / filename).write_text(text)

    def add_torch(
        self, version="2.6.0", variant="cu124", *, kernels=EVERY_GPU, files=(), glibc=None, **options
    ):
        cuda = Variant(variant).cuda
        rpath = ":".join(["$ORIGIN", *(f"$ORIGIN/../../nvidia/{name}/lib" for name in _WHEEL_FOLDERS)])

        def library(name, *units, **links):
            return {f"torch/lib/{name}": make_library(*units, soname=name, rpath=rpath, **links)}

        content = torch_files(version, variant) | library("libc10.so", exported=[ERROR])
        content |= library("libtorch_cpu.so", needed=["libc10.so"], exported=[EMPTY], glibc=glibc)
        needed, requires = ["libtorch_cpu.so"], []
        if cuda:
            needed.append("libtorch_cuda.so")
            content |= library("libtorch_global_deps.so", needed=[CUDART])
            content |= library(
                "libtorch_cuda.so", kernels, cuda=cuda, needed=[CUDART, CUSPARSE, "libcudnn.so.9"]
            )
            requires = self._add_runtime()
        content |= library("libtorch_python.so", needed=needed)
        content["torch/_C.so"] = make_library(needed=["libtorch_python.so"], rpath="$ORIGIN/lib")
        self.add("torch", version, content | dict(files), requires=requires, **options)

    def _add_runtime(self):
        cusparse = make_library(
            needed=[NVJITLINK], undefined=[JIT_LINK], runpath="$ORIGIN/../../nvjitlink/lib"
        )
        nvjitlink = make_library(soname=NVJITLINK, exported=[JIT_LINK])
        packages = {
            "cuda-runtime": ("12.4.127", {f"nvidia/cuda_runtime/lib/{CUDART}": make_library(soname=CUDART)}),
            "cusparse": ("12.3.1.170", {f"nvidia/cusparse/lib/{CUSPARSE}": cusparse}),
            "nvjitlink": ("12.4.127", {f"nvidia/nvjitlink/lib/{NVJITLINK}": nvjitlink}),
            "cudnn": ("9.1.0.70", cudnn_files()),
        }
        for name, (version, files) in packages.items():
            self.add(f"nvidia-{name}-cu12", version, files)
        return [f"nvidia-{name}-cu12=={version}" for name, (version, _) in packages.items()]

    def add_extension(self, name, version="1.0", *, files=(), requires=(), info=(), **library):
        module = name.replace("-", "_")
        content = {f"{module}/__init__.py": "", f"{module}/_C.so": extension(**library)}
        self.add(name, version, content | dict(files), requires=requires, info=info)


def extension(kernels=EVERY_GPU, *, needed=(CUDART,), undefined=(ERROR, EMPTY), **options):
    units = [kernels] if isinstance(kernels, str) else kernels
    return make_library(
        *units, needed=["libc10.so", "libtorch_cpu.so", *needed], undefined=undefined, **options
    )


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
