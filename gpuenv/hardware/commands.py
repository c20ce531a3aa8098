"""Runs the programs that describe machines: nvidia-smi, sinfo, srun, ssh and kubectl."""

import os
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from gpuenv.base import process
from gpuenv.base.errors import ToolError
from gpuenv.base.files import clean_text

_ERROR_LINES = 4


class CommandResult(NamedTuple):
    code: int | None
    """None when the program did not start or did not finish."""
    output: str
    error: str
    """The end of its standard error, on one line."""


def require_program(name: str, option: str, hint: str) -> str:
    program = shutil.which(name)
    if program is None:
        raise ToolError(f"`{option}` needs `{name}`, which is not on PATH", hints=[hint])
    return program


def run_command(
    arguments: Sequence[str], *, timeout: float, stdin: str = "", unset: Sequence[str] = ()
) -> CommandResult:
    """Run a program. A failure to start or a timeout is returned, not raised."""
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    try:
        finished = process.run_spooled(arguments, stdin=stdin, env=environment, timeout=timeout)
    except process.StartError as error:
        return CommandResult(None, "", f"{arguments[0]}: {error.error.strerror}")
    except process.TimeLimitError:
        return CommandResult(None, "", f"no answer within {timeout:g} s")
    lines = [line.strip() for line in clean_text(finished.stderr).splitlines() if line.strip()]
    return CommandResult(finished.returncode, clean_text(finished.stdout), "; ".join(lines[-_ERROR_LINES:]))
