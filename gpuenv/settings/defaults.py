"""The index to use where no setting names one. It is taken from uv, so that the two always agree."""

import re
import sys
from functools import lru_cache

from gpuenv.base.errors import ToolError

_KIND, _KEPT_SECONDS = "default-index", 24 * 3600

# The help text answers in milliseconds; an empty resolution is the slower way that cannot be reworded.
_QUESTIONS = (
    ("--help",),
    ("-", "--emit-index-url", "--no-config", "--no-cache", "--offline", "--python", sys.executable),
)


@lru_cache
def pypi_url() -> str:
    from gpuenv.base import cache

    if not isinstance(url := cache.load(_KIND, sys.prefix, _KEPT_SECONDS), str):
        cache.store(_KIND, sys.prefix, url := _ask_uv())
    return url


def _ask_uv() -> str:
    from uv import find_uv_bin

    from gpuenv.base import process

    for question in _QUESTIONS:
        answer = process.run([find_uv_bin(), "pip", "compile", *question]).stdout
        if found := re.search(r"(?:default:\s+<|^--index-url )(https://[^\s>]+)", answer, re.MULTILINE):
            return found[1]
    raise ToolError("uv does not name its default index", hints=["install gpuenv again"])
