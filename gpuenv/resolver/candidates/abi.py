"""What ties a companion's wheel to one build of torch, beyond what its metadata admits."""

from __future__ import annotations

from dataclasses import replace

from gpuenv.compat.pairing import BuildTag, Rejection
from gpuenv.model.builds import Build
from gpuenv.resolver.candidates.companion_files import Offer, upload_date
from gpuenv.resolver.context import split_local
from gpuenv.resolver.model import Cost, Selection
from gpuenv.resolver.repository import BuildCatalog, Repository


def tied_by_abi(
    selection: Selection,
    offer: Offer,
    torch: Build,
    catalog: BuildCatalog,
    repository: Repository,
) -> Selection | Rejection:
    """Judge a wheel that imports torch's C++ symbols. It fits one release series, which its date may tell."""
    if offer.made_for_torch or len(BuildTag.parse(selection.label).torch_series) == 1:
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
