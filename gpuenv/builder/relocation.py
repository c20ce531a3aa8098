"""Making a wheel independent of the toolchain that built it.

Each library is linked with a long dummy search path, which is overwritten here with the real one. Libraries
that came with the toolchain, and that torch does not bring, are copied into the wheel.
"""

import mmap
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from gpuenv.binaries.abi import is_cuda_library
from gpuenv.binaries.reader import read_library
from gpuenv.builder.repack import libraries_in
from gpuenv.builder.toolchain.cuda_home import Toolchain
from gpuenv.builder.torch_build import TorchBuild
from gpuenv.model.binaries import Library

RESERVED_RUN_PATH = "/reserved-by-gpuenv" + "/x" * 750

FROM_THE_SYSTEM = re.compile(
    r"(ld-linux.*|lib(c|m|dl|rt|pthread|util|mvec|gcc_s|stdc\+\+|python[\d.a-z]*|cuda|nvidia-ml))\.so[.\d]*"
)
"""What every Linux machine with a GPU has."""


def first_with(folders: Sequence[Path], name: str) -> Path | None:
    return next((folder for folder in folders if (folder / name).is_file()), None)


def torch_library_dirs(torch: TorchBuild) -> list[Path]:
    return [torch.folder / "lib", *(folder / "lib" for folder in torch.nvidia_folders)]


def _set_run_path(path: Path, library: Library, entries: Sequence[str]) -> None:
    old = os.fsencode(":".join(library.runpath or library.rpath))
    new = os.fsencode(":".join(dict.fromkeys(entries)))
    if old and len(new) <= len(old):
        path.chmod(0o755)
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            if (start := content.find(b"\0" + old + b"\0")) >= 0:
                # The old string's tail stays: the linker lets other names share it.
                content[start + 1 : start + len(new) + 2] = new + b"\0"


def relocate(
    folder: Path,
    toolchain: Toolchain,
    torch: TorchBuild,
    temporary: Sequence[Path],
    sites: Sequence[Path] = (),
) -> Path:
    """Returns the folder for copied libraries. `sites` are for a wheel that will not lie beside torch."""
    bundle = folder / f"{next(folder.glob('*.dist-info')).name.partition('-')[0]}.libs"
    queue = libraries_in(folder)
    own = {path.name: path.parent for path in queue}
    for path in queue:
        library = read_library(path)
        kept = [
            entry
            for entry in library.runpath or library.rpath
            if entry != RESERVED_RUN_PATH
            and not any(Path(entry).is_relative_to(place) for place in temporary)
        ]
        places: list[Path] = []
        beside_torch: list[Path] = []
        for name in library.needed:
            toolkit = toolchain.cuda_library_dirs if is_cuda_library(name) else []
            if FROM_THE_SYSTEM.fullmatch(name):
                continue
            if name in own:
                places.append(own[name])
            elif home := first_with(torch_library_dirs(torch), name):
                beside_torch.append(home.relative_to(torch.folder.parent))
            elif home := first_with([*toolchain.runtime_dirs, *toolkit], name):
                # A second OpenMP runtime is harmful, and the system's does for the package itself.
                if name.startswith("libgomp") and path.parent != bundle:
                    continue
                bundle.mkdir(exist_ok=True)
                shutil.copyfile(home / name, bundle / name)
                own[name] = bundle
                places.append(bundle)
                queue.append(bundle / name)
        if path.parent != bundle:
            places += [folder / place for place in beside_torch if not sites]
            relative = [
                f"$ORIGIN/{os.path.relpath(place, _installed_parent(path, folder))}" for place in places
            ]
            absolute = [str(site / place) for place in beside_torch for site in sites]
            _set_run_path(path, library, [*kept, *relative, *absolute] or ["$ORIGIN"])
    return bundle


def _installed_parent(path: Path, folder: Path) -> Path:
    """Installers move `NAME.data/platlib/` to the top."""
    parts = path.parent.relative_to(folder).parts
    return folder.joinpath(*parts[2:]) if parts and parts[0].endswith(".data") else path.parent
