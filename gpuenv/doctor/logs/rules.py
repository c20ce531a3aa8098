"""Rules that match a message in a log and explain it, and the advice that they share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

from packaging.version import Version

from gpuenv.base.text import command_line
from gpuenv.compat import Variant
from gpuenv.data.tables import LogRule
from gpuenv.doctor.fixes import is_catalogued
from gpuenv.doctor.logs.facts import Facts
from gpuenv.doctor.logs.parsing import package_being_built, pattern
from gpuenv.doctor.torch_builds import PublishedTorch, advice_on, nearest_build, suits
from gpuenv.model.diagnostics import Diagnostic, Remedy

MAX_MATCHES = 30
"""For each pattern. Repeats do not count: every process of a distributed job prints the same error."""
DOCTOR_FIX = "gpuenv doctor --fix"

_CONTEXT = 300
# Notebooks and rich show the code around each frame, with the text of errors that were never raised.
_QUOTED_IN_SOURCE = re.compile(r"""(?:raise \w+|warn)\( ?(?:\d+ )?f?["'][^"']{0,80}$""")
_NOT_FROM_AN_INDEX = re.compile(r"Processing ?(?:[./]|\w:/)|file://|git\+\w+://")
_COMPILER_ADVICE = "gpuenv builds it with a compiler that fits, which needs no root"
_PLACEHOLDER = re.compile(r"\{(\w+)\|?([^}]*)\}")


class LogMatch(NamedTuple):
    """A known message in a cleaned log."""

    log: str
    match: re.Match[str]
    facts: Facts

    def before(self, length: int) -> str:
        return self.log[max(0, self.match.start() - length) : self.match.start()]

    def fill(self, template: str) -> str:
        """Return a text of `log_rules.toml` with its placeholders filled in."""
        values: dict[str, object] = {"gpu": self.facts.gpu, "torch": self.facts.torch_name}
        values |= {str(number): group for number, group in enumerate(self.match.groups(), 1)}
        return _PLACEHOLDER.sub(lambda field: str(values[field[1]] or field[2]), template)


Explainer = Callable[[LogMatch], Diagnostic | None]
"""Returns a problem, a warning if the log is inconclusive, or None if the match is a false positive."""


class Matcher(NamedTuple):
    messages: tuple[str, ...]
    explain: Explainer

    def matches(self, log: str, facts: Facts) -> Iterator[LogMatch]:
        """Yield each distinct match, except in source code that the log quotes."""
        for message in self.messages:
            contexts: set[str] = set()
            for match in pattern(message).finditer(log):
                context = log[max(0, match.start() - _CONTEXT) : match.end()]
                if context not in contexts and not _QUOTED_IN_SOURCE.search(context.removesuffix(match[0])):
                    yield LogMatch(log, match, facts)
                contexts.add(context)
                if len(contexts) == MAX_MATCHES:
                    break


def rule(*messages: str) -> Callable[[Explainer], Matcher]:
    """Make a rule of a function and its patterns. Each starts with plain text, which is quick to find."""
    return lambda explain: Matcher(messages, explain)


def rules_in(module: ModuleType) -> list[Matcher]:
    """Return the rules that a module defines, in their order."""
    return [value for value in vars(module).values() if isinstance(value, Matcher)]


def from_data(entry: LogRule) -> Matcher:
    """Return the rule for an entry of `log_rules.toml`."""

    @rule(*entry.patterns)
    def explain(hit: LogMatch) -> Diagnostic | None:
        if entry.not_after and entry.not_after in hit.before(len(entry.not_after) + 5):
            return None
        cause = hit.fill(entry.cause)
        if entry.advice == "torch":
            return replace_torch(entry.code, cause, hit.facts)
        if entry.advice == "compile":
            return compile_again(entry.code, cause, hit.log)
        fix = hit.fill(entry.fix)
        return Diagnostic(entry.code, entry.package, cause, fix, Remedy(manual=fix if entry.manual else None))

    return explain


def compile_again(code: str, cause: str, log: str) -> Diagnostic:
    """Return a problem that gpuenv solves by compiling the package whose build failed."""
    package = package_being_built(log)
    if package is None:
        cause += f". Run in the package's folder, {_COMPILER_ADVICE}"
        return Diagnostic(code, None, cause, "gpuenv install .")
    if _NOT_FROM_AN_INDEX.search(log) and not is_catalogued(package):
        # On PyPI the name may be somebody else's.
        return Diagnostic(
            code, package, f"{cause}. {_COMPILER_ADVICE}", "gpuenv install ITS_FOLDER_OR_GIT_URL"
        )
    advice = f"{_COMPILER_ADVICE}; name its folder or git URL if it is not on PyPI"
    return Diagnostic(code, package, f"{cause}. {advice}", command_line(["gpuenv", "install", package]))


def replace_torch(code: str, cause: str, facts: Facts) -> Diagnostic:
    """Return a problem that another build of torch solves, naming that build where the log shows enough."""
    if facts.driver is None and (facts.capability is None or code == "driver-too-old"):
        return Diagnostic(code, "torch", cause, DOCTOR_FIX)
    hardware = [(facts.capability, facts.driver)]
    if facts.torch and facts.torch_cuda:
        failed = PublishedTorch(Version(facts.torch.base_version), facts.torch_cuda)
        if suits(failed, facts.platform, hardware):  # so the fault is in what is installed around it
            return Diagnostic(code, "torch", cause, DOCTOR_FIX)
    build = nearest_build(facts.torch, hardware, facts.platform, facts.python)
    message = f"{cause}. {advice_on(build, facts.torch)}"
    if build is None:
        return Diagnostic(code, "torch", message, "gpuenv resolve torch")
    if facts.capability is None:  # the GPU may rule that build out, and `doctor` can see it
        return Diagnostic(code, "torch", f"{message}, if it has kernels for the GPU", DOCTOR_FIX)
    pin = f"torch=={build.version}" if facts.torch else "torch"
    variant = ["--variant", Variant.of_cuda(build.cuda)] if facts.torch and facts.driver else []
    return Diagnostic(code, "torch", message, command_line(["gpuenv", "install", pin, *variant]))
