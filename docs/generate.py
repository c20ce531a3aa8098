"""Rewrites the generated parts of the docs: `python docs/generate.py [picture]`.

The command reference comes from `--help`. The README's picture is a real run, and so needs the network.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import typer

from gpuenv.base.text import command_line
from gpuenv.cli.app import build_app
from gpuenv.cli.main import COMMANDS

DOCS = Path(__file__).parent
MARK = "<!-- The rest is written by docs/generate.py. -->\n"
TARGET = ["--driver", "535.183", "--python-version", "3.11", "--torch-index", "none"]
WIDTH = 108
PICTURED = [["resolve", "torchvision", "xformers", "--gpu", "V100", *TARGET]]


def _row(parameter):
    names = ", ".join(sorted(parameter.opts, key=len)) if parameter.opts[0].startswith("-") else ""
    shown = "" if getattr(parameter, "is_flag", False) else parameter.metavar or parameter.name.upper()
    text = " ".join(filter(None, (names, shown)))
    cells = (cell.replace("|", "\\|") for cell in (f"`{text}`", parameter.help or ""))
    return f"| {' | '.join(cells)} |"


def _table(rows):
    return "\n".join(["| option | meaning |", "|---|---|", *rows, ""]) if rows else ""


def reference():
    commands = typer.main.get_command(build_app(COMMANDS)).commands
    rows = {name: [_row(parameter) for parameter in command.params] for name, command in commands.items()}
    shared = {
        "Request": [row for row in rows["resolve"] if row in rows["lock"] and row not in rows["check"]],
        "Target": [row for row in rows["resolve"] if row in rows["detect"] and row not in rows["cache"]],
        "Source": [row for row in rows["resolve"] if row in rows["cache"] and row not in rows["detect"]],
        "Output": [row for row in rows["cache"] if row in rows["detect"]],
    }
    parts = []
    for name, command in commands.items():
        groups = [title for title, common in shared.items() if set(common) <= set(rows[name])]
        own = [row for row in rows[name] if not any(row in shared[title] for title in groups)]
        links = ", ".join(f"[{title.lower()}](#{title.lower()}-options)" for title in groups)
        summary = re.sub(r"\n +", "\n", command.help.strip())
        parts.append(f"## {name}\n\n{summary}\n\nShared options: {links}.\n\n{_table(own)}".rstrip() + "\n")
    parts += [f"## {title} options\n\n{_table(common)}" for title, common in shared.items()]
    return "\n".join(parts)


def commands_page():
    return (
        (DOCS / "reference/commands.md").read_text(encoding="utf-8").partition(MARK)[0]
        + MARK
        + "\n"
        + reference()
    )


def picture():
    import pty

    from rich.console import Console
    from rich.text import Text

    with open(os.devnull, "w") as silent:
        console = Console(record=True, width=WIDTH, file=silent)
        for arguments in PICTURED:
            reader, terminal = pty.openpty()
            command = [sys.executable, "-m", "gpuenv", *arguments, "-q"]
            subprocess.run(
                command,
                stdout=terminal,
                stderr=terminal,
                check=True,
                env={**os.environ, "TERM": "xterm", "COLUMNS": str(WIDTH)},
            )
            console.print(Text(f"$ {command_line(['gpuenv', *arguments])}", style="bold green"))
            console.print(Text.from_ansi(os.read(reader, 2**16).decode().replace("\r", "").rstrip()))
    # Without rich's web fonts, which would be fetched from a third party.
    return re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="gpuenv"), flags=re.DOTALL)


if __name__ == "__main__":
    (DOCS / "reference/commands.md").write_text(commands_page(), encoding="utf-8")
    if "picture" in sys.argv:
        (DOCS / "run.svg").write_text(picture(), encoding="utf-8")
