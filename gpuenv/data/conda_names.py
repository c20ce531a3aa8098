"""Maps conda's package names to PyPI's."""

from __future__ import annotations

import fnmatch
import re
from functools import cache
from typing import Literal, NamedTuple

from gpuenv.data.tables import read_toml


class CondaName(NamedTuple):
    kind: Literal["pypi", "cuda", "cpu", "none", "unlisted"]
    pypi: str = ""


def is_public_channel(channel: str) -> bool:
    """Return whether the packages of a channel, given by name or URL, have their PyPI names."""
    bare = re.sub(r"(/label/[^/]+)?(/(noarch|(linux|osx|win)-\w+))?/*$", "", channel.lower(), count=1)
    return bare.rpartition("/")[2] in read_toml("conda_names.toml")["public_channels"]


@cache
def _table() -> tuple[dict[str, CondaName], re.Pattern[str]]:
    table = read_toml("conda_names.toml")
    exact = {name: CondaName("pypi", name) for name in table["same"]}
    exact |= {name: CondaName("pypi", pypi) for name, pypi in table["renamed"].items()}
    exact |= dict.fromkeys(table["cuda"], CondaName("cuda")) | dict.fromkeys(table["cpu"], CondaName("cpu"))
    return exact, re.compile("|".join(map(fnmatch.translate, table["none"])))


def conda_name(name: str) -> CondaName:
    exact, not_on_pypi = _table()
    name = re.sub(r"(?<=.)[-_.]+", "-", name.lower())
    return exact.get(name) or (CondaName("none") if not_on_pypi.match(name) else CondaName("unlisted", name))
