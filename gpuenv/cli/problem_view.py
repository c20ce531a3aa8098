"""Shows what `doctor`, `explain` and `check` found."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gpuenv.base.masking import mask
from gpuenv.base.text import printable
from gpuenv.cli.output import OutputOptions, print_json, say, styled, width_of, wrap
from gpuenv.model.diagnostics import Diagnostic, messages

_WIDEST = 110


def print_problems(problems: Sequence[Diagnostic], *, error: bool = False) -> None:
    """Print each problem as a paragraph. The fix is never wrapped, so that it can be pasted."""
    stream = sys.stderr if error else sys.stdout
    width = min(width_of(stream), _WIDEST)
    for problem in problems:
        say(problem.package or "", label=problem.code, style="red", error=error)
        message = printable(mask(problem.message))
        for line in wrap(message, width - 2):
            say(f"  {line}", error=error)
        print(f"  {styled('fix:', 'cyan', stream)} {printable(mask(problem.fix))}\n", file=stream)


def show_problems(
    problems: Sequence[Diagnostic],
    warnings: Sequence[Diagnostic],
    output: OutputOptions,
    *,
    when_clean: str = "No problems found",
    extra: Mapping[str, Any] | None = None,
) -> int:
    """Print the findings and return the exit code. `extra` adds keys to the JSON object."""
    for warning in messages(warnings):
        output.reporter.warn(warning)
    if output.json:
        found = [problem.to_json() for problem in problems]
        print_json({"problems": found, "warnings": messages(warnings), **(extra or {})})
    elif problems:
        print_problems(problems)
        say(f"{len(problems)} problem{'s' if len(problems) > 1 else ''} found")
    else:
        say(when_clean)
    return 1 if problems else 0
