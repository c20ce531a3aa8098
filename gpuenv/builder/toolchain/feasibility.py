"""Decides, offline, which nvcc suits a torch and some GPUs, and which architectures it should build."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from gpuenv.base import store
from gpuenv.builder.toolchain.compilers import Cuda, find_cuda, this_platform
from gpuenv.compat import Arch, Capability, CudaVersion
from gpuenv.compat.cuda import ptx_runs_on, sass_runs_on
from gpuenv.data import toolchains
from gpuenv.data.tables import toolkits
from gpuenv.data.toolchains import ToolkitSource
from gpuenv.model.target import Platform
from gpuenv.settings.model import IndexSettings

_FIRST_MAJOR_WITH_ONE_RUNTIME = 11


def _newest_general(known: Collection[Capability], gpu: Capability) -> Capability | None:
    """Return the newest capability whose PTX runs on `gpu`, except Tegra's, which suit no other GPU."""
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
        """Return `TORCH_CUDA_ARCH_LIST`. Values too new for torch to accept become older ones."""
        names = {
            each if each in accepted else _newest_general(accepted, each) or each
            for each in self.capabilities
        }
        return ";".join(map(str, sorted(names))) + "+PTX"

    def __str__(self) -> str:
        return ", ".join(map(str, self.capabilities))


def choose_architectures(gpus: Iterable[Capability], known: Collection[Capability]) -> Architectures | None:
    """Return the `known` architectures to compile for `gpus`, or None if one GPU cannot be served."""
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


class CudaChoice(NamedTuple):
    cuda: Cuda | ToolkitSource
    architectures: Architectures


def toolkit_path(source: ToolkitSource) -> Path:
    packages = toolchains.table()["providers"][source.provider]["packages"]
    return store.entry_path("toolchains", f"cuda-{source.version}", [source, packages, this_platform()])


def _can_fetch(source: ToolkitSource, settings: IndexSettings | None) -> bool:
    if source.provider == "archives":
        reachable = toolchains.archives_url(settings) is not None
    elif source.provider == "conda-forge":
        reachable = toolchains.conda_channel(settings) is not None
    else:
        reachable = settings is None or bool(
            settings.find_links or (settings.index_url and not settings.offline)
        )
    return reachable or store.is_complete(toolkit_path(source))


def _suitable(
    candidates: Iterable[Cuda | ToolkitSource],
    cuda: CudaVersion,
    gpus: Collection[Capability],
    same_minor: bool,
) -> list[CudaChoice]:
    choices = []
    same_minor = same_minor or cuda.major < _FIRST_MAJOR_WITH_ONE_RUNTIME
    for candidate in candidates:
        if candidate.version == cuda or (candidate.version.major == cuda.major and not same_minor):
            found = isinstance(candidate, Cuda)
            known = candidate if isinstance(candidate, Cuda) else toolkits().at_or_before(candidate.version)
            if architectures := choose_architectures(gpus, known.capabilities):
                distance = abs(candidate.version.minor - cuda.minor)
                rank = (len(architectures.jit_only), not found, bool(distance) if found else distance)
                choices.append((rank, CudaChoice(candidate, architectures)))
    return [choice for _, choice in sorted(choices, key=lambda ranked: ranked[0])]


def _toolkit_sources(
    cuda: CudaVersion, platform: Platform | None, settings: IndexSettings | None
) -> list[ToolkitSource]:
    if platform is None or not platform.is_linux:
        return []
    return [source for source in toolchains.toolkit_sources(cuda) if _can_fetch(source, settings)]


def cuda_choices(
    cuda: CudaVersion,
    gpus: Collection[Capability],
    settings: IndexSettings | None,
    prefixes: Iterable[Path] = (),
    *,
    same_minor: bool = False,
) -> list[CudaChoice]:
    """Return the CUDA compilers to try, best first: those installed, and one that can be fetched."""
    offered = _suitable(_toolkit_sources(cuda, this_platform(), settings), cuda, gpus, same_minor)[:1]
    return _suitable([*find_cuda(prefixes), *(choice.cuda for choice in offered)], cuda, gpus, same_minor)


def can_compile(
    cuda: CudaVersion,
    capabilities: Iterable[Capability],
    platform: Platform,
    settings: IndexSettings | None = None,
) -> bool:
    """Return whether an nvcc for this CUDA and these GPUs is installed or can be fetched."""
    gpus = set(capabilities)
    if _suitable(_toolkit_sources(cuda, platform, settings), cuda, gpus, same_minor=False):
        return True
    return platform is this_platform() and bool(_suitable(find_cuda(), cuda, gpus, same_minor=False))
