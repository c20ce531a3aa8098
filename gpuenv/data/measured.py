"""The projects whose wheels were measured and hold no GPU code."""

from functools import cache

from gpuenv.data.tables import read_table

NO_GPU_CODE = "no_gpu_code.csv"


@cache
def _projects() -> frozenset[str]:
    return frozenset(row["project"] for row in read_table(NO_GPU_CODE))


def has_no_gpu_code(name: str) -> bool:
    return name in _projects()
