"""Installs conda packages into a folder that will be renamed afterwards.

Usage: conda_install.py FOLDER FINAL_FOLDER SPEC..., with the channel's URL on standard input. It runs in
gpuenv's own Python, as a process of its own so that it can be given proxy settings and be interrupted.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import rattler


async def install(channel: str, folder: Path, final_folder: str, specs: "list[str]") -> None:
    downloads = folder / ".downloads"
    client = rattler.Client.default_client()
    records = await rattler.solve(
        [channel],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        folder,
        cache_dir=downloads / "packages",
        client=client,
        show_progress=False,
        execute_link_scripts=False,
        alternative_target_prefix=final_folder,
    )
    # conda-meta records each package's URL, which may hold a mirror's password.
    for leftover in (downloads, folder / "conda-meta"):
        shutil.rmtree(leftover, ignore_errors=True)


if __name__ == "__main__":
    try:
        asyncio.run(install(sys.stdin.read().strip(), Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
    except Exception as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)  # rattler's threads can crash an ordinary shutdown
