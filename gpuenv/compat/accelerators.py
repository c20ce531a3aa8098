"""Judges whether code runs on a GPU, by the rules of the GPU's vendor. Each vendor's rules are a module."""

from typing import Protocol

from gpuenv.compat import cuda
from gpuenv.compat.cuda import GpuCode
from gpuenv.compat.drivers import Device, Support
from gpuenv.compat.variants import Variant
from gpuenv.compat.verdicts import Verdict


class Accelerator(Protocol):
    """The rules for one vendor's GPUs."""

    def judge(self, code: GpuCode, device: Device, where: str) -> Verdict:
        """Return whether compiled code runs on the device."""

    def support(self, variant: Variant, device: Device) -> Support:
        """Return how far the device's driver supports a variant for this vendor."""


ACCELERATORS: dict[str, Accelerator] = {"cuda": cuda}


def judge(code: GpuCode, device: Device, where: str = "") -> Verdict:
    """Return `native`, `jit` or `no`, with a reason that lacks its subject: "has no code for 8.6".

    `where` says in the reason which part of a library the code is, as in " in 1 of its 3 units".
    """
    return ACCELERATORS[device.gpu.accelerator].judge(code, device, where)


def support(variant: Variant, device: Device) -> Support:
    """Return how far a device supports a variant, whatever its code; `NONE` if it is another vendor's."""
    if variant.accelerator != device.gpu.accelerator:
        return Support.NONE
    return ACCELERATORS[variant.accelerator].support(variant, device)
