"""What a conda package is called on PyPI."""

from __future__ import annotations

import fnmatch
import re
from functools import cache
from typing import Any, Literal, NamedTuple

from gpuenv.base.files import parse_toml
from gpuenv.data.tables import DATA_DIR


class CondaName(NamedTuple):
    kind: Literal["pypi", "cuda", "cpu", "none", "unlisted"]
    pypi: str = ""


@cache
def _document() -> dict[str, Any]:
    path = DATA_DIR / "conda_names.toml"
    return parse_toml(path.read_text(encoding="utf-8"), path)


def is_public_channel(channel: str) -> bool:
    """Whether a channel, given by name or URL, is one whose packages go by their names on PyPI."""
    bare = re.sub(r"(/label/[^/]+)?(/(noarch|(linux|osx|win)-\w+))?/*$", "", channel.lower(), count=1)
    return bare.rpartition("/")[2] in _document()["public_channels"]


@cache
def _table() -> tuple[dict[str, CondaName], re.Pattern[str]]:
    table = _document()
    exact = {name: CondaName("pypi", name) for name in table["same"]}
    exact |= {name: CondaName("pypi", pypi) for name, pypi in table["renamed"].items()}
    exact |= dict.fromkeys(table["cuda"], CondaName("cuda")) | dict.fromkeys(table["cpu"], CondaName("cpu"))
    return exact, re.compile("|".join(map(fnmatch.translate, table["none"])))


def conda_name(name: str) -> CondaName:
    exact, not_on_pypi = _table()
    name = re.sub(r"(?<=.)[-_.]+", "-", name.lower())
    return exact.get(name) or (CondaName("none") if not_on_pypi.match(name) else CondaName("unlisted", name))
