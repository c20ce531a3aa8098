"""Errors that come when code first meets the GPU or its driver."""

import re
from dataclasses import replace

from gpuenv.base.text import command_line
from gpuenv.compat import Capability, CudaVersion, Device, Runs, judge
from gpuenv.data.tables import toolkits
from gpuenv.doctor.logs.blame import importing_package, launching_extension
from gpuenv.doctor.logs.facts import Facts, gpu_in_warning
from gpuenv.doctor.logs.rules import DOCTOR_FIX, LogMatch, replace_torch, rule
from gpuenv.doctor.torch_builds import table_code
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.target import Platform

_ADA, _CUDA_WITHOUT_ADA_FFT = Capability(8, 9), CudaVersion(11, 7)


def _torch_runs(facts: Facts) -> bool | None:
    """Whether torch itself has code for the GPU; None where the log does not show enough."""
    code = facts.torch_code
    if code is None and facts.torch and facts.torch_cuda:
        code = table_code(facts.torch, facts.torch_cuda, facts.platform)
    if code is None or facts.capability is None:
        return None
    return judge(code, Device.of(facts.capability)).runs is not Runs.NO


def _torch_lacks_kernels(facts: Facts) -> Diagnostic:
    holds = f": it holds {facts.torch_code}" if facts.torch_code else ""
    cause = f"{facts.torch_name} has no kernels for {facts.gpu or 'this GPU'}{holds}"
    return replace_torch("no-kernel", cause, facts)


@rule(
    r"with CUDA capability sm_([1-9]\d{1,2}) is not compatible",
    r"which is of (?:cuda|compute) capability (?:\(CC\) )?([1-9]\d?\.\d)",
)
def capability_warning(seen: LogMatch) -> Diagnostic | str:
    gpu = gpu_in_warning(seen.log, seen.match)
    facts = replace(seen.facts, gpu=gpu)
    # torch compares with its newest architecture, though 12.0 code also runs on 12.1.
    newest = f"- ({gpu.capability and gpu.capability.major}.0)"
    same_family = newest in seen.log[seen.match.end() : seen.match.end() + 200]
    if _torch_runs(facts) or same_family:
        return f"torch warns about {gpu}, but holds code that this GPU runs: that warning is not the cause"
    return _torch_lacks_kernels(facts)


@rule(
    r"no kernel image is available",
    r"cudaErrorNoKernelImageForDevice",
    r"CUDA_ERROR_NO_BINARY_FOR_GPU",
    r"invalid device function",
    r"named symbol not found",
    r"this function is for sm\d+(?:-sm\d+)?, but was built for",
)
def no_kernel(seen: LogMatch) -> Diagnostic | None:
    facts = seen.facts
    if "HIP error" in seen.before(20):
        return None
    warning = next(capability_warning.sightings(seen.log, facts), None)
    if warning and isinstance(capability_warning.explain(warning), Diagnostic):
        return None  # that says more
    torch_runs = _torch_runs(facts)
    if torch_runs is False:
        return _torch_lacks_kernels(facts)
    gpu = facts.gpu or "this GPU"
    if extension := launching_extension(seen.log, seen.match.start()):
        cause = f"{extension} was compiled for other GPUs and has no kernels for {gpu}"
        return Diagnostic(
            "no-kernel", extension, f"{cause}; it must be replaced or rebuilt for it", DOCTOR_FIX
        )
    if torch_runs:
        cause = f"{facts.torch_name} has kernels for {gpu}, so a compiled extension lacks them"
        return Diagnostic("no-kernel", None, f"{cause}; the log does not show which", DOCTOR_FIX)
    in_torch = importing_package(seen.log, seen.match.start()) == "torch"
    cause = f"torch, or an extension that ran just before, has no kernels for {gpu}"
    if not re.search("(?i)torch|CUDA_LAUNCH_BLOCKING|RuntimeError: ?CUDA", seen.log):
        cause = f"the program, or a library of it, has no kernels for {gpu}; the log does not show which"
    return Diagnostic("no-kernel", "torch" if in_torch else None, cause, DOCTOR_FIX)


@rule(r"FlashAttention only supports (?:Ampere|Turing) GPUs or newer")
def flash_attention_floor(seen: LogMatch) -> Diagnostic:
    gpu = seen.facts.gpu or "this one"
    cause = f"flash-attn needs an Ampere (8.0) GPU or newer, and no build of it runs on {gpu}"
    advice = "Without it, most models use torch's own attention"
    return Diagnostic("no-kernel", "flash-attn", f"{cause}. {advice}", "python -m pip uninstall flash-attn")


