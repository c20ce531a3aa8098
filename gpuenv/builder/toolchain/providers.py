"""Fetches compilers, and any headers and libraries that the machine lacks, into the cache without root."""

import json
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from gpuenv.base import archives, process, store
from gpuenv.base.errors import NetworkError, ToolError
from gpuenv.base.text import listing, redact
from gpuenv.builder.toolchain.compilers import Cuda, Gcc, inspect_cuda, inspect_gcc, output_of, this_platform
from gpuenv.builder.toolchain.cuda_home import Toolchain
from gpuenv.builder.toolchain.feasibility import toolkit_path
from gpuenv.builder.torch_build import TorchBuild, nvidia_folders
from gpuenv.compat import CudaVersion
from gpuenv.data import toolchains
from gpuenv.data.toolchains import ToolkitSource
from gpuenv.environment.discovery import Environment
from gpuenv.index.client import IndexClient
from gpuenv.settings.tools import run_uv
from gpuenv.sources.project import Project

SCRIPTS = Path(__file__).parents[1] / "scripts"
OLDEST_GLIBC = "2.17"
RATTLER = "py-rattler>=0.30,<0.31"

_NO_WHEELS = "check that your index has NVIDIA's wheels, or install or `module load` the CUDA toolkit"
_ARM = platform.machine() == "aarch64"
_CONDA_PLATFORM = "linux-aarch64" if _ARM else "linux-64"
_ARCHIVE_PLATFORM = "linux-sbsa" if _ARM else "linux-x86_64"
_ALWAYS_INCLUDED = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")
_SYSTEM_PREFIXES = (Path("/usr/local"), Path("/usr"))


def _provide(
    entry: Path,
    what: object,
    fill: Callable[[Path], None],
    client: IndexClient,
    is_sound: Callable[[Path], bool],
) -> Path:
    def announced(folder: Path) -> None:
        with client.reporter.progress(f"Fetching {what} into the cache"):
            fill(folder)

    return store.ensure(entry, announced, client.reporter, is_sound)


def _from_conda(specs: Sequence[str], what: object, folder: Path, final: Path, client: IndexClient) -> None:
    settings = client.settings
    channel = toolchains.conda_channel(settings)
    mirror_hint = "point GPUENV_CONDA_CHANNEL at a mirror of conda-forge, or install or `module load` it"
    if channel is None:
        raise NetworkError(f"cannot fetch {what}: conda-forge is switched off", hints=[mirror_hint])
    variables = os.environ | {"PYTHONPATH": str(_provide_rattler(client))}
    if settings.proxy:
        variables |= {"HTTPS_PROXY": settings.proxy, "HTTP_PROXY": settings.proxy}
    if settings.cert:
        variables["SSL_CERT_DIR" if os.path.isdir(settings.cert) else "SSL_CERT_FILE"] = settings.cert
    command: process.Command = [sys.executable, SCRIPTS / "conda_install.py", folder, final, *specs]
    finished = process.run(command, stdin=channel, env=variables, stderr="merge")
    if finished.returncode:
        raise NetworkError(
            f"cannot fetch {specs[0]} from {redact(channel)}",
            details=finished.stdout.strip().splitlines()[-4:],
            hints=[mirror_hint],
        )
    # The folder's name has been written into g++'s specs, where a space ends a word and `%` starts a rule.
    escaped = re.sub(rb"[^\w./-]", rb"\\\g<0>", os.fsencode(final))
    for specs_file in folder.glob("lib/gcc/*/*/specs"):
        specs_file.write_bytes(specs_file.read_bytes().replace(os.fsencode(final), escaped))


def _provide_rattler(client: IndexClient) -> Path:
    """Return a folder like site-packages with the conda installer, which is too large for a dependency."""
    hint = "check that your index has py-rattler, or install or `module load` the compilers and libraries"
    key = [RATTLER, this_platform(), sysconfig.get_config_var("SOABI")]
    return _provide(
        store.entry_path("toolchains", "py-rattler", key),
        "py-rattler",
        lambda folder: _from_pypi([RATTLER], folder, client, hint),
        client,
        lambda folder: (folder / "rattler").is_dir(),
    )


