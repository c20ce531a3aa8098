"""Reading an error log: undoing the damage of terminals and launchers, and finding the package to blame."""

import html
import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from packaging.utils import canonicalize_name

_USUAL_WIDTHS = (80, 100, 120, 132)
_NARROWEST_TERMINAL = 40


def pattern(source: str) -> re.Pattern[str]:
    """Compile a pattern in which each space is optional, since a lost line break can take one with it."""
    return re.compile(source.replace(" ", " ?"))


# The escape character itself is often lost or spelled out on the way.
_ESCAPES = re.compile(
    r"\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
    r"|(?:\x1b|\\x1[bB]|\\u001[bB]|\\033|\\e|\^\[|ESC|#033|\u241b|\ufffd|\u2190)\[[0-9;?]{0,30}[A-Za-z]"
    r"|\[[0-9;]{1,30}m"
)
# What torchrun, vllm, Ray, Slurm, Docker, CI, pytest and Markdown put before each line.
_LINE_PREFIX = re.compile(
    r"^(?:[ \t]{0,8}(?:\[(?:rank|default) ?\d{1,6}\]:|\([\w:. ]{1,60} pid=[^)\n]{1,40}\)|\d{1,5}: "
    r"|#\d{1,3} \d{1,5}\.\d{1,3} |\d{4}-\d\d-\d\dT[\d:.]{8,20}Z|[\w.-]{1,60}[-_]\d {1,12}\| |E {3}|>"
    r"|(?:ERROR|WARNING|INFO) \d\d-\d\d [\d:]{8} \[?[\w./]{1,80}:\d{1,6}\])){1,6}",
    re.MULTILINE,
)
# With a limit on the digits, which `html.unescape` gives to `int` however many there are.
_CHARACTER_REFERENCE = re.compile(r"&#?\w{1,32};?")
_MORE_THAN_A_SPACE = re.compile(r"\s\s+|[^\S ]")  # a list of all the words would take ten times the memory
_WINDOWS_PATH = re.compile(r":\\(?<=\b[A-Za-z]:\\)[^\\]")
_TYPOGRAPHY = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "-", "\u2014": "--"}
    | dict.fromkeys(range(0x2500, 0x2580), " ")  # the frames of rich's tracebacks
)
_SITE = re.compile(r"(?:site|dist)-packages/(?:[\w.+-]{1,100}\.egg/)?(?!\.\./)([A-Za-z_]\w*)")
_FRAME = re.compile(r"(?:site|dist)-packages/(?:[\w.+-]{1,100}\.egg/)?([A-Za-z_]\w*)[\w/]{0,200}\.py")
_LIBRARY = re.compile(r"([\w.+-]{1,100})/(?:lib/)?(\w{1,100})[\w.-]{0,60}\.(?:so|pyd|dll)[\d.]*\W{0,3}$")
_CALLS_EXTENSION = re.compile(
    r"\b(?:_C|_ext|ext_module|_backend|\w+_(?:cuda|gpu|backends?))\.\w|torch\.ops\."
)
# In order of trust. The name goes into a command that installs it, so none is better than a wrong one.
_FAILED_BUILDS = (
    pattern(r"Building (?:wheel|editable) for ([\w.-]{1,80}) \([\w.]{1,20}\)(?: \.\.\. error| did not run)"),
    pattern(r"Failed building (?:wheel|editable) for ([\w.-]{1,80})(?=\x20|$)"),
    pattern(r"Failed to (?:download and )?build [`']([A-Za-z][\w.-]{0,80})(?=[=`'\x20])"),
    pattern(r"pyproject\.toml based projects \(([\w.-]{1,80})\)"),
    pattern(r"/pip-(?:install|wheel)-\w{1,20}/([\w.-]{1,80}?)(?:_[\da-f]{32})?/"),
)
_SUFFIX = re.compile(r"(?:_\d)?_(?:cuda|backends|extras|bindings)$|Backend$")
_TRACEBACK_LENGTH = 6000
_PATH_LENGTH = 400

# Import names that say nothing of their distribution.
_DISTRIBUTIONS = {
    "amp_C": "apex",
    "cupy_backends": "cupy",
    "fused_layer_norm_cuda": "apex",
    "nvidia": "torch",
    "selective_scan_cuda": "mamba-ssm",
    "torio": "torchaudio",
}


