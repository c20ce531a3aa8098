"""What ties a companion's wheel to one build of torch, beyond what its metadata admits."""

from __future__ import annotations

import re
from dataclasses import replace

from gpuenv.compat import Variant
from gpuenv.compat.pairing import Rejection
from gpuenv.model.binaries import Linkage
from gpuenv.model.builds import Build
from gpuenv.model.links import DistFile
from gpuenv.resolver.candidates.companion_files import Offer, upload_date, uses_cxx11_abi
from gpuenv.resolver.context import split_local
from gpuenv.resolver.model import Base, Cost, Selection, describe
from gpuenv.resolver.repository import BuildCatalog, Repository

_TORCH_IN_TAG = re.compile(r"(?:torch|pt)\.?([12])\.(\d+)|pt([12])(\d+)(?:cu|cpu)")
_CUDA_IN_TAG = re.compile(r"(?<![a-z])cu\.?(\d\d)")


def tag_against(label: str, file: DistFile, base: Base) -> Rejection | None:
    """Local tags such as `+pt28cu126` or `+cu12torch2.6` say what a wheel was built with."""
    local, cuda = file.version.partition("+")[2].lower(), base.variant.cuda
    if base.torch and (named := _TORCH_IN_TAG.search(local)):
        series = tuple(int(part) for part in named.groups() if part)
        if series != base.torch.version.release[:2]:
            return Rejection("torch", f"{label} is built for torch {series[0]}.{series[1]}")
    if (major := _CUDA_IN_TAG.search(local)) and (cuda is None or int(major[1]) != cuda.major):
        return Rejection("cuda", f"{label} is built for CUDA {major[1]}")
    if local.endswith("cpu") and cuda:
        return Rejection("cuda", f"{label} is a CPU build")
    return None


def tied_by_abi(
    selection: Selection,
    offer: Offer,
    linkage: Linkage,
    torch: Build,
    catalog: BuildCatalog,
    repository: Repository,
) -> Selection | Rejection:
    """A wheel that imports torch's C++ symbols fits the one release series that it was built with."""
    official = "+" not in torch.label or Variant.in_label(torch.label)
    if catalog.platform.is_linux and official and linkage.cxx11_abi not in (None, uses_cxx11_abi(torch)):
        return Rejection("cuda", f"the wheel of {selection} uses another C++ ABI than {describe(torch)}")
    if offer.made_for_torch or _TORCH_IN_TAG.search(selection.label.partition("+")[2]):
        return selection
    declared = [split_local(r.specifier)[0] for r in selection.requires if r.name.lower() == "torch"]
    exact = any(part.operator in ("==", "~=") for specifier in declared for part in specifier)
    if exact or repository.has_library_per_torch(offer.file):
        return selection
    versions = {v for v in catalog.releases("torch") if not v.is_prerelease} | {torch.version}
    admitted = [v for v in versions if all(s.contains(v, prereleases=True) for s in declared)]
    if len({version.release[:2] for version in admitted}) == 1:
        return selection
    uploaded = None if offer.host else upload_date(offer.file)
    earlier = [v for v in admitted if uploaded and (day := catalog.released("torch", v)) and day <= uploaded]
    unsaid = f"{selection} is compiled for one torch release and does not say which"
    if not earlier:
        return replace(
            selection, warnings=(*selection.warnings, f"{unsaid}; once installed, `gpuenv doctor` can tell")
        )
    likely = max(earlier).release[:2]
    series = ".".join(map(str, likely))
    if torch.version.release[:2] > likely:
        return Rejection(
            "torch", f"{selection} is compiled for one torch release, and dates from torch {series}"
        )
    guess = f"{unsaid}; its date suggests {series}"
    if torch.version.release[:2] < likely:
        return replace(selection, compromises={**selection.compromises, Cost.UNKNOWN: guess})
    return replace(selection, warnings=(*selection.warnings, guess))
