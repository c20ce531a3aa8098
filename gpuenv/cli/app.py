"""Builds the typer application and turns errors into messages and exit codes.

Each command is the function `command` in the module of its name. It calls the function of the same name in
`operations`, and presents the result.
"""

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import Annotated, Any, cast, get_args

import typer

from gpuenv._version import __version__
from gpuenv.base import masking
from gpuenv.base.errors import GpuenvError, InputError, from_os_error
from gpuenv.cli.output import print_error


class _Interrupted(GpuenvError):
    exit_code = 130


def with_option_groups(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Spread each group of flags into parameters for typer, and gather them again for the call."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Any, dict[str, Any]]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        kind, flags = get_args(parameter.annotation)
        if dataclasses.is_dataclass(kind):
            groups[name] = kind, flags
            fields = inspect.signature(groups[name][0]).parameters
            parameters += [
                fields[key].replace(annotation=Annotated[fields[key].annotation, flags[key]]) for key in flags
            ]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def gathered(**values: Any) -> int | None:
        built = {
            name: kind(**{key: values.pop(key) for key in flags}) for name, (kind, flags) in groups.items()
        }
        return command(**values, **built)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    cast(Any, gathered).__signature__ = inspect.Signature(keywords)
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuenv {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Choose, lock and install a PyTorch stack that runs on your GPUs."""


def build_app(commands: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        name="gpuenv",
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in commands:
        command = importlib.import_module(f"gpuenv.cli.{name}").command
        # Left to itself, typer cuts the summary off at the end of the line.
        app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(with_option_groups(command))
    return app


def _dispatch(arguments: list[str], commands: Iterable[str]) -> int:
    if arguments[0] in ("--install-completion", "--show-completion"):
        from gpuenv.cli.completion import set_up

        return set_up(arguments[0], arguments[1:])
    if "--ssh" in arguments:
        from gpuenv.cli.flags import spread_hosts

        arguments = spread_hosts(arguments)
    try:
        return int(build_app(commands)(arguments, prog_name="gpuenv", standalone_mode=False) or 0)
    except (SystemExit, typer.Abort) as stop:
        # typer makes exit code 1 of the first, and an interruption of the second.
        if isinstance(stop.__context__, BrokenPipeError | EOFError):
            raise stop.__context__ from None
        raise


def invoke(arguments: list[str], commands: Iterable[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    masking.forget()
    try:
        code = _dispatch(arguments or ["--help"], commands)
        if code != _Interrupted.exit_code:
            return code
        raise KeyboardInterrupt  # which typer caught
    except GpuenvError as error:
        failure = error
    except KeyboardInterrupt:
        failure = _Interrupted("interrupted")
    except BrokenPipeError:
        raise
    except OSError as error:
        failure = from_os_error(error)
    except Exception as error:
        if usage := getattr(error, "format_message", None):  # typer does not export its usage errors' base
            named = [name for name in arguments[:1] if name in commands]
            failure = InputError(usage(), hints=[f"see `{' '.join(['gpuenv', *named])} --help`"])
        elif os.environ.get("GPUENV_TRACEBACK"):
            raise
        else:
            failure = GpuenvError(
                f"internal error: {type(error).__name__}: {error}",
                hints=["this is a bug in gpuenv; set GPUENV_TRACEBACK=1 to get a traceback for the report"],
            )
    print_error(failure, as_json="--json" in arguments)
    return failure.exit_code
