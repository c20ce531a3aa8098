"""What a wheel's libraries, taken together, tie it to."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gpuenv.binaries.abi import cuda_major_of, is_cuda_library
from gpuenv.data.roles import Necessity, cuda_tags, listed_role
from gpuenv.model.binaries import Library, Linkage, TorchAbi


def essential_paths(paths: Collection[str]) -> list[str]:
    """The libraries that a package cannot do without, whatever the GPU and CUDA."""
    alternatives = cuda_tags(list(paths))
    roles = {path: listed_role(path) for path in paths if path not in alternatives}
    return [path for path, role in roles.items() if not role or role.need is Necessity.REQUIRED]


def linkage_of(libraries: Iterable[Library], paths: Collection[str]) -> Linkage:
    """`paths` names every library in the wheel; `libraries` must include the essential ones."""
    essential = set(essential_paths(paths))
    linked = [library for library in libraries if library.path in essential]
    bundled = {path.rpartition("/")[2].lower() for path in paths}
    needed = {soname for library in linked for soname in library.needed}
    unbundled = sorted(name for name in needed if is_cuda_library(name) and name.lower() not in bundled)
    abis = {library.torch_abi for library in linked}
    torch_abi: TorchAbi | None = "cxx" if "cxx" in abis else "stable" if "stable" in abis else None
    strings = {library.cxx11_abi for library in linked} - {None}
    # A private copy of the CUDA runtime ties a wheel to nothing, unless it shares streams with torch.
    majors = map(cuda_major_of, needed if torch_abi else unbundled)
    return Linkage(
        cuda_major=max(filter(None, majors), default=None),
        torch_abi=torch_abi,
        cxx11_abi=strings.pop() if len(strings) == 1 else None,
        unbundled=tuple(unbundled),
    )
