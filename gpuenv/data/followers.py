"""What the shipped data knows about how torchvision and the like pair with torch."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gpuenv.compat.pairing import BuildFacts
from gpuenv.compat.variants import ANY
from gpuenv.data.frameworks import TORCH
from gpuenv.data.known_issues import refuses_other_minor
from gpuenv.data.torch_tables import shipped_tables


def follower_facts(name: str, version: Version, stated: BuildFacts) -> BuildFacts:
    """Return what a follower's files state, corrected and completed from the data."""
    tables, release = shipped_tables(), (name, version.public)
    return stated._replace(
        built_for=ANY if TORCH.fits_any_variant(name, version) else stated.built_for,
        needs=SpecifierSet(tables.pairs[release]) if release in tables.pairs else stated.needs,
        same_minor=refuses_other_minor(name, version),
        only_with=tables.paired_variants.get(release),
    )
