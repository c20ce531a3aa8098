"""Where a lock goes: its format, the names of a split set, and writing them all or none."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuenv.errors import GpuenvError, InputError
from gpuenv.files import read_text, write_atomic
from gpuenv.formats.header import read_header
from gpuenv.formats.lockfile import DOCKER_HEREDOC
from gpuenv.formats.requirements import logical_lines
from gpuenv.formats.writers import dockerfile_ending
from gpuenv.plan import Plan
from gpuenv.text import listing

FORMATS = ("requirements", "pylock", "uv", "conda", "dockerfile")
_PYLOCK_NAME = re.compile(r"pylock(\.[^.]+)?\.toml")
# How each line starts that a tool, rather than a person, puts in a file of that format.
_LOCK_LINES = {
    "requirements": r"[\w.-]+(\[[\w, .-]*\])? *(==|@)|-(?!r|-requirement|c|-constraint)|\.*/|\.$|[\w+]+://|file:",
    "conda": r"name:|channels:|dependencies:|- (conda-forge$|python[=-]|pip:?$|[\"']|--|\S+(==| @ ))",
    "dockerfile": r"FROM (--platform=\S+ )?python:[\d.]+$|ENV NVIDIA_DRIVER_CAP|WORKDIR /app$"
    r'|COPY \[("[^"]*"), \2\]$|RUN .*pip install .*--no-deps .*requirements\.txt$',
}


def choose_destination(path: Path | None, named: str | None) -> tuple[Path | None, str]:
    """The file, or None for standard output, and the format."""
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


def existing_text(path: Path | None, kind: str, inputs: Sequence[Path]) -> str:
    """What is at `path` now. Raises where replacing it would lose something that a person wrote."""
    if path is not None and os.path.isdir(path):
        raise InputError(f"{path} is a folder", hints=["give `-o` the name of a file"])
    if path is None or not os.path.isfile(path):
        return ""
    text = read_to_edit(path)
    ours = "# /// gpuenv" in text
    if not ours and text.strip():
        if any(os.path.isfile(other) and path.samefile(other) for other in inputs):
            raise _would_replace(path, "is one of its inputs")
        if kind in ("conda", "dockerfile") or (kind == "pylock" and "lock-version" not in text):
            raise _would_replace(path, "gpuenv did not write")
    if not (ours and kind == "requirements") and (line := _written_by_hand(text, kind)):
        raise _would_replace(path, f"has a line that a lock cannot keep: `{line[:100]}`")
    return text


def read_to_edit(path: Path) -> str:
    """Unlike `read_text`, this keeps no-break spaces and the like, since parts of it are written back."""
    text = read_text(path)
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (exact := path.read_text("utf-8-sig")):
            return exact
    return text


def _would_replace(path: Path, why: str) -> InputError:
    return InputError(
        f"the lock would replace {path}, which {why}",
        hints=["choose another name for the lock, or move that file away"],
    )


def _written_by_hand(text: str, kind: str) -> str | None:
    if kind not in _LOCK_LINES:
        return None
    if kind == "dockerfile":
        text = text.removesuffix(dockerfile_ending(text))
        text = re.sub(rf"(?ms)^COPY <<'{DOCKER_HEREDOC}'.*?^{DOCKER_HEREDOC}$", "", text)
    lines = (line for _, line in logical_lines(text) if not re.match(r"[<=>|]{7}", line))  # git's marks
    return next((line for line in lines if not re.match(_LOCK_LINES[kind], line)), None)


def part_labels(plans: Sequence[Plan]) -> list[str]:
    """Each plan's variant, numbered where two have the same."""
    variants = [(plan.variant or "any").replace(".", "_") for plan in plans]
    return [
        f"{variant}-{variants[: place + 1].count(variant)}" if variants.count(variant) > 1 else variant
        for place, variant in enumerate(variants)
    ]


def part_path(path: Path, label: str) -> Path:
    if path.name == "pylock.toml":
        return path.with_name(f"pylock.{label}.toml")
    return path.with_name(f"{path.stem}-{label}{path.suffix}")


def is_own_lock(path: Path) -> bool:
    try:
        return os.path.isfile(path) and read_header(read_text(path), path) is not None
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
