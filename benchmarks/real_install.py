"""Installing a real CUDA torch from PyPI into an empty venv, beside uv and pip.

Each tool downloads about 3 GB, and needs up to 10 GB of disk while it runs.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._harness import GPUENV, PIP, UV, environment, print_table, print_targets, timed
from benchmarks._network import counted_pypi

ON_REQUEST = True
REQUEST = "torch==2.14.1"
PROOF = "torch/lib/libtorch_cuda.so"
RUNS = 7
CACHES = ("cold", "warm")
COMMANDS = {
    "gpuenv install --no-verify": lambda python: [
        *(GPUENV, "install", REQUEST, "--no-verify", "--python", python),
        *("--gpu", "H100", "--driver", "580.95"),
    ],
    "uv pip install": lambda python: [UV, "pip", "install", REQUEST, "--python", python],
    "pip install": lambda python: [PIP, "--python", python, "install", REQUEST],
}


def install(command, folder, **settings):
    """Into a new venv, with whatever the cache in `folder` holds."""
    venv = folder / "venv"
    os.sync()  # or the last install's gigabytes are written during this one
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", venv], check=True)
    run = timed(command(venv / "bin/python"), environment(folder, TMPDIR=folder, **settings))
    if not any(venv.glob(f"lib/*/site-packages/{PROOF}")):
        raise RuntimeError("no CUDA build of torch was installed")
    return run


def traffic(command):
    """Requests and MB, cold and warm. In runs of their own, because the relay would distort the times."""
    counts = {}
    with tempfile.TemporaryDirectory() as folder, counted_pypi() as (url, sizes):
        # Over plain HTTP, pip caches only what a trusted host sends.
        settings = {"UV_DEFAULT_INDEX": url, "PIP_INDEX_URL": url, "PIP_TRUSTED_HOST": "127.0.0.1"}
        for cache in CACHES:
            sizes.clear()
            install(command, Path(folder), **settings)
            counts[cache] = len(sizes), f"{sum(sizes) / 1e6:.1f}"
    return counts


def main():
    counts = {name: traffic(command) for name, command in COMMANDS.items()}
    done = {(name, cache): [] for name in COMMANDS for cache in CACHES}
    for turn in range(RUNS):
        for name in (name for name in COMMANDS if turn == 0 or name != "pip install"):
            with tempfile.TemporaryDirectory() as folder:
                for cache in CACHES:
                    done[name, cache].append(install(COMMANDS[name], Path(folder)))
    runs = {key: statistics.median_low(found) for key, found in done.items()}
    print(f"`{REQUEST}`: medians of {RUNS} runs, taken in turns; pip installs once each way.\n")
    rows = (
        (f"`{name}`", cache, f"{run.seconds:.1f}", *counts[name][cache], f"{run.peak_mb:.0f}")
        for (name, cache), run in runs.items()
    )
    print_table(("command", "cache", "seconds", "requests", "MB fetched", "peak MB"), rows)
    ours, *peers = COMMANDS
    print_targets(
        (f"{cache} `{ours}` to `{peer}`", runs[ours, cache].seconds / runs[peer, cache].seconds, limit)
        for cache in CACHES
        for peer, limit in zip(peers, (1.1, 0.35), strict=True)
    )
