"""Pure rules, no I/O: does this code run on this GPU and driver? The only place that knows."""

from gpuenv.compat.drivers import Driver, Support, Toolkit, Toolkits, runtime_support
from gpuenv.compat.kernels import GpuCode, Runs, judge
from gpuenv.compat.variants import Variant
from gpuenv.compat.versions import Arch, Capability, CudaVersion, DriverVersion

__all__ = [
    "Arch",
    "Capability",
    "CudaVersion",
    "Driver",
    "DriverVersion",
    "GpuCode",
    "Runs",
    "Support",
    "Toolkit",
    "Toolkits",
    "Variant",
    "judge",
    "runtime_support",
]
