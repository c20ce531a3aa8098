"""`gpuenv doctor --fix`: ask, make the change, and undo it if it does harm."""

from collections.abc import Callable
from dataclasses import replace

from gpuenv.base.reporting import Reporter, Unwrapped
from gpuenv.base.text import listing
from gpuenv.doctor.examine import Report
from gpuenv.environment.discovery import Environment
from gpuenv.environment.transaction import (
    Stamp,
    has_leftovers,
    is_interrupted,
    recover,
    stamp_of,
    transaction,
)
from gpuenv.index.client import IndexClient
from gpuenv.install.installer import installing
from gpuenv.install.mending import mend
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.operations.doctor.repair import Repair, mendable, plan_repair
from gpuenv.operations.doctor.run import DoctorResult, Views
from gpuenv.operations.doctor.undo import undo_commands
from gpuenv.operations.install.outcome import new_faults
from gpuenv.operations.options import DoctorOptions, SourceOptions


def fix(
    env: Environment,
    look: Callable[[], Report],
    source: SourceOptions,
    options: DoctorOptions,
    reporter: Reporter,
    views: Views,
) -> DoctorResult:
    """Find the smallest change, and make it if the user agrees."""

    yes = options.yes
    question = "Undo the interrupted install?" if is_interrupted(env) else "Delete a stopped install's files?"
    if has_leftovers(env) and (yes or reporter.confirm(question)):
        recover(env, reporter)
    stamp = stamp_of(env)
    report = look()
    if is_interrupted(env):
        return DoctorResult(report)
    if packages := mendable(report):
        question = f"Clear the executable-stack flag in {listing(package.name for package in packages)}?"
        if yes or reporter.confirm(question):
            with transaction(env, reporter, stamp):
                mend(packages, reporter)
            stamp, report = stamp_of(env), look()
        else:
            reporter.warn("nothing was mended; `--yes` mends without asking")
    if all(finding.remedy.mend for finding in report.problems):
        return DoctorResult(report)
    client = IndexClient(source.settings(), reporter)
    try:
        repair = plan_repair(report, client)
    except BaseException:
        views.problems(report.problems)
        raise
    if repair is None or not repair.changes:
        reporter.warn("nothing was changed: installing packages here would not solve these problems")
        return DoctorResult(report)
    if yes or reporter.interactive:  # else nothing will change, and they are the result
        views.problems(report.problems)
    for warning in (*repair.plan.warnings, *repair.changes.warnings):
        reporter.warn(warning.message)
    views.changes(repair.changes)
    if not (yes or reporter.confirm("Make this change?")):
        reporter.warn("nothing was changed; `--yes` makes the change without asking")
        return DoctorResult(report)
    return _make(repair, report, stamp, client, look, keep_failed=options.keep_failed)


def _make(
    repair: Repair,
    before: Report,
    stamp: Stamp,
    client: IndexClient,
    look: Callable[[], Report],
    *,
    keep_failed: bool,
) -> DoctorResult:
    """Apply the repair, check it, and undo it if it brings a new problem."""

    reporter = client.reporter
    undo = undo_commands(repair.changes, repair.env, client.settings)
    way_back = [Unwrapped(f"to undo: {line}") for line in undo]

    def show_way_back() -> None:  # ahead of the change, as a killed process cannot tell it afterwards
        for line in way_back:
            reporter.status(line)

    with installing(
        repair.plan,
        repair.env,
        client,
        reinstall=repair.reinstall,
        remove=repair.remove,
        before_swap=show_way_back,
        planned_for=stamp,
    ) as swap:
        reporter.status("Checking again")
        report = look()
        if not keep_failed and (new := new_faults(report.problems, before.problems)):
            swap.undo()
            warnings = [
                *before.warnings,
                *(
                    Diagnostic.warning("new-problem", f"the change brought a new problem: {problem.message}")
                    for problem in new
                ),
                Diagnostic.warning(
                    "rolled-back", "the old packages were put back; `--keep-failed` keeps the new ones"
                ),
            ]
            return DoctorResult(replace(before, warnings=warnings), rolled_back=True)
    if report.problems:  # the way back is repeated where `-q` cannot hide it
        warnings = [
            *report.warnings,
            Diagnostic.warning("problems-remain", "the change was made, and problems remain"),
            *(Diagnostic.warning("undo", line) for line in way_back),
        ]
        report = replace(report, warnings=warnings)
    return DoctorResult(report, swap.changes.to_json(), undo)