def _from_pypi(
    requirements: Sequence[str], folder: Path, client: IndexClient, hint: str = _NO_WHEELS
) -> None:
    options = ["--python", sys.executable, "--target", str(folder), "--only-binary", ":all:"]
    finished = run_uv(["pip", "install", "--quiet", *options, *requirements], client.settings)
    if finished.returncode:
        raise NetworkError(
            f"cannot fetch {listing(requirements)}",
            details=finished.stderr.strip().splitlines()[:4],
            hints=[hint],
        )


def _from_archives(source: ToolkitSource, folder: Path, client: IndexClient) -> None:
    row = toolchains.table()["providers"]["archives"]
    root = toolchains.archives_url(client.settings)
    hints = [f"install CUDA {source.version}, or point GPUENV_CUDA_ARCHIVES at a mirror of NVIDIA's archives"]
    if root is None:
        raise NetworkError(f"{source} is not in the cache, and those are switched off", hints=hints)
    url = f"{root}/redistrib_{source.release}.json"
    try:
        manifest = json.loads(client.get(url))
        names = [*row["packages"], *(name for name in row["optional_packages"] if name in manifest)]
        files = [manifest[name][_ARCHIVE_PLATFORM] for name in names]
        wanted = [(str(file["relative_path"]), bytes.fromhex(file["sha256"]).hex()) for file in files]
        if not all(sha256 for _, sha256 in wanted):
            raise ValueError("an archive has no hash")
    except (ValueError, KeyError, TypeError) as error:
        raise NetworkError(
            f"{redact(url)} is not a manifest of CUDA for {_ARCHIVE_PLATFORM}",
            details=[f"{type(error).__name__}: {error}"],
            hints=hints,
        ) from error
    for path, sha256 in wanted:
        client.download(f"{root}/{path}", folder / ".archive", sha256)
        archives.unpack(folder / ".archive", folder, path, strip=1)
        (folder / ".archive").unlink()
    if not (folder / "lib64").exists():  # nvcc.profile looks there
        (folder / "lib64").symlink_to("lib")


def _nvcc_in(folder: Path) -> Path:
    return next(folder.glob("nvidia/*/bin/nvcc"), folder / "bin" / "nvcc")


def provide_cuda(source: ToolkitSource, client: IndexClient) -> Cuda:
    entry = toolkit_path(source)
    packages = toolchains.table()["providers"][source.provider]["packages"]

    def fill(folder: Path) -> None:
        if source.provider == "archives":
            _from_archives(source, folder, client)
        elif source.provider == "pypi":
            _from_pypi([f"{name}=={source.release}.*" for name in packages], folder, client)
        else:
            _from_conda([*packages, f"cuda-version {source.release}.*"], source, folder, entry, client)

    _provide(entry, source, fill, client, lambda folder: _nvcc_in(folder).is_file())
    if cuda := inspect_cuda(_nvcc_in(entry)):
        return cuda
    raise ToolError(
        f"{source} does not run on this machine", hints=[f"run `{_nvcc_in(entry)} --version` to see why"]
    )


def _conda_entry(specs: Sequence[str]) -> Path:
    return store.entry_path("toolchains", specs[0], [specs, this_platform()])


def provide_conda(specs: Sequence[str], what: str, marker: str, client: IndexClient) -> Path:
    """Return a conda prefix with these packages. `marker` is a glob that matches one of their files."""
    entry = _conda_entry(specs)
    return _provide(
        entry,
        f"{what} from conda-forge",
        lambda folder: _from_conda(specs, what, folder, entry, client),
        client,
        lambda folder: any(folder.glob(marker)),
    )


def _gcc_specs(major: int) -> list[str]:
    return [f"gxx_impl_{_CONDA_PLATFORM} {major}.*", f"sysroot_{_CONDA_PLATFORM} {OLDEST_GLIBC}.*"]


def has_gcc(major: int) -> bool:
    return store.is_complete(_conda_entry(_gcc_specs(major)))


def provide_gcc(major: int, client: IndexClient) -> Gcc:
    cxx = next(provide_conda(_gcc_specs(major), f"g++ {major}", "bin/*-g++", client).glob("bin/*-g++"))
    if gcc := inspect_gcc(cxx):
        return gcc
    raise ToolError(
        f"conda-forge's g++ {major} does not run on this machine", hints=[f"run `{cxx} -v` to see why"]
    )


