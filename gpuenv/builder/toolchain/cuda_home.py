"""A stand-in CUDA_HOME: links to the real toolkit's parts, and compilers that correct a package's flags."""

import json
import platform
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuenv.binaries.abi import cuda_major_of
from gpuenv.builder.toolchain.compilers import STAND_IN_SETTINGS, Cuda, Gcc
from gpuenv.builder.toolchain.feasibility import Architectures
from gpuenv.compat import Capability

WRAPPER = Path(__file__).parents[1] / "scripts" / "compiler.py"
DISPATCH_HEADER = WRAPPER.with_name("Dispatch.h")

_CUDA_LIBRARY = re.compile(r"lib(cu(?!rl|ps|rses)|nv|npp|nccl).*\.(a|so[.\d]*)")
_CUDA_HEADER = re.compile(
    r"cu(?!rl|ps|rses)|nv|npp|nccl|thrust|cccl|crt$|sm_\d|mma|cooperative_groups|channel_descriptor"
    r"|(builtin|common|device|driver|host|library|math|surface|texture|vector)_"
)
_TOOLS = ("ptxas", "nvlink", "fatbinary", "cuobjdump", "nvdisasm", "bin2c", "nvprune")
_HOST_NAMES = {"g++": "cxx", "c++": "cxx", "gcc": "cc", "cc": "cc"}


@dataclass
class Toolchain:
    """The compilers, headers and libraries for one build."""

    gcc: Gcc | None
    """None on Windows and macOS, where setuptools finds the compiler and nothing is wrapped."""
    cuda: Cuda | None = None
    architectures: Architectures | None = None
    nvidia_folders: list[Path] = field(default_factory=list)
    """Each with an `include` and a `lib`, as NVIDIA's wheels have them."""
    include_dirs: list[Path] = field(default_factory=list)
    library_dirs: list[Path] = field(default_factory=list)
    runtime_dirs: list[Path] = field(default_factory=list)
    """Where fetched libraries are, which the finished code will need."""
    host_flags: list[str] = field(default_factory=list)
    link_flags: list[str] = field(default_factory=list)

    @property
    def capabilities(self) -> tuple[Capability, ...]:
        return self.architectures.capabilities if self.architectures else ()

    @property
    def cuda_library_dirs(self) -> list[Path]:
        """The folders of CUDA's libraries. torch's come first, because they are loaded at run time."""
        wheels = [folder / "lib" for folder in self.nvidia_folders if (folder / "lib").is_dir()]
        return [*wheels, *(self.cuda.library_dirs if self.cuda else ())]

    def __str__(self) -> str:
        return " and ".join(str(part) for part in (self.cuda, self.gcc) if part) or "the system's compiler"


@dataclass(frozen=True)
class Corrections:
    """The changes that the compiler wrappers make to each command."""

    oldest_standard: int = 11
    replace_architectures: bool = True
    nvcc_flags: Sequence[str] = ()
    cxx_flags: Sequence[str] = ()
    run_path: Sequence[str] = ()
    raise_nvcc_standard: bool = True
    any_processor: bool = True
    """Drops `-march=native`, since a wheel and the cache also serve other machines."""


def _link_all(folder: Path, originals: Iterable[Path]) -> None:
    """Link each file into `folder`. Of two with the same name, the first wins."""
    folder.mkdir(exist_ok=True)
    for original in originals:
        if original.exists() and not (folder / original.name).is_symlink():
            (folder / original.name).symlink_to(original)


