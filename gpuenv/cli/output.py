"""Prints results to standard output, and progress, warnings and errors to standard error."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TextIO

from gpuenv.base.errors import GpuenvError
from gpuenv.base.masking import mask, mask_json
from gpuenv.base.reporting import Reporter, Unwrapped
from gpuenv.base.text import plural, printable
from gpuenv.cli.main import COMMANDS
from gpuenv.model.diagnostics import Diagnostic, messages

_STYLES = {"bold": "1", "dim": "2", "red": "1;31", "green": "32", "yellow": "1;33", "cyan": "1;36"}
_NARROWEST = 40
# Backticks hold a word together. A command without them runs to the end of the message.
_WORD = rf"( *)((?:gpuenv (?:{'|'.join(COMMANDS)})|pip install|uv pip|export) .*|(?:`[^`]*`|[^ ])+)"
_WIDEST = 110


def styled(text: str, style: str, stream: TextIO) -> str:
    coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    # Of Windows' consoles, only Windows Terminal is sure to understand escape codes.
    if not coloured or (os.name == "nt" and "WT_SESSION" not in os.environ):
        return text
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def width_of(stream: TextIO) -> int:
    """Return the terminal's width, or 80 for a log."""
    if os.environ.get("COLUMNS", "").isdecimal():
        return max(_NARROWEST, int(os.environ["COLUMNS"]))
    try:
        return max(_NARROWEST, os.get_terminal_size(stream.fileno()).columns or 80)
    except (OSError, ValueError):
        return 80


def wrap(text: str, width: int, *, first: int | None = None) -> list[str]:
    """Wrap text to `width`, and its first line to `first`. A command stays whole, for pasting."""
    room = width if first is None else first
    if len(text) <= room:
        return [text]
    lines = [""]
    for gap, word in re.findall(_WORD, text):
        if lines[-1] and len(lines[-1] + gap + word) > room:
            lines.append(word)
            room = width
        else:
            lines[-1] += gap + word
    return lines


def say(
    text: str = "", *, label: str = "", style: str = "bold", error: bool = False, whole: bool = False
) -> None:
    """Print one message, without credentials or control characters.

    A terminal gets it wrapped, unless it must stay `whole`. A log gets one line, for grep.
    """
    stream = sys.stderr if error else sys.stdout
    prefix = f"{styled(f'{label}:', style, stream)} " if label else ""
    text = printable(mask(text))
    if stream.isatty() and not whole:
        width, indent = width_of(stream), "    " if text.startswith(" ") else "  "
        first = width - (len(label) + 2 if label else 0)
        text = f"\n{indent}".join(wrap(text, width - len(indent), first=first))
    print(prefix + text, file=stream, flush=error)


def _column_widths(cells: list[list[str]], room: int) -> list[int]:
    """Fit the columns into `room`, narrowing the widest first and cutting no word."""
    columns = list(zip(*cells, strict=True))
    widths = [max(map(len, column)) for column in columns]
    if sum(widths) <= room:
        return widths
    least = [max(len(line) for cell in column for line in wrap(cell, _NARROWEST // 2)) for column in columns]
    for limit in range(room, -1, -1):
        fitted = [max(low, min(width, limit)) for low, width in zip(least, widths, strict=True)]
        if sum(fitted) <= room:
            return fitted
    return least


def print_table(rows: Sequence[Sequence[object]], *, indent: str = "") -> None:
    """Print aligned columns, wrapped to fit. The first row is the heading."""
    cells = [[printable(mask(str(cell))) for cell in row] for row in rows]
    widths = _column_widths(cells, width_of(sys.stdout) - len(indent) - 2 * (len(cells[0]) - 1))
    for number, row in enumerate(cells):
        for parts in zip_longest(*map(wrap, row, widths), fillvalue=""):
            line = indent + "  ".join(map(str.ljust, parts, widths)).rstrip()
            print(styled(line, "bold", sys.stdout) if number == 0 else line)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(mask_json(result), indent=2))


def print_error(error: GpuenvError, *, as_json: bool) -> None:
    if as_json:
        print_json({"error": {"message": str(error), "hints": error.hints}})
    say(error.message, label="error", style="red", error=True)
    for detail in error.details:
        say(f"  {detail}", error=True)
    for hint in error.hints:
        say(hint, label="hint", style="cyan", error=True)


class ConsoleReporter(Reporter):
    def __init__(self, *, quiet: bool, verbose: bool) -> None:
        self._quiet = quiet
        self._verbose = verbose
        self._warned: set[str] = set()
        self._drawing = False
        self.interactive = sys.stderr.isatty() and not quiet

    def status(self, message: str) -> None:
        if not self._quiet:
            say(message, error=True, whole=isinstance(message, Unwrapped))

    def detail(self, message: str) -> None:
        if self._verbose:
            say(message, label="debug", style="dim", error=True, whole=True)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(message, label="warning", style="yellow", error=True, whole=isinstance(message, Unwrapped))

    def confirm(self, question: str) -> bool:
        if not (sys.stdin and sys.stdin.isatty()):
            return False
        print(f"{printable(mask(question))} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    @contextmanager
    def progress(self, label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        if not self.interactive or self._drawing:
            self.status(label)
            yield lambda amount: None
            return
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
        )
        self._drawing = True
        try:
            with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
                task = bar.add_task(printable(mask(label)), total=total)
                yield lambda amount: bar.advance(task, amount)
        finally:
            self._drawing = False


@dataclass
class OutputOptions:
    json: bool = False
    quiet: bool = False
    verbose: bool = False

    def __post_init__(self) -> None:
        self.reporter = ConsoleReporter(quiet=self.quiet, verbose=self.verbose)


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
        say(f"{plural(len(problems), 'problem')} found")
    else:
        say(when_clean)
    return 1 if problems else 0
