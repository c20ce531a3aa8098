"""Chooses a lock's format and file names, and writes the files without losing the user's text."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from gpuenv.base.errors import GpuenvError, InputError
from gpuenv.base.files import parse_toml, read_text, write_atomic
from gpuenv.base.text import listing, redact
from gpuenv.formats.header import Header, read_header, recorded_header
from gpuenv.formats.pins import loose_pins
from gpuenv.formats.tables import table_at, tables_at
from gpuenv.model.plan import Plan
from gpuenv.model.target import PythonVersion
from gpuenv.model.variants import public_version

FORMATS = ("requirements", "pylock", "uv", "conda", "dockerfile")
_LINES_SHOWN = 20
_FORCE = "to overwrite it all the same, add `--force`"

_PYLOCK_FILENAME = re.compile(r"pylock(\.[^.]+)?\.toml")
# The lines that are part of the stored formats, and say nothing of their own about what is locked.
_BOILERPLATE = {
    "header": r"#( Locked by gpuenv\.)?"
    r"|# (Install with `gpuenv|Create the environment with|Build with `docker|Add your own steps"
    r"|Run `uv sync`|From then on run `uv|No one stack runs|pip refuses this file|The wheels bring).*[.:]"
    r"|# .*( cannot be hashed, and pip refuses .*| needs `--no-deps`, or it .*| Afterwards, run:)"
    r"|#   (gpuenv build .* -o wheels|pip install --no-deps wheels/\*\.whl)"
    r"|    # (requested, )?via [\w.-]+(, [\w.-]+)*",
    "split": r"#   \S+|#     .* on [\w-]+|-r give-pip-one-of-the-locks-that-this-file-lists",
    "conda": r'name: "?[\w.-]+"?|channels:|dependencies:'
    r"|  - (conda-forge|python=\d\.\d+|python-freethreading|pip:?)",
    "dockerfile": r"FROM (--platform=\S+ )?python:\d\.\d+|ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility"
    r"|WORKDIR /app|COPY <<'GPUENV_LOCK' \S+|GPUENV_LOCK"
    r"|RUN (--mount=\S+(\\ \S+)* )*(\w+=\"\$\(cat /run/secrets/\w+\)\" )*"
    r"pip install --no-cache-dir --disable-pip-version-check --no-deps "
    r"(--no-index )?-r \S*(\\ \S*)*requirements\.txt",
    "pylock": r"\[\[packages\]\]|\]|packages = \[\]|wheels = \[|  \{ .* \},"
    r"|(lock-version|requires-python|created-by|version|marker) = \"([^\"\\]|\\.)*\""
    r"|environments = \[.*\]|(sdist|vcs|directory|archive) = \{ .* \}",
}
_RECORD = re.compile(r"(?ms)^# /// gpuenv$.*?^# ///$")
_RECORD_LINE = re.compile(r'(?m)^# (///( gpuenv)?|  \{ .* \},|\]|[a-z.-]+ = (\d+|true|".*"|\[|\[.*\]))$')
_GIT_MARK = re.compile(r"[<=>|]{7}( .*)?")
_HASHES = re.compile(r"(\s+(\\\s+)?(# )?--hash=\w+:\w+)+")
_PIN = re.compile(r"([A-Za-z0-9][\w.-]*)(\[[\w,. -]*\])? *(?:== *([\w.!+-]+)| @ (\S+))( *;[^#]*)?")
_PYLOCK_NAME = re.compile(r'name = "([\w.-]+)"')
_SOURCE_LINE = re.compile(
    r"--((extra-)?index-url|find-links|trusted-host|only-binary) \S+|--no-index|COPY \[.*\]"
)
_TOML_COMMENT = re.compile(r"""(?m)^(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|[^"'#\n])*(#.*)""")


def choose_destination(path: Path | None, named: str | None) -> tuple[Path | None, str]:
    """Return the lock's path, or None for standard output, and its format."""
    path = None if str(path) == "-" else path
    if named is not None and named.lower() not in FORMATS:
        raise InputError(f"`{named}` is not a lock format", hints=[f"use {listing(FORMATS, 'or')}"])
    kind = named.lower() if named else _format_of_name(path.name.lower()) if path else "requirements"
    if kind == "pylock" and path and path.suffix == ".toml" and not _PYLOCK_FILENAME.fullmatch(path.name):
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
                if old is None:
                    path.unlink()
                else:
                    write_atomic(path, old)
        raise


class _Line(NamedTuple):
    text: str
    """Without hashes, or the quotes around an entry of conda's."""
    name: str | None = None
    """The package, for a pin in the form that gpuenv writes: one with hashes."""
    qualifiers: str = ""
    """Such a pin's extras and marker."""

    @property
    def key(self) -> str:
        return self.name + self.qualifiers if self.name else self.text


def _without_record(text: str) -> str:
    return _RECORD.sub(lambda block: _RECORD_LINE.sub("", block[0]), text, count=1)


def _lines(text: str, kind: str | None) -> Iterator[_Line]:
    """Yield each line except the boilerplate of format `kind`, which is None for another tool's file."""
    patterns = [re.compile(_BOILERPLATE[part]) for part in ("header", kind) if kind and part in _BOILERPLATE]
    for whole in _HASHES.sub("\0", _without_record(text)).split("\n"):
        line = whole.replace("\0", "").rstrip()
        if not line or _GIT_MARK.fullmatch(line) or any(pattern.fullmatch(line) for pattern in patterns):
            continue
        if kind == "conda" and (entry := re.fullmatch(r' +- "(.*)"', line)):
            line = entry[1].replace('\\"', '"')
        if kind == "pylock" and (name := _PYLOCK_NAME.fullmatch(line)):
            yield _Line(line, name[1])
        elif "\0" in whole and (pin := _PIN.fullmatch(line)):
            yield _Line(line, canonicalize_name(pin[1]), (pin[2] or "") + (pin[5] or ""))
        else:
            yield _Line(line.strip())


def contents_of(text: str, kind: str) -> list[str]:
    """Return the keys of a new lock's lines. The header records them, to detect lines added later."""
    return sorted({line.key for line in _lines(text, kind)})


def _hand_written(text: str, header: Header | None) -> list[_Line]:
    lines = list(_lines(text, header.kind if header else None))
    if header is None:
        return lines
    if header.contents:
        return [line for line in lines if line.key not in header.contents]
    # A header without `contents`: gpuenv writes the sources first, then the pins in the order of their names.
    recorded = {record.get(key) for record in header.packages for key in ("name", "from")}
    found, last = [], ""
    for line in lines:
        pin = _PIN.fullmatch(line.text)
        if line.name and line.name >= last:
            last = line.name
        elif not (
            line.text.partition(" ;")[0] in recorded
            or (pin and pin[4] and pin[1] in recorded)
            or re.fullmatch(r"(\.{0,2}/|file:)\S+\.(whl|zip|tar\.gz)( ;.*)?", line.text)
            or (not last and _SOURCE_LINE.fullmatch(line.text))
        ):
            found.append(line)
    return found


def lost_lines(old: str, header: Header | None, new: str, kind: str) -> list[str]:
    """Return the lines of `old` that gpuenv did not write, and `new` does not have."""
    new_lines = {line.strip() for line in new.split("\n")} | {line.text for line in _lines(new, kind)}
    versions = {
        (name, form) for name, version in loose_pins(new) for form in (version, str(public_version(version)))
    }

    def is_kept(line: _Line) -> bool:
        pin = _PIN.fullmatch(line.text)
        plain = pin and not (pin[2] or pin[5]) and (canonicalize_name(pin[1]), pin[3]) in versions
        return bool(plain) or line.text in new_lines

    return [line.text for line in _hand_written(old, header) if not is_kept(line)]


def lost_from_project(old: str, header: Header | None, new: str) -> list[str]:
    """Return the comments and the user's own uv settings that an edit of a pyproject.toml would not keep."""
    comments = (comment.rstrip() for comment in _TOML_COMMENT.findall(_without_record(old)))
    lost = [text for text in comments if text not in new and not re.fullmatch(_BOILERPLATE["header"], text)]
    before, after = (table_at(parse_toml(text, "pyproject.toml"), "tool", "uv") for text in (old, new))
    edits = header.edits if header else {}
    for name, source in table_at(before, "sources").items():
        if name not in edits.get("sources", ()) and table_at(after, "sources").get(name) != source:
            lost.append(f"the source of {name} in [tool.uv.sources]")
    for index in tables_at(before, "index"):
        if index.get("name") in edits.get("index", ()):
            added = index.keys() - {"name", "url", "explicit", "default", "format"}
            lost += [f"`{key}` of the index {index['name']}" for key in sorted(added)]
    return lost
