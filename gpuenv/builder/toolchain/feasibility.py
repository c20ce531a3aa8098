"""Which CUDA compiler would do for a torch and some GPUs. Nothing here uses the network."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from gpuenv.base import store
from gpuenv.builder.architectures import Architectures, choose_architectures
from gpuenv.builder.toolchain.compilers import Cuda, find_cuda, this_platform
from gpuenv.compat import Capability, CudaVersion
from gpuenv.data import toolchains
from gpuenv.data.tables import toolkits
from gpuenv.data.toolchains import ToolkitSource
from gpuenv.model.target import Platform
from gpuenv.settings.model import IndexSettings

_FIRST_MAJOR_WITH_ONE_RUNTIME = 11


class CudaChoice(NamedTuple):
    cuda: Cuda | ToolkitSource
    architectures: Architectures


def offer_path(offer: ToolkitSource) -> Path:
    packages = toolchains.table()["providers"][offer.provider]["packages"]
    return store.entry_path("toolchains", f"cuda-{offer.version}", [offer, packages, this_platform()])


def _can_fetch(offer: ToolkitSource, settings: IndexSettings | None) -> bool:
    if offer.provider == "archives":
        reachable = toolchains.archives_url(settings) is not None
    elif offer.provider == "conda-forge":
        reachable = toolchains.conda_channel(settings) is not None
    else:
        reachable = settings is None or bool(
            settings.find_links or (settings.index_url and not settings.offline)
        )
    return reachable or store.is_complete(offer_path(offer))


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


def _offers(
    cuda: CudaVersion, platform: Platform | None, settings: IndexSettings | None
) -> list[ToolkitSource]:
    if platform is None or not platform.is_linux:
        return []
    return [offer for offer in toolchains.offers(cuda) if _can_fetch(offer, settings)]


def cuda_choices(
    cuda: CudaVersion,
    gpus: Collection[Capability],
    settings: IndexSettings | None,
    prefixes: Iterable[Path] = (),
    *,
    same_minor: bool = False,
) -> list[CudaChoice]:
    """The compilers to try here, best first: those on this machine, and one that can be fetched."""
    offered = _suitable(_offers(cuda, this_platform(), settings), cuda, gpus, same_minor)[:1]
    return _suitable([*find_cuda(prefixes), *(choice.cuda for choice in offered)], cuda, gpus, same_minor)


def can_compile(
    cuda: CudaVersion,
    capabilities: Iterable[Capability],
    platform: Platform,
    settings: IndexSettings | None = None,
) -> bool:
    """Whether an nvcc for a torch with this CUDA, and for these GPUs, is here or can be fetched."""
    gpus = set(capabilities)
    if _suitable(_offers(cuda, platform, settings), cuda, gpus, same_minor=False):
        return True
    return platform is this_platform() and bool(_suitable(find_cuda(), cuda, gpus, same_minor=False))
