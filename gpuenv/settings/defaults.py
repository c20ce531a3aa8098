"""The index to use where no setting names one. It is taken from uv, so that the two always agree."""

import os
import sys
from functools import lru_cache

from gpuenv.base.errors import ToolError

_KIND, _KEPT_SECONDS = "default-index", 24 * 3600


@lru_cache
def pypi_url() -> str:
    from gpuenv.base import cache

    if not isinstance(url := cache.load(_KIND, sys.prefix, _KEPT_SECONDS), str):
        cache.store(_KIND, sys.prefix, url := _ask_uv())
    return url


def _ask_uv() -> str:
    from uv import find_uv_bin

    from gpuenv.base import process
    from gpuenv.settings.uv_output import read_index_url

    options = ["--emit-index-url", "--no-config", "--no-cache", "--offline", "--python", sys.executable]
    # The user's UV_* variables would name another index than the default.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    done = process.run([find_uv_bin(), "pip", "compile", "-", *options], env=variables)
    if url := read_index_url(done.stdout):
        return url
    raise ToolError("uv does not name its default index", hints=["install gpuenv again"])
