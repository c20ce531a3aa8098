"""`gpuenv check`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuenv.base.text import listing
from gpuenv.cli.output import OutputOptions
from gpuenv.cli.problem_view import show_problems
from gpuenv.cli.source_options import SourceOptions
from gpuenv.cli.target_options import TargetOptions


def command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A lock or a pinned requirements file; - is stdin.")
    ],
    target_options: TargetOptions,
    source_options: SourceOptions,
    output: OutputOptions,
    strict: Annotated[
        bool, typer.Option("--strict", help="Accept only native code, and only an exactly pinned torch.")
    ] = False,
) -> int:
    """Say whether a requirements or lock file runs on the target."""
    from gpuenv.index.client import IndexClient
    from gpuenv.operations.check.run import check_file, read_pinned_file

    pinned = read_pinned_file(file, source_options.settings())
    target = target_options.target(output.reporter, pinned.python)
    result = check_file(pinned, target, IndexClient(pinned.settings, output.reporter), strict=strict)
    stack = listing(result.stack)
    gpus = listing(f"{verdict.runs} on {verdict.gpu}" for verdict in result.gpus)
    return show_problems(
        result.problems,
        result.warnings,
        output,
        when_clean=f"No problems found in {stack}: {gpus}" if stack and gpus else "No problems found",
        extra={"gpus": [verdict.to_json() for verdict in result.gpus]},
    )
