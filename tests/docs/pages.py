"""Reads the manual into steps: the files that it shows, and its commands with their output."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {
    **{name: ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")},
    **{page.relative_to(DOCS).as_posix(): page for page in sorted(DOCS.rglob("*.md"))},
}
_BLOCK_OR_ROW = re.compile(
    r"^ *(?P<fence>```+|~~~+)(?P<info>[^\n]*)\n(?P<text>.*?)^ *(?P=fence)$"
    r"|^\| [^|\n]+ \| (?P<tick>``?)(?P<row>(?:gpuenv|eval) (?:(?!(?P=tick))[^\n])+)(?P=tick) \|$",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Command:
    line: str
    output: str = ""
    """What the page shows it printing."""

    @property
    def words(self):
        """Of the last program in a pipe, without its folder."""
        program, *arguments = shlex.split(self.line.rpartition(" | ")[2])
        return [Path(program).name, *arguments]


@dataclass
class Listing:
    language: str
    filename: str
    text: str


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def _commands(line):
    return [Command(part) for part in re.sub(r"\s+# .*", "", line).split(" && ")]


def steps_in(text):
    """A block without a language is the output of the first command in the block before it."""
    steps, latest = [], []
    for found in _BLOCK_OR_ROW.finditer(text):
        language, _, filename = (found["info"] or "").partition(" ")
        lines = (found["text"] or "").replace("\\\n", " ").splitlines()
        if found["row"]:
            steps.append(Command(found["row"].replace("\\|", "|")))
        elif language in ("sh", "console"):
            latest = []
            for line in lines:
                if language == "sh" or line.startswith("$ "):
                    latest += _commands(line.removeprefix("$ "))
                else:
                    latest[-1].output += f"{line}\n"
            steps += latest
        elif not language and latest and not latest[0].output:
            latest[0].output = found["text"]
        else:
            steps.append(Listing(language, filename, found["text"]))
            latest = []
    return steps


def steps(page):
    return steps_in(text_of(page))
