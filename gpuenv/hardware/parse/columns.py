"""Telling what each column of a table of machines holds, from its heading and its cells."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuenv.hardware.matching import matching_cards
from gpuenv.hardware.names import other_family, split_count

UNKNOWN = frozenset(
    {"", "?", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null", "none", "unknown", "tbd"}
)

_GPU = r"(nvidia)?(e?gpu|graphics|vga|(graphics|video|gpu)?card|accelerator)s?"
# In the order in which they are tried, and for each role its best heading first.
_USUAL_HEADINGS = [
    (role, re.compile(pattern))
    for role, pattern in [
        ("count", rf"((n|no|num|number)(of)?|of){_GPU}|({_GPU})?(count|qty|quantity|number|pernode)"),
        ("gpu", rf"{_GPU}(model|name|type|product)?s?\d?"),
        ("host", r"(host|node)(name|list|id)?s?|fqdn"),
        ("host", r"(machine|server|computer|workstation|pc)(name|id)?s?"),
        ("host", r"name"),
        ("driver", r"(nvidia|gpu|cuda)?driver(version|ver|branch)?s?"),
        ("cuda", r"(driver|max)?cuda(version|ver)?"),
        ("capability", r"(cuda)?(compute)?(capability|cap)|cc|sm"),
        ("system", r"(os|operatingsystem|distro|distribution)(name|version)?|platform|(cpu)?arch(itecture)?"),
        ("glibc", r"g?libc(version)?"),
    ]
]
_SYSTEM = (
    r"ubuntu|debian|rhel|red ?hat|centos|scientific|rocky|alma|fedora|suse|sles|windows|mac ?os|wsl|linux"
)
# Under any other heading: a role, what the heading must mention, and how a cell must start.
_OTHER_HEADINGS = [
    ("capability", r"capab|\b(cc|sm)\b|(gpu|cuda) arch", r"\d\d?[.,]\d$|sm_?\d"),
    (
        "driver",
        r"driver|drv|nvidia|smi|^ver(sion)?$",
        r"([a-z-]*driver-|[rv])?[3-9]\d\d(?!\d)|\d\d\.\d\d?\.1\d\.\d{4}",
    ),
    ("cuda", r"cuda", r"(cuda ?|v)?([89]|1\d)([.,]\d|$)"),
    ("glibc", r"libc|\bldd", r"(glibc.?)?2[.,]\d"),
    (
        "system",
        r"\bos\b|system|distr|platform|arch|cpu|processor|image",
        rf".*({_SYSTEM}|\bwin|\barm|(x86.|x|amd|aarch|ppc)64)",
    ),
    ("system", rf"\bos\b|operating|distr|^(version|release)$|{_SYSTEM}", r"\d\d?([.,]\d+)*( |$)|yes$"),
]
# Cells that tell their role whatever the heading.
_TELLING_CELLS = [
    ("driver", r"[3-9]\d\d\.\d{2,3}\.\d\d$"),
    ("system", rf"(\w+ )?({_SYSTEM}|win)[a-z /]*\d|(windows|linux|ubuntu|mac ?os|x86.64|aarch64|arm64)$"),
]
_MENTIONS_GPU = r"gpu|graphic|card|accelerator|video|vga"
_BRANDED = re.compile(r"(?i)\b(?:gtx|rtx|tesla|quadro|titan)[ -]?(?:[a-z]{0,2}\d{2,4}|xp?\b|v\b)")
_FURTHER = r"other|additional|extra|more|second(ary)?|third|fourth|2nd|3rd|[4-9]th|display|external"
_GPU_HEADING_WORD = re.compile(
    rf"{_GPU}(model|name|type)?s?\d*|{_FURTHER}|(model|name|type|product)s?|nvidia|amd|intel|video|"
    r"first|1st|main|primary|compute|current|installed|slot|\d+|[a-z]"
)
_NOT_TODAY = r"\b(target|planned|future|previous|former|wanted|desired|required|recommended)\b"
_UNRELATED = r"\b(ignored?|rack|room|location|uuid|serial|toolkit|nvcc|runtime)\b"


class Column(NamedTuple):
    role: str
    """Also `further gpu` for cards beside the first, and `possible gpu` under an unclear heading."""
    position: int
    heading: str


def usual_role(heading: str) -> tuple[int, str] | None:
    """Return the rank and role of a heading in its usual spelling, whatever follows it in brackets."""
    words = re.sub(r"\([^)]{2,}\)|[^a-z0-9]", "", heading[:100].lower())
    matches = ((rank, role) for rank, (role, usual) in enumerate(_USUAL_HEADINGS) if usual.fullmatch(words))
    return next(matches, None)


def split_gpus(cell: str) -> list[str]:
    return re.split(r"(?i)[,;+&/\n](?! ?\d+ ?gi?b\b|ptx)| and ", cell)


def card_names(cell: str) -> list[str]:
    """Return the cards that a cell lists or, by their brand, mentions. A count or a bare maker is none."""
    names = [split_count(part)[0] for part in split_gpus(cell[:1000])]
    listed = [name for name in names if not re.fullmatch(r"[\d.]{0,3}", name) and _is_card(name)]
    return listed or list(filter(_is_card, _BRANDED.findall(cell[:1000])))


def _is_card(name: str) -> bool:
    return bool(matching_cards(name) or (other_family(name) and re.search(r"\d", name)))


def _words(heading: str) -> str:
    return " ".join(
        re.findall(
            r"[^\W_]+", re.sub(r"(?<=[a-z])(?=OS|GPU)|(?<=OS)(?=[A-Z][a-z])", " ", heading[:100]).lower()
        )
    )


def _gpu_role(words: str, cells: Collection[str], *, is_usual: bool) -> str | None:
    if not re.search(_MENTIONS_GPU, words):
        has_cards = any(map(_BRANDED.search, cells)) or (cells and all(map(card_names, cells)))
        return "possible gpu" if has_cards else None
    if re.search(_GPU, words) and all(map(_GPU_HEADING_WORD.fullmatch, words.split())):
        return "further gpu" if re.search(rf"\b({_FURTHER})\b", words) else "gpu"
    return "possible gpu" if is_usual or any(map(card_names, cells)) else None


def _has_cell(pattern: str, cells: Collection[str]) -> bool:
    return any(re.match(pattern, cell[:100].lower()) for cell in cells)


def _role(heading: str, cells: Collection[str]) -> str | None:
    words = _words(heading)
    _, usual = usual_role(heading) or (0, None)
    if usual not in (None, "gpu", "host"):
        return usual
    if role := _gpu_role(words, cells, is_usual=usual == "gpu"):
        return role
    for role, mention, start in _OTHER_HEADINGS:
        if re.search(mention, words) and _has_cell(start, cells):
            return role
    if usual == "host":  # `uname` calls the processor the machine, and a host may be called `ubuntu1`
        return "system" if _has_cell(r"(x86.|aarch|arm)64$", cells) else None
    for role, start in _TELLING_CELLS:
        if 2 * sum(_has_cell(start, [cell]) for cell in cells) > len(cells):
            return role
    return None


class Columns(NamedTuple):
    host: int | None
    read: list[Column]
    set_aside: list[Column]
    """Those that describe a plan or the past, beside one that describes today."""


def find_columns(header: Sequence[str], filled: Sequence[Collection[str]]) -> Columns:
    """Return the columns that describe machines. `filled` has the distinct known cells of each."""
    usual = sorted((found, at) for at, heading in enumerate(header) if (found := usual_role(heading)))
    host = next((at for (_, role), at in usual if role == "host"), None)
    columns = [
        Column(role, at, heading.strip() or f"column {at + 1}")
        for at, heading in enumerate(header)
        if at != host and not re.search(_UNRELATED, _words(heading)) and (role := _role(heading, filled[at]))
    ]
    # `Driver` may hold `open` or `nouveau`, beside a `Driver version`.
    for role, _, start in _OTHER_HEADINGS:
        rivals = [column for column in columns if column.role == role != "system"]
        fit = [column for column in rivals if _has_cell(start, filled[column.position])]
        unfit = [column for column in rivals if fit and filled[column.position] and column not in fit]
        columns = [column for column in columns if column not in unfit]
    later = [column for column in columns if re.search(_NOT_TODAY, _words(column.heading))]
    today = {column.role.split()[-1] for column in columns if column not in later}
    set_aside = [column for column in later if column.role.split()[-1] in today]
    columns = [column for column in columns if column not in set_aside]
    # Unless another column names the GPUs and does not just count them, these headings do.
    if not any(_has_cell(r"(?!\d\d?$)", filled[c.position]) for c in columns if c.role == "gpu"):
        likely = [
            c for c in columns if c.role == "possible gpu" and re.search(_MENTIONS_GPU, _words(c.heading))
        ]
        if host is not None:
            others = (Column("gpu", at, heading) for at, heading in enumerate(header) if at != host)
            likely += [column for column in others if _words(column.heading) in ("name", "model")]
        for chosen in likely[:1]:
            columns = [c for c in columns if c.position != chosen.position] + [chosen._replace(role="gpu")]
    return Columns(host, columns, set_aside)
