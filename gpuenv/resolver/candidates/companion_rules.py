"""What the companions' data adds to a selection: advice, tested versions of torch, and late compiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from packaging.version import Version

from gpuenv.compat import Device, Runs, Verdict
from gpuenv.compat.pairing import Rejection
from gpuenv.data.companions import Rules, admits
from gpuenv.model.builds import Build
from gpuenv.resolver.candidates.verdicts import costs, refusal
from gpuenv.resolver.model import Base, Cost, Release, Selection

_LATEST = Version("9999")


def rules_for(release: Release) -> Rules:
    """A source tree of unknown version is taken to be as recent as the latest release."""
    return release.companion.rules(release.version or max(release.companion.tagged_versions, default=_LATEST))


def with_advice(
    selection: Selection, release: Release, devices: Sequence[Device], strict: bool
) -> Selection | Rejection:
    """Add what the companions' data says against this release, and about using it."""
    avoid, advice = rules_for(release).avoid, release.companion.advice
    if avoid:
        warning = f"{selection} is a poor choice: {avoid}"
        unknown = dict.fromkeys(devices, Verdict(Runs.UNKNOWN, "it has no GPU code to check"))
        verdicts = selection.verdicts or unknown
        if strict and refusal(verdicts, strict=True):
            return Rejection("gpu", warning)
        compromises = {**costs(verdicts), **selection.compromises, Cost.KNOWN_BAD: warning}
        selection = replace(selection, compromises=compromises, verdicts=verdicts)
    return replace(selection, warnings=(*selection.warnings, advice)) if advice else selection


def with_support(selection: Selection, release: Release, torch: Build) -> Selection:
    """Add the compromise of a torch that the release was not tested with."""
    rules = rules_for(release)
    found = {}
    if not admits(rules.tested, torch.version):
        found[Cost.UNTESTED] = (
            f"{selection} is known to work with torch{rules.tested}, not with {torch.version}"
        )
        if not admits(rules.likely, torch.version):
            found[Cost.NEVER_COMPILED] = ""
    return replace(selection, compromises={**selection.compromises, **found})


def compiling_on_first_use(selection: Selection, base: Base, devices: Sequence[Device]) -> Selection:
    """Mark a selection whose GPU code does not exist until it is used."""
    cuda = base.variant.cuda
    if cuda is None:
        return selection
    reason = f"it compiles on first use, with a CUDA {cuda.major} nvcc (see `gpuenv build --print-env`)"
    return replace(selection, verdicts=dict.fromkeys(devices, Verdict(Runs.UNKNOWN, reason)), evidence="none")
