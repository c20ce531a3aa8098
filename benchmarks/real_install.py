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

ON_REQUEST = True
REQUEST = "torch==2.14.1"
RUNS = 7
COMMANDS = {
    "gpuenv install --no-verify": lambda python: [
        *(GPUENV, "install", REQUEST, "--no-verify", "--python", python),
        *("--gpu", "H100", "--driver", "580.95"),
    ],
    "uv pip install": lambda python: [UV, "pip", "install", REQUEST, "--python", python],
    "pip install": lambda python: [PIP, "--python", python, "install", REQUEST],
}


def install(command, folder, venv):
    """Into a new venv, with whatever the cache in `folder` holds."""
    os.sync()  # or the last install's gigabytes are written during this one
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", venv], check=True)
    run = timed(command(venv / "bin/python"), environment(folder, TMPDIR=folder))
    if not any(venv.glob("lib/*/site-packages/torch/lib/libtorch_cuda.so")):
        raise RuntimeError("no CUDA build of torch was installed")
    return run


def main():
    done = {(name, cache): [] for name in COMMANDS for cache in ("cold", "warm")}
    for turn in range(RUNS):
        for name in (name for name in COMMANDS if turn == 0 or name != "pip install"):
            with tempfile.TemporaryDirectory() as folder:
                for cache in ("cold", "warm"):
                    done[name, cache].append(install(COMMANDS[name], Path(folder), Path(folder, "venv")))
    runs = {key: statistics.median_low(found) for key, found in done.items()}
    print(f"`{REQUEST}`: medians of {RUNS} runs, taken in turns; pip installs once each way.\n")
    rows = (
        (f"`{name}`", cache, f"{run.seconds:.1f}", f"{run.peak_mb:.0f}")
        for (name, cache), run in runs.items()
    )
    print_table(("command", "cache", "seconds", "peak MB"), rows)
    ours, *peers = COMMANDS
    print_targets(
        (f"{cache} `{ours}` to `{peer}`", runs[ours, cache].seconds / runs[peer, cache].seconds, limit)
        for cache in ("cold", "warm")
        for peer, limit in zip(peers, (1.1, 0.35), strict=True)
    )
