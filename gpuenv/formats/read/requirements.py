"""Reads pip's requirements files: https://pip.pypa.io/en/stable/reference/requirements-file-format/"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuenv.base.errors import InputError
from gpuenv.base.masking import quoted_as_written
from gpuenv.base.urls import as_url, project_page
from gpuenv.formats.read.collector import Collector, located
from gpuenv.formats.read.restrictions import with_pip_option
from gpuenv.model.locations import is_url, written_path
from gpuenv.model.restrictions import Restrictions
from gpuenv.settings.model import PackageIndex

MAX_LINE_LENGTH = 100_000

Include = Callable[[str, bool], None]
"""Reads the file that a `-r` line, or with True a `-c` line, names."""

_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
    "-C": "--config-settings",
    "-U": "--upgrade",
    "-Z": "--always-unzip",
}
_BUILD_OPTIONS = ("--config-settings", "--global-option", "--install-option")
_WITH_VALUE = {
    *("--requirement", "--constraint", "--editable", "--hash", "--trusted-host"),
    *("--index-url", "--extra-index-url", "--find-links"),
    *("--no-binary", "--only-binary", "--use-feature", "--all-releases", "--only-final"),
    *_BUILD_OPTIONS,
}
_FLAGS = {
    *("--no-index", "--pre", "--prefer-binary", "--require-hashes", "--always-unzip", "--upgrade"),
    *("--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-require-hashes"),
}
_COMMENT = re.compile(r"(?:^|\s)#")
_OPTION_START = re.compile(r"(?:^|\s)(?=--?[A-Za-z])")
_WORD = re.compile(r"""(?:[^\s"']+|"[^"]*"|'[^']*'|\S)+""")
_HASH = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")


class Line(NamedTuple):
    """A requirement, options, or a requirement with its options."""

    requirement: str
    options: list[tuple[str, str]]
    """Long names and their values."""

    def values(self, option: str) -> list[str]:
        return [value for name, value in self.options if name == option]

    @property
    def hashes(self) -> tuple[str, ...]:
        hashes = tuple(value.lower() for value in self.values("--hash"))
        for value in hashes:
            if not _HASH.fullmatch(value):
                raise InputError(
                    f"`{value[:200]}` is not a hash", hints=["write `--hash=sha256:` and 64 digits"]
                )
        return hashes


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line's number and text, with comments removed and continuation lines joined."""
    first, parts = 0, []
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        line = _COMMENT.split(line, maxsplit=1)[0].rstrip()
        first = first or number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(parts).strip():
                yield first, joined
            first, parts = 0, []


def split_line(text: str) -> Line:
    if len(text) > MAX_LINE_LENGTH:
        raise InputError(
            f"the line is longer than the limit of {MAX_LINE_LENGTH} characters",
            hints=["check that this is the file you meant"],
        )
    text = re.sub(r"[\u2013\u2014](?<!\S.)(?=([a-z]{2})?)", lambda dash: "--" if dash[1] else "-", text)
    requirement, *rest = _OPTION_START.split(text, maxsplit=1)
    # Not shlex, which would take the backslashes out of Windows paths.
    words = [re.sub(r"""(["'])(.*?)\1""", r"\2", word) for word in _WORD.findall("".join(rest))][::-1]
    options: list[tuple[str, str]] = []
    while words:
        word = words.pop()
        if not word.startswith("-"):
            if options[-1][0] not in ("--requirement", "--constraint", "--editable"):
                raise InputError(
                    f"`{word.rpartition('@')[2][:200]}` follows an option",
                    hints=["put it on a line of its own; in a URL, write a space as %20"],
                )
            options[-1] = (options[-1][0], f"{options[-1][1]} {word}")
            continue
        name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        name = _option_name(name)
        if name in _WITH_VALUE and not value:
            if not words:
                raise InputError(f"`{word}` needs a value", hints=["put the value on the same line"])
            value = words.pop()
        options.append((name, value))
    return Line(requirement.strip(), options)


def _option_name(word: str) -> str:
    known = _WITH_VALUE | _FLAGS
    word = _SHORT.get(word) or _SHORT.get(word.lower(), word.lower())
    matches = [word] if word in known else [name for name in known if name.startswith(word)]
    if len(matches) != 1:
        raise InputError(
            f"`{word[:200]}` is not an option of requirements files", hints=["remove or correct it"]
        )
    return matches[0]


def read_line(
    text: str,
    origin: str,
    folders: Sequence[Path],
    collector: Collector,
    include: Include,
    *,
    constraint: bool,
) -> None:
    """Read one logical line. Relative paths may start at any of `folders`, which include the file's."""
    with located(origin), quoted_as_written(text):
        line = split_line(collector.expand(text))
        if line.requirement:
            collector.add_text(line.requirement, origin, folders, constraint=constraint, hashes=line.hashes)
        if line.hashes and not collector.restrictions.first_hash:
            collector.restrictions |= Restrictions(first_hash=origin)
        for name, value in line.options:
            setting = f"`{name}` at {origin}"
            if name == "--editable":
                collector.add_text(value, origin, folders, constraint=constraint, editable=True)
            elif name in ("--requirement", "--constraint"):
                include(value, constraint or name == "--constraint")
            elif name == "--hash" and not line.requirement:
                raise InputError(
                    "`--hash` belongs to no requirement", hints=["end the line above with ` \\`"]
                )
            elif name in _BUILD_OPTIONS:
                raise InputError(
                    f"gpuenv cannot pass `{name}` to a build, and would install another build without it",
                    hints=["remove it, or make the wheel with `pip wheel` and name that file instead"],
                )
            elif found := with_pip_option(collector.restrictions, name[2:], value or "true", setting):
                collector.restrictions = found
            elif name != "--hash" and not read_index_option(name, value, folders, collector):
                collector.note("pip options that gpuenv does not apply", f"`{name} {value}".strip() + "`")


def read_index_option(name: str, value: str, folders: Sequence[Path], collector: Collector) -> bool:
    """Apply an option that says where packages come from. Return False for any other option."""
    if name == "--pre":
        collector.pre = True
    elif name == "--no-index":
        collector.no_index = True
    elif name == "--trusted-host":
        collector.trusted_hosts.append(value)
    elif name not in ("--index-url", "--extra-index-url", "--find-links"):
        return False
    elif not collector.accept_index(value):
        collector.torch_index_alone |= name == "--index-url"
    elif name == "--find-links":
        collector.find_links += _found_links(value, folders, collector)
    elif name == "--extra-index-url":
        collector.extra_index_urls.append(_index_url(value, folders))
    else:
        collector.index_url = _index_url(value, folders)
    return True


def pin_to_index(
    name: str, url: str, marker: str | None, folder: Path, collector: Collector, *, flat: bool = False
) -> None:
    """Pin a package to an index, unless the index serves one GPU build."""
    if collector.accept_index(url):
        index = _index_url(url, [folder])
        collector.package_indexes.append(
            PackageIndex(name, index if flat else project_page(index, name), marker)
        )


def _existing(value: str, folders: Sequence[Path]) -> Path | None:
    path = written_path(value) if value.startswith("file:") else os.path.expanduser(value)
    found = (folder / path for folder in reversed(folders) if os.path.exists(folder / path))
    return next((Path(os.path.abspath(path)) for path in found), None)


def _found_links(value: str, folders: Sequence[Path], collector: Collector) -> list[str]:
    if is_url(value) and not value.startswith("file:"):
        return [as_url(value)]
    if path := _existing(value, folders):
        return [path.as_uri()]
    collector.note("`--find-links` folders that do not exist here", value)
    return []


def _index_url(value: str, folders: Sequence[Path]) -> str:
    if re.match(r"(?i)(https?|file)://", value):
        return as_url(value)
    if path := _existing(value, folders):
        return path.as_uri()
    raise InputError(f"`{value[:200]}` is not the URL of an index", hints=["start it with `https://`"])
