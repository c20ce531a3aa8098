"""Running a build: its progress, its log, and stopping all of it."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuenv.base.masking import mask
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import command_line

STOP_SECONDS = 5

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_COUNT = re.compile(r"\[\s*(\d+/\d+|\d+%)\]")
_COMPILED = re.compile(r"\s-c\s+(?:'([^']+)'|([^\s-]\S*))|Building \w+ object (\S+)")


def progress_of(line: str) -> str | None:
    """`[3/21] knn.cu`, from a line of ninja's, CMake's or setuptools' output."""
    count, compiled = _COUNT.match(line), _COMPILED.search(line)
    if not compiled or not (count or re.match(r"\S*(?:nvcc|gcc|g\+\+)\s", line)):
        return None
    name = Path(compiled[1] or compiled[2] or compiled[3].removesuffix(".o")).name
    if not re.search(r"\.(cu|c|cc|cpp|cxx)$", name):
        return None
    return f"[{count[1]}] {name}" if count else name


def _stop(process: subprocess.Popen[bytes]) -> None:
    if os.name == "nt":
        process.kill()
        return
    # ninja keeps each compiler in a group of its own, and passes only a polite signal on.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate(timeout=STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_logged(
    command: Sequence[str | Path], folder: Path, variables: Mapping[str, str], log: Path, reporter: Reporter
) -> int:
    """Run to the end and return the exit status. All output goes to `log`."""
    watched, held = os.pipe()
    pipes = () if os.name == "nt" else (watched,)
    with (
        open(watched, "rb"),
        open(held, "wb"),
        log.open("a", encoding="utf-8", errors="backslashreplace", buffering=1) as file,
        subprocess.Popen(
            command,
            cwd=folder,
            env={**variables, "GPUENV_PARENT_PIPE": str(watched)} if pipes else variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=pipes,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdout is not None
        try:
            print(f"$ {mask(command_line(command))}", file=file)
            shown = None
            for raw in process.stdout:
                line = mask(_COLOUR.sub("", raw.decode(errors="replace").rstrip()))
                print(line, file=file)
                if (step := progress_of(line)) and step != shown:
                    reporter.status(f"  {step}")
                    shown = step
            return process.wait()
        except BaseException:
            _stop(process)
            raise
