"""What an install did, and the checks that follow it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gpuenv.compat import Runs
from gpuenv.install.changes import Changes, is_gpu_runtime
from gpuenv.install.destination import Destination
from gpuenv.install.environment import Environment
from gpuenv.install.verify import Verification, gpus_here, verify
from gpuenv.plan import GpuVerdict, Plan, Problem
from gpuenv.reporting import Reporter
from gpuenv.target import Gpu


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    destination: Destination
    installer: str
    changes: Changes
    pip_command: str | None = None
    verification: Verification | None = None
    """None where nothing was run: a dry run, or `--no-verify`."""
    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()
    """Those that the plan and the changes do not hold."""

    def to_json(self) -> dict[str, Any]:
        prefix = self.destination.prefix
        return self.plan.to_json() | {
            "warnings": list(dict.fromkeys([*self.plan.warnings, *self.changes.warnings, *self.warnings])),
            "environment": prefix and str(prefix),
            "installer": self.installer,
            "changes": self.changes.to_json(),
            "pip_command": self.pip_command,
            "verified": self.verification and self.verification.to_json(),
            "problems": [problem.to_json() for problem in self.problems],
        }


def checked(outcome: Outcome, env: Environment, reporter: Reporter) -> Outcome:
    """Import the stack, launch kernels, and read the binaries. Faults outside the plan are only warnings."""
    from gpuenv.doctor.examine import examine

    plan = outcome.plan
    stack = [p.name for p in plan.packages if p.in_stack and not is_gpu_runtime(p.name)]
    stack = stack or ["torch"] * ("torch" in env.distributions())
    # Without a stack there is nothing to run, but any dependency may have brought GPU code.
    if not stack and not plan.target.devices:
        return outcome
    with reporter.progress("Checking the installed stack"):
        verification = verify(env, stack, gpus_here(plan.target, plan.variant)) if stack else Verification()
        report = examine(env, plan.target)
    planned = {package.name for package in plan.packages}
    found = [p for p in report.problems if p.code != "cpu-build" or plan.variant != "cpu"]
    explained = {problem.package for problem in found}
    found += [problem for problem in verification.problems if problem.package not in explained]
    others = [p for p in found if p.package is not None and p.package not in planned]
    warnings = [*verification.warnings, *report.warnings, *(f"{p.message}; fix: {p.fix}" for p in others)]
    problems = tuple(problem for problem in found if problem not in others)
    return replace(
        outcome,
        plan=replace(plan, gpus=tuple(_corrected(verdict, problems) for verdict in plan.gpus)),
        verification=verification if stack else None,
        problems=problems,
        warnings=(*outcome.warnings, *warnings),
    )


def _corrected(verdict: GpuVerdict, problems: Iterable[Problem]) -> GpuVerdict:
    """The plan's verdict covers only the packages that were read before the download."""
    fails = any(_rules_out(problem, verdict.gpu) for problem in problems)
    return verdict._replace(runs=Runs.NO) if fails else verdict


def _rules_out(problem: Problem, gpu: Gpu) -> bool:
    if problem.code == "no-kernel":  # by capability, as torch's name for a card need not be the user's
        return any(failed.capability == gpu.capability for failed in problem.gpus)
    return problem.code == "driver-too-old" and gpu in problem.gpus
