"""Whether a package runs on a GPU, given which of its libraries it really loads there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from packaging.version import InvalidVersion, Version

from gpuenv.base.text import listing
from gpuenv.binaries.units import covers, is_specialised, judge_units, widest
from gpuenv.compat import Cause, CudaVersion, Device, Runs, Verdict
from gpuenv.compat.verdicts import best, worst
from gpuenv.data.roles import CudaTag, Necessity, arch_family, cuda_tags, listed_role, short_paths
from gpuenv.model.binaries import Library


def judge_package(
    name: str,
    libraries: Iterable[Library],
    device: Device,
    torch_cuda: CudaVersion | None = None,
    *,
    version: str | None = None,
    alone: bool = False,
) -> Verdict:
    """Return the verdict on a package; `native` if it has no kernels, or only optional ones.

    `torch_cuda` and `version` decide which library loads in a package that has one for each CUDA.
    `alone` is for a file that was asked about by itself, where being optional to another is no excuse.
    """
    compiled = [library for library in libraries if library.kernels]
    if not compiled:
        return Verdict(Runs.NATIVE, f"{name} has no GPU code")
    roles = (listed_role(library.path) for library in compiled)
    if alone and all(role and role.need is not Necessity.REQUIRED for role in roles):
        return best(_judge(library, device) for library in compiled)
    tags = cuda_tags([library.path for library in compiled])
    families: dict[str, dict[Library, CudaTag]] = {}
    for library in compiled:
        if tag := tags.get(library.path):
            families.setdefault(tag.family, {})[library] = tag
    verdicts = [
        *_judge_libraries([library for library in compiled if library.path not in tags], device),
        *(_judge_for_cuda(name, version, one, device, torch_cuda) for one in families.values()),
    ]
    return worst(verdicts) if verdicts else Verdict(Runs.NATIVE, f"the GPU code in {name} is all optional")


def _judge(library: Library, device: Device) -> Verdict:
    role = listed_role(library.path)
    return judge_units(library, role.units if role else None, device)


def _as_needed(verdict: Verdict, need: Necessity) -> Iterator[Verdict]:
    """What a library's verdict means for its package, if anything."""
    if need is Necessity.REQUIRED:
        yield verdict
    elif verdict.runs is Runs.NO and (need is Necessity.SIDE or verdict.cause is Cause.DRIVER):
        # A package checks the GPU before it uses optional code, but not the driver.
        yield verdict._replace(runs=Runs.PARTIAL)


def _judge_libraries(libraries: list[Library], device: Device) -> Iterator[Verdict]:
    general: list[Library] = []
    specialised: list[Library] = []
    by_architecture: dict[str, list[Library]] = {}
    for library, short_path in zip(libraries, short_paths([one.path for one in libraries]), strict=True):
        role = listed_role(library.path)
        if role and role.need is not Necessity.REQUIRED:
            if not role.is_harmless:
                yield from _as_needed(_judge(library, device), role.need_on(device.capability))
        elif not role and (family := arch_family(short_path, library)):
            by_architecture.setdefault(family, []).append(library)
        else:
            (specialised if not role and all(map(is_specialised, library.kernels)) else general).append(
                library
            )

    for library in general:
        yield _judge(library, device)
    for library in specialised:
        code = widest(library.kernels).code
        has_fallback = any(covers(widest(other.kernels).code, code) for other in general)
        yield from _as_needed(
            _judge(library, device), Necessity.OPTIONAL if has_fallback else Necessity.REQUIRED
        )
    choices = [[_judge(library, device) for library in family] for family in by_architecture.values()]
    if choices and not general:
        yield best(verdict for verdicts in choices for verdict in verdicts)
    for verdicts in choices:
        yield from _as_needed(best(verdicts), Necessity.SIDE if len(verdicts) > 1 else Necessity.OPTIONAL)


def _judge_for_cuda(
    name: str,
    version: str | None,
    family: dict[Library, CudaTag],
    device: Device,
    cuda: CudaVersion | None,
) -> Verdict:
    """Of the libraries for each CUDA, the one that loads beside this torch; with no torch, the best."""
    if cuda is None:
        return best(_judge(library, device) for library in family)
    first = next(iter(family))
    present = sorted(set(family.values()), key=lambda tag: (tag.major, tag.minor or 0))
    missing = f"{name} has no library for torch's CUDA {cuda}, only for {listing(present)}"
    minors = {
        library: cuda.minor if tag.minor is None else tag.minor
        for library, tag in family.items()
        if tag.major == cuda.major
    }
    if not minors:
        return Verdict(Runs.NO, missing, first.path)
    nearest = max((minor for minor in minors.values() if minor <= cuda.minor), default=min(minors.values()))
    verdict = best(_judge(library, device) for library, minor in minors.items() if minor == nearest)
    role = listed_role(first.path)
    if nearest == cuda.minor or not role or not role.exact_cuda_before:
        return verdict
    try:
        falls_back = Version(version or "").release >= Version(role.exact_cuda_before).release
    except InvalidVersion:
        return worst([verdict, Verdict(Runs.UNKNOWN, missing, verdict.library)])
    return verdict if falls_back else Verdict(Runs.NO, missing, verdict.library)
