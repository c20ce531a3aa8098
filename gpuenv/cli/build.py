"""`gpuenv build`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from gpuenv.base.errors import InputError
from gpuenv.base.text import command_line, printable
from gpuenv.cli.flags import OutputFlags, SourceFlags, TargetFlags, flag
from gpuenv.cli.output import print_json


def command(
    target: TargetFlags,
    source: SourceFlags,
    output: OutputFlags,
    requirement: Annotated[
        str | None,
        typer.Argument(
            metavar="[REQ|DIR|GIT-URL]", help="A requirement, a folder, an sdist or a repository."
        ),
    ] = None,
    wheel_dir: Annotated[Path, flag("--output -o DIR", "The folder for the wheel.")] = Path("."),
    python: Annotated[
        str | None, flag("--python PATH", "The environment whose torch to compile against.")
    ] = None,
    print_env: Annotated[
        bool, flag("--print-env", "Build nothing; print the settings for building by hand.")
    ] = False,
    shell: Annotated[
        str | None,
        flag(
            "--shell NAME",
            "For --print-env: bash, csh, fish or powershell.",
            ["bash", "csh", "fish", "powershell"],
        ),
    ] = None,
) -> None:
    """Compile a wheel for the target's GPUs, against the torch in an environment."""
    from gpuenv.builder.core import Built
    from gpuenv.builder.print_env import login_shell, script, shell_named
    from gpuenv.operations.build import build

    if shell and not print_env:
        raise InputError("`--shell` goes with `--print-env`", hints=["add that, or leave `--shell` out"])
    if not (requirement or print_env):
        raise InputError(
            "name what to build", hints=["for example `gpuenv build pytorch3d` or `gpuenv build .`"]
        )
    syntax = shell_named(shell or login_shell(os.environ.get("SHELL", ""), windows=os.name == "nt"))
    result = build(requirement, None if print_env else wheel_dir, python, target, source, output.reporter)
    if isinstance(result, Built):
        if output.json:
            print_json(result._asdict() | {"wheel": str(result.wheel)})
        else:
            print(printable(str(result.wheel)))
    elif output.json:
        print_json(result._asdict())
    else:
        print(script(result.variables, result.path_prefix, syntax), end="")
        if result.arguments:
            output.reporter.warn(f"its setup.py also needs the arguments {command_line(result.arguments)}")
