"""Turning a build of torch, and the followers that are needed with it, into picks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuenv.compat import Runs
from gpuenv.compat.pairing import Rejection
from gpuenv.compat.variants import ANY
from gpuenv.data.frameworks import TORCH
from gpuenv.data.known_issues import Effect, Issue
from gpuenv.model.builds import Build
from gpuenv.model.locations import location_of
from gpuenv.model.variants import public_version
from gpuenv.resolver.candidates.framework import FrameworkFinder
from gpuenv.resolver.candidates.verdicts import costs, measured_verdicts, refusal
from gpuenv.resolver.issues import describe_issue
from gpuenv.resolver.model import ANY_VERSION, Constraint, Cost, Query, Release, Selection, describe


@cache
def excludes(one: SpecifierSet, other: SpecifierSet) -> bool:
    return bool(one and other) and (one & other).is_unsatisfiable()


def clash(
    package: Selection | Release, requires: Iterable[Requirement], ordinary: Mapping[str, SpecifierSet]
) -> Rejection | None:
    for requirement in requires if ordinary else ():
        wanted = ordinary.get(canonicalize_name(requirement.name))
        if wanted and excludes(requirement.specifier, wanted):
            return Rejection(
                "dependency", f"{package} needs {requirement}, and you ask for {requirement.name}{wanted}"
            )
    return None


def limits_of(selections: Iterable[Selection]) -> dict[str, SpecifierSet]:
    limits: dict[str, SpecifierSet] = {}
    for requirement in (requirement for selection in selections for requirement in selection.requires):
        name = canonicalize_name(requirement.name)
        limits[name] = limits.get(name, SpecifierSet()) & requirement.specifier
    return limits


class FollowerFinder:
    def __init__(self, family: FrameworkFinder, query: Query) -> None:
        self.family = family
        self.query = query

    def selections(self, torch: Build, constraints: Sequence[Constraint]) -> dict[str, Selection] | Rejection:
        """torch and its needed followers. Their dependencies are left out until `with_requirements`."""
        selections = {"torch": self._torch(torch, constraints)}
        for name in TORCH.followers:
            own = [constraint for constraint in constraints if constraint.name == name]
            if any(constraint.required for constraint in own) and isinstance(selections["torch"], Selection):
                selections[name] = self._follower(name, own, torch, selections["torch"])
        found = {}
        for name, selection in selections.items():
            if isinstance(selection, Rejection):
                return selection
            found[name] = selection
        for selection in found.values() if self.query.ordinary else ():
            if rejection := clash(
                selection, with_requirements(selection, self.family).requires, self.query.ordinary
            ):
                return rejection
        return found

    def issues(self, torch: Build) -> list[Issue]:
        """Return torch's known issues, less the limits that the user's own leave room for."""
        asked = self.query.ordinary
        return [
            issue
            for issue in self.family.issues(torch)
            if not issue.needs or excludes(issue.needs.specifier, asked.get(issue.needs.name, ANY_VERSION))
        ]

    def _torch(self, torch: Build, constraints: Sequence[Constraint]) -> Selection | Rejection:
        family, query, cuda = self.family, self.query, torch.variant.cuda
        verdicts, evidence = family.verdicts(torch)
        # Only a user's explicit wish lets a build without CUDA get this far on a machine with GPUs.
        if (cuda or query.strict) and (refused := refusal(verdicts, strict=query.strict)):
            return Rejection(
                "gpu", f"{describe(torch)} does not run on {refused[0].gpu}: {refused[1].reason}"
            )
        compromises = costs(verdicts)
        for issue in self.issues(torch):
            if query.refuses(issue.effect):
                if not issue.needs:
                    return Rejection(
                        "gpu" if issue.capabilities else "glibc", describe_issue(issue, torch, family.devices)
                    )
                name = issue.needs.name
                reason = f"torch {torch.version} needs {issue.needs} ({issue.problem})"
                return Rejection("dependency", f"{reason}, and you ask for {name}{query.ordinary[name]}")
            if issue.effect is Effect.PARTIAL:
                compromises[Cost.KNOWN_BAD] = ""
        kept = public_version(query.preferred.get("torch", ""))
        if kept and kept != torch.version:
            compromises[Cost.OTHER_TORCH] = ""
        selection = _selection(
            torch, [constraint for constraint in constraints if constraint.name == "torch"]
        )
        return replace(selection, evidence=evidence, verdicts=verdicts, compromises=compromises)

    def _follower(
        self, name: str, constraints: Sequence[Constraint], torch: Build, leader: Selection
    ) -> Selection | Rejection:
        family = self.family
        if family.bundles(name, constraints, torch):
            return Selection(
                name,
                name,
                torch.version,
                torch.label,
                "bundled",
                evidence=leader.evidence,
                reason="part of torch",
            )
        build = family.follower(name, constraints, torch, self.query)
        if build is None:
            wanted = max(constraints, key=lambda constraint: len(constraint.specifier))
            return Rejection("torch", f"no build of {wanted} goes with {describe(torch)}")
        selection = replace(_selection(build, constraints), reason="made for this torch")
        if bridges := family.bridges_minors(build, torch):
            reason = f"built for {build.variant}; it accepts any torch of that CUDA major"
            selection = replace(selection, reason=reason, compromises={Cost.MIXED_MINORS: ""})
        if build.variant == ANY or torch.variant.cuda is None or not family.devices:
            return replace(selection, evidence="table")
        described = family.catalog.code(torch) is not None and family.catalog.describes(build)
        if build.listed and (bridges or not described):
            verdicts, evidence = measured_verdicts(
                family.context, name, build.file, family.devices, torch.variant.cuda
            )
            if refused := refusal(verdicts, strict=self.query.strict):
                return Rejection(
                    "gpu", f"{describe(build)} does not run on {refused[0].gpu}: {refused[1].reason}"
                )
            return replace(
                selection,
                verdicts=verdicts,
                evidence=evidence,
                compromises={**selection.compromises, **costs(verdicts)},
            )
        # PyTorch builds these for torch's architectures; a side library's gap is torch's alone.
        same = {
            d: v._replace(runs=Runs.NATIVE) if v.runs is Runs.PARTIAL else v
            for d, v in leader.verdicts.items()
        }
        return replace(selection, verdicts=same, evidence="table" if described else "none")


def _selection(build: Build, constraints: Sequence[Constraint]) -> Selection:
    given = next((constraint.location for constraint in constraints if constraint.location), None)
    return Selection(
        build.name,
        build.name,
        build.version,
        build.label,
        file=build.file,
        location=given or (None if build.from_user_index else location_of(build.file)),
        listed=build.listed,
        build=build,
        extras=frozenset(extra for constraint in constraints for extra in constraint.extras),
    )


def with_requirements(selection: Selection, family: FrameworkFinder) -> Selection:
    if selection.build is None:
        return selection
    lines = family.catalog.metadata(selection.build).requires_dist
    return replace(
        selection, requires=family.target_python.applicable(selection.name, lines, selection.extras)
    )
