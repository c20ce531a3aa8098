"""A table of machines, however a spreadsheet saved it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuenv.compat import Capability
from gpuenv.errors import InputError
from gpuenv.hardware.description import (
    Description,
    Inventory,
    check_machine_count,
    located,
    parse_cuda,
    parse_driver,
    parse_glibc,
    with_gpus,
    with_system,
)
from gpuenv.hardware.fleet import describe_names
from gpuenv.hardware.hostlist import expand_hosts
from gpuenv.hardware.matching import matching_cards
from gpuenv.hardware.names import UNNAMED_GPU, check_gpu_count, copies, means_no_gpu, split_count
from gpuenv.target import Gpu

MAX_ROWS_BEFORE_HEADER = 50

_END = "\x03"
_DELIMITERS = ",;\t|"
_GPU = r"(nvidia)?(gpu|graphics|(graphics|video|gpu)?card|accelerator)s?"
# In the order in which they are tried, and for each role its best heading first.
_HEADINGS = [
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
        ("system", r"os|operatingsystem|platform|(cpu)?arch(itecture)?"),
        ("glibc", r"g?libc(version)?"),
    ]
]
_UNKNOWN = frozenset(
    {"", "?", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null", "none", "unknown", "tbd"}
)
_BETWEEN_GPUS = r"(?i)[,;+&/\n](?! ?\d+ ?gi?b\b|ptx)| and "
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|:?-+:?", re.IGNORECASE)


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    """Empty where the table has none, and the columns were told by their contents."""
    host: int | None
    columns: list[tuple[str, int]]
    """The role and position of each other column that we read."""
    width: int


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(
            f"line {reader.line_num}: {error}", hints=["look for a quote that is not closed"]
        ) from None


def _heading_rank(cell: str) -> int | None:
    words = re.sub(r"\([^)]{2,}\)|[^a-z0-9]", "", cell[:100].lower())
    return next((rank for rank, (_, heading) in enumerate(_HEADINGS) if heading.fullmatch(words)), None)


def _holds(pattern: str, at: int, rows: list[list[str]]) -> bool:
    """Whether most of the filled cells of a column start so."""
    cells = [_plain(row[at]) for row in rows if at < len(row) and row[at].strip()]
    return 2 * sum(bool(re.match(pattern, cell)) for cell in cells) > len(cells)


def _headed_layout(row: list[str], below: list[list[str]], delimiter: str) -> _Layout | None:
    ranked = sorted((rank, at) for at, cell in enumerate(row) if (rank := _heading_rank(cell)) is not None)
    hosts = [at for rank, at in ranked if _HEADINGS[rank][0] == "host"]
    columns = [(_HEADINGS[rank][0], at) for rank, at in ranked if at not in hosts]
    # Beside a host, `name` or `model` is the GPU's, unless another column names it and does not just count.
    if hosts and all(_holds(r"\d\d?$", at, below) for role, at in columns if role == "gpu"):
        others = (at for at, cell in enumerate(row) if at != hosts[0])
        columns += [("gpu", at) for at in others if row[at].strip().lower() in ("name", "model")][:1]
    if "gpu" not in dict(columns) or len(ranked) < 2:
        return None
    if "driver" not in dict(columns):  # `Installed driver` is one, and `Driver date` is not
        likely = (at for at, cell in enumerate(row) if "driver" in cell.lower())
        columns += [("driver", at) for at in likely if _holds(r"[3-9]\d\d(?!\d)", at, below)][:1]
    return _Layout(delimiter, row, hosts[0] if hosts else None, columns, len(row))


def _guessed_layout(rows: list[list[str]], delimiter: str) -> _Layout | None:
    """Without a header, each column has to prove what it is in every row."""
    if not rows or len({len(row) for row in rows}) > 1:
        return None
    roles: dict[str, list[int]] = {"gpu": [], "driver": []}
    for at, cells in enumerate(zip(*rows, strict=True)):
        if all(re.fullmatch(r"[3-9]\d\d(\.\d+){0,2}", cell.strip()) for cell in cells):
            roles["driver"].append(at)
        elif all(re.fullmatch(r"[3-9]\.\d", cell.strip()) for cell in cells):
            continue  # capabilities, which the names settle anyway
        elif all(not cell.strip().isdigit() and matching_cards(cell) for cell in cells):
            roles["gpu"].append(at)
    if len(roles["gpu"]) != 1 or len(roles["driver"]) > 1:
        return None
    host = 0 if 0 not in roles["gpu"] and re.match(r"[A-Za-z]", rows[0][0]) else None
    columns = [(role, positions[0]) for role, positions in roles.items() if positions]
    return _Layout(delimiter, [], host, columns, len(rows[0]))


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    lines = text[:100_000].splitlines()
    filled = (row for _, row in _rows("\n".join(lines), delimiter) if "".join(row).strip())
    return list(itertools.islice(filled, MAX_ROWS_BEFORE_HEADER + 1))


def _find_layout(text: str, *, headed: bool) -> _Layout | None:
    layouts: list[_Layout | None] = []
    for delimiter in _DELIMITERS:
        rows = _first_rows(text, delimiter)
        if headed:
            layouts += [_headed_layout(row, rows[at + 1 :], delimiter) for at, row in enumerate(rows)]
        else:
            layouts.append(_guessed_layout(rows, delimiter))
    return max(filter(None, layouts), key=lambda it: len(it.columns) + (it.host is not None), default=None)


def _plain(cell: str) -> str:
    """Without the marks that keep a spreadsheet from taking text for a number."""
    return cell.strip().removeprefix("=").strip("\"'`\u201c\u201d").strip()


def _version(cell: str) -> str:
    return re.sub(r"(?<=\d),(?=\d)", ".", cell.partition("(")[0].rstrip())


def _describe(cells: list[tuple[str, str]]) -> Description | None:
    """None for a row that says nothing about a GPU or a driver."""
    known = {role: cell for role, cell in cells if cell.lower() not in _UNKNOWN}
    gpu_cells = [cell for role, cell in cells if role == "gpu" and cell]
    if len(gpu_cells) > 1 and (counts := [cell for cell in gpu_cells if re.fullmatch(r"\d\d?", cell)]):
        known["count"] = counts[0]  # a column `GPUs` beside `GPU model`
        gpu_cells.remove(counts[0])
    system = " ".join(cell for role, cell in cells if role == "system")
    listed = (part for cell in gpu_cells if not means_no_gpu(cell) for part in re.split(_BETWEEN_GPUS, cell))
    found = with_gpus(with_system(Description(), system), listed)
    count = int(match[0]) if (match := re.match(r"\d{1,6}", known.get("count", ""), re.ASCII)) else 0
    said_none = any(cell.lower() not in _UNKNOWN - {"none"} for cell in gpu_cells)
    if not (found.gpus or found.other_gpus or said_none):
        if not (count or known.keys() & {"driver", "cuda", "capability"}):
            return None
        found = found._replace(gpus=(UNNAMED_GPU,))
    if len(found.gpus) == 1:
        gpu = found.gpus[0]
        if gpu.capability is None and "capability" in known:
            gpu = Gpu(gpu.name, _capability(known["capability"]))
        found = found._replace(gpus=copies(gpu, count or 1))
    versions = {role: _version(cell) for role, cell in known.items() if found.gpus or role == "glibc"}
    return found._replace(
        driver=parse_driver(versions["driver"]) if "driver" in versions else None,
        cuda=parse_cuda(versions["cuda"]) if "cuda" in versions else None,
        glibc=parse_glibc(versions["glibc"]) if "glibc" in versions else found.glibc,
    )


def _capability(cell: str) -> Capability:
    try:
        return Capability.parse(f"{cell}.0" if re.fullmatch(r"\d|1[0-2]", cell) else _version(cell))
    except ValueError:
        raise InputError(f"`{cell}` is not a compute capability", hints=["write it as in `8.6`"]) from None


def _merged(first: Description, second: Description, name: str) -> Description:
    """Two rows of one host."""
    for field in ("driver", "cuda", "platform", "glibc"):
        one, other = getattr(first, field), getattr(second, field)
        if one and other and one != other:
            raise InputError(
                f"{name} is listed again with another {field}",
                hints=["correct one of its rows, or give the two machines different names"],
            )
        first = first._replace(**{field: one or other})
    check_gpu_count(sum(len(row.gpus) + len(row.other_gpus) for row in (first, second)))
    return first._replace(gpus=first.gpus + second.gpus, other_gpus=first.other_gpus + second.other_gpus)


def _data_rows(text: str, layout: _Layout, commented: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Adds to `commented` the first cell of each comment or total that could also be a machine."""
    rows = _rows(f"{text}\n{_END}", layout.delimiter)
    if layout.header:
        next(line for line, row in rows if row == layout.header)
    for line, row in rows:
        if row and row[-1].endswith(_END):
            if row != [_END]:
                raise InputError(
                    f"a quote in the row of `{row[0][:40]}` is never closed, which hides the rows after it",
                    hints=["close or remove the quote"],
                )
            return
        first = next(filter(None, row), "").strip()
        if row == layout.header:
            continue
        if first.startswith(("#", "```")) or _TOTAL.fullmatch(first):
            commented += [first] * any(matching_cards(split_count(cell)[0]) for cell in row[1:])
            continue
        if len(row) != layout.width:
            if "".join(row[layout.width :]).strip():
                raise InputError(
                    f"line {line} has more cells than the header",
                    hints=[f"put quotes around a cell that holds `{layout.delimiter}`"],
                )
            row += [""] * (layout.width - len(row))
        yield line, row


