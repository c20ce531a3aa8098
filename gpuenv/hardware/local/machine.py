"""The machine that gpuenv runs on."""

import os
import sys
from collections.abc import Collection

from gpuenv.base.errors import BrokenDriverError, ProblemError
from gpuenv.base.reporting import SILENT, Reporter
from gpuenv.base.text import listing, quote_argument
from gpuenv.compat import Gpu
from gpuenv.data.cards import NVIDIA_VENDOR_ID, cards_with_pci_id, other_gpus
from gpuenv.data.tables import toolkits
from gpuenv.hardware.local import system
from gpuenv.hardware.local.driver import (
    DriverReport,
    LocalGpu,
    ask_driver,
    driver_advice,
    hides_gpus,
    proves_a_gpu,
)
from gpuenv.hardware.local.visibility import VARIABLE, visible_gpus
from gpuenv.hardware.names import lookup_gpu
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.target import Machine, Platform


def _require_platform() -> Platform:
    platform = system.this_platform()
    elsewhere = "to choose for another machine, describe it with `--gpu` and `--platform`, or `--machine`"
    if platform is None:
        raise ProblemError(
            "gpuenv does not serve {} on {}".format(*system.system_and_cpu()),
            details=[f"it serves {listing(Platform)}"],
            hints=[elsewhere],
        )
    if platform.is_linux and system.this_glibc() is None:
        raise ProblemError(
            "this Linux has no glibc (Alpine uses musl), and PyTorch's wheels need it",
            hints=["use a distribution or image with glibc, such as Debian or Ubuntu", elsewhere],
        )
    return platform


def _broken_driver(answer: DriverReport, device_ids: list[int]) -> BrokenDriverError:
    known = [next((card.name for card in cards_with_pci_id(number)), "") for number in device_ids]
    names = list(dict.fromkeys(filter(None, known)))
    if answer.error:
        cause = f"{answer.source} says: {answer.error}"
    elif answer.gpus:
        cause = f"{answer.source} does not tell the driver's version"
    else:
        cause = (
            f"{answer.source} lists no GPU" if answer.source else "neither NVML nor nvidia-smi is installed"
        )
    hints = [driver_advice(answer.error)]
    if system.is_container() and not answer.source:
        hints = ["give the container the GPUs: `docker run --gpus all` or `apptainer run --nv`"]
    described = " ".join(f"--gpu {quote_argument(name)}" for name in names) or "--gpu NAME"
    hints.append(f"or go on without it: `{described} --driver VERSION`, or `--gpu none` for the CPU")
    subject = f"this machine has an NVIDIA GPU{f' ({listing(names)})' if names else ''}"
    return BrokenDriverError(f"{subject}, but its driver does not work", details=[cause], hints=hints)


def _is_broken(answer: DriverReport, has_device: bool) -> bool:
    """Login nodes and images often carry the driver's files, which fail harmlessly for want of a card."""
    if os.environ.get(VARIABLE, "0").strip() in ("", "-1"):
        return False
    if answer.gpus:
        return not (answer.driver or answer.cuda)
    if proves_a_gpu(answer.error, wsl=system.is_wsl()):
        return True
    return has_device and not (answer.source and hides_gpus(answer.error) and system.is_on_cluster())


def _ask() -> DriverReport:
    answer = ask_driver()
    module = system.jetson()
    if module is None:
        return answer
    # Jetson Linux numbers its driver in a series of its own, which says nothing about CUDA.
    gpus = answer.gpus or (LocalGpu(lookup_gpu(module.chip)),)
    return DriverReport(gpus, None, answer.cuda or module.cuda, source=answer.source or "Jetson Linux")


def _host_name() -> str:
    name = os.environ.get("COMPUTERNAME", "") if sys.platform == "win32" else os.uname().nodename
    return name or "this machine"


def examine_local(reporter: Reporter = SILENT) -> tuple[Machine, tuple[Diagnostic, ...]]:
    """Return this machine, and what the user should know about how it was seen."""
    platform = _require_platform()
    answer = _ask()
    devices = system.pci_gpus()
    nvidia_ids = [device.device_id for device in devices if device.vendor_id == NVIDIA_VENDOR_ID]
    reporter.detail(f"{answer.source or 'no NVIDIA driver'}: {answer.error or f'{len(answer.gpus)} GPUs'}")
    if _is_broken(answer, bool(nvidia_ids)):
        raise _broken_driver(answer, nvidia_ids)

    notes = []
    visible = visible_gpus(answer.gpus)
    setting = f"{VARIABLE}={os.environ.get(VARIABLE)}"
    if not visible.certain:
        notes.append(
            Diagnostic.warning(
                "hidden-gpus",
                f"cannot tell which cards `{setting}` selects, so all count; "
                "set `CUDA_DEVICE_ORDER=PCI_BUS_ID`, or list the UUIDs from `nvidia-smi -L`",
            )
        )
    elif len(visible.gpus) < len(answer.gpus):
        shown = {id(gpu) for gpu in visible.gpus}
        hidden = dict.fromkeys(gpu.gpu for gpu in answer.gpus if id(gpu) not in shown)
        count = f"{len(answer.gpus) - len(shown)} of {len(answer.gpus)} GPUs"
        notes.append(
            Diagnostic.warning(
                "hidden-gpus", f"`{setting}` hides {count}, which are left out: {listing(hidden)}"
            )
        )
    elif nvidia_ids and not answer.gpus:
        notes.append(
            Diagnostic.warning(
                "hidden-gpus",
                "this machine has an NVIDIA GPU, but it is hidden from this process and is left out",
            )
        )

    windows = platform is Platform.WINDOWS_X86_64 or system.is_wsl()
    machine = Machine(
        names=(_host_name(),),
        platform=platform,
        gpus=(*(gpu.gpu for gpu in visible.gpus), *other_gpus(devices)),
        driver=toolkits().driver(answer.driver, answer.cuda, windows=windows) if visible.gpus else None,
        glibc=system.this_glibc(),
        local=True,
        login_node=not visible.gpus and system.is_on_cluster(),
    )
    return machine, tuple(notes)


def detect_local() -> Machine:
    """Return this machine. Raise `ProblemError` for a broken driver, or a system without wheels."""
    return examine_local()[0]


def visible_devices_without(gpus: Collection[Gpu]) -> str | None:
    """The `CUDA_VISIBLE_DEVICES` that hides these cards of this machine; None if it would hide none or all.

    It holds UUIDs, because CUDA's indexes need not be the ones that nvidia-smi shows.
    """
    everything = _ask().gpus
    visible = visible_gpus(everything).gpus
    kept = [gpu for gpu in visible if gpu.gpu not in gpus]
    if len(kept) in (0, len(visible)) or not all(gpu.uuid for gpu in kept):
        return None
    short = len("GPU-12345678")  # CUDA accepts any unambiguous start
    length = short if len({gpu.uuid[:short] for gpu in everything}) == len(everything) else None
    return ",".join(gpu.mig_uuids[0] if gpu.mig_uuids else gpu.uuid[:length] for gpu in kept)
