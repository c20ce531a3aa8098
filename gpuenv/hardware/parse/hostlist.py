"""Lists of host names as Slurm and pdsh write them: `gpu[01-04,07],login`."""

import itertools
import re

from gpuenv.base.errors import InputError
from gpuenv.hardware.description import check_machine_count

MAX_HOST_LENGTH = 255

_RANGES = re.compile(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]", re.ASCII)


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        first, _, last = part.partition("-")
        low, high = sorted((int(first), int(last or first)))
        check_machine_count(len(numbers) + high - low + 1)
        numbers += [str(number).zfill(len(first)) for number in range(low, high + 1)]
    return numbers


def expand_hosts(text: str) -> list[str]:
    """Every name in the list. Brackets that hold no numbers, or were cut off, stay as they are."""
    if "[" not in text and "," not in text:
        return [text]
    names: list[str] = []
    for item in re.findall(r"(?:[^,\[]|\[[^\[\]]*\]?)+", text):
        choices, count, length = [], 1, 0
        for odd, piece in enumerate(_RANGES.split(item.strip())):
            choices.append(_numbers(piece) if odd % 2 else [piece])
            count, length = count * len(choices[-1]), length + len(choices[-1][-1])
            check_machine_count(len(names) + count)
            if count > 1 and length > MAX_HOST_LENGTH:
                raise InputError(
                    f"the names in `{item[:40]}...` are longer than the limit of {MAX_HOST_LENGTH}",
                    hints=["separate the hosts with commas"],
                )
        names += map("".join, itertools.product(*choices))
    return names