def read_spreadsheet(text: str, origin: str, *, headed: bool = True) -> Inventory | None:
    """None if the text holds no table with a GPU column."""
    layout = _find_layout(text, headed=headed)
    if layout is None:
        return None
    roles, positions = zip(*layout.columns, strict=True)
    kinds: dict[tuple[str, ...], Description | None] = {}
    hosts: dict[str, Description] = {}
    host, blank, commented = "", [], list[str]()
    listed_again = 0
    for line, row in _data_rows(text, layout, commented):
        cells = tuple([row[at] for at in positions])
        named = "" if layout.host is None else row[layout.host].strip()
        try:
            if cells not in kinds:
                kinds[cells] = _describe(list(zip(roles, map(_plain, cells), strict=True)))
            description = kinds[cells]
            if description is None:
                blank += [named] * bool(named)
                continue
            # An empty host cell continues the host above, as merged cells are saved, unless it cannot.
            if (
                named
                or layout.host is None
                or host not in hosts
                or description.driver not in (None, hosts[host].driver)
            ):
                host = named or f"{origin}:{line}"
            names, known = expand_hosts(host), len(hosts)
            for name in names:
                hosts[name] = _merged(hosts[name], description, name) if name in hosts else description
            if len(names) > 1:  # or a short file could repeat a long range without end
                listed_again += known + len(names) - len(hosts)
            check_machine_count(len(hosts) + listed_again)
        except InputError as error:
            raise located(error, f"line {line}") from None
    if not hosts:
        raise InputError("the table has no row with a GPU", hints=["add a row for each machine"])
    notes = [f"{origin} names no GPU for {describe_names(blank)}: left out"] if blank else []
    if commented:
        notes.append(f"taking {describe_names(commented)} in {origin} for comments or totals: left out")
    if not headed:
        notes.append(f"{origin} has no header row; reading its columns as {', '.join(roles)}")
    return Inventory(list(hosts.items()), tuple(notes))
