"""Chooses a lock's format and file names, and writes the files without losing the user's text."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuenv.base.errors import GpuenvError, InputError
from gpuenv.base.files import read_text, write_atomic
from gpuenv.base.text import listing, redact
from gpuenv.formats.header import Header, read_header
from gpuenv.formats.write.edits import lost_from_project, lost_lines
from gpuenv.model.plan import Plan
from gpuenv.model.target import PythonVersion

FORMATS = ("requirements", "pylock", "uv", "conda", "dockerfile")
_PYLOCK_NAME = re.compile(r"pylock(\.[^.]+)?\.toml")
_LINES_SHOWN = 20
_FORCE = "to overwrite it all the same, add `--force`"


def choose_destination(path: Path | None, named: str | None) -> tuple[Path | None, str]:
    """Return the lock's path, or None for standard output, and its format."""
    path = None if str(path) == "-" else path
    if named is not None and named.lower() not in FORMATS:
        raise InputError(f"`{named}` is not a lock format", hints=[f"use {listing(FORMATS, 'or')}"])
    kind = named.lower() if named else _format_of_name(path.name.lower()) if path else "requirements"
    if kind == "pylock" and path and path.suffix == ".toml" and not _PYLOCK_NAME.fullmatch(path.name):
        raise InputError(
            f"pip and uv do not recognise {path.name} as a lock",
            hints=["name it pylock.toml or pylock.NAME.toml; to edit a project's file, use `--format uv`"],
        )
    if path and path.name.lower() == "pyproject.toml" and kind != "uv":
        raise InputError(
            f"`--format {kind}` would replace {path}", hints=["choose another name for the lock"]
        )
    if kind == "uv" and not os.path.isfile(path or "pyproject.toml"):
        raise InputError(
            f"`--format uv` edits a project, and there is no {path or 'pyproject.toml'}",
            hints=["make one with `uv init --bare`"],
        )
    return path, kind


def _format_of_name(name: str) -> str:
    if name == "uv.lock":
        raise InputError("uv.lock is uv's to write", hints=["use `-o pyproject.toml`, then run `uv lock`"])
    if name.endswith(".toml"):
        return "uv" if "pyproject" in name else "pylock"
    if name.endswith((".yml", ".yaml")):
        return "conda"
    return "dockerfile" if re.search(r"(^|\.)(docker|container)file($|[.-])", name) else "requirements"


def existing_text(path: Path | None) -> str:
    """Return the text of the file at `path`, or an empty string if there is none."""
    if path is not None and os.path.isdir(path):
        raise InputError(f"{path} is a folder", hints=["give `-o` the name of a file"])
    return read_to_edit(path) if path is not None and os.path.isfile(path) else ""


def require_replaceable(path: Path, text: str, kind: str, inputs: Sequence[Path]) -> None:
    """Raise for a file that is plainly not an earlier lock, before anything is resolved."""
    if "# /// gpuenv" in text or not text.strip():
        return
    if any(os.path.isfile(other) and path.samefile(other) for other in inputs):
        raise _would_replace(f"{path}, which is one of its inputs", text)
    if kind != "requirements":
        raise _would_replace(f"{path}, which gpuenv did not write", text)


def require_nothing_lost(path: Path, old: str, new: str, kind: str) -> None:
    """Raise if `old` holds something that a person wrote, and `new` does not."""
    header = None
    with contextlib.suppress(InputError):
        header = read_header(old, path)
    if header is None and "# /// gpuenv" in old:  # damaged, as by a git merge
        header = Header(kind, "", PythonVersion(3, 0))
    lost = lost_from_project(old, header, new) if kind == "uv" else lost_lines(old, header, new, kind)
    if lost:
        raise InputError(
            f"the lock would drop this from {path}:",
            details=_first_lines(lost),
            hints=["move it to the lock's inputs, or choose another name for the lock", _FORCE],
        )


def read_to_edit(path: Path) -> str:
    """Read a file that will be written back. Unlike `read_text`, keep no-break spaces and the like."""
    text = read_text(path)
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (exact := path.read_text("utf-8-sig")):
            return exact
    return text


def _would_replace(what: str, text: str) -> InputError:
    return InputError(
        f"the lock would replace {what}",
        details=_first_lines([line for line in text.splitlines() if line.strip()]),
        hints=["choose another name for the lock", _FORCE],
    )


def _first_lines(lines: Sequence[str]) -> list[str]:
    shown = [redact(line)[:200] for line in lines[:_LINES_SHOWN]]
    return shown if len(lines) == len(shown) else [*shown, f"and {len(lines) - len(shown)} more lines"]


def recorded_header(path: Path | None) -> Header | None:
    """Return the header of the lock at `path`, if there is one."""
    return read_header(read_text(path), path) if path and os.path.isfile(path) else None


def part_labels(plans: Sequence[Plan]) -> list[str]:
    """Return a label for each plan: its variant, numbered where two have the same."""
    variants = [(plan.variant or "any").replace(".", "_") for plan in plans]
    return [
        f"{variant}-{variants[: place + 1].count(variant)}" if variants.count(variant) > 1 else variant
        for place, variant in enumerate(variants)
    ]


def part_path(path: Path, label: str) -> Path:
    if path.name == "pylock.toml":
        return path.with_name(f"pylock.{label}.toml")
    return path.with_name(f"{path.stem}-{label}{path.suffix}")


def is_gpuenv_lock(path: Path) -> bool:
    try:
        return recorded_header(path) is not None
    except InputError:
        return False


def write_together(files: Mapping[Path, str | bytes]) -> None:
    """Write each file atomically; if one fails, or on Ctrl-C, put the others back."""
    if len(files) == 1:
        write_atomic(*next(iter(files.items())))
        return
    before: dict[Path, bytes | None] = {}
    try:
        for path, content in files.items():
            before[path] = path.read_bytes() if path.is_file() else None
            write_atomic(path, content)
    except BaseException:
        for path, old in before.items():
            with contextlib.suppress(OSError, GpuenvError):
                path.unlink() if old is None else write_atomic(path, old)
        raise
