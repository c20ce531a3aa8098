"""Packing an unpacked wheel again."""

import base64
import csv
import hashlib
import io
import zipfile
from pathlib import Path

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
                digest = base64.urlsafe_b64encode(bytes.fromhex(sha256_of(path))).rstrip(b"=").decode()
                rows.writerow([name, f"sha256={digest}", path.stat().st_size])
        rows.writerow([f"{info.name}/RECORD", "", ""])
        archive.writestr(f"{info.name}/RECORD", record.getvalue())


def sha256_of(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()