def provide_math(projects: Sequence[str], cuda: CudaVersion, client: IndexClient) -> Path:
    """Return a folder like site-packages with the wheels of cuBLAS and the other math libraries."""
    requirements = toolchains.library_requirements(projects, cuda)
    if not requirements:
        raise ToolError(
            f"torch's headers need those of {listing(projects)}, and this CUDA {cuda} toolkit lacks them",
            hints=[f"install the whole CUDA {cuda} toolkit, and set CUDA_HOME to it"],
        )
    return _provide(
        store.entry_path("toolchains", f"cuda-{cuda.major}-math", [requirements, this_platform()]),
        listing(projects),
        lambda folder: _from_pypi(requirements, folder, client),
        client,
        lambda folder: (folder / "nvidia").is_dir(),
    )


def add_cuda_libraries(toolchain: Toolchain, torch: TorchBuild, client: IndexClient) -> None:
    """Add the math libraries that torch's headers include, or that a build without it links, and a stub."""
    if toolchain.cuda is None or toolchain.gcc is None:
        return
    toolchain.nvidia_folders += torch.nvidia_folders
    folders = [toolchain.cuda.include_dir, *(folder / "include" for folder in toolchain.nvidia_folders)]
    missing = {
        header: project
        for header, project in toolchains.table()["math_headers"].items()
        if torch.version or project in torch.libraries
        if not any((folder / header).is_file() for folder in folders)
    }
    if any(header in _ALWAYS_INCLUDED or project in torch.libraries for header, project in missing.items()):
        site = provide_math(list(missing.values()), toolchain.cuda.version, client)
        toolchain.nvidia_folders += nvidia_folders(site)
    has_stub = any((folder / "stubs" / "libcuda.so").exists() for folder in toolchain.cuda.library_dirs)
    if not has_stub and (header := toolchain.cuda.include_dir / "cuda.h").is_file():
        toolchain.library_dirs.append(_driver_stub(header, toolchain.gcc, client))


def _driver_stub(header: Path, gcc: Gcc, client: IndexClient) -> Path:
    """Return a folder with a stub `libcuda.so` for `-lcuda`, which NVIDIA's wheels lack."""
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


def add_recipe_libraries(
    toolchain: Toolchain, names: Iterable[str], project: Project | None, client: IndexClient
) -> None:
    """Add the libraries that a recipe names, and those for which the project has an empty submodule."""
    empty = (Path(path).name.lower() for path in project.empty_submodules) if project else ()
    for name in dict.fromkeys([*names, *empty]):
        if name in toolchains.table()["libraries"]:
            _add_library(toolchain, name, project, client)


def _add_library(toolchain: Toolchain, name: str, project: Project | None, client: IndexClient) -> None:
    """Add a library from conda-forge, unless the project vendors it or the compiler finds it."""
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
    prefix = provide_conda([row["conda"]], name, f"include/**/{header}", client)
    toolchain.include_dirs.append(prefix / "include" / row["folders"][0])
    if link:
        # The prefix's other libraries, such as libgomp, must not displace the compiler's own.
        entry = store.entry_path("toolchains", f"{name}-link", prefix.name)
        original = f"../{prefix.name}/lib/lib{link}.so"
        store.ensure(entry, lambda folder: (folder / f"lib{link}.so").symlink_to(original), client.reporter)
        toolchain.library_dirs.append(entry)
        toolchain.runtime_dirs.append(prefix / "lib")


def add_python_headers(toolchain: Toolchain, env: Environment, client: IndexClient) -> None:
    """Fetch Python.h if it is missing: distributions ship it in a package that needs root."""
    folder = output_of(
        env.executable, "-IB", "-c", "import sysconfig; print(sysconfig.get_paths()['include'])"
    )
    if toolchain.gcc is None or Path((folder.strip().splitlines() or [""])[-1], "Python.h").is_file():
        return
    version = f"{env.python.major}.{env.python.minor}"
    spec = f"python {version}.*" + (" *_cp*t" if env.python.free_threaded else "")
    prefix = provide_conda([spec], f"the headers of Python {version}", "include/*/Python.h", client)
    toolchain.include_dirs.append(next(prefix.glob("include/*/Python.h")).parent)
