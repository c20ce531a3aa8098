"""`gpuenv doctor`."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuenv.cli.output import OutputOptions, Unwrapped, say
from gpuenv.cli.source_options import SourceOptions
from gpuenv.cli.target_options import TargetOptions
from gpuenv.errors import BrokenDriverError, InputError

if TYPE_CHECKING:
    from gpuenv.doctor.examine import Report
    from gpuenv.doctor.repair import Repair
    from gpuenv.index.client import IndexClient
    from gpuenv.install.changes import Changes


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
    strict: Annotated[
        bool, typer.Option("--strict", help="Count partial, JIT-only and unknown GPU code as problems.")
    ] = False,
) -> int:
    """Find what is broken in an environment, from its files alone."""
    from gpuenv.cli.problem_view import show_problems
    from gpuenv.doctor.examine import examine, without_driver
    from gpuenv.install.environment import find_environment

    if yes and not fix:
        raise InputError("`--yes` is only for `--fix`", hints=["add `--fix`, or leave out `--yes`"])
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
        report, changes, undo = _fix(look, source, output, yes=yes)
        extra |= {"changes": changes, "undo": undo}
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
    look: Callable[[], "Report"], source: SourceOptions, output: OutputOptions, *, yes: bool
) -> tuple["Report", list[dict[str, Any]], list[str]]:
    """The report after whatever was changed, those changes, and the commands that undo them."""
    from gpuenv.cli.problem_view import print_problems
    from gpuenv.doctor.repair import plan_repair
    from gpuenv.doctor.undo import undo_commands
    from gpuenv.index.client import IndexClient
    from gpuenv.install.transaction import has_leftovers, is_interrupted, recover

    reporter, report = output.reporter, look()
    env = report.case.inventory.env
    question = "Undo the interrupted install?" if is_interrupted(env) else "Delete a stopped install's files?"
    if has_leftovers(env) and (yes or reporter.confirm(question)):
        recover(env, reporter)
        report = look()
    if not report.problems or is_interrupted(env):
        return report, [], []
    client = IndexClient(source.sources(), reporter)
    try:
        repair = plan_repair(report, client)
    except BaseException:
        print_problems(report.problems, error=True)
        raise
    if repair is None or not repair.changes:
        reporter.warn("nothing was changed: installing packages here would not solve these problems")
        return report, [], []
    if yes or reporter.interactive:  # else nothing will change, and they are the result
        print_problems(report.problems, error=True)
    for warning in (*repair.plan.warnings, *repair.changes.warnings):
        reporter.warn(warning)
    _show_changes(repair.changes)
    if not (yes or reporter.confirm("Make this change?")):
        reporter.warn("nothing was changed; `--yes` makes the change without asking")
        return report, [], []
    undo = undo_commands(repair.changes, env, client.sources)
    changes, report = _make(repair, client, look, [Unwrapped(f"to undo: {line}") for line in undo])
    return report, changes.to_json(), undo


def _make(
    repair: "Repair", client: "IndexClient", look: Callable[[], "Report"], way_back: list[Unwrapped]
) -> tuple["Changes", "Report"]:
    """Apply the repair and check it. If all is not well, `way_back` is repeated where `-q` cannot hide it."""
    reporter = client.reporter

    def show_way_back() -> None:  # ahead of the change, as a killed process cannot tell it afterwards
        for line in way_back:
            reporter.status(line)

    try:
        changes = repair.apply(client, show_way_back)
        reporter.status("Checking again")
        report = look()
    except BaseException:
        if repair.is_made():
            for warning in ("the change was made, but not checked", *way_back):
                reporter.warn(warning)
        raise
    if report.problems:
        warnings = [*report.warnings, "the change was made, and problems remain", *way_back]
        report = replace(report, warnings=warnings)
    return changes, report
