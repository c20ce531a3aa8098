"""Which architectures to compile for: those of the target's GPUs and no others, plus PTX for the newest."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpuenv.compat import Arch, Capability
from gpuenv.compat.cuda import ptx_runs_on, sass_runs_on


def _newest_general(known: Collection[Capability], gpu: Capability) -> Capability | None:
    """The newest whose PTX suits `gpu`, leaving out Tegra's, whose native code runs on nothing else."""
    general = (each for each in known if sass_runs_on(Arch(each), Capability(each.major, 99)))
    return max((each for each in general if ptx_runs_on(Arch(each), gpu)), default=None)


class Architectures(NamedTuple):
    capabilities: tuple[Capability, ...]
    """Oldest first."""
    jit_only: tuple[Capability, ...] = ()
    """The GPUs that this compiler can serve only with PTX."""

    @property
    def numbers(self) -> list[str]:
        return [f"{capability.major}{capability.minor}" for capability in self.capabilities]

    def torch_list(self, accepted: Collection[Capability] = ()) -> str:
        """`TORCH_CUDA_ARCH_LIST`. torch refuses values that are new to it, so those become older ones."""
        names = {
            each if each in accepted else _newest_general(accepted, each) or each
            for each in self.capabilities
        }
        return ";".join(map(str, sorted(names))) + "+PTX"

    def __str__(self) -> str:
        return ", ".join(map(str, self.capabilities))


def choose_architectures(gpus: Iterable[Capability], known: Collection[Capability]) -> Architectures | None:
    """What a compiler that knows `known` should build for `gpus`; None where it cannot serve one of them."""
    chosen, jit_only = set(), []
    for gpu in sorted(set(gpus)):
        if native := [capability for capability in known if sass_runs_on(Arch(capability), gpu)]:
            chosen.add(max(native))
        elif older := _newest_general(known, gpu):
            chosen.add(older)
            jit_only.append(gpu)
        else:
            return None
    return Architectures(tuple(sorted(chosen)), tuple(jit_only))
