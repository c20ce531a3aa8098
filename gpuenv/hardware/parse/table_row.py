"""Reading one row of a table of machines. Columns that contradict each other are an error."""

import itertools
import re
from collections.abc import Sequence

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing
from gpuenv.compat import Capability, Gpu
from gpuenv.hardware.description import (
    Description,
    parse_cuda,
    parse_driver,
    parse_glibc,
    with_gpus,
    with_system,
)
from gpuenv.hardware.matching import matching_cards
from gpuenv.hardware.names import UNNAMED_GPU, copies, means_no_gpu, other_family
from gpuenv.hardware.parse.columns import UNKNOWN, Column, card_names, split_gpus

Cell = tuple[Column, str]


def _ambiguous(what: str, cells: Sequence[Cell], *hints: str) -> InputError:
    columns = (f"`{column.heading}` ({text[:60] or 'empty'})" for column, text in cells)
    return InputError(
        f"cannot tell the {what} from {listing(columns)}",
        hints=[
            *hints,
            "add `ignore` to the heading of a column that does not describe the machine as it is now",
        ],
    )


def _with_role(row: Sequence[Cell], *roles: str) -> list[Cell]:
    return [(column, text) for column, text in row if column.role in roles]


def _version(row: Sequence[Cell], role: str) -> str:
    """Return the version on which a role's columns agree, as `535` and `535.183` do; empty if unknown."""
    cells = _with_role(row, role)
    versions = [
        "" if text.lower() in UNKNOWN else re.sub(r"(?<=\d),(?=\d)", ".", text.partition("(")[0].rstrip())
        for _, text in cells
    ]
    numbers = [re.findall(r"\d+", version) for version in versions]
    longest = max(numbers, key=len, default=[])
    if longest and any(not parts or parts != longest[: len(parts)] for parts in numbers):
        raise _ambiguous(role, cells)
    return versions[numbers.index(longest)] if cells else ""


def _contradict(one: str, other: str) -> bool:
    """Return whether two cells name different systems, releases or processors."""
    first, second = (with_system(Description(), text) for text in (one, other))
    if (
        first.linux
        and second.linux
        and all(re.search(r"(?i)^(?!linux)[a-z /-]+\d", it) for it in (one, other))
    ):
        return first.glibc != second.glibc
    if (
        all(re.search(r"(?i)[a-z_-]64|\barm", it) for it in (one, other))
        and first.platform
        and second.platform
    ):
        return first.platform.value.endswith("x86_64") != second.platform.value.endswith("x86_64")
    return any(
        a.linux and b.platform and not b.platform.is_linux for a, b in [(first, second), (second, first)]
    )


def _system(row: Sequence[Cell]) -> Description:
    cells = [cell for cell in _with_role(row, "system") if cell[1].lower() not in {*UNKNOWN, "no"}]
    releases = [text.replace(",", ".") for _, text in cells if text[0].isdigit()]
    # `7` means `CentOS 7` beside `CentOS`, and `18.04` means `Ubuntu 18.04` under `Ubuntu version`.
    texts = [
        f"{column.heading} {text}" if re.match(r"(?i)\d|yes$", text) else " ".join([text, *releases])
        for column, text in cells
    ]
    found = with_system(Description(), "; ".join(texts))
    parts = [part.strip() for text in texts for part in re.split(r"[/+&]| and | or ", text[:200])]
    if not found.wsl and any(itertools.starmap(_contradict, itertools.combinations(set(parts), 2))):
        raise _ambiguous("system", cells, "give a machine with two systems two rows, under different names")
    return found


def _capability(text: str) -> Capability:
    try:
        return Capability.parse(f"{text}.0" if re.fullmatch(r"\d|1[0-2]", text) else text)
    except ValueError:
        raise InputError(f"`{text}` is not a compute capability", hints=["write it as in `8.6`"]) from None


def _names_and_count(row: Sequence[Cell], role: str) -> tuple[list[str], list[str]]:
    """Return a role's filled cells, without and with the count that a `GPUs` beside a `GPU model` holds."""
    texts = [text for _, text in _with_role(row, role) if text]
    counts = [text for text in texts if re.fullmatch(r"\d\d?", text)][:1] if len(texts) > 1 else []
    for count in counts:
        texts.remove(count)
    return texts, counts


def _add_gpus(found: Description, texts: Sequence[str]) -> Description:
    return with_gpus(found, (part for text in texts if not means_no_gpu(text) for part in split_gpus(text)))


def _check_possible_gpus(row: Sequence[Cell], found: Description) -> None:
    """Stop at a column of unclear meaning that names a kind of card which the GPU columns do not."""
    kinds = {gpu.arch or gpu.accelerator for gpu in found.gpus}
    for column, text in _with_role(row, "possible gpu"):
        for name in card_names(text):
            if not kinds & {other_family(name) or "", *(card.capability for card in matching_cards(name))}:
                hint = f"if `{column.heading}` lists further cards, call it `Other GPUs`"
                raise _ambiguous("GPUs", [*_with_role(row, "gpu"), (column, text)], hint)


def describe_row(row: Sequence[Cell]) -> Description | None:
    """Return the machine in a row, or None if the row says nothing about a GPU or a driver."""
    names, counts = _names_and_count(row, "gpu")
    further, _ = _names_and_count(row, "further gpu")
    counts += [text for _, text in _with_role(row, "count")]
    count = next((int(match[0]) for text in counts if (match := re.match(r"\d{1,6}", text, re.ASCII))), 0)
    found = _add_gpus(_system(row), names)
    said_none = any(text.lower() not in UNKNOWN - {"none"} for text in names)
    if not (found.gpus or said_none):
        if count or any(
            text.lower() not in UNKNOWN for _, text in _with_role(row, "driver", "cuda", "capability")
        ):
            found = found._replace(gpus=(UNNAMED_GPU,))
        elif all(map(means_no_gpu, further)):
            _check_possible_gpus(row, found)
            return None
    if len(found.cuda_gpus) == 1:
        gpu, capability = found.cuda_gpus[0], _version(row, "capability")
        if capability and gpu.capability is None:
            gpu = Gpu(gpu.name, "cuda", _capability(capability))
        elif re.fullmatch(r"\d\d?\.\d", capability) and _capability(capability) != gpu.capability:
            raise _ambiguous("GPU", _with_role(row, "gpu", "capability"), f"{gpu.name} has {gpu.capability}")
        found = found.with_cuda_gpus(copies(gpu, count or 1))
    found = _add_gpus(found, further)
    _check_possible_gpus(row, found)
    if glibc := _version(row, "glibc"):
        found = found._replace(glibc=parse_glibc(glibc))
    if found.cuda_gpus and (driver := _version(row, "driver")):
        found = found._replace(driver=parse_driver(driver))
    if found.cuda_gpus and (cuda := _version(row, "cuda")):
        found = found._replace(cuda=parse_cuda(cuda))
    return found
