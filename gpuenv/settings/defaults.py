"""The index to use where no setting names one. It is taken from uv, so that the two always agree."""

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
    from gpuenv.settings.tools import run_uv
    from gpuenv.settings.uv_output import read_index_url

    # With uv's usual cache, so that the run that follows need not examine this Python again.
    done = run_uv(["pip", "compile", "-", "--emit-index-url", "--offline", "--python", sys.executable], None)
    if url := read_index_url(done.stdout):
        return url
    raise ToolError("uv does not name its default index", hints=["install gpuenv again"])
