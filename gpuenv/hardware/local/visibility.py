"""`CUDA_VISIBLE_DEVICES`, which CUDA obeys and NVML does not.

Source: the CUDA programming guide's section on environment variables.
"""

import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from gpuenv.hardware.local.driver import LocalGpu

VARIABLE = "CUDA_VISIBLE_DEVICES"

# In a process of its own, because a process that has started CUDA can no longer fork.
_LIST_DEVICES = """
import ctypes, os, uuid
cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)))
for index in range(count.value):
    assert not (cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(raw, device))
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


class Visible(NamedTuple):
    gpus: list[LocalGpu]
    certain: bool = True
    """False when the indexes could not be matched to cards, so that all were kept."""


def _by_uuid(entry: str, gpus: Sequence[LocalGpu]) -> int | None:
    """The one GPU with a UUID, or a MIG slice's UUID, that starts with `entry`."""
    entry = entry.lower()
    if entry.startswith("mig-gpu-"):  # drivers 450 and 460 write MIG-GPU-<parent>/<instance>/<instance>
        entry = entry.removeprefix("mig-").partition("/")[0]
    matches = [
        index
        for index, gpu in enumerate(gpus)
        if any(uuid.lower().startswith(entry) for uuid in (gpu.uuid, *gpu.mig_uuids))
    ]
    return matches[0] if len(matches) == 1 else None


def _indexes(entries: list[str], count: int) -> list[int]:
    indexes: list[int] = []
    for entry in entries:
        number = re.match(r"\+?\d{1,9}", entry, re.ASCII)  # like strtoul, CUDA ignores what follows
        if not number or int(number[0]) >= count:
            break
        if int(number[0]) in indexes:
            return []
        indexes.append(int(number[0]))
    return indexes


def ask_cuda(gpus: Sequence[LocalGpu]) -> list[LocalGpu]:
    """The GPUs that CUDA itself lists; none if it does not start."""
    from gpuenv.hardware.commands import run_command

    outcome = run_command([sys.executable, "-I", "-S", "-c", _LIST_DEVICES], timeout=30)
    by_uuid = {gpu.uuid.lower(): gpu for gpu in gpus}
    seen = outcome.output.lower().split()
    return [by_uuid[uuid] for uuid in seen] if outcome.code == 0 and by_uuid.keys() >= set(seen) else []


def visible_gpus(gpus: Sequence[LocalGpu]) -> Visible:
    """The GPUs that CUDA shows to a program: those listed before the first invalid entry."""
    value = os.environ.get(VARIABLE)
    if value is None or not gpus:
        return Visible(list(gpus))
    entries = [entry.strip() for entry in value.split(",")]
    if entries[0].startswith(("GPU-", "MIG-")):
        # A UUID that we could not read, as of a MIG slice that only root may list, is not thereby invalid.
        unread = entries[0].startswith("MIG-") and not any(gpu.mig_uuids for gpu in gpus)
        found = [_by_uuid(entry, gpus) if entry.startswith(("GPU-", "MIG-")) else None for entry in entries]
        if found[0] is None and (unread or not all(gpu.uuid for gpu in gpus)):
            return Visible(list(gpus), certain=False)
        valid = [*found, None][: [*found, None].index(None)]
        # CUDA does not start if a card is named twice; two slices of one card are not that.
        if len(set(entries[: len(valid)])) < len(valid):
            return Visible([])
        return Visible([gpus[index] for index in dict.fromkeys(valid) if index is not None])
    indexes = _indexes(entries, len(gpus))
    # Unless told otherwise CUDA counts from the card it thinks fastest, which NVML does not reveal.
    order_is_moot = len(indexes) in (0, len(gpus)) or len({gpu.gpu for gpu in gpus}) == 1
    if order_is_moot or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return Visible([gpus[index] for index in indexes])
    asked = ask_cuda(gpus)
    return Visible(asked) if asked else Visible(list(gpus), certain=False)
