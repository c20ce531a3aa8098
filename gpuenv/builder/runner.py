"""Running a build: its progress, its log, and stopping all of it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuenv.base import process
from gpuenv.base.masking import mask
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import command_line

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


def run_logged(
    command: Sequence[str | Path], folder: Path, variables: Mapping[str, str], log: Path, reporter: Reporter
) -> int:
    """Run to the end and return the exit status. All output goes to `log`."""
    watched, held = os.pipe()
    pipes = () if os.name == "nt" else (watched,)
    shown = None

    def record(line: str) -> None:
        nonlocal shown
        line = mask(_COLOUR.sub("", line))
        print(line, file=file)
        if (step := progress_of(line)) and step != shown:
            reporter.status(f"  {step}")
            shown = step

    with (
        open(watched, "rb"),
        open(held, "wb"),
        log.open("a", encoding="utf-8", errors="backslashreplace", buffering=1) as file,
    ):
        print(f"$ {mask(command_line(command))}", file=file)
        env = {**variables, "GPUENV_PARENT_PIPE": str(watched)} if pipes else variables
        return process.stream(command, record, cwd=folder, env=env, own_group=True, pass_fds=pipes)
