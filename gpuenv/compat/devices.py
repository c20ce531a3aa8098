"""GPUs of any make, alone and under a driver."""

from __future__ import annotations

from typing import NamedTuple

from gpuenv.compat.drivers import Driver
from gpuenv.compat.versions import Capability


class Gpu(NamedTuple):
    name: str
    accelerator: str
    """`cuda`, `rocm` or `xpu`, as in the variants that can use it."""
    arch: Capability | None = None
    """None when the name does not settle it."""

    @property
    def capability(self) -> Capability | None:
        """The architecture of an NVIDIA GPU."""
        return self.arch if self.accelerator == "cuda" else None

    def __str__(self) -> str:
        if self.arch is None or str(self.arch) in self.name:
            return self.name
        return f"{self.name} ({self.arch})"


class Device(NamedTuple):
    """One kind of GPU, of a known architecture, under one driver: what code is judged for."""

    gpu: Gpu
    driver: Driver | None
    """None to judge the GPU alone."""

    @classmethod
    def of(cls, capability: Capability, driver: Driver | None = None) -> Device:
        """Return the device that stands for every NVIDIA GPU of a compute capability."""
        return cls(Gpu(str(capability), "cuda", capability), driver)

    @property
    def capability(self) -> Capability:
        capability = self.gpu.capability
        assert capability
        return capability

    def without_driver(self) -> Device:
        return Device(self.gpu, None)
