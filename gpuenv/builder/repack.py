"""Packing an unpacked wheel again."""

import csv
import io
import zipfile
from pathlib import Path

from gpuenv.base.files import record_hash
from gpuenv.binaries.reader import is_library_name


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def libraries_in(folder: Path) -> list[Path]:
    """Some files named like libraries are linker scripts."""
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
