"""`gpuenv explain`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuenv.cli.flags import OutputFlags, TargetFlags
from gpuenv.cli.output import show_problems


def command(
    *,
    file: Annotated[
        Path | None,
        typer.Argument(help="The log or notebook; standard input if left out.", show_default=False),
    ] = None,
    target: TargetFlags,
    output: OutputFlags,
) -> int:
    """Read an error log, and name the cause and the fix."""
    from gpuenv.operations.explain import explain

    problems, warnings, facts = explain(file, target, output.reporter)
    return show_problems(
        problems,
        warnings,
        output,
        when_clean="I don't know what caused this",
        extra={"seen": facts.to_json()},
    )
