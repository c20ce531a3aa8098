"""The shape of a rule, and what all rules share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from packaging.version import Version

from gpuenv.base.text import command_line
from gpuenv.doctor.logs.cleaning import pattern
from gpuenv.doctor.logs.facts import Facts
from gpuenv.doctor.torch_builds import advice_on, nearest_build
from gpuenv.model.diagnostics import Diagnostic

MAX_SIGHTINGS = 30
"""For each message, not counting repeats: every process of a distributed job prints the same error."""
DOCTOR_FIX = "gpuenv doctor --fix"

_CONTEXT = 300
# Notebooks and rich show the code around each frame, with the text of errors that were never raised.
_QUOTED_IN_SOURCE = re.compile(r"""(?:raise \w+|warn)\( ?(?:\d+ )?f?["'][^"']{0,80}$""")


class LogMatch(NamedTuple):
    """A known message in a cleaned log."""

    log: str
    match: re.Match[str]
    facts: Facts

    def before(self, length: int) -> str:
        return self.log[max(0, self.match.start() - length) : self.match.start()]


Explainer = Callable[[LogMatch], Diagnostic | str | None]
"""Gives the problem, a warning where the log does not settle it, or None for a false lead."""


class Rule(NamedTuple):
    messages: tuple[str, ...]
    explain: Explainer

    def sightings(self, log: str, facts: Facts) -> Iterator[LogMatch]:
        for message in self.messages:
            contexts: set[str] = set()
            for match in pattern(message).finditer(log):
                context = log[max(0, match.start() - _CONTEXT) : match.end()]
                if context not in contexts and not _QUOTED_IN_SOURCE.search(context.removesuffix(match[0])):
                    yield LogMatch(log, match, facts)
                contexts.add(context)
                if len(contexts) == MAX_SIGHTINGS:
                    break


def rule(*messages: str) -> Callable[[Explainer], Rule]:
    """Each message is a regular expression that starts with plain text, which keeps searching quick."""
    return lambda explain: Rule(messages, explain)


def replace_torch(code: str, cause: str, facts: Facts) -> Diagnostic:
    """A problem that another build of torch solves, naming that build where the log shows enough."""
    if facts.capability is None and facts.driver is None:
        return Diagnostic(code, "torch", cause, DOCTOR_FIX)
    build = nearest_build(facts.torch, [(facts.capability, facts.driver)], facts.platform, facts.python)
    if build and facts.torch and build == (Version(facts.torch.base_version), facts.torch_cuda):
        # That is the build which failed, so the fault is in what is installed around it.
        return Diagnostic(code, "torch", cause, DOCTOR_FIX)
    message = f"{cause}. {advice_on(build, facts.torch)}"
    if build is None:
        return Diagnostic(code, "torch", message, "gpuenv resolve torch")
    if facts.capability is None:  # the GPU may rule that build out, and `doctor` can see it
        return Diagnostic(code, "torch", f"{message}, if it has kernels for the GPU", DOCTOR_FIX)
    pin = f"torch=={build.version}" if facts.torch else "torch"
    variant = ["--variant", build.cuda.variant] if facts.torch and facts.driver else []
    return Diagnostic(code, "torch", message, command_line(["gpuenv", "install", pin, *variant]))
