"""Repairs a built wheel, so that it does not depend on the toolchain that built it.

Each library is linked with a long dummy search path, which is overwritten here with the real one. Libraries
that came with the toolchain, and that torch does not bring, are copied into the wheel.
"""

import csv
import io
import mmap
import os
import re
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

from gpuenv.base.files import record_hash
from gpuenv.binaries.abi import is_cuda_library, is_library_name
from gpuenv.binaries.reader import read_library
from gpuenv.builder.toolchain.cuda_home import Toolchain
from gpuenv.builder.torch_build import TorchBuild
from gpuenv.model.binaries import Library

RESERVED_RUN_PATH = "/reserved-by-gpuenv" + "/x" * 750

FROM_THE_SYSTEM = re.compile(
    r"(ld-linux.*|lib(c|m|dl|rt|pthread|util|mvec|gcc_s|stdc\+\+|python[\d.a-z]*|cuda|nvidia-ml))\.so[.\d]*"
)
"""What every Linux machine with a GPU has."""


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def libraries_in(folder: Path) -> list[Path]:
    """Return the shared libraries in a folder, skipping linker scripts that are named like them."""
    return [path for path in files_in(folder) if is_library_name(path.name) and not _is_text(path)]


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.read(64)


def pack(folder: Path, wheel: Path) -> None:
    """Zip `folder` with a fresh RECORD."""
    info = next(folder.glob("*.dist-info"))
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(
        wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for path in sorted(files_in(folder), key=lambda path: path.is_relative_to(info)):
            if path != info / "RECORD":
                name = path.relative_to(folder).as_posix()
                archive.write(path, name)
                rows.writerow([name, record_hash(path), path.stat().st_size])
        rows.writerow([f"{info.name}/RECORD", "", ""])
        archive.writestr(f"{info.name}/RECORD", record.getvalue())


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
    """Rewrite the run paths in an unpacked wheel, and return the folder of its bundled libraries.

    `sites` are the site-packages to find torch in, for a wheel whose libraries will not lie beside it.
    """
    bundle = folder / f"{next(folder.glob('*.dist-info')).name.partition('-')[0]}.libs"
    queue = libraries_in(folder)
    in_wheel = {path.name: path.parent for path in queue}
    for path in queue:
        library = read_library(path)
        existing = [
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
            if name in in_wheel:
                places.append(in_wheel[name])
            elif home := first_with(torch_library_dirs(torch), name):
                beside_torch.append(home.relative_to(torch.folder.parent))
            elif home := first_with([*toolchain.runtime_dirs, *toolkit], name):
                # A second OpenMP runtime is harmful, and the system's does for the package itself.
                if name.startswith("libgomp") and path.parent != bundle:
                    continue
                bundle.mkdir(exist_ok=True)
                shutil.copyfile(home / name, bundle / name)
                in_wheel[name] = bundle
                places.append(bundle)
                queue.append(bundle / name)
        if path.parent != bundle:
            places += [folder / place for place in beside_torch if not sites]
            relative = [
                f"$ORIGIN/{os.path.relpath(place, _installed_parent(path, folder))}" for place in places
            ]
            absolute = [str(site / place) for place in beside_torch for site in sites]
            _set_run_path(path, library, [*existing, *relative, *absolute] or ["$ORIGIN"])
    return bundle


def _installed_parent(path: Path, folder: Path) -> Path:
    """Return a file's folder once it is installed: `NAME.data/platlib/` moves to the top."""
    parts = path.parent.relative_to(folder).parts
    return folder.joinpath(*parts[2:]) if parts and parts[0].endswith(".data") else path.parent
