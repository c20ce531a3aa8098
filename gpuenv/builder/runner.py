"""Runs a build into a log, and reads its progress and its first real error from the output."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuenv.base import process
from gpuenv.base.masking import mask
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import command_line
from gpuenv.data.tables import build_hints

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_COUNT = re.compile(r"\[\s*(\d+/\d+|\d+%)\]")
_COMPILED = re.compile(r"\s-c\s+(?:'([^']+)'|([^\s-]\S*))|Building \w+ object (\S+)")
MAX_LINE = 300

_COMPILER_ERROR = re.compile(
    r"^\S[^\n]{0,400}?[\d)]\s?: (?:fatal |catastrophic )?error\b"
    r"|^(?:nvcc|ptxas|nvlink|fatbinary)\b.{0,200}\b(?:fatal|error)\s*:"
    r"|^\S*(?:g\+\+|gcc|c\+\+|cc1plus)\S*: (?:fatal |internal compiler )?error:"
    r"|^\S*\bld\S*: (?!warning|skipping)|undefined reference to|^CMake Error|^ninja: error|^Killed\b"
)
_PYTHON_ERROR = re.compile(r"^(?:[\w.]+(?:Error|Exception)\b|error: )")
_SECONDARY_ERROR = re.compile(r"CalledProcessError|Error compiling objects|command '.*' failed")
_NEXT_STEP = re.compile(r"^(?:\[\d+/\d+\]|ninja:|FAILED:|Traceback|compilation terminated|\s*$)")


def progress_of(line: str) -> str | None:
    """Return a step such as `[3/21] knn.cu` from a line of ninja's, CMake's or setuptools' output."""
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
    """Run a command with its output appended to `log`, and return its exit status."""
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


def first_error(lines: Sequence[str]) -> list[str]:
    """Return a compiler's first error with its context, else Python's last, else the final lines."""
    # Commands are far longer than errors, and hold words like `-Werror`.
    starts = [line[: MAX_LINE * 2] for line in lines]
    for number, line in enumerate(starts):
        if _COMPILER_ERROR.search(line):
            shown = [line]
            for following in starts[number + 1 : number + 4]:
                if _NEXT_STEP.match(following):
                    break
                shown.append(following)
            return shown
    raised = [line for line in starts if _PYTHON_ERROR.match(line) and not _SECONDARY_ERROR.search(line)]
    return [line[:MAX_LINE] for line in raised[-1:] or [line for line in starts if line.strip()][-5:]]


def likely_cause(error: Sequence[str]) -> str | None:
    """Return the hint for the first known pattern in the lines of an error."""
    text = "\n".join(error)
    for pattern, cause in build_hints().items():
        if match := re.search(pattern, text):
            return cause.format(*match.groups())
    return None
