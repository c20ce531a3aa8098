"""Clearing the executable-stack flag of installed libraries, as glibc 2.41 and later will not load them.

A linker sets the flag when one assembly file does not say that it can do without, so it is seldom meant.
"""

from __future__ import annotations

import csv
import io
import mmap
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from gpuenv.base.errors import ToolError
from gpuenv.base.files import record_hash
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import listing
from gpuenv.environment.distributions import Installed, can_mend
from gpuenv.model.tags import FIXED_STACK_FROM
from gpuenv.model.target import Target


def needs_mending(target: Target) -> bool:
    """Return whether glibc refuses executable stacks on the target, or here, where imports are checked."""
    from gpuenv.hardware.local.system import this_glibc

    return any(glibc and glibc >= FIXED_STACK_FROM for glibc in (target.newest_glibc, this_glibc()))


def mend(packages: Iterable[Installed], reporter: Reporter) -> None:
    """Clear the flag wherever it is set, and say so."""
    for package in packages:
        flags = {path: offset for path in package.library_sizes() if (offset := _flag_offset(path))}
        mended = [path for path in flags if can_mend(package, path)]
        for path in mended:
            try:
                _clear(package, Path(path), flags[path])
            except OSError as error:
                raise ToolError(
                    f"cannot mend {path}: {error.strerror}",
                    hints=["check the free space and the permissions there"],
                ) from error
        if mended:
            reporter.status(
                f"Mended {package.name} {package.version} for glibc 2.41 and later: cleared the "
                f"executable-stack flag of {listing(map(os.path.basename, mended))}"
            )


def _flag_offset(path: str) -> int | None:
    from gpuenv.binaries.elf import executable_stack_flag

    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return executable_stack_flag(content)
    except (OSError, ValueError):  # missing or empty, which `doctor` reports
        return None


def _clear(package: Installed, library: Path, offset: int) -> None:
    """Replace the library and RECORD with changed copies: either may be a link into uv's cache."""
    record = package.info / "RECORD"
    new_library, new_record = (path.with_name(f".{path.name}.mending") for path in (library, record))
    try:
        shutil.copy(library, new_library)
        mode = new_library.stat().st_mode
        new_library.chmod(mode | 0o200)
        with new_library.open("r+b") as file:
            file.seek(offset)
            flags = file.read(1)[0]
            file.seek(offset)
            file.write(bytes([flags & ~1]))
            file.flush()
            os.fsync(file.fileno())
        new_library.chmod(mode)
        with new_record.open("wb") as file:
            file.write(_record_with(package, library, record_hash(new_library)))
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(record, new_record)
        # RECORD goes first: after a crash between the two the flag is still set, so both are done again.
        new_record.replace(record)
        new_library.replace(library)
    finally:
        new_library.unlink(missing_ok=True)
        new_record.unlink(missing_ok=True)


def _record_with(package: Installed, library: Path, digest: str) -> bytes:
    text = (package.info / "RECORD").read_text(encoding="utf-8", errors="surrogateescape")
    rows = list(csv.reader(io.StringIO(text)))
    for row in rows:
        if len(row) == 3 and os.path.normpath(package.root / row[0]) == str(library):
            row[1] = digest
    written = io.StringIO()
    csv.writer(written, lineterminator="\n").writerows(rows)
    return written.getvalue().encode("utf-8", "surrogateescape")
