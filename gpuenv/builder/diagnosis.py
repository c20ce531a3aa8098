"""Finding the first real error among a build's thousands of lines, and its likely cause."""

import re
from collections.abc import Sequence

from gpuenv.data.log_rules import build_hints

MAX_LINE = 300

_COMPILER_ERROR = re.compile(
    r"^\S[^\n]{0,400}?[\d)]\s?: (?:fatal |catastrophic )?error\b"
    r"|^(?:nvcc|ptxas|nvlink|fatbinary)\b.{0,200}\b(?:fatal|error)\s*:"
    r"|^\S*(?:g\+\+|gcc|c\+\+|cc1plus)\S*: (?:fatal |internal compiler )?error:"
    r"|^\S*\bld\S*: (?!warning|skipping)|undefined reference to|^CMake Error|^ninja: error|^Killed\b"
)
_PYTHON_ERROR = re.compile(r"^(?:[\w.]+(?:Error|Exception)\b|error: )")
_ONLY_AN_ECHO = re.compile(r"CalledProcessError|Error compiling objects|command '.*' failed")
_NEXT_STEP = re.compile(r"^(?:\[\d+/\d+\]|ninja:|FAILED:|Traceback|compilation terminated|\s*$)")


def first_error(lines: Sequence[str]) -> list[str]:
    """A compiler's first error with the lines that show it; else Python's; else how the output ends."""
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
    raised = [line for line in starts if _PYTHON_ERROR.match(line) and not _ONLY_AN_ECHO.search(line)]
    return [line[:MAX_LINE] for line in raised[-1:] or [line for line in starts if line.strip()][-5:]]


def likely_cause(error: Sequence[str]) -> str | None:
    """Return the hint for the first known pattern in the lines of an error."""
    text = "\n".join(error)
    for pattern, cause in build_hints().items():
        if match := re.search(pattern, text):
            return cause.format(*match.groups())
    return None
