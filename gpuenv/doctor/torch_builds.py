"""Advice on published builds of torch, from the shipped tables alone: diagnosing needs no network."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from packaging.version import Version

from gpuenv.compat import (
    Capability,
    CudaVersion,
    Device,
    Driver,
    GpuCode,
    Runs,
    Support,
    Variant,
    judge,
    runtime_support,
)
from gpuenv.compat.variants import CPU, variant_rank
from gpuenv.data import known_issues
from gpuenv.data.known_issues import Effect, Setting
from gpuenv.data.torch_tables import shipped_tables
from gpuenv.model.links import WheelName
from gpuenv.model.target import Platform, PythonVersion

Hardware = Sequence[tuple[Capability | None, Driver | None]]
"""The GPUs and drivers that a build must run on; None for what is unknown."""


class PublishedTorch(NamedTuple):
    version: Version
    cuda: CudaVersion

    def __str__(self) -> str:
        return f"torch {self.version}+{Variant.of_cuda(self.cuda)}"


@cache
def _wheels(platform: Platform) -> set[tuple[str, Variant, str]]:
    """Return the version, variant and Python tag of each wheel."""
    tables = shipped_tables()
    on_index, on_pypi = tables.index_wheels("torch", platform), tables.pypi_wheels("torch", platform)
    wheels = [(w.label.partition("+")[0], w.variant, w.filename) for w in on_index]
    wheels += [(w.version, Variant(w.variant), w.filename) for w in on_pypi if not w.yanked]
    return {(version, variant, WheelName.parse(filename).python) for version, variant, filename in wheels}


def releases() -> set[Version]:
    return set(map(Version, {release for platform in Platform for release, _, _ in _wheels(platform)}))


def pythons_of(version: Version, platform: Platform) -> list[PythonVersion]:
    """Return the Pythons that a release has wheels for; none for a release that the tables do not know."""
    tags = {tag for release, _, tag in _wheels(platform) if Version(release) == Version(version.public)}
    return sorted(PythonVersion(3, int(tag[3:])) for tag in tags if tag[3:].isdigit())


def variants_of(version: Version, platform: Platform) -> list[Variant]:
    public = Version(version.public)
    found = {variant for release, variant, _ in _wheels(platform) if Version(release) == public}
    return sorted((v for v in found if v.cuda or v == CPU), key=lambda variant: variant.version)


def newest_for(python: PythonVersion, platform: Platform) -> Version | None:
    tag = f"cp{python.major}{python.minor}"
    return max((Version(release) for release, _, each in _wheels(platform) if each == tag), default=None)


def table_code(version: Version, cuda: CudaVersion, platform: Platform) -> GpuCode | None:
    row = shipped_tables().code(version.public, Variant.of_cuda(cuda), platform)
    return row.code if row else None


def suits(build: PublishedTorch, platform: Platform, hardware: Hardware) -> bool:
    """Return whether a build runs natively on these GPUs and drivers, with no known issue."""
    code = table_code(build.version, build.cuda, platform)
    setting = Setting(platform, build.cuda, tuple(gpu for gpu, _ in hardware if gpu))
    issues = known_issues.judge("torch", build.version, setting, beside={})
    if any(issue.effect is not Effect.NOTE for issue in issues):
        return False
    return code is not None and all(
        (driver is None or runtime_support(driver, build.cuda) is not Support.NONE)
        and (gpu is None or judge(code, Device.of(gpu, driver)).runs is Runs.NATIVE)
        for gpu, driver in hardware
    )


def nearest_build(
    installed: Version | None, hardware: Hardware, platform: Platform, python: PythonVersion | None
) -> PublishedTorch | None:
    """Return a build that runs: the same release, else the smallest upgrade, else the newest older one."""
    tag = python and f"cp{python.major}{python.minor}"
    releases = {(release, variant) for release, variant, each in _wheels(platform) if tag in (None, each)}
    published = [PublishedTorch(Version(r), cuda) for r, v in releases if (cuda := v.cuda)]
    suitable = [build for build in published if suits(build, platform, hardware)]
    if not suitable:
        return None
    versions = {build.version for build in suitable}
    later = [version for version in versions if installed and version >= Version(installed.base_version)]
    chosen = min(later) if later else max(versions)
    on_pypi = {w.variant for w in shipped_tables().pypi_release("torch", str(chosen), platform).values()}

    def rank(build: PublishedTorch) -> tuple[int, ...]:
        variant = Variant.of_cuda(build.cuda)
        return variant_rank(variant, (driver for _, driver in hardware), is_default=variant in on_pypi)

    return min((build for build in suitable if build.version == chosen), key=rank)


def advice_on(build: PublishedTorch | None, installed: Version | None) -> str:
    """Describe the result of `nearest_build` in a sentence."""
    if build is None:
        return "gpuenv knows no published build of torch that runs there"
    if installed is None:
        return f"The newest release known to run there is {build}"
    if build.version == Version(installed.base_version):
        return f"The same release runs there as {build}"
    if build.version > installed:
        return f"The smallest upgrade that runs there is {build}"
    return f"The last release known to run there is {build}"