@rule(r"invalid value for --gpu-architecture")
def old_nvrtc(seen: LogMatch) -> Diagnostic:
    facts = seen.facts
    cause = f"the run-time compiler (NVRTC) of {facts.torch_name} does not know {facts.gpu or 'this GPU'}"
    return replace_torch("no-kernel", f"{cause}, so fused and scripted kernels fail", facts)


@rule(r"CUFFT_INTERNAL_ERROR")
def old_cufft(seen: LogMatch) -> Diagnostic | str | None:
    facts = seen.facts
    if facts.capability not in (None, _ADA) or facts.torch_cuda not in (None, _CUDA_WITHOUT_ADA_FFT):
        return None
    cause = "the cuFFT of CUDA 11.7 fails on Ada (8.9) GPUs, such as the RTX 40 series"
    if facts.capability is None or facts.torch_cuda is None:  # full memory gives the same error
        return f"{cause}, but this log does not show both the GPU and torch's CUDA"
    return replace_torch("no-kernel", cause, facts)


@rule(r"Value 'sm_([1-9]\d{1,2})a?' is not defined for option 'gpu-name'")
def old_ptxas(seen: LogMatch) -> Diagnostic:
    capability = Capability.parse(seen.match[1])
    first = toolkits().first_for(capability)
    needed = f"; that takes CUDA {first.version} or newer" if first else ""
    package = "triton" if "triton" in seen.log else None
    cause = f"the ptxas that {package or 'the compiler'} runs cannot compile for a {capability} GPU{needed}"
    return Diagnostic("no-kernel", package, cause, "gpuenv install --upgrade torch")


@rule(r"is not compatible with devices with SM < 7\.5")
def new_cudnn(seen: LogMatch) -> Diagnostic:
    cause = f"cuDNN 9.11 and later have no kernels for {seen.facts.gpu or 'GPUs below 7.5'}"
    return replace_torch("no-kernel", cause, seen.facts)


@rule(
    r"NVIDIA driver on your system is too old",
    r"driver version is insufficient for CUDA runtime version",
    r"cudaErrorInsufficientDriver",
    r"API call is not supported in the installed CUDA driver",
)
def old_driver(seen: LogMatch) -> Diagnostic:
    facts = seen.facts
    driver = f"the driver, which supports CUDA {facts.driver.cuda}," if facts.driver else "the driver"
    package = importing_package(seen.log, seen.match.start())
    if "your system" in seen.match[0] or package == "torch":
        cuda = f"CUDA {facts.torch_cuda}" if facts.torch_cuda else "the CUDA"
        cause = f"{driver} is too old for {cuda} that {facts.torch_name} was built with"
        return replace_torch("driver-too-old", cause, facts)
    cause = f"{driver} is older than the CUDA runtime of {package or 'the program'}, or is not loaded at all"
    return Diagnostic("driver-too-old", package, cause, DOCTOR_FIX)


@rule(r"unsatisfied condition: cuda>=")
def new_image(seen: LogMatch) -> Diagnostic:
    cause = "the container's image asks for a newer CUDA than the host's driver supports"
    fix = "use an image for the CUDA that `nvidia-smi` shows on the host, or update the host's driver"
    return Diagnostic("driver-too-old", None, cause, fix)


@rule(
    r"PTX was compiled with an unsupported toolchain",
    r"cudaErrorUnsupportedPtxVersion",
    r"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    r"Triton Error \[CUDA\]: device kernel image is invalid",
)
def new_ptx(seen: LogMatch) -> Diagnostic:
    start = seen.match.start()
    package = "triton" if "Triton" in seen.match[0] else launching_extension(seen.log, start)
    cause = (
        f"{package or 'a package'} has no native code for {seen.facts.gpu or 'this GPU'}, and the code that "
        f"stands in for it is from a newer CUDA than {seen.facts.driver or 'the driver'} supports. "
        "It takes a build for an older CUDA, or a newer driver"
    )
    return Diagnostic("driver-too-old", package, cause, DOCTOR_FIX)


