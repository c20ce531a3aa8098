"""Editable installs: Python files are imported from the user's folder, with the compiled ones beside them."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuenv.base import archives, store
from gpuenv.base.files import write_atomic
from gpuenv.builder.relocation import files_in, libraries_in, pack
from gpuenv.sources import folders


def _import_root(top: Path, unpacked: Path, sources: list[Path]) -> Path | None:
    """Return the source folder that holds this top-level package or module."""
    modules = [path for path in files_in(top) if path.suffix == ".py"] if top.is_dir() else [top]
    for module in modules:
        parts = module.relative_to(unpacked).parts
        matches = [path for path in sources if path.parts[-len(parts) :] == parts]
        if matches:
            return min(matches, key=lambda path: len(path.parts)).parents[len(parts) - 1]
    return None


def _link_to_original(built: Path, destination: Path, same_name: Sequence[Path]) -> str | None:
    """Return a relative link to the source of a file that `package_dir` moved, so that edits count."""
    content = built.read_bytes()
    same = [path for path in same_name if content and path.is_file() and path.read_bytes() == content]
    return os.path.relpath(same[0], destination.parent) if len(same) == 1 and os.name != "nt" else None


def _install_in_place(
    destinations: Mapping[Path, Path], libraries: set[Path], sources: Sequence[Path], folder: Path
) -> None:
    """Move the built files that the source folder lacks into it, replacing those of the last install."""
    same_name: dict[str, list[Path]] = {}
    for path in sources:
        same_name.setdefault(path.name, []).append(path)
    for path in folders.installed_files(folder):
        path.unlink()
    contents = {
        destination: _link_to_original(built, destination, same_name.get(destination.name, ()))
        or built.read_bytes()
        for built, destination in destinations.items()
        if not os.path.lexists(destination) and not folders.is_product(built)
    }
    if contents:
        listed = {
            os.path.relpath(destination, folder): folders.signature(value)
            for destination, value in contents.items()
        }
        record = {"version": folders.EDITABLE_RECORD_VERSION, "files": listed}
        write_atomic(folder / folders.EDITABLE_RECORD, json.dumps(record, indent=1))
    for built, destination in destinations.items():
        if isinstance(content := contents.get(destination), str):
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.symlink_to(content)
        elif built in libraries or not os.path.lexists(destination):
            write_atomic(destination, built.read_bytes())
        built.unlink()


def make_editable(wheel: Path, project_folder: Path, destination: Path) -> Path:
    """Put the wheel's compiled and generated files into the user's folder; return a wheel that points there.

    Many packages look for their libraries beside their own files, so nowhere else would do.
    """
    with store.work_folder() as work:
        unpacked = work / "wheel"
        archives.unpack(wheel, unpacked, wheel.name)
        sources = list(folders.source_files(project_folder))
        modules = [path for path in sources if path.suffix == ".py"]
        tops = [
            path for path in sorted(unpacked.iterdir()) if path.suffix not in (".dist-info", ".data", ".pth")
        ]
        roots = {top: _import_root(top, unpacked, modules) for top in tops}
        main_root = next(filter(None, roots.values()), project_folder)
        libraries = set(libraries_in(unpacked))
        destinations: dict[Path, Path] = {}
        for top, root in roots.items():
            files = files_in(top) if top.is_dir() else [top]
            if root is None and not libraries.intersection(files):
                continue  # renamed by `package_dir`, so it can only be installed as a copy
            destinations |= {path: (root or main_root) / path.relative_to(unpacked) for path in files}
        _install_in_place(destinations, libraries, sources, project_folder)
        lines = dict.fromkeys(os.fsencode(root) + b"\n" for root in (main_root, *roots.values()) if root)
        (unpacked / f"__editable__.{wheel.name.partition('-')[0]}.pth").write_bytes(b"".join(lines))
        pack(unpacked, work / wheel.name)
        destination.mkdir(parents=True, exist_ok=True)
        write_atomic(destination / wheel.name, (work / wheel.name).read_bytes())
    return destination / wheel.name
