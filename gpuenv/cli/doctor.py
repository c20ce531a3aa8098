"""`gpuenv doctor`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from gpuenv.base.errors import BrokenDriverError, InputError
from gpuenv.cli.output import OutputOptions, Unwrapped, say
from gpuenv.cli.source_options import SourceOptions
from gpuenv.cli.target_options import TargetOptions

if TYPE_CHECKING:
    from gpuenv.doctor.examine import Report
    from gpuenv.environment.changes import Changes
    from gpuenv.environment.discovery import Environment
    from gpuenv.environment.transaction import Stamp
    from gpuenv.index.client import IndexClient
    from gpuenv.operations.doctor.repair import Repair


class _Fixed(NamedTuple):
    report: "Report"
    """On the environment as it is afterwards."""
    changes: Sequence[dict[str, Any]] = ()
    undo: Sequence[str] = ()
    rolled_back: bool = False


def command(
    target: TargetOptions,
    source: SourceOptions,
    output: OutputOptions,
    python: Annotated[
        str | None, typer.Option("--python", "-p", metavar="PATH", help="The environment, or its Python.")
    ] = None,
    run: Annotated[bool, typer.Option("--run", help="Also import the stack and launch a kernel.")] = False,
    fix: Annotated[bool, typer.Option("--fix", help="Show the smallest change, ask, and make it.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --fix, do not ask.")] = False,
    keep_failed: Annotated[
        bool, typer.Option("--keep-failed", help="With --fix, keep a change that brings a new problem.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Count partial, JIT-only and unknown GPU code as problems.")
    ] = False,
) -> int:
    """Find what is broken in an environment, from its files alone."""
    from gpuenv.cli.problem_view import show_problems
    from gpuenv.doctor.examine import examine, without_driver
    from gpuenv.environment.discovery import find_environment
    from gpuenv.environment.transaction import StalePlanError

    for flag, is_given in (("--yes", yes), ("--keep-failed", keep_failed)):
        if is_given and not fix:
            raise InputError(f"`{flag}` is only for `--fix`", hints=[f"add `--fix`, or leave out `{flag}`"])
    env, known = find_environment(python), []
    wanted = target.requested_python()
    if wanted and wanted[:2] != env.python[:2]:
        raise InputError(
            f"{env.executable} is Python {env.python}, not {wanted}", hints=["leave out `--python-version`"]
        )
    try:
        machines = target.target(output.reporter, env.python)
    except BrokenDriverError as error:
        machines, broken_driver = without_driver(env, error)
        known.append(broken_driver)
    options = [*(["--python", python] if python else []), *target.arguments(), *source.arguments()]
    options += ["--strict"] * strict

    def look() -> "Report":
        return examine(env, machines, strict=strict, run=run, known=known, options=options)

    extra: dict[str, Any] = {}
    if fix:
        while True:
            try:
                fixed = _fix(env, look, source, output, yes=yes, keep_failed=keep_failed)
                break
            except StalePlanError as error:
                output.reporter.status(f"Looking again, as {error.message}")
        report = fixed.report
        extra |= {"changes": fixed.changes, "undo": fixed.undo, "rolled_back": fixed.rolled_back}
    else:
        report = look()
    extra["verified"] = report.verification and report.verification.to_json()
    clean = f"No problems found in {report.summary}"
    return show_problems(report.problems, report.warnings, output, when_clean=clean, extra=extra)


def _show_changes(changes: "Changes") -> None:
    say("The smallest change that gpuenv found:", error=True)
    for package in changes.install:
        how = " (compiled here)" * (package.source == "build")
        say(
            f"  {package.name} {changes.previous(package.name) or 'new'} -> {package.version}{how}",
            error=True,
        )
    for name in changes.remove:
        say(f"  {name} {changes.previous(name)} -> removed", error=True)


def _fix(
    env: "Environment",
    look: Callable[[], "Report"],
    source: SourceOptions,
    output: OutputOptions,
    *,
    yes: bool,
    keep_failed: bool,
) -> _Fixed:
    """Find the smallest change, and make it if the user agrees."""
    from gpuenv.base.text import listing
    from gpuenv.cli.problem_view import print_problems
    from gpuenv.environment.transaction import has_leftovers, is_interrupted, recover, stamp_of, transaction
    from gpuenv.index.client import IndexClient
    from gpuenv.install.mending import mend
    from gpuenv.operations.doctor.repair import mendable, plan_repair

    reporter = output.reporter
    question = "Undo the interrupted install?" if is_interrupted(env) else "Delete a stopped install's files?"
    if has_leftovers(env) and (yes or reporter.confirm(question)):
        recover(env, reporter)
    stamp = stamp_of(env)
    report = look()
    if is_interrupted(env):
        return _Fixed(report)
    if packages := mendable(report):
        question = f"Clear the executable-stack flag in {listing(package.name for package in packages)}?"
        if yes or reporter.confirm(question):
            with transaction(env, reporter, stamp):
                mend(packages, reporter)
            stamp, report = stamp_of(env), look()
        else:
            reporter.warn("nothing was mended; `--yes` mends without asking")
    if all(finding.remedy.mend for finding in report.findings):
        return _Fixed(report)
    client = IndexClient(source.settings(), reporter)
    try:
        repair = plan_repair(report, client)
    except BaseException:
        print_problems(report.problems, error=True)
        raise
    if repair is None or not repair.changes:
        reporter.warn("nothing was changed: installing packages here would not solve these problems")
        return _Fixed(report)
    if yes or reporter.interactive:  # else nothing will change, and they are the result
        print_problems(report.problems, error=True)
    for warning in (*repair.plan.warnings, *repair.changes.warnings):
        reporter.warn(warning)
    _show_changes(repair.changes)
    if not (yes or reporter.confirm("Make this change?")):
        reporter.warn("nothing was changed; `--yes` makes the change without asking")
        return _Fixed(report)
    return _make(repair, report, stamp, client, look, keep_failed=keep_failed)


def _make(
    repair: "Repair",
    before: "Report",
    stamp: "Stamp",
    client: "IndexClient",
    look: Callable[[], "Report"],
    *,
    keep_failed: bool,
) -> _Fixed:
    """Apply the repair, check it, and undo it if it brings a new problem."""
    from gpuenv.operations.doctor.undo import undo_commands
    from gpuenv.operations.install.outcome import new_faults

    reporter = client.reporter
    undo = undo_commands(repair.changes, repair.env, client.settings)
    way_back = [Unwrapped(f"to undo: {line}") for line in undo]

    def show_way_back() -> None:  # ahead of the change, as a killed process cannot tell it afterwards
        for line in way_back:
            reporter.status(line)

    with repair.applying(client, stamp, show_way_back) as swap:
        reporter.status("Checking again")
        report = look()
        if not keep_failed and (new := new_faults(report.problems, before.problems)):
            swap.undo()
            warnings = [
                *before.warnings,
                *(f"the change brought a new problem: {problem.message}" for problem in new),
                "the old packages were put back; `--keep-failed` keeps the new ones",
            ]
            return _Fixed(replace(before, warnings=warnings), rolled_back=True)
    if report.problems:  # the way back is repeated where `-q` cannot hide it
        warnings = [*report.warnings, "the change was made, and problems remain", *way_back]
        report = replace(report, warnings=warnings)
    return _Fixed(report, swap.changes.to_json(), undo)
