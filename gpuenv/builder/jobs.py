"""How many compilers to run at once."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpuenv.base.errors import InputError
from gpuenv.base.files import read_if_possible

_GIB = 2**30


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version's layout. Any may set a limit."""
    for line in read_if_possible(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / controllers
            parts = Path(path).parts[1:]
            yield from (top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        limit = read_if_possible(group / "cpu.max") or " ".join(
            read_if_possible(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")
        )
        if match := re.fullmatch(r"(\d+) ([1-9]\d*)", limit):
            cores = min(cores, math.ceil(int(match[1]) / int(match[2])))
    return cores


def free_memory(root: Path = Path("/")) -> float:
    """In bytes; infinite where the system does not say."""
    available = re.search(r"MemAvailable:\s*(\d+)", read_if_possible(root / "proc/meminfo"))
    free = int(available[1]) * 1024 if available else math.inf
    for group in _cgroups(root, "memory"):
        limit = read_if_possible(group / "memory.max") or read_if_possible(group / "memory.limit_in_bytes")
        # Cached files count as used, but give way.
        used = re.findall(r"^(?:anon|total_rss) (\d+)", read_if_possible(group / "memory.stat"), re.MULTILINE)
        if limit.isdigit():
            free = min(free, int(limit) - sum(map(int, used)))
    return free


def job_count(gib_per_job: float, root: Path = Path("/")) -> int:
    """MAX_JOBS, else as many as there are cores and memory for."""
    if chosen := os.environ.get("MAX_JOBS"):
        with contextlib.suppress(ValueError):
            if int(chosen) > 0:
                return int(chosen)
        raise InputError(f"MAX_JOBS is `{chosen}`, not a positive number", hints=["correct it, or unset it"])
    return max(1, int(min(usable_cores(root), free_memory(root) / (gib_per_job * _GIB))))
