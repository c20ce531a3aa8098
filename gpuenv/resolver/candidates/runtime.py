"""The CUDA libraries and triton: torch's own dependencies, which files often pin for another torch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from packaging.utils import canonicalize_name

from gpuenv.base.tasks import submit
from gpuenv.data.frameworks import TORCH, is_gpu_runtime
from gpuenv.model.locations import location_of
from gpuenv.model.request import InstallRequirement
from gpuenv.resolver.candidates.framework import FrameworkFinder
from gpuenv.resolver.model import Selection, Stack
from gpuenv.resolver.repository import Repository


def still_wanted(pins: Iterable[InstallRequirement], stack: Stack | None) -> list[str]:
    """The names worth asking for: torch brings its own, and those for another CUDA would clash."""
    if stack is None or stack.torch is None:
        return [str(req) for req in pins]
    cuda = stack.variant.cuda
    brings_its_own = any(
        is_gpu_runtime(canonicalize_name(r.name)) for r in stack.selections["torch"].requires
    )
    if cuda is None or brings_its_own:
        return []
    return [str(req.name) for req in pins if req.name == "triton"]


def prefetch_triton(repository: Repository, stack: Stack) -> None:
    """Beside a torch from PyTorch's index it is locked by URL; its page can arrive while uv works."""
    torch = stack.selections.get("torch")
    if (
        torch
        and torch.location
        and "triton" not in stack.selections
        and any(r.name == "triton" for r in torch.requires)
    ):
        submit(repository.project, "triton")


def from_torch_index(family: FrameworkFinder, stack: Stack) -> Iterator[Selection]:
    """torch's dependencies that PyPI does not have: ROCm's and XPU's triton, and that of a nightly."""
    if stack.torch is None or stack.selections["torch"].location is None:
        return
    nightly = family.context.repository.settings.channel != "stable"
    waiting, seen = list(stack.selections["torch"].requires), set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        special = name == "triton" and (
            nightly or "+" in str(requirement.specifier) or not stack.variant.cuda
        )
        if not (special or re.fullmatch(TORCH.only_on_its_index, name)) or name in seen:
            continue
        seen.add(name)
        builds = [
            build
            for builds in family.installable(name).values()
            for build in sorted(builds, key=lambda build: build.variant != stack.variant)
            if not build.from_user_index and requirement.specifier.contains(build.label, prereleases=True)
        ]
        for build in builds[:1]:
            requires = family.target_python.applicable(
                name, family.catalog.metadata(build).requires_dist, requirement.extras
            )
            waiting += requires
            yield Selection(
                name,
                name,
                build.version,
                build.label,
                file=build.file,
                location=location_of(build.file),
                listed=build.listed,
                requires=requires,
                reason="torch's own, from PyTorch's index",
            )
