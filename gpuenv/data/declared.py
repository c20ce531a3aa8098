"""Reading, and adapting, the requirements that the torch family declares."""

from __future__ import annotations

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from gpuenv.compat import Variant
from gpuenv.data.frameworks import is_gpu_runtime
from gpuenv.model.links import Metadata

_TORCH = re.compile(r"torch(?![\w.-])(?:\[[^]]*\])?\(?([^;)]*)\)?(;.*)?", re.IGNORECASE)


def torch_requirement(metadata: Metadata) -> SpecifierSet:
    """The versions of torch that are accepted; Windows builds' `+cu126` is left to the variant."""
    specifiers = SpecifierSet()
    lines = ("".join(line.split()) for line in metadata.requires_dist)
    for match in filter(None, map(_TORCH.fullmatch, lines)):
        if "extra" not in (match[2] or ""):
            try:
                specifiers &= SpecifierSet(re.sub(r"\+[\w.]+", "", match[1]))
            except InvalidSpecifier:
                continue  # a requirement by URL limits no version
    return specifiers


def for_variant(metadata: Metadata, built_for: str, variant: Variant) -> Metadata:
    """Return the requirements of one variant that hold for another: each pins its own GPU libraries."""
    if not variant or variant == built_for:
        return metadata

    def holds(line: str) -> bool:
        name = canonicalize_name(re.split(r"[^\w.-]", line)[0])
        # Every CUDA variant of a release has the same triton.
        return not is_gpu_runtime(name) or (name == "triton" and variant.cuda is not None)

    return metadata._replace(requires_dist=tuple(filter(holds, metadata.requires_dist)))
