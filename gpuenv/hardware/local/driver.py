"""Asking this machine's NVIDIA driver for its GPUs: NVML first, then nvidia-smi."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuenv.compat import CudaVersion, DriverVersion, Gpu
from gpuenv.hardware.description import reported_driver, reported_gpu

SMI_TIMEOUT_SECONDS = 60
_SMI_FOLDERS = ("/usr/lib/wsl/lib", r"C:\Program Files\NVIDIA Corporation\NVSMI")
_BLOCKED = "operating system"  # in both wordings of NVML_ERROR_OPERATING_SYSTEM


class LocalGpu(NamedTuple):
    gpu: Gpu
    uuid: str = ""
    mig_uuids: tuple[str, ...] = ()


class DriverReport(NamedTuple):
    """What the driver said. The GPUs are in the order of their PCI addresses."""

    gpus: tuple[LocalGpu, ...] = ()
    driver: DriverVersion | None = None
    cuda: CudaVersion | None = None
    error: str = ""
    source: str = ""


def proves_a_gpu(error: str, *, wsl: bool) -> bool:
    """Whether NVML or nvidia-smi gives this error only where there is a GPU, which PCI may not show."""
    words = ("mismatch", "lost", "permission", "device handle")
    return any(word in error.lower() for word in words) or (wsl and _BLOCKED in error.lower())


def hides_gpus(error: str) -> bool:
    """Whether a job that a scheduler gave no GPU can get this error, or none, from a working driver."""
    return error in ("", "No devices were found") or _BLOCKED in error


def driver_advice(error: str) -> str:
    """What to do about a driver that gave this error."""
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
    """The result of an NVML call that old drivers, virtual GPUs or MIG may not support."""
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
    """Tried first because importing pynvml takes longer than all the rest of detection."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    import ctypes

    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def ask_nvml() -> DriverReport | None:
    """None where the library is not installed."""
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
    """None where nvidia-smi is not installed."""
    import shutil

    program = shutil.which("nvidia-smi", path=os.pathsep.join([*os.get_exec_path(), *_SMI_FOLDERS]))
    if program is None:
        return None
    from gpuenv.hardware.commands import run_command
    from gpuenv.hardware.parse import smi

    def ask(*arguments: str) -> str:
        result = run_command([program, *arguments], timeout=SMI_TIMEOUT_SECONDS)
        return result.output or result.complaint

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
