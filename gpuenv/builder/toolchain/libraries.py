"""The headers and libraries that a build needs besides its compilers: found, else fetched."""

import re
from collections.abc import Iterable
from pathlib import Path

from gpuenv.base import process, store
from gpuenv.base.errors import ToolError
from gpuenv.builder.toolchain import providers
from gpuenv.builder.toolchain.compilers import Gcc, ask, this_platform
from gpuenv.builder.toolchain.cuda_home import Toolchain
from gpuenv.builder.torch_build import TorchBuild, nvidia_folders
from gpuenv.data import toolchains
from gpuenv.environment.discovery import Environment
from gpuenv.index.client import IndexClient
from gpuenv.sources.project import Project

_ALWAYS_INCLUDED = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")
_SYSTEM_PREFIXES = (Path("/usr/local"), Path("/usr"))


def add_cuda_libraries(toolchain: Toolchain, torch: TorchBuild, client: IndexClient) -> None:
    """torch's headers include cuBLAS's and its kin's, which a bare compiler lacks."""
    if toolchain.cuda is None or toolchain.gcc is None:
        return
    toolchain.nvidia_folders += torch.nvidia_folders
    folders = [toolchain.cuda.include_dir, *(folder / "include" for folder in toolchain.nvidia_folders)]
    missing = {
        header: project
        for header, project in toolchains.table()["math_headers"].items()
        if not any((folder / header).is_file() for folder in folders)
    }
    if any(header in missing for header in _ALWAYS_INCLUDED):
        site = providers.provide_math(list(missing.values()), toolchain.cuda.version, client)
        toolchain.nvidia_folders += nvidia_folders(site)
    has_stub = any((folder / "stubs" / "libcuda.so").exists() for folder in toolchain.cuda.library_dirs)
    if not has_stub and (header := toolchain.cuda.include_dir / "cuda.h").is_file():
        toolchain.library_dirs.append(_driver_stub(header, toolchain.gcc, client))


def _driver_stub(header: Path, gcc: Gcc, client: IndexClient) -> Path:
    """A folder in which `-lcuda` finds the driver's functions, empty. NVIDIA's wheels lack this library."""
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header.read_text(encoding="utf-8", errors="replace"))))

    def fill(folder: Path) -> None:
        source = "".join(f"void {name}(void) {{}}\n" for name in names)
        flags = ["-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "-xc", "-"]
        made = process.run([gcc.cc, *flags], stdin=source, cwd=folder)
        if made.returncode:
            raise ToolError(
                f"{gcc.cc} cannot link a library",
                details=made.stderr.splitlines()[:3],
                hints=["check the free space in the cache and in TMPDIR"],
            )

    return store.ensure(
        store.entry_path("toolchains", "driver-stub", [names, this_platform()]), fill, client.reporter
    )


def _compiles(gcc: Gcc, header: str, flags: Iterable[str], link: str | None) -> bool:
    with store.work_folder() as work:
        (work / "probe.cpp").write_text(f"#include <{header}>\nint main() {{}}\n", encoding="utf-8")
        command = [str(gcc.cxx), "probe.cpp", *flags, f"-l{link}" if link else "-E"]
        return not process.run(command, cwd=work).returncode


def add_others(
    toolchain: Toolchain, names: Iterable[str], project: Project | None, client: IndexClient
) -> None:
    """The libraries that a recipe names, and those of which the project has an empty submodule."""
    empty = (Path(path).name.lower() for path in project.empty_submodules) if project else ()
    for name in dict.fromkeys([*names, *empty]):
        if name in toolchains.table()["libraries"]:
            _add_library(toolchain, name, project, client)


def _add_library(toolchain: Toolchain, name: str, project: Project | None, client: IndexClient) -> None:
    """Unless the project carries its own copy, or the compiler already finds it."""
    row = toolchains.table()["libraries"][name]
    header, link = row["header"], row.get("link")
    if toolchain.gcc is None:
        return
    if project and not link and any(path.endswith(f"/{header}") for path in project.files()):
        return
    below = [
        prefix / "include" / folder for prefix in _SYSTEM_PREFIXES for folder in row["folders"] if folder
    ]
    for folders in ([], *([folder] for folder in below if (folder / header).is_file())):
        if _compiles(toolchain.gcc, header, [f"-I{folder}" for folder in folders], link):
            toolchain.include_dirs += folders
            return
    prefix = providers.provide_conda([row["conda"]], name, f"include/**/{header}", client)
    toolchain.include_dirs.append(prefix / "include" / row["folders"][0])
    if link:
        # The prefix's other libraries, such as libgomp, must not displace the compiler's own.
        entry = store.entry_path("toolchains", f"{name}-link", prefix.name)
        original = f"../{prefix.name}/lib/lib{link}.so"
        store.ensure(entry, lambda folder: (folder / f"lib{link}.so").symlink_to(original), client.reporter)
        toolchain.library_dirs.append(entry)
        toolchain.runtime_dirs.append(prefix / "lib")


def add_python_headers(toolchain: Toolchain, env: Environment, client: IndexClient) -> None:
    """Distributions keep Python.h in a package that only root can install."""
    folder = ask(env.executable, "-IB", "-c", "import sysconfig; print(sysconfig.get_paths()['include'])")
    if toolchain.gcc is None or Path((folder.strip().splitlines() or [""])[-1], "Python.h").is_file():
        return
    version = f"{env.python.major}.{env.python.minor}"
    spec = f"python {version}.*{' *_cp*t' * env.python.free_threaded}"
    prefix = providers.provide_conda([spec], f"the headers of Python {version}", "include/*/Python.h", client)
    toolchain.include_dirs.append(next(prefix.glob("include/*/Python.h")).parent)
