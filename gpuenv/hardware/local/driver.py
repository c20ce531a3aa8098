"""Asks this machine's NVIDIA driver for its GPUs (NVML first, then nvidia-smi), and which ones CUDA shows."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuenv.compat import CudaVersion, DriverVersion, Gpu
from gpuenv.hardware.description import reported_driver, reported_gpu

SMI_TIMEOUT_SECONDS = 60
_SMI_FOLDERS = ("/usr/lib/wsl/lib", r"C:\Program Files\NVIDIA Corporation\NVSMI")
_BLOCKED = "operating system"  # in both wordings of NVML_ERROR_OPERATING_SYSTEM

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"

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


class LocalGpu(NamedTuple):
    gpu: Gpu
    uuid: str = ""
    mig_uuids: tuple[str, ...] = ()


class DriverReport(NamedTuple):
    """The driver's versions and GPUs, or its error. The GPUs are in the order of their PCI addresses."""

    gpus: tuple[LocalGpu, ...] = ()
    driver: DriverVersion | None = None
    cuda: CudaVersion | None = None
    error: str = ""
    source: str = ""


def proves_a_gpu(error: str, *, wsl: bool) -> bool:
    """Return whether NVML or nvidia-smi gives this error only on a machine with a GPU."""
    words = ("mismatch", "lost", "permission", "device handle")
    return any(word in error.lower() for word in words) or (wsl and _BLOCKED in error.lower())


def hides_gpus(error: str) -> bool:
    """Return whether a working driver can give this error, or none, to a job that has no GPU allocated."""
    return error in ("", "No devices were found") or _BLOCKED in error


def driver_advice(error: str) -> str:
    """Return a hint for fixing a driver that gave this error."""
    if "mismatch" in error.lower():
        return "the driver was updated while the old one is still loaded: restart the machine"
    if "permission" in error.lower():
        return "let your user read and write /dev/nvidia*, usually by joining the `video` group"
    if _BLOCKED in error:
        return "allow this process the GPU; under WSL, run `wsl --update` and update the driver in Windows"
    return "install or repair NVIDIA's driver, until `nvidia-smi` lists the GPU"


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _optional(function: Callable[..., Any], *arguments: object) -> Any:
    """Call an NVML function; return None where an old driver, a virtual GPU or MIG lacks it."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError, UnicodeDecodeError):
        return function(*arguments)
    return None


def _read_device(handle: object) -> LocalGpu:
    import pynvml

    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    pci = None if capability else _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    # Driver 555 under WSL returns a name that is not text.
    name = _text(_optional(pynvml.nvmlDeviceGetName, handle)) or "NVIDIA GPU"
    slots = range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    slices = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return LocalGpu(
        reported_gpu(name, capability and "{}.{}".format(*capability), pci and pci.pciDeviceId >> 16),
        _text(_optional(pynvml.nvmlDeviceGetUUID, handle)),
        tuple(_text(_optional(pynvml.nvmlDeviceGetUUID, mig)) for mig in slices if mig is not None),
    )


def _has_nvml() -> bool:
    """Return whether NVML loads, without importing pynvml, which is slower than the rest of detection."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    import ctypes

    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def ask_nvml() -> DriverReport | None:
    """Query NVML; return None if it is not installed."""
    if not _has_nvml():
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                gpus.append(_read_device(pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError_NoPermission:
                continue  # a GPU of somebody else's job
            except pynvml.NVMLError as error:
                return DriverReport(error=f"no device handle for GPU {index}: {error}", source="NVML")
        version = reported_driver(_text(_optional(pynvml.nvmlSystemGetDriverVersion)))
        # The second form asks libcuda, and so knows of a forward-compatibility package.
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion_v2) or _optional(
            pynvml.nvmlSystemGetCudaDriverVersion
        )
    except pynvml.NVMLError_LibraryNotFound:
        return None
    except pynvml.NVMLError as error:
        return DriverReport(error=str(error), source="NVML")
    finally:
        _optional(pynvml.nvmlShutdown)
    return DriverReport(
        tuple(gpus), version, CudaVersion(cuda // 1000, cuda % 1000 // 10) if cuda else None, "", "NVML"
    )


def ask_smi() -> DriverReport | None:
    """Query nvidia-smi; return None if it is not installed."""
    import shutil

    program = shutil.which("nvidia-smi", path=os.pathsep.join([*os.get_exec_path(), *_SMI_FOLDERS]))
    if program is None:
        return None
    from gpuenv.hardware.commands import run_command
    from gpuenv.hardware.parse import smi

    def ask(*arguments: str) -> str:
        result = run_command([program, *arguments], timeout=SMI_TIMEOUT_SECONDS)
        return result.output or result.error

    table = ask()
    if error := smi.find_error(table):
        return DriverReport(error=error, source="nvidia-smi")
    # Before driver 510 there is no `compute_cap`, and asking for it fails the whole query.
    queries = (f"--query-gpu=name,driver_version,pci.device_id{more}" for more in (",compute_cap", ""))
    answers = (smi.read_query(ask(query, "--format=csv")) for query in queries)
    listing = ask("-L")
    header = smi.read_table(table)
    found = next(filter(None, answers), None) or smi.read_list(listing) or header
    if found is None:
        return DriverReport(error=table.strip().partition("\n")[0] or "no output", source="nvidia-smi")
    uuids = smi.read_uuids(listing)
    if len(uuids) != len(found.gpus):
        uuids = [[""]] * len(found.gpus)
    gpus = tuple(LocalGpu(gpu, ids[0], tuple(ids[1:])) for gpu, ids in zip(found.gpus, uuids, strict=True))
    header = header or found
    return DriverReport(gpus, found.driver or header.driver, header.cuda, source="nvidia-smi")


def ask_driver() -> DriverReport:
    nvml = ask_nvml()
    if nvml and nvml.gpus and (nvml.driver or nvml.cuda):
        return nvml
    fallback = ask_smi()
    if fallback and fallback.gpus:
        return fallback
    return nvml or fallback or DriverReport()


class Visible(NamedTuple):
    gpus: list[LocalGpu]
    certain: bool = True
    """False when the indexes could not be matched to cards, so that all are included."""


def _by_uuid(entry: str, gpus: Sequence[LocalGpu]) -> int | None:
    """Return the index of the only GPU whose UUID, or MIG slice's UUID, starts with `entry`."""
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
    """Return the GPUs that CUDA itself lists; none if it does not start."""
    from gpuenv.hardware.commands import run_command

    result = run_command([sys.executable, "-I", "-S", "-c", _LIST_DEVICES], timeout=30)
    by_uuid = {gpu.uuid.lower(): gpu for gpu in gpus}
    seen = result.output.lower().split()
    return [by_uuid[uuid] for uuid in seen] if result.code == 0 and by_uuid.keys() >= set(seen) else []


def visible_gpus(gpus: Sequence[LocalGpu]) -> Visible:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` lists before its first invalid entry.

    CUDA obeys it and NVML does not. Source: the CUDA programming guide, on environment variables.
    """
    value = os.environ.get(VISIBLE_DEVICES)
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