@rule(
    r"Torch not compiled with CUDA enabled",
    r"PyTorch is not linked with support for cuda devices",
    r"module 'torch\._C' has no attribute '_cuda_setDevice'",
    r"Cannot initialize CUDA without ATen_cuda library",
    r"with CUDA \d+ \(you have [\d.]{1,12}\+cpu",
)
def cpu_build(seen: LogMatch) -> Diagnostic:
    torch = seen.facts.torch
    if seen.facts.platform is Platform.MACOS_ARM64:
        cause = "the program asks for CUDA, and no build of torch for macOS has it"
        return Diagnostic(
            "cpu-build", "torch", cause, 'in the program, use the device "mps" or "cpu" for "cuda"'
        )
    if torch and torch.local == "xpu":
        cause = f"the program asks for CUDA, and {seen.facts.torch_name} is built for Intel's GPUs"
        return Diagnostic(
            "variant-mismatch", "torch", cause, 'in the program, use the device "xpu" for "cuda"'
        )
    cause = (
        f"{seen.facts.torch_name} is the CPU build, which is what PyPI has for Windows and, before 2.11, ARM"
    )
    advice = "pip counts it as `already satisfied`, so it must be replaced by name"
    pin = f"torch=={torch.public}" if torch else "torch"
    return Diagnostic("cpu-build", "torch", f"{cause}. {advice}", command_line(["gpuenv", "install", pin]))


def _broken_driver(cause: str, fix: str) -> Diagnostic:
    return Diagnostic("driver-broken", None, cause, fix)


@rule(r"Driver/library version mismatch", r"unsupported display driver / cuda driver combination")
def half_updated_driver(seen: LogMatch) -> Diagnostic:
    cause = "the driver's libraries and its loaded kernel module are different versions, as after an update"
    return _broken_driver(
        f"{cause}; in a container, a `compat` folder of its own can do the same", "sudo reboot"
    )


@rule(r"forward compatibility was attempted on non supported HW")
def forward_compatibility(seen: LogMatch) -> Diagnostic:
    cause = (
        "a libcuda newer than the kernel module was loaded, which only data-centre GPUs allow: either the "
        "driver was updated without a reboot, or a container's `/usr/local/cuda/compat` is in use"
    )
    return _broken_driver(cause, "gpuenv doctor")


@rule(r"Error 802: system not yet initialized")
def no_fabric_manager(seen: LogMatch) -> Diagnostic:
    cause = "these GPUs are joined by NVSwitch, and NVIDIA's fabric manager is not running"
    return _broken_driver(cause, "sudo systemctl start nvidia-fabricmanager")


@rule(r"CUDA driver is a stub library")
def stub_driver(seen: LogMatch) -> Diagnostic:
    cause = "the libcuda that was loaded is the toolkit's stub, which is only for linking against"
    return _broken_driver(cause, "take the toolkit's `stubs` folder out of LD_LIBRARY_PATH")


@rule(r"(libcuda\.so): cannot open shared object file", r"(libnvidia-ml\.so): cannot open shared object file")
def unversioned_driver_library(seen: LogMatch) -> Diagnostic:
    """The loader's cache has only the name with `.1`, so this fails under a sound driver too."""
    name = seen.match[1]
    cause = (
        f"a library asks for {name}, and a driver may offer only {name}.1, as under WSL and in containers. "
        "If `nvidia-smi` fails too, there is no driver"
    )
    fix = (
        f"put a folder that holds {name} on LD_LIBRARY_PATH: /usr/lib/wsl/lib, or one with a link to {name}.1"
    )
    return Diagnostic("missing-library", None, cause, fix)


@rule(
    r"Found no NVIDIA driver on your system",
    r"couldn't communicate with the NVIDIA driver",
    r"Failed to initialize NVML: (?:Unknown Error|Driver Not Loaded|GPU access blocked)",
    r"libcuda\.so\.1: cannot open shared object file",
    r"libnvidia-ml\.so\.1: cannot open shared object file",
)
def no_driver(seen: LogMatch) -> Diagnostic | None:
    if "dlerror" in seen.before(12):  # TensorFlow notes it and goes on
        return None
    cause = (
        "no working NVIDIA driver can be reached: it is missing or not loaded, the container was started "
        "without `--gpus all`, or this is a node without GPUs. No Python package can mend that"
    )
    return _broken_driver(cause, "gpuenv detect")


RULES = (
    capability_warning,
    no_kernel,
    flash_attention_floor,
    old_nvrtc,
    old_cufft,
    old_ptxas,
    new_cudnn,
    old_driver,
    new_image,
    new_ptx,
    cpu_build,
    half_updated_driver,
    forward_compatibility,
    no_fabric_manager,
    stub_driver,
    unversioned_driver_library,
    no_driver,
)
