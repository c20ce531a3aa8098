"""What goes wrong although the kernels and the metadata fit, from `index_cache/known_issues.toml`."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from gpuenv.compat import Capability, CudaVersion
from gpuenv.data import DATA_DIR
from gpuenv.files import parse_toml
from gpuenv.index.companions import admits
from gpuenv.target import Platform


class ForgottenLimit(NamedTuple):
    requirement: Requirement
    firm: bool
    problem: str
    code: str


class CheckedExtra(NamedTuple):
    extra: str
    caps: bool
    """Whether its upper limits are checked too."""
    problem: str


@cache
def _rows() -> dict[str, list[dict[str, Any]]]:
    return parse_toml((DATA_DIR / "known_issues.toml").read_text(encoding="utf-8"), "known_issues.toml")


def bad_pair(cuda: CudaVersion, gpu: Capability) -> str | None:
    """What is known to fail when a torch for this CUDA meets this GPU."""
    rows = (
        row for row in _rows()["bad_pair"] if str(gpu) in row["capabilities"] and admits(row["cuda"], cuda)
    )
    return next((str(row["problem"]) for row in rows), None)


def bad_glibc(torch: Version, glibc: str) -> str | None:
    rows = (
        row for row in _rows()["bad_glibc"] if admits(row["torch"], torch) and admits(row["glibc"], glibc)
    )
    return next((str(row["problem"]) for row in rows), None)


def caveats(torch: Version, gpu: Capability) -> list[str]:
    return [
        row["problem"]
        for row in _rows()["caveat"]
        if gpu < Capability.parse(row["below_capability"]) and admits(row["torch"], torch)
    ]


@cache
def forgotten_limits(
    torch: Version, platform: Platform, oldest_gpu: Capability | None = None
) -> list[ForgottenLimit]:
    def applies(row: dict[str, Any]) -> bool:
        below = row.get("below_capability")
        if below and not (oldest_gpu and oldest_gpu < Capability.parse(below)):
            return False
        return row.get("platform", platform.value) == platform.value and admits(row.get("torch", ""), torch)

    return [
        ForgottenLimit(Requirement(row["requirement"]), row["firm"], row["problem"], row["code"])
        for row in filter(applies, _rows()["limit"])
    ]


def checked_extra(package: str) -> CheckedExtra | None:
    rows = (row for row in _rows()["checked_extra"] if package in row["packages"])
    return next((CheckedExtra(row["extra"], row["caps"], row["problem"]) for row in rows), None)


def _lists(table: str, follower: str, version: Version) -> bool:
    return any(row["package"] == follower and admits(row["versions"], version) for row in _rows()[table])


def accepts_any_minor(follower: str, version: Version) -> bool:
    return _lists("any_minor", follower, version)


def refuses_other_minor(follower: str, version: Version) -> bool:
    return _lists("same_minor", follower, version)
