"""Groups machines by kind, and describes them in messages."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing
from gpuenv.compat import Gpu, Variant
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.target import Machine, Target


def group_machines(machines: Iterable[Machine]) -> list[list[Machine]]:
    """Group the machines that have the same kinds of GPU, driver, platform and glibc, in their order."""
    groups: dict[object, list[Machine]] = {}
    for machine in machines:
        kind = (frozenset(machine.gpus), machine.driver, machine.platform, machine.glibc)
        groups.setdefault(kind, []).append(machine)
    return list(groups.values())


def describe_names(names: Sequence[str]) -> str:
    return listing(names if len(names) <= 3 else [*names[:2], f"{len(names) - 2:,} more"])


def describe_group(machines: Sequence[Machine]) -> str:
    """Return `node01`, `node01 and node02`, or `node01, node02 and 38 more`."""
    return describe_names([name for machine in machines for name in machine.names])


def describe_gpus(gpus: Iterable[Gpu]) -> list[str]:
    """Return each kind once, as in `4 x Tesla P40 (6.1)`."""
    return [f"{count} x {gpu}" if count > 1 else str(gpu) for gpu, count in Counter(list(gpus)).items()]


def variant_for(family: str) -> str:
    return "rocmX.Y" if family == "rocm" else family


def other_vendor_notes(machines: Iterable[Machine]) -> list[Diagnostic]:
    """Return a warning for each AMD or Intel GPU in a machine that has no NVIDIA one."""
    owners: dict[Gpu, list[str]] = {}
    for machine in machines:
        if not machine.cuda_gpus:
            for gpu in dict.fromkeys(machine.gpus):
                owners.setdefault(gpu, []).extend(machine.names)
    return [
        Diagnostic.warning(
            "unused-gpu",
            f"{gpu} on {describe_names(names)} is not an NVIDIA GPU: "
            f"no CUDA or CPU build uses it, only `--variant {variant_for(gpu.accelerator)}`",
        )
        for gpu, names in owners.items()
    ]


def require_gpu_choice(target: Target, variant: Variant | None) -> None:
    """Raise `InputError` on a login node unless a GPU or variant is given; the CPU build is rarely meant."""
    if variant is None and not target.gpus and any(machine.login_node for machine in target.machines):
        raise InputError(
            "this looks like a cluster's login node: it has no GPU, but its jobs may have",
            hints=[
                "name the GPUs that the jobs run on, as in `--gpu A100 --driver 535`, or ask with `--slurm`",
                "for the CPU build, add `--variant cpu`",
            ],
        )
