"""Reading, and adapting, the requirements that the torch family declares."""

from __future__ import annotations

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gpuenv.compat import Variant
from gpuenv.model.links import Metadata

_TORCH = re.compile(r"torch(?![\w.-])(?:\[[^]]*\])?\(?([^;)]*)\)?(;.*)?", re.IGNORECASE)
_CUDA_PACKAGE = re.compile(r"(nvidia|cuda)[-_]", re.IGNORECASE)
_TRITON = re.compile(r"triton(?![\w.-])", re.IGNORECASE)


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
    """The part of one variant's requirements that holds for another: each pins its own GPU libraries."""
    if not variant or variant == built_for:
        return metadata
    lines = (line for line in metadata.requires_dist if not _CUDA_PACKAGE.match(line))
    return metadata._replace(
        requires_dist=tuple(line for line in lines if variant.cuda or not _TRITON.match(line))
    )