def _outputs(notebook: Any) -> Iterator[str]:
    """Yield a notebook's cell outputs. Their source is left out: it may quote errors that never happened."""
    for cell in notebook["cells"]:
        for output in cell.get("outputs", []):
            yield "".join(output.get("text", "")) + "".join(output.get("data", {}).get("text/plain", ""))
            yield from output.get("traceback", [])
            if "ename" in output:
                yield f"{output['ename']}: {output.get('evalue', '')}"


def _from_notebook(text: str) -> str:
    if not text.lstrip().startswith("{"):
        return text
    try:
        return "\n".join(_outputs(json.loads(text)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return text


def _unwrap(lines: list[str]) -> str:
    """Join the lines, with no space where a terminal wrapped one at its edge."""
    lengths = [len(line) for line in lines]
    width = max(lengths)
    is_edge = width in _USUAL_WIDTHS or (width >= _NARROWEST_TERMINAL and lengths.count(width) > 1)
    return "".join(line if is_edge and len(line) == width else f"{line} " for line in lines)


def clean_log(text: str) -> str:
    """Return the log on one line with single spaces, so that it no longer matters where its lines broke."""
    text = _from_notebook(text)
    is_escaped = text.count("\\n") > text.count("\n") and not _WINDOWS_PATH.search(text)
    if is_escaped:  # copied out of JSON, or a repr
        text = text.replace("\\r", "").replace("\\n", "\n").replace('\\"', '"').replace("\\'", "'")
    text = _CHARACTER_REFERENCE.sub(lambda match: html.unescape(match[0]), _ESCAPES.sub("", text))
    text = text.replace("<br>", "\n")
    if not text.isascii():
        text = text.translate(_TYPOGRAPHY)
    lines = _LINE_PREFIX.sub("", text).split("\n")
    return _MORE_THAN_A_SPACE.sub(" ", _unwrap(lines).replace("\\\\", "/").replace("\\", "/")).strip()


def distribution_of(module: str) -> str:
    """Guess the distribution name of an import name."""
    return _DISTRIBUTIONS.get(module) or _SUFFIX.sub("", module).strip("_").replace("_", "-").lower()


def library_owner(log: str, end: int) -> str | None:
    """Return the package of the library whose path ends at `end`."""
    path = log[max(0, end - _PATH_LENGTH) : end].rpartition("Error: ")[2]
    library = _LIBRARY.search(path)
    if library is None:
        return None
    if modules := _SITE.findall(path):
        return distribution_of(modules[-1])
    folder, stem = library.groups()
    if stem.startswith("lib"):
        return None
    return distribution_of(folder if stem.startswith("_") else stem)


def _traceback_before(log: str, end: int) -> str:
    return log[max(0, end - _TRACEBACK_LENGTH) : end].rpartition("Traceback (most recent")[2]


def importing_package(log: str, end: int) -> str | None:
    """Return the innermost package of a traceback, skipping torch if it loads a library for another."""
    traceback = _traceback_before(log, end)
    modules = _FRAME.findall(traceback)
    if "load_library" in traceback:
        modules = [module for module in modules if module != "torch"]
    return distribution_of(modules[-1]) if modules else None


def launching_extension(log: str, end: int) -> str | None:
    """Return the package whose compiled code the traceback was calling, where it shows such a call."""
    traceback = _traceback_before(log, end)
    frames = [frame for frame in _FRAME.finditer(traceback) if frame[1] != "torch"]
    if not frames:
        return None
    # The innermost frames may be the package's own error handling, so all of its last ones count.
    own = takewhile(lambda frame: frame[1] == frames[-1][1], reversed(frames))
    calls = (traceback[frame.end() :].split("-packages/")[0].split('File "')[0] for frame in own)
    return distribution_of(frames[-1][1]) if any(map(_CALLS_EXTENSION.search, calls)) else None


def package_being_built(log: str) -> str | None:
    """Return the package whose build failed."""
    found = next(filter(None, (each.search(log) for each in _FAILED_BUILDS)), None)
    return canonicalize_name(found[1]) if found and found[1][0].isalnum() else None
