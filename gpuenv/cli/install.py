"""`gpuenv install`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gpuenv.base.text import quote_argument
from gpuenv.cli.output import OutputOptions, print_json, say
from gpuenv.cli.request_options import RequestOptions
from gpuenv.cli.source_options import SourceOptions
from gpuenv.cli.target_options import TargetOptions

if TYPE_CHECKING:
    from gpuenv.environment.changes import Changes
    from gpuenv.operations.install.outcome import Outcome


def command(
    request: RequestOptions,
    target: TargetOptions,
    source: SourceOptions,
    output: OutputOptions,
    python: Annotated[
        str | None,
        typer.Option(
            "--python", "-p", metavar="PATH", help="The environment; with --venv, the Python for it."
        ),
    ] = None,
    venv: Annotated[
        Path | None, typer.Option("--venv", metavar="DIR", help="Install into this venv, made if need be.")
    ] = None,
    system: Annotated[bool, typer.Option("--system", help="Allow a system Python, or conda's base.")] = False,
    installer: Annotated[
        Literal["uv", "pip"] | None,
        typer.Option("--installer", metavar="uv|pip", help="By default uv; pip on Python 3.6 and 3.7."),
    ] = None,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", "-U", help="Do not keep the installed torch and named packages.")
    ] = False,
    replace_torch: Annotated[
        bool, typer.Option("--replace-torch", help="Allow replacing a torch from NGC, Jetson or conda.")
    ] = False,
    wheelhouse: Annotated[
        Path | None,
        typer.Option(
            "--wheelhouse", metavar="DIR", help="Take every file from what `lock --wheelhouse` made."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes and the plain pip command; change nothing.")
    ] = False,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Skip the import and the kernel launch.")
    ] = False,
    keep_failed: Annotated[
        bool, typer.Option("--keep-failed", help="Keep the new packages if the check finds a new problem.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Allow breaking other packages or replacing an editable one.")
    ] = False,
) -> int:
    """Install a stack that runs on the target, then import it and launch a kernel."""
    from gpuenv.cli.plan_view import show_plan, show_warnings
    from gpuenv.environment.transaction import StalePlanError
    from gpuenv.operations.install.run import InstallOptions, prepare_lock, prepare_request

    reporter = output.reporter

    def ask(question: str) -> bool:
        return sys.stderr.isatty() and reporter.confirm(question)

    options = [
        *request.arguments()[len(request.requirements or ()) :],
        *target.arguments(),
        *source.arguments(),
    ]
    for flag, value in (("--python", python), ("--venv", venv), ("--installer", installer)):
        options += [flag, str(value)] if value else []
    install_options = InstallOptions(
        python=python,
        venv=venv,
        python_version=target.requested_python(),
        system=system,
        installer=installer,
        upgrade=upgrade,
        replace_torch=replace_torch,
        wheelhouse=wheelhouse,
        strict=request.strict,
        dry_run=dry_run,
        verify=not no_verify,
        keep_failed=keep_failed,
        agree=None if yes else ask,
        options=(*options, *["--system"] * system),
    )
    origin = _lone_lock(request) or request.load(source.settings())
    while True:
        if isinstance(origin, Path):
            job = prepare_lock(
                origin,
                source.settings(),
                lambda v: target.target(reporter, v, use_config=False),
                install_options,
                reporter,
            )
        else:
            job = prepare_request(origin, lambda v: target.target(reporter, v), install_options, reporter)
        (show_warnings if output.json else show_plan)(job.plan, reporter)
        sys.stdout.flush()
        try:
            outcome = job.run()
            break
        except StalePlanError as error:
            reporter.status(f"Planning again, as {error.message}")
    for warning in (*outcome.changes.warnings, *outcome.warnings):
        reporter.warn(warning)
    if output.json:
        print_json(outcome.to_json())
    else:
        _show(outcome, dry_run=dry_run)
    return 1 if outcome.problems else 0


def _lone_lock(request: RequestOptions) -> Path | None:
    """A lock with anything added to it is a request like any other."""
    from gpuenv.formats.read.lockfile import read_locks

    words = [word for word in request.arguments() if word not in ("--pre", "--strict")]
    if len(words) != 2 or not request.requirement_files:
        return None
    path = Path(request.requirement_files[0])
    return path if read_locks(path) else None


def _show(outcome: "Outcome", *, dry_run: bool) -> None:
    from gpuenv.cli.problem_view import print_problems

    changes, prefix = outcome.changes, outcome.destination.prefix
    say()
    if outcome.rolled_back:
        say(f"Put the old packages back in {prefix}, as the check of the new ones found a new problem")
        say("To keep the new ones instead, run the command again with `--keep-failed`")
    elif not changes:
        say(f"Nothing to change in {prefix}")
    elif prefix:
        count = f"{len(changes.install)} package{'s' * (len(changes.install) != 1)}"
        say(f"{'Would install' if dry_run else 'Installed'} {count} in {prefix}")
        _show_replacements(changes)
    if dry_run and outcome.pip_command:
        built = [package.name for package in outcome.plan.packages if package.source == "build"]
        say(f"With plain pip{' (without compiling ' + ', '.join(built) + ')' if built else ''}:")
        say(f"  {outcome.pip_command}", whole=True)
    if outcome.verification and not outcome.rolled_back:
        say(outcome.verification.summary)
    if outcome.problems:
        say()
        print_problems(outcome.problems)
    elif not dry_run and (venv := outcome.destination.venv):
        say(f"Activate it with: {_activation(venv)}", whole=True)


def _activation(venv: Path) -> str:
    if os.name == "nt":
        return quote_argument(str(venv / "Scripts" / "activate"))
    suffix = {"fish": ".fish", "csh": ".csh", "tcsh": ".csh"}.get(Path(os.environ.get("SHELL", "")).name, "")
    return f"source {quote_argument(f'{venv}/bin/activate{suffix}')}"


def _show_replacements(changes: "Changes") -> None:
    for package in changes.install:
        if previous := changes.previous(package.name):
            say(f"  {package.name} {previous} -> {package.version}")
    for name in changes.remove:
        say(f"  {name} {changes.previous(name)} -> removed")
