"""Index pages: time and memory from the usual size to ten times that, and downloads over loopback.

Run from the checkout: python -m benchmarks.net
"""

import hashlib
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

from gpuenv.index.client import IndexClient
from gpuenv.index.pages import parse_page
from gpuenv.settings.model import IndexSettings
from tests.support.servers import serve

USUAL_LINKS = 3000
DOWNLOAD_BYTES = 200 * 10**6
REPEATS = 5


def torch_like_page(links: int) -> bytes:
    anchors = []
    for number in range(links):
        variant, python = f"cu{110 + number % 25}", f"cp3{8 + number // 25 % 6}"
        name = f"torch-2.{number // 150}.0%2B{variant}-{python}-{python}-manylinux_2_28_x86_64.whl"
        digest = hashlib.sha256(name.encode()).hexdigest()
        anchors.append(
            f'<a href="https://files.test/whl/{variant}/{name}#sha256={digest}" '
            f'data-core-metadata="sha256={digest}" data-upload-time="2026-01-01T00:00:00Z">{name}</a><br/>'
        )
    return "\n".join(anchors).encode()


def best_seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)


def peak_bytes(action: Callable[[], object]) -> int:
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def read_page(url: str) -> None:
    IndexClient(IndexSettings()).page(url, "torch")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GPUENV_CACHE_DIR=folder),
        serve() as server,
    ):
        print("| index page | size | parse | peak memory | from the cache |\n|---|---|---|---|---|")
        for links in (USUAL_LINKS, 10 * USUAL_LINKS):
            page = torch_like_page(links)
            url = server.add(f"/{links}/torch/", page)
            parse, read = partial(parse_page, page, url), partial(read_page, url)
            read()
            print(
                f"| {links:,} links | {len(page) / 1e6:.1f} MB | {best_seconds(parse) * 1000:.0f} ms "
                f"| {peak_bytes(parse) / 1e6:.0f} MB | {best_seconds(read) * 1000:.1f} ms |"
            )
        url = server.add("/big.whl", bytes(DOWNLOAD_BYTES))
        seconds = best_seconds(partial(IndexClient(IndexSettings()).download, url, Path(folder, "big.whl")))
        print(f"\nA hashed download over loopback: {DOWNLOAD_BYTES / seconds / 1e6:.0f} MB/s")


if __name__ == "__main__":
    main()
