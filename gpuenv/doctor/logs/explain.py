"""Runs every rule over a log."""

from dataclasses import replace
from typing import NamedTuple

from gpuenv.data.tables import log_rules
from gpuenv.doctor.logs import gpu_errors, import_errors, install_errors
from gpuenv.doctor.logs.facts import Facts, read_facts
from gpuenv.doctor.logs.parsing import clean_log
from gpuenv.doctor.logs.rules import from_data, rules_in
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.target import Target

MAX_PROBLEMS = 20
UNKNOWN_CAUSE = Diagnostic.warning(
    "unknown-cause",
    "gpuenv does not know the cause of this log's error, and it may have nothing to do with the GPU stack; "
    "`gpuenv doctor --run` examines the environment itself",
)
_RULES = (
    *rules_in(gpu_errors),
    *map(from_data, log_rules()),
    *rules_in(import_errors),
    *rules_in(install_errors),
)


class Explanation(NamedTuple):
    problems: list[Diagnostic]
    warnings: list[Diagnostic]
    facts: Facts


def _complete_facts(facts: Facts, target: Target) -> Facts:
    """Fill in what the log leaves out from the target that the user stated."""
    machine = target.machines[0]
    return replace(
        facts,
        gpu=facts.gpu or (target.gpus[0] if len(target.gpus) == 1 else None),
        driver=facts.driver or (None if "driver" in machine.assumed else machine.driver),
        platform=facts.platform if "platform" in machine.assumed else machine.platform,
    )


def explain(text: str, target: Target | None = None) -> Explanation:
    """Return the causes that a log shows, in the order that it shows them. This machine is not looked at."""
    log = clean_log(text)
    facts = read_facts(log)
    if target is not None:
        facts = _complete_facts(facts, target)
    found: dict[tuple[str, str | None], tuple[int, Diagnostic]] = {}
    warnings: list[Diagnostic] = []
    for rule in _RULES:
        for hit in rule.matches(log, facts):
            result = rule.explain(hit)
            if result and result.severity == "problem":
                found.setdefault((result.code, result.package), (hit.match.start(), result))
            elif result and result not in warnings:
                warnings.append(result)
    named = {code for code, package in found if package}
    ordered = sorted(found.values(), key=lambda item: item[0])
    problems = [problem for _, problem in ordered if problem.package or problem.code not in named]
    return Explanation(problems[:MAX_PROBLEMS], warnings if problems else [*warnings, UNKNOWN_CAUSE], facts)
