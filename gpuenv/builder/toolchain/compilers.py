"""Finds the CUDA toolkits and C++ compilers on this machine."""

import glob
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpuenv.base import process
from gpuenv.compat import Capability, CudaVersion
from gpuenv.data.tables import toolkits
from gpuenv.model.target import Platform

QUERY_SECONDS = 30
STAND_IN_SETTINGS = "gpuenv-compilers.json"
"""The file that marks a CUDA_HOME as one of gpuenv's own stand-ins."""

USUAL_CUDA_HOMES = (
    "/usr/local/cuda*",
    "/opt/cuda*",
    "/opt/nvidia/hpc_sdk/*/*/cuda/*",
    "~/cuda*",
    "C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA/v*",
)
USUAL_GCC_FOLDERS = ("/opt/rh/*/root/usr/bin",)

_NVCC = "nvcc.exe" if os.name == "nt" else "nvcc"
_GXX_NAME = re.compile(r"(\w+-conda[\w-]*-)?g\+\+(-?\d+)?")


class Cuda(NamedTuple):
    """A CUDA toolkit on disk."""

    nvcc: Path
    version: CudaVersion
    release: str
    capabilities: frozenset[Capability]
    include_dir: Path
    library_dirs: tuple[Path, ...]
    tools_dir: Path
    """Where the real nvcc is; `nvcc` may be a script that starts it."""

    def __str__(self) -> str:
        return f"CUDA {self.version} ({self.nvcc})"


class Gcc(NamedTuple):
    cxx: Path
    cc: Path
    release: str

    @property
    def major(self) -> int:
        return int(self.release.partition(".")[0])

    def __str__(self) -> str:
        return f"g++ {self.release} ({self.cxx})"


def this_platform() -> Platform | None:
    cpu = platform.machine().lower().replace("amd64", "x86_64")
    name = f"{ {'win32': 'windows', 'darwin': 'macos'}.get(sys.platform, sys.platform) }-{cpu}"
    return next((known for known in Platform if known.value == name), None)


def output_of(*command: str | Path) -> str:
    """Return all that a program prints, or nothing where it cannot run."""
    try:
        return process.run(
            command, env=os.environ | {"LC_ALL": "C"}, stderr="merge", timeout=QUERY_SECONDS
        ).stdout
    except (process.StartError, process.TimeLimitError):
        return ""


def _behind_stand_in(program: Path, key: str) -> Path:
    """Return the real compiler if `program` is one of the wrappers that `--print-env` exposes."""
    try:
        return Path(json.loads((program.parent.parent / STAND_IN_SETTINGS).read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError):
        return program


def _stamp(program: Path) -> int:
    return program.stat().st_mtime_ns


def inspect_cuda(nvcc: Path) -> Cuda | None:
    """Return the toolkit that holds `nvcc`, or None if it does not run or has no headers."""
    return _inspect_cuda(nvcc, _stamp(nvcc)) if os.path.isfile(nvcc) else None


@cache
def _inspect_cuda(nvcc: Path, stamp: int) -> Cuda | None:
    answer = re.search(r"release (\d+\.\d+), V(\S+)", output_of(nvcc, "--version"))
    if not answer:
        return None
    version = CudaVersion.parse(answer[1])
    here = re.search(
        r"_HERE_=(.+)", output_of(nvcc, "--dryrun", "-ccbin", os.devnull, "-E", "-x", "cu", os.devnull)
    )
    tools_dir = Path(os.path.realpath(here[1].strip())) if here else nvcc.resolve().parent
    # NVIDIA's and PyPI's layouts, then conda's, then Debian's, where the toolkit is spread over /usr.
    roots = [
        place
        for root in (tools_dir.parent, nvcc.parent.parent, tools_dir.parent.parent.parent)
        for place in (
            *sorted(root.glob(f"targets/{'x86_64' if platform.machine() == 'x86_64' else ''}*")),
            root,
        )
    ]
    root = next((root for root in roots if (root / "include" / "cuda_runtime.h").is_file()), None)
    if root is None:
        return None
    folders = (root / "lib64", root / "lib", *root.glob("lib/*-linux-gnu"), root / "lib" / "x64")
    libraries = dict.fromkeys(folder.resolve() for folder in folders if any(folder.glob("*cudart*")))
    listed = frozenset(
        map(Capability.parse, re.findall(r"^sm_\d+$", output_of(nvcc, "--list-gpu-code"), re.MULTILINE))
    )
    capabilities = listed or toolkits().at_or_before(version).capabilities
    return Cuda(nvcc, version, answer[2], capabilities, root / "include", tuple(libraries), tools_dir)


def _usual(patterns: Iterable[str]) -> Iterator[Path]:
    for pattern in patterns:
        yield from map(Path, sorted(glob.glob(os.path.expanduser(pattern)), reverse=True))


def _named(*variables: str) -> list[Path]:
    return [Path(os.environ[name]) for name in variables if os.environ.get(name)]


def find_cuda(prefixes: Iterable[Path] = ()) -> list[Cuda]:
    """Return the toolkits in CUDA_HOME, on PATH, in `prefixes`, and in conda's and the usual folders."""
    folders = [
        *(home / "bin" for home in _named("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")),
        *map(Path, filter(None, os.get_exec_path())),
        *(home / "bin" for home in (*prefixes, *_named("CONDA_PREFIX"), *_usual(USUAL_CUDA_HOMES))),
    ]
    programs: dict[str, Path] = {}
    for folder in folders:
        if os.path.isfile(folder / _NVCC):
            nvcc = _behind_stand_in(folder.absolute() / _NVCC, "nvcc")
            programs.setdefault(os.path.realpath(nvcc), nvcc)
    found: dict[Path, Cuda] = {}
    for cuda in filter(None, map(inspect_cuda, programs.values())):
        found.setdefault(cuda.tools_dir, cuda)
    return list(found.values())


def inspect_gcc(cxx: Path) -> Gcc | None:
    return _inspect_gcc(cxx, _stamp(cxx)) if os.path.isfile(cxx) else None


@cache
def _inspect_gcc(cxx: Path, stamp: int) -> Gcc | None:
    answer = re.search(r"^gcc version (\d+\.\d+\.\d+)", output_of(cxx, "-v"), re.MULTILINE)
    cc = cxx.with_name(cxx.name.replace("g++", "gcc").replace("c++", "cc"))
    return Gcc(cxx, cc, answer[1]) if answer and cc != cxx and cc.is_file() else None


def find_gcc(prefixes: Iterable[Path] = ()) -> Iterator[Gcc]:
    """Yield the g++ in CXX, then those on PATH, in `prefixes`, and in conda's and the usual folders."""
    programs = [
        Path(found) for name in os.environ.get("CXX", "").split()[-1:] if (found := shutil.which(name))
    ]
    homes = (*prefixes, *_named("CONDA_PREFIX"))
    for folder in (
        *filter(None, os.get_exec_path()),
        *(home / "bin" for home in homes),
        *_usual(USUAL_GCC_FOLDERS),
    ):
        names = glob.glob(os.path.join(glob.escape(str(folder)), "*g++*"))
        matching = (
            Path(name) for name in sorted(names, reverse=True) if _GXX_NAME.fullmatch(Path(name).name)
        )
        programs += sorted(matching, key=lambda path: path.name != "g++")
    seen = set()
    for program in (_behind_stand_in(program, "cxx") for program in programs):
        real = os.path.realpath(program)
        if real not in seen:
            seen.add(real)
            if gcc := inspect_gcc(program.absolute()):
                yield gcc
