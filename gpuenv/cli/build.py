"""`gpuenv build`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from gpuenv.base.errors import InputError
from gpuenv.base.text import command_line, printable
from gpuenv.cli.output import OutputOptions, print_json
from gpuenv.cli.source_options import SourceOptions
from gpuenv.cli.target_options import TargetOptions


def command(
    target_options: TargetOptions,
    source_options: SourceOptions,
    output: OutputOptions,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[REQ|DIR|GIT-URL]", help="A requirement, a folder, an sdist or a repository."
        ),
    ] = None,
    wheel_dir: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the wheel.")
    ] = Path("."),
    python: Annotated[
        str | None,
        typer.Option("--python", metavar="PATH", help="The environment whose torch to compile against."),
    ] = None,
    print_env: Annotated[
        bool, typer.Option("--print-env", help="Build nothing; print the settings for building by hand.")
    ] = False,
    shell: Annotated[
        str | None,
        typer.Option(
            "--shell",
            metavar="NAME",
            help="For --print-env: bash, csh, fish or powershell.",
            autocompletion=lambda: ["bash", "csh", "fish", "powershell"],
        ),
    ] = None,
) -> None:
    """Compile a wheel for the target's GPUs, against the torch in an environment."""
    from gpuenv.builder import shells
    from gpuenv.builder.print_env import settings_for
    from gpuenv.environment.discovery import find_environment
    from gpuenv.index.client import IndexClient
    from gpuenv.operations import build

    if shell and not print_env:
        raise InputError("`--shell` goes with `--print-env`", hints=["add that, or leave `--shell` out"])
    if not (source or print_env):
        raise InputError(
            "name what to build", hints=["for example `gpuenv build pytorch3d` or `gpuenv build .`"]
        )
    syntax = shells.shell_named(
        shell or shells.login_shell(os.environ.get("SHELL", ""), windows=os.name == "nt")
    )
    req = build.read_requirement(source) if source else None
    env = find_environment(python)
    target = target_options.target(output.reporter, env.python)
    client = IndexClient(source_options.settings(), output.reporter)
    if req and not print_env:
        built = build.build_into(wheel_dir, req, env, target, client)
        if output.json:
            print_json(built._asdict() | {"wheel": str(built.wheel)})
        else:
            print(printable(str(built.wheel)))
        return
    settings = settings_for(req and build.name_of(req, client), env, target, client)
    if output.json:
        print_json(settings._asdict())
        return
    print(shells.script(settings.variables, settings.path_prefix, syntax), end="")
    if settings.arguments:
        output.reporter.warn(f"its setup.py also needs the arguments {command_line(settings.arguments)}")
