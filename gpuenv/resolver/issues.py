"""The known issues of a set of pinned packages, and what they do to its verdicts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuenv.base.text import listing
from gpuenv.compat import Device, Runs
from gpuenv.data.known_issues import Effect, Issue
from gpuenv.model.builds import Build
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.resolver.model import describe

_RUNS = {Effect.FAILS: Runs.NO, Effect.MENDABLE: Runs.NO, Effect.PARTIAL: Runs.PARTIAL}


def describe_issue(issue: Issue, torch: Build | None, devices: Sequence[Device]) -> str:
    """Word an issue, with the build and the GPUs where it depends on them."""
    if torch is None or issue.needs or not issue.capabilities:
        return str(issue)
    gpus = listing(dict.fromkeys(device.gpu for device in devices if issue.strikes(device.capability)))
    if issue.effect is Effect.NOTE:
        return f"on {gpus}, {issue.problem}"
    extent = "runs only in part" if issue.effect is Effect.PARTIAL else "does not run"
    return f"{describe(torch)} {extent} on {gpus}: {issue.problem}"


def issue_warning(issue: Issue, torch: Build | None, devices: Sequence[Device]) -> Diagnostic:
    """Word an issue that is put up with, or that `install` is about to mend."""
    if issue.effect is Effect.MENDABLE:
        subject = f"{issue.package} {issue.version}"
        message = (
            f"{subject} loads only because `gpuenv install` mends it, which pip does not: {issue.problem}"
        )
    else:
        message = describe_issue(issue, torch, devices)
    return Diagnostic.warning(issue.code, message, issue.package)


def issue_verdicts(issues: Iterable[Issue], devices: Sequence[Device]) -> list[dict[Device, Runs]]:
    """Return how each issue lets the stack run on the devices that it strikes."""
    return [
        {device: _RUNS[issue.effect] for device in devices if issue.strikes(device.capability)}
        for issue in issues
        if issue.effect in _RUNS
    ]