def _link_toolkit(folder: Path, cuda: Cuda, toolchain: Toolchain) -> None:
    # Debian and conda mix CUDA's headers with others that must not come before the compiler's own.
    mixed = (cuda.include_dir / "stdio.h").exists() or (cuda.include_dir.parent / "conda-meta").exists()
    headers = [path for path in cuda.include_dir.iterdir() if not mixed or _CUDA_HEADER.match(path.name)]
    headers += [path for wheel in toolchain.nvidia_folders for path in wheel.glob("include/[!_]*")]
    _link_all(folder / "include", headers)

    libraries = [
        path
        for place in toolchain.cuda_library_dirs
        for path in sorted(place.iterdir())
        if _CUDA_LIBRARY.fullmatch(path.name) and path.exists()
        if cuda_major_of(path.name) in (None, cuda.version.major)
    ]
    stubs = [path for place in cuda.library_dirs for path in place.glob("stubs/*.so")]
    _link_all(folder / "lib64", ())
    for library in libraries:  # wheels have no `libcudart.so` for `-lcudart` to find
        unversioned = folder / "lib64" / re.sub(r"\.so[.\d]*$", ".so", library.name)
        if not unversioned.is_symlink():
            unversioned.symlink_to(library)
    _link_all(folder / "lib64", [*libraries, *(path for path in stubs if path.name == "libcuda.so")])
    _link_all(folder / "lib64" / "stubs", stubs)
    (folder / "lib").symlink_to("lib64")
    _link_all(
        folder / "bin", (place / name for place in (cuda.tools_dir, cuda.nvcc.parent) for name in _TOOLS)
    )
    _link_all(folder, [cuda.tools_dir.parent / "nvvm"])


def write_stand_in(
    folder: Path, toolchain: Toolchain, corrections: Corrections, python: Path, final: Path | None = None
) -> None:
    """Write a stand-in CUDA_HOME into `folder`, to be used as `final`. The wrappers run in `python`."""
    final = final or folder
    gcc, cuda, architectures = toolchain.gcc, toolchain.cuda, toolchain.architectures
    assert gcc is not None
    (folder / "bin").mkdir(parents=True)
    programs = dict(_HOST_NAMES)
    host_flags = [*corrections.cxx_flags, *toolchain.host_flags]
    host_flags += [flag for path in toolchain.include_dirs for flag in ("-isystem", str(path))]
    host_flags += [f"-L{path}" for path in toolchain.library_dirs]
    if cuda:
        _link_toolkit(folder, cuda, toolchain)
        programs["nvcc"] = "nvcc"
        # Only `-I` comes before another CUDA's headers in CPATH or /usr/include.
        host_flags += [f"-I{final / 'include'}", f"-I{final / 'include' / 'cccl'}", f"-L{final / 'lib64'}"]
    run_path = [flag for path in corrections.run_path for flag in ("-Xlinker", "-rpath", "-Xlinker", path)]
    settings = {
        "nvcc": cuda and str(cuda.nvcc),
        "cxx": str(gcc.cxx),
        "cc": str(gcc.cc),
        "architectures": architectures.numbers if architectures and corrections.replace_architectures else [],
        "oldest_standard": corrections.oldest_standard,
        "keep_nvcc_standard": not corrections.raise_nvcc_standard,
        "any_processor": corrections.any_processor,
        "nvcc_flags": list(corrections.nvcc_flags),
        "headers": str(final / "headers"),
        "host_flags": host_flags,
        "link_flags": [*toolchain.link_flags, *run_path],
    }
    (folder / STAND_IN_SETTINGS).write_text(json.dumps(settings, indent=1), encoding="utf-8")
    shutil.copyfile(WRAPPER, folder / WRAPPER.name)
    (folder / "headers" / "ATen").mkdir(parents=True)
    shutil.copyfile(DISPATCH_HEADER, folder / "headers" / "ATen" / DISPATCH_HEADER.name)
    # Debian's Python names its compilers in full.
    programs |= {f"{platform.machine()}-linux-gnu-{name}": _HOST_NAMES[name] for name in ("gcc", "g++")}
    for name, program in programs.items():
        command = [python, "-I", "-S", final / WRAPPER.name, final / STAND_IN_SETTINGS, program]
        write_launcher(folder / "bin" / name, command)


def write_launcher(path: Path, command: Sequence[object]) -> None:
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n', "utf-8", "surrogateescape")
    path.chmod(0o755)
