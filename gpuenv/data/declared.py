"""Reads, corrects and adapts the requirements that torch and its followers declare."""

from __future__ import annotations

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuenv.compat import Variant
from gpuenv.compat.pairing import BuildFacts
from gpuenv.compat.variants import ANY
from gpuenv.data.frameworks import TORCH, is_gpu_runtime
from gpuenv.data.known_issues import refuses_other_minor
from gpuenv.data.torch_tables import shipped_tables
from gpuenv.model.links import Metadata

_TORCH = re.compile(r"torch(?![\w.-])(?:\[[^]]*\])?\(?([^;)]*)\)?(;.*)?", re.IGNORECASE)


def torch_requirement(metadata: Metadata) -> SpecifierSet:
    """Return the accepted versions of torch, without local labels such as Windows builds' `+cu126`."""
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


def follower_facts(name: str, version: Version, stated: BuildFacts) -> BuildFacts:
    """Return what a follower's files state, corrected and completed from the data."""
    tables, release = shipped_tables(), (name, version.public)
    return stated._replace(
        built_for=ANY if TORCH.fits_any_variant(name, version) else stated.built_for,
        needs=SpecifierSet(tables.pairs[release]) if release in tables.pairs else stated.needs,
        same_minor=refuses_other_minor(name, version),
        only_with=tables.paired_variants.get(release),
    )
