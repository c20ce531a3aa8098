"""Running the programs that know about machines: nvidia-smi, sinfo, srun, ssh and kubectl."""

import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import NamedTuple

from gpuenv.base.errors import ToolError
from gpuenv.base.files import clean_text

MAX_OUTPUT_BYTES = 512 * 2**20

_COMPLAINT_LINES = 4


class CommandResult(NamedTuple):
    code: int | None
    """None when the program did not start or did not finish."""
    output: str
    complaint: str
    """The end of its standard error, on one line."""


def require_program(name: str, option: str, hint: str) -> str:
    program = shutil.which(name)
    if program is None:
        raise ToolError(f"`{option}` needs `{name}`, which is not on PATH", hints=[hint])
    return program


def run_command(
    arguments: Sequence[str], *, timeout: float, stdin: str = "", unset: Sequence[str] = ()
) -> CommandResult:
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    # Files, not pipes: ssh's shared connections outlive it and would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=output, stderr=errors, env=environment
            )
        except OSError as error:
            return CommandResult(None, "", f"{arguments[0]}: {error.strerror}")
        if not _finishes(process, stdin, timeout):
            return CommandResult(None, "", f"no answer within {timeout:g} s")
        output.seek(0)
        errors.seek(0)
        lines = [line.strip() for line in _text(errors.read(2**16)).splitlines() if line.strip()]
        complaint = "; ".join(lines[-_COMPLAINT_LINES:])
        return CommandResult(process.returncode, _text(output.read(MAX_OUTPUT_BYTES)), complaint)


def _text(data: bytes) -> str:
    return clean_text(data.decode("utf-8", errors="replace"))


def _finishes(process: "subprocess.Popen[bytes]", stdin: str, timeout: float) -> bool:
    """Waits in a thread: subprocess's own time-out polls, which adds up over many hosts."""
    waiter = threading.Thread(target=process.communicate, args=[stdin.encode()], daemon=True)
    try:
        waiter.start()
        waiter.join(timeout)
        return not waiter.is_alive()
    finally:
        if process.returncode is None:
            process.terminate()  # ask first, so that srun cancels its job
            try:
                process.wait(2)
            except subprocess.TimeoutExpired:
                process.kill()
