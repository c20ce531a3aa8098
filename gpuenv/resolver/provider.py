"""One run of resolvelib over the GPU stack, making only the compromises that it is allowed.

Companions are pinned first, each at its newest release that some allowed torch goes with; torch comes last.
Each release puts a need on torch ("I have a file for you"), and so do torchvision and the other followers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import islice, tee
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from resolvelib import AbstractProvider, BaseReporter, ResolutionImpossible, ResolutionTooDeep, Resolver
from resolvelib.structs import RequirementInformation

from gpuenv.index.catalog import Build
from gpuenv.model.variants import public_version
from gpuenv.resolver.candidates.companions import Fitter, rules_for
from gpuenv.resolver.candidates.followers import FamilyPicker, clash
from gpuenv.resolver.model import Compromise, Cost, Misfit, Need, Pick, Query, Release, Stack, unsettled

Candidate = Build | Release
_MAX_ROUNDS = 2000
_METADATA_LOOKAHEAD = 12


class Search(AbstractProvider[Need, Candidate, str]):
    def __init__(self, fitter: Fitter, query: Query, forbidden: Callable[[Compromise], bool]) -> None:
        self.fitter = fitter
        self.family = fitter.family
        self.context = fitter.context
        self.query = query
        self.picker = FamilyPicker(self.family, query)
        self.forbidden = forbidden
        self.refused: set[Compromise] = set()
        """The compromises that stood in the way of something."""
        self._roots = [need for need in query.needs if need.required]
        self._family_needs = [need for need in query.needs if need.in_family]
        self._order = {need.name: position for position, need in reversed(list(enumerate(self._roots)))}
        self._dependencies: dict[Release, list[Need]] = {}
        self._torches: dict[tuple[Need, ...], Iterator[Build]] = {}

    def run(self) -> Stack | None:
        try:
            result = Resolver(self, BaseReporter()).resolve(self._roots, max_rounds=_MAX_ROUNDS)
        except ResolutionImpossible:
            return None
        except ResolutionTooDeep:
            raise unsettled(_MAX_ROUNDS) from None
        torch = result.mapping["torch"]
        assert isinstance(torch, Build)
        releases = [release for release in result.mapping.values() if isinstance(release, Release)]
        picks = {release.companion.name: self.fit(release, torch) for release in releases}
        companions = {name: pick for name, pick in picks.items() if isinstance(pick, Pick)}
        needs = [*self._roots, *(need for release in releases for need in self.get_dependencies(release))]
        family = self.picker.picks(torch, self._with_constraints(n for n in needs if n.in_family))
        assert isinstance(family, dict)
        return Stack(torch, {**family, **companions})

    def identify(self, requirement_or_candidate: Need | Candidate) -> str:
        if isinstance(requirement_or_candidate, Release):
            return requirement_or_candidate.companion.name
        if isinstance(requirement_or_candidate, Build) or requirement_or_candidate.in_family:
            return "torch"
        return requirement_or_candidate.name

    def get_preference(
        self,
        identifier: str,
        resolutions: Mapping[str, Candidate],
        candidates: Mapping[str, Iterator[Candidate]],
        information: Mapping[str, Iterator[RequirementInformation[Need, Candidate]]],
        backtrack_causes: Sequence[RequirementInformation[Need, Candidate]],
    ) -> Any:
        return identifier == "torch", self._order.get(identifier, len(self._order)), identifier

    def find_matches(
        self,
        identifier: str,
        requirements: Mapping[str, Iterator[Need]],
        incompatibilities: Mapping[str, Iterator[Candidate]],
    ) -> Callable[[], Iterator[Candidate]]:
        needs = list(requirements[identifier])
        excluded = set(incompatibilities.get(identifier, ()))
        if identifier != "torch":
            return lambda: (
                r for r in self.releases(identifier, needs) if r not in excluded and self._is_viable(r)
            )
        chosen = {need.release.companion.name for need in needs if need.release}
        # Looking ahead to the companions still to be pinned spares resolvelib nearly all backtracking.
        waiting = {
            name: list(requirements[name])
            for name in requirements
            if chosen and name not in {*chosen, "torch"}
        }
        return lambda: (
            torch
            for torch in self.torches(needs)
            if torch not in excluded
            and all(self._has_release(name, waiting[name], torch) for name in waiting)
        )

    def is_satisfied_by(self, requirement: Need, candidate: Candidate) -> bool:
        if isinstance(candidate, Release):
            return (
                requirement.admits(candidate.version)
                and requirement.extras <= candidate.extras
                and (requirement.location is None or candidate.location is not None)
                and self._distribution(candidate.companion.name, [requirement])
                in (None, candidate.distribution)
            )
        if requirement.name == "torch" and not requirement.admits(candidate.version):
            return False
        if requirement.release:
            return self._accepts(self.fit(requirement.release, candidate))
        return isinstance(self.picker.picks(candidate, [requirement, *self._family_needs]), dict)

    def get_dependencies(self, candidate: Candidate) -> list[Need]:
        if isinstance(candidate, Build):
            return []
        if candidate not in self._dependencies:
            needs = self.context.needs_in(self.fitter.declared(candidate), str(candidate))
            # Tags and CUDA-suffixed names differ from file to file; they are checked once the file is known.
            general = [
                n._replace(local=None, distribution=n.distribution if n.in_family else None) for n in needs
            ]
            anchor = Need("torch", by=str(candidate), required=False, release=candidate)
            self._dependencies[candidate] = [*general, anchor]
        return self._dependencies[candidate]

    def torches(self, needs: Iterable[Need]) -> Iterator[Build]:
        """The builds of torch that meet the needs and run, best first."""
        needs = self._with_constraints(needs)
        # Most releases of a companion ask the same of torch, so each answer is found once, as far as needed.
        key = tuple(dict.fromkeys(n._replace(by=n.by and "a package") for n in needs if not n.release))
        if key not in self._torches:
            self._torches[key] = tee(self._with_family(key), 1)[0]
        for torch in copy(self._torches[key]):
            if all(self._accepts(self.fit(need.release, torch)) for need in needs if need.release):
                yield torch

    def _with_family(self, needs: Sequence[Need]) -> Iterator[Build]:
        for torch in self.family.torches([need for need in needs if need.name == "torch"], self.query):
            picks = self.picker.picks(torch, needs)
            if isinstance(picks, dict) and all(map(self._accepts, picks.values())):
                yield torch

    def releases(self, name: str, needs: Sequence[Need]) -> Iterator[Release]:
        """The releases of a companion that the needs admit, newest first; not yet judged."""
        companion, query = self.context.companions.find(name), self.query
        assert companion
        needs = [*needs, *(need for need in query.needs if need.name == name and not need.required)]
        extras = frozenset(extra for need in needs for extra in need.extras)
        if located := next((need for need in needs if need.location), None):
            stated = public_version(next((part.version for part in located.specifier), ""))
            if all(need.admits(stated) for need in needs) and (name, stated) not in query.rejected:
                yield Release(companion, stated, located.location, None, extras)
            return
        files = self.fitter.files
        versions = files.versions(companion, self.torches(self._family_needs))
        pins = {
            public_version(part.version)
            for n in needs
            if n.pinned
            for part in n.specifier
            if part.operator == "=="
        }
        if companion.index:  # its index may hold a release that nothing else lists
            versions = sorted({*versions, *filter(None, pins)}, reverse=True)
        admitted = [version for version in versions if all(need.admits(version) for need in needs)]
        if not pins:
            kept = public_version(query.preferred.get(name, ""))
            pre = query.pre or any(need.specifier.prereleases for need in needs)
            admitted = [v for v in admitted if pre or v == kept or not v.is_prerelease] or admitted
            admitted = [v for v in admitted if not companion.rules(v).only_when_asked] or admitted
            admitted = [
                v
                for v in admitted
                if not (on := files.on_pypi(companion, v)) or not all(f.yanked for f in on)
            ]
            admitted = list(self._until(name, admitted))
        distribution = self._distribution(name, needs)
        liked = next((need.liked for need in needs if need.liked), None)
        found = [
            Release(companion, v, distribution=distribution, extras=extras, liked=liked)
            for v in admitted
            if (name, v) not in query.rejected
        ]
        for position, release in enumerate(found):
            if position % _METADATA_LOOKAHEAD == 1:
                self.fitter.prefetch(islice(found, position, position + _METADATA_LOOKAHEAD))
            yield release

    def _until(self, name: str, versions: list[Version]) -> Iterator[Version]:
        """A release without a date counts as late if an earlier one is."""
        companion, until = self.context.companions.find(name), self.query.until
        if until is None or companion is None:
            return iter(versions)
        days = {version: self.fitter.files.released(companion, version) for version in versions}
        first_late = min((version for version, day in days.items() if day and day > until), default=None)
        return (v for v, day in days.items() if (day <= until if day else not first_late or v < first_late))

    def _distribution(self, name: str, needs: Sequence[Need]) -> str | None:
        companion = self.context.companions.find(name)
        if companion is None or not companion.distributions:
            return None
        return next((need.distribution for need in needs if need.distribution), None)

    def _with_constraints(self, needs: Iterable[Need]) -> list[Need]:
        return [*needs, *(need for need in self._family_needs if not need.required)]

    def _is_viable(self, release: Release) -> bool:
        costs = [*self._moved(release), *([Cost.KNOWN_BAD] if rules_for(release).avoid else [])]
        if self.fitter.rule_against(release) or not self._allows(
            Compromise(cost, release.companion.name) for cost in costs
        ):
            return False
        if clash(release, self.fitter.declared(release), self.query.ordinary):
            return False
        needs = [need for need in self.get_dependencies(release) if need.in_family]
        return next(self.torches([*self._family_needs, *needs]), None) is not None

    def _has_release(self, name: str, needs: Sequence[Need], torch: Build) -> bool:
        return any(
            not self.fitter.rule_against(release)
            and all(n.admits(torch.version) for n in self.get_dependencies(release) if n.name == "torch")
            and self._accepts(self.fit(release, torch))
            for release in self.releases(name, needs)
        )

    def fit(self, release: Release, torch: Build) -> Pick | Misfit:
        query = self.query
        # The metadata may settle this before a large wheel is read.
        if query.ordinary and (misfit := clash(release, self.fitter.declared(release), query.ordinary)):
            return misfit
        if not self._allows(self.fitter.presumed(release)):
            return Misfit("source", f"{release} is large, and was not read")
        pick = self.fitter.fit(
            release, torch, prebuilt=release.companion.name in query.prebuilt, strict=query.strict
        )
        if isinstance(pick, Misfit):
            return pick
        compromises = {**pick.compromises, **self._moved(release)}
        if release.liked not in (None, pick.distribution):
            compromises[Cost.NOT_THE_FILES_VARIANT] = (
                f"{release.liked} does not fit here, so {pick} replaces it"
            )
        return clash(pick, pick.requires, query.ordinary) or replace(pick, compromises=compromises)

    def _moved(self, release: Release) -> dict[Cost, str]:
        kept = (
            self.query.preferred[name] for name in release.companion.names if name in self.query.preferred
        )
        version = public_version(next(kept, ""))
        return (
            {Cost.OTHER_VERSION: ""}
            if version and not release.location and version != release.version
            else {}
        )

    def _accepts(self, pick: Pick | Misfit) -> bool:
        return isinstance(pick, Pick) and self._allows(pick.made)

    def _allows(self, compromises: Iterable[Compromise]) -> bool:
        refused = set(filter(self.forbidden, compromises))
        self.refused |= refused
        return not refused


def exactly(name: str, version: Version) -> Need:
    return Need(name, SpecifierSet(f"=={version}"), required=False)
