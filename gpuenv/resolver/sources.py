"""Choose the source to compile for a requirement, against an installed torch."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gpuenv.base.errors import NoSolutionError
from gpuenv.base.text import listing
from gpuenv.compat import Variant
from gpuenv.data.companions import Companion, admits
from gpuenv.model.plan import Package
from gpuenv.model.request import InstallRequirement, Request
from gpuenv.model.target import Machine, Platform, PythonVersion, Target
from gpuenv.resolver.classify import classify, identified
from gpuenv.resolver.context import Context, split_local
from gpuenv.resolver.policy import Policy
from gpuenv.resolver.repository import Repository


def variant_for(req: InstallRequirement, target: Target, repository: Repository) -> Variant:
    """Return the variant that the resolver would compile a package for, where no torch decides it."""
    policy = Policy(Context(repository), target)
    query = classify(policy.context, policy.target_python, Request((req,))).query
    if (stack := policy.choose(query)) is None:
        raise NoSolutionError(
            f"{req} cannot be compiled for this target", hints=[f"`gpuenv resolve {req.name}` says why"]
        )
    return stack.variant


def source_package(req: InstallRequirement, torch_version: str, repository: Repository) -> Package:
    """Return the newest release that is tested with this torch, or else the newest that may work."""
    context = Context(repository)
    req = identified(context, req)
    name = req.name or "source"
    known = context.companions.find(name)
    companion = known or Companion(name, sdist=True)
    if req.location:
        listed_as = known.name if known else None
        return Package(name, "", "build", in_stack=True, location=req.location, companion=listed_as)
    files = context.files(Target((Machine(("",), Platform.LINUX_X86_64),), PythonVersion(3, 12)))
    specifier = split_local(SpecifierSet(req.specifier))[0]
    versions = [v for v in specifier.filter(files.versions(companion, [])) if files.source(companion, v)]
    torch = Version(torch_version).base_version
    possible = [version for version in versions if admits(companion.rules(version).torch, torch)]
    if not possible:
        details = [f"{name} {v} needs torch{companion.rules(v).torch}" for v in versions[:1]]
        if companion.tagged_versions:
            details.append(f"gpuenv knows the releases {listing(companion.tagged_versions)}")
        raise NoSolutionError(
            f"no source of {req} can be compiled against torch {torch_version}",
            details=details,
            hints=["name a folder or a git URL to compile"],
        )
    version = next((v for v in possible if admits(companion.rules(v).tested, torch)), possible[0])
    found = files.source(companion, version)
    assert found
    return Package(
        companion.name, str(version), "build", in_stack=True, location=found[0], companion=companion.name
    )
