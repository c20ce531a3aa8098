"""The one judgement of whether code runs on a GPU. Each make's rules are a module, listed here."""

from typing import Protocol

from gpuenv.compat import cuda
from gpuenv.compat.cuda import GpuCode
from gpuenv.compat.devices import Device
from gpuenv.compat.drivers import Support
from gpuenv.compat.variants import Variant
from gpuenv.compat.verdicts import Verdict


class Accelerator(Protocol):
    """The rules for one make of GPU."""

    def judge(self, code: GpuCode, device: Device, where: str) -> Verdict:
        """Return whether compiled code runs on the device."""

    def support(self, variant: Variant, device: Device) -> Support:
        """Return how far the device's driver runs a variant of this make."""


ACCELERATORS: dict[str, Accelerator] = {"cuda": cuda}


def judge(code: GpuCode, device: Device, where: str = "") -> Verdict:
    """Return `native`, `jit` or `no`, with a reason that lacks its subject: "has no code for 8.6".

    `where` says in the reason which part of a library the code is, as in " in 1 of its 3 units".
    """
    return ACCELERATORS[device.gpu.accelerator].judge(code, device, where)


def support(variant: Variant, device: Device) -> Support:
    """Return how far a device can use a variant, whatever its code; not at all if it is another make's."""
    if variant.accelerator != device.gpu.accelerator:
        return Support.NONE
    return ACCELERATORS[variant.accelerator].support(variant, device)
