"""`gpuenv explain`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuenv.base.errors import InputError
from gpuenv.cli.output import OutputOptions
from gpuenv.cli.target_options import TargetOptions


def command(
    *,
    file: Annotated[
        Path | None,
        typer.Argument(help="The log or notebook; standard input if left out.", show_default=False),
    ] = None,
    machines: TargetOptions,
    output: OutputOptions,
) -> int:
    """Read an error log, and name the cause and the fix."""
    from gpuenv.base.files import read_log
    from gpuenv.cli.problem_view import show_problems
    from gpuenv.doctor.logs.explain import explain
    from gpuenv.model.target import PythonVersion

    if file is None and sys.stdin.isatty():
        output.reporter.status("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter)")
    text = read_log(file or Path("-"))
    if not text.strip():
        raise InputError(
            f"{file or 'standard input'} is empty",
            hints=["errors go to standard error, so pipe that too: `python train.py 2>&1 | gpuenv explain`"],
        )
    target = None
    if machines.arguments():  # the Python comes from the log, so none has to be found here
        target = machines.target(output.reporter, PythonVersion(*sys.version_info[:2]), use_config=False)
    problems, warnings, facts = explain(text, target)
    return show_problems(
        problems,
        warnings,
        output,
        when_clean="I don't know what caused this",
        extra={"seen": facts.to_json()},
    )
