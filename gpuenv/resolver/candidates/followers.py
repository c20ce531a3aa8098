"""Turning a build of torch, and the followers that are needed with it, into picks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuenv.compat import Runs
from gpuenv.data.known_issues import Effect, Issue
from gpuenv.index.catalog import FAMILY, Build
from gpuenv.model.variants import public_version
from gpuenv.model.wheels import location_of
from gpuenv.resolver.candidates.framework import Family, cuda_of
from gpuenv.resolver.candidates.verdicts import costs, measured_verdicts, refusal
from gpuenv.resolver.issues import describe_issue
from gpuenv.resolver.model import ANY_VERSION, Cost, Misfit, Need, Pick, Query, Release, describe


@cache
def excludes(one: SpecifierSet, other: SpecifierSet) -> bool:
    return bool(one and other) and (one & other).is_unsatisfiable()


def clash(
    package: Pick | Release, requires: Iterable[Requirement], ordinary: Mapping[str, SpecifierSet]
) -> Misfit | None:
    for requirement in requires if ordinary else ():
        wanted = ordinary.get(canonicalize_name(requirement.name))
        if wanted and excludes(requirement.specifier, wanted):
            return Misfit(
                "dependency", f"{package} needs {requirement}, and you ask for {requirement.name}{wanted}"
            )
    return None


def limits_of(picks: Iterable[Pick]) -> dict[str, SpecifierSet]:
    limits: dict[str, SpecifierSet] = {}
    for requirement in (requirement for pick in picks for requirement in pick.requires):
        name = canonicalize_name(requirement.name)
        limits[name] = limits.get(name, SpecifierSet()) & requirement.specifier
    return limits


class FamilyPicker:
    def __init__(self, family: Family, query: Query) -> None:
        self.family = family
        self.query = query

    def picks(self, torch: Build, needs: Sequence[Need]) -> dict[str, Pick] | Misfit:
        """torch and its needed followers. Their dependencies are left out until `with_requirements`."""
        picks = {"torch": self._torch(torch, needs)}
        for name in FAMILY[1:]:
            own = [need for need in needs if need.name == name]
            if any(need.required for need in own) and isinstance(picks["torch"], Pick):
                picks[name] = self._follower(name, own, torch, picks["torch"])
        found = {}
        for name, pick in picks.items():
            if isinstance(pick, Misfit):
                return pick
            found[name] = pick
        for pick in found.values() if self.query.ordinary else ():
            if misfit := clash(pick, with_requirements(pick, self.family).requires, self.query.ordinary):
                return misfit
        return found

    def issues(self, torch: Build) -> list[Issue]:
        """Return torch's known issues, less the limits that the user's own leave room for."""
        asked = self.query.ordinary
        return [
            issue
            for issue in self.family.issues(torch)
            if not issue.needs or excludes(issue.needs.specifier, asked.get(issue.needs.name, ANY_VERSION))
        ]

    def _torch(self, torch: Build, needs: Sequence[Need]) -> Pick | Misfit:
        family, query, cuda = self.family, self.query, cuda_of(torch)
        verdicts, evidence = family.verdicts(torch)
        # Only a user's explicit wish lets a build without CUDA get this far on a machine with GPUs.
        if (cuda or query.strict) and (refused := refusal(verdicts, strict=query.strict)):
            return Misfit("gpu", f"{describe(torch)} does not run on {refused[0].gpu}: {refused[1].reason}")
        compromises = costs(verdicts)
        for issue in self.issues(torch):
            if query.refuses(issue.effect):
                if not issue.needs:
                    return Misfit(
                        "gpu" if issue.capabilities else "glibc", describe_issue(issue, torch, family.devices)
                    )
                name = issue.needs.name
                reason = f"torch {torch.version} needs {issue.needs} ({issue.problem})"
                return Misfit("dependency", f"{reason}, and you ask for {name}{query.ordinary[name]}")
            if issue.effect is Effect.PARTIAL:
                compromises[Cost.KNOWN_BAD] = ""
        kept = public_version(query.preferred.get("torch", ""))
        if kept and kept != torch.version:
            compromises[Cost.OTHER_TORCH] = ""
        elif kept and query.preferred_variant not in (None, torch.variant):
            compromises[Cost.OTHER_TORCH_VARIANT] = ""
        if query.file_variant not in (None, torch.variant):
            compromises[Cost.NOT_THE_FILES_VARIANT] = ""
        if cuda and not family.devices:
            compromises[Cost.CUDA_WITHOUT_GPU] = ""
        pick = _pick(torch, [need for need in needs if need.name == "torch"])
        return replace(pick, evidence=evidence, verdicts=verdicts, compromises=compromises)

    def _follower(self, name: str, needs: Sequence[Need], torch: Build, leader: Pick) -> Pick | Misfit:
        family = self.family
        if family.bundles(name, needs, torch):
            return Pick(
                name,
                name,
                torch.version,
                torch.label,
                "bundled",
                evidence=leader.evidence,
                reason="part of torch",
            )
        build = family.follower(name, needs, torch, self.query)
        if build is None:
            wanted = max(needs, key=lambda need: len(need.specifier))
            return Misfit("torch", f"no build of {wanted} goes with {describe(torch)}")
        pick = replace(_pick(build, needs), reason="made for this torch")
        if bridges := family.bridges_minors(build, torch):
            reason = f"built for {build.variant}; it accepts any torch of that CUDA major"
            pick = replace(pick, reason=reason, compromises={Cost.MIXED_MINORS: ""})
        if build.variant is None or cuda_of(torch) is None or not family.devices:
            return replace(pick, evidence="table")
        described = family.catalog.code(torch) is not None and family.catalog.describes(build)
        if build.listed and (bridges or not described):
            verdicts, evidence = measured_verdicts(
                family.context, name, build.file, family.devices, cuda_of(torch)
            )
            if refused := refusal(verdicts, strict=self.query.strict):
                return Misfit(
                    "gpu", f"{describe(build)} does not run on {refused[0].gpu}: {refused[1].reason}"
                )
            return replace(
                pick,
                verdicts=verdicts,
                evidence=evidence,
                compromises={**pick.compromises, **costs(verdicts)},
            )
        # PyTorch builds these for torch's architectures; a side library's gap is torch's alone.
        same = {
            d: v._replace(runs=Runs.NATIVE) if v.runs is Runs.PARTIAL else v
            for d, v in leader.verdicts.items()
        }
        return replace(pick, verdicts=same, evidence="table" if described else "none")


def _pick(build: Build, needs: Sequence[Need]) -> Pick:
    given = next((need.location for need in needs if need.location), None)
    return Pick(
        build.name,
        build.name,
        build.version,
        build.label,
        file=build.file,
        location=given or (None if build.on_pypi else location_of(build.file)),
        listed=build.listed,
        build=build,
        extras=frozenset(extra for need in needs for extra in need.extras),
    )


def with_requirements(pick: Pick, family: Family) -> Pick:
    if pick.build is None:
        return pick
    lines = family.catalog.metadata(pick.build).requires_dist
    return replace(pick, requires=family.host.applicable(pick.name, lines, pick.extras))
