"""Judging and ordering the builds of torch, and finding the torchvision and the like that follow each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from packaging.version import Version

from gpuenv.compat import Runs, Variant, Verdict
from gpuenv.compat.pairing import BuildFacts, pairs_with
from gpuenv.compat.variants import ANY, CPU, UNREAD, variant_rank
from gpuenv.data.declared import follower_facts
from gpuenv.data.frameworks import TORCH
from gpuenv.data.known_issues import Issue, Setting, accepts_any_minor, judge
from gpuenv.model.builds import Build, Releases
from gpuenv.model.locations import file_at
from gpuenv.model.plan import Evidence
from gpuenv.model.request import Location
from gpuenv.model.target import Target
from gpuenv.model.target_python import TargetPython
from gpuenv.model.variants import public_version
from gpuenv.resolver.candidates.companion_files import uses_cxx11_abi
from gpuenv.resolver.candidates.variants import is_wanted
from gpuenv.resolver.candidates.verdicts import (
    Verdicts,
    foreign_verdicts,
    measured_verdicts,
    runtime_verdicts,
    table_verdicts,
)
from gpuenv.resolver.context import Context
from gpuenv.resolver.model import Constraint, Query, describe


def carries_tag(build: Build, constraint: Constraint) -> bool:
    """PyPI's untagged cu126 file meets a user's `+cu126`; pip holds a package's tag to the letter."""
    if constraint.local is None or build.label.lower().endswith(f"+{constraint.local}"):
        return True
    return constraint.parent is None and constraint.local == build.variant and "+" not in build.label


class FrameworkFinder:
    """torch and its followers, as one target can use them."""

    def __init__(self, context: Context, target: Target) -> None:
        self.context = context
        self.catalog = context.repository.catalog(target.platform)
        self.target_python = TargetPython(target)
        self.devices = target.devices
        self.setting = Setting.of(target)
        self.corrections: dict[str, Variant] = {}
        """By URL: the true variant of a file whose name suggested another."""
        self._installable = context.installable.setdefault((target.python, target.platform, target.glibc), {})
        self._facts: dict[Build, BuildFacts] = {}
        self._verdicts: dict[str, tuple[Verdicts, Evidence]] = {}

    def installable(self, name: str) -> Releases:
        """Within a version, the files that suit best come first."""
        if name not in self._installable:
            self._installable[name] = self.catalog.releases(name).narrowed(self._best_first)
        return self._installable[name]

    def _best_first(self, builds: list[Build]) -> list[Build]:
        ranked = [
            (rank, build) for build in builds if (rank := self.target_python.rank(build.file)) is not None
        ]
        return [build for _, build in sorted(ranked, key=lambda pair: pair[0])]

    def issues(self, torch: Build) -> list[Issue]:
        """Return torch's known issues, including each limit that its metadata forgot."""
        return judge("torch", torch.version, self.setting._replace(cuda=torch.variant.cuda))

    def settled(self, build: Build) -> Build:
        if build.variant == UNREAD or build.file.url in self.corrections:
            return build._replace(
                variant=self.corrections.get(build.file.url) or self.catalog.variant_of(build)
            )
        return build

    def matching(self, name: str, constraints: Sequence[Constraint], query: Query) -> Iterator[list[Build]]:
        """Version by version, the files that the needs admit."""
        pinned = any(constraint.pinned for constraint in constraints)
        pre = query.pre or any(
            constraint.specifier.prereleases or constraint.location for constraint in constraints
        )
        location = next((constraint.location for constraint in constraints if constraint.location), None)
        for version, builds in (
            self._located(name, location) if location else self.installable(name)
        ).items():
            if (
                not location
                and version < TORCH.members[name].considered_from
                and self._admit_later(name, constraints)
            ):
                return
            kept = version == public_version(query.preferred.get(name, ""))
            if version.is_prerelease and not (pre or kept):
                continue
            if (name, version) in query.rejected or not all(
                constraint.admits(version) for constraint in constraints
            ):
                continue
            if not (pinned or location):  # a pin that is too new is refused later, with the reason
                builds = [build for build in builds if not self.catalog.against_upload(name, build.file)]
            usable = [self.settled(build) for build in builds if pinned or not build.file.yanked]
            if usable := [
                build for build in usable if all(carries_tag(build, constraint) for constraint in constraints)
            ]:
                yield usable

    def _admit_later(self, name: str, constraints: Sequence[Constraint]) -> bool:
        first = TORCH.members[name].considered_from
        later = takewhile(lambda version: version >= first, self.catalog.releases(name))
        return any(all(constraint.admits(version) for constraint in constraints) for version in later)

    def torches(self, constraints: Sequence[Constraint], query: Query) -> Iterator[Build]:
        """One file for each version and variant, in order of preference; not yet judged."""
        pinned = any(constraint.pinned for constraint in constraints)
        tags = {constraint.local for constraint in constraints} | {
            query.preferred.get("torch", "").partition("+")[2]
        }
        for builds in self.matching("torch", constraints, query):
            if query.torch_since or (query.until and not pinned):
                day = self.catalog.released("torch", builds[0].version)
                if day and query.torch_since and day < query.torch_since:
                    continue
                if query.until and not pinned and (day is None or day > query.until):
                    continue
            from_user_index = {
                build.variant for build in builds if build.from_user_index and "+" not in build.label
            }
            by_variant: dict[Variant, Build] = {}
            for build in sorted(
                builds, key=lambda b: (_tag(b) not in tags - {""}, not b.listed, not b.from_user_index)
            ):
                by_variant.setdefault(build.variant, build)
            ranked = [
                build
                for build in by_variant.values()
                if build.variant and self._is_wanted(build, constraints, query)
            ]
            drivers = [device.driver for device in self.devices]
            yield from sorted(
                ranked,
                key=lambda b: variant_rank(b.variant, drivers, is_default=b.variant in from_user_index),
            )

    def _is_wanted(self, build: Build, constraints: Sequence[Constraint], query: Query) -> bool:
        is_named = any(constraint.local or constraint.location for constraint in constraints)
        return (is_named and not query.variant) or is_wanted(build.variant, query, self.devices)

    def verdicts(self, torch: Build) -> tuple[Verdicts, Evidence]:
        if torch.file.url not in self._verdicts:
            self._verdicts[torch.file.url] = self._judge(torch)
        return self._verdicts[torch.file.url]

    def _judge(self, torch: Build) -> tuple[Verdicts, Evidence]:
        cuda = torch.variant.cuda
        if cuda is None:
            return foreign_verdicts(torch.variant or CPU, self.devices), "none"
        if table := self.catalog.code(torch):
            return table_verdicts(
                table, self.devices
            ), "measured" if table.confidence == "measured" else "table"
        if ruled_out := runtime_verdicts(cuda, self.devices):
            return ruled_out, "table"
        if not torch.listed or not self.devices:
            return dict.fromkeys(self.devices, Verdict(Runs.UNKNOWN, "it is not in gpuenv's data")), "none"
        return measured_verdicts(self.context, "torch", torch.file, self.devices, cuda, expect_code=True)

    def follower(
        self, name: str, constraints: Sequence[Constraint], torch: Build, query: Query
    ) -> Build | None:
        """The newest build that goes with `torch`, unless an older one is to be kept."""
        named = any(constraint.local or constraint.location for constraint in constraints)

        def is_worth_trying(build: Build) -> bool:
            """Another minor of CUDA is taken only where its makers support that, or the user names it."""
            if self.bridges_minors(build, torch):
                return named or accepts_any_minor(name, build.version)
            return build.variant in (ANY, torch.variant)

        fitting = (
            build
            for build in self.followers(name, constraints, query)
            if is_worth_trying(build) and not pairs_with(self.facts(build), self.facts(torch))
        )
        kept = public_version(query.preferred.get(name, ""))
        others = []
        for build in fitting:
            is_wanted = build.version == kept or not (kept or query.until)
            if is_wanted and not self.bridges_minors(build, torch):
                return build
            others.append(build)
        if not others:
            return None
        others.sort(key=lambda build: self.bridges_minors(build, torch))
        first = others[0]
        if query.until:
            dated = (
                b for b in others if (self.catalog.released(name, b.version) or query.until) <= query.until
            )
            first = next(dated, first)
        return next((build for build in others if build.version == kept), first)

    def followers(self, name: str, constraints: Sequence[Constraint], query: Query) -> Iterator[Build]:
        """Newest first."""
        kept = query.preferred.get(name)
        for builds in self.matching(name, constraints, query):
            yield from sorted(
                builds, key=lambda build: (build.label != kept, not build.listed, not build.from_user_index)
            )

    def facts(self, build: Build) -> BuildFacts:
        """Return what `pairs_with` needs to know of a build of torch or of a follower."""
        if build not in self._facts:
            facts = BuildFacts(describe(build), build.variant)
            if build.name == "torch":
                official = "+" not in build.label or Variant.in_label(build.label)
                abi = uses_cxx11_abi(build) if official and self.catalog.platform.is_linux else None
                self._facts[build] = facts._replace(cxx11_abi=abi, version=Version(build.label))
            else:
                facts = facts._replace(needs=self.catalog.torch_specifier(build))
                self._facts[build] = follower_facts(build.name, build.version, facts)
        return self._facts[build]

    @staticmethod
    def bridges_minors(build: Build, torch: Build) -> bool:
        """Whether a follower is built for another minor version of torch's CUDA."""
        own, torchs = build.variant.cuda, torch.variant.cuda
        return bool(own and torchs and own != torchs and own.major == torchs.major)

    @staticmethod
    def bundles(name: str, constraints: Sequence[Constraint], torch: Build) -> bool:
        """Whether torch itself meets the needs. A package that lists functorch wants the distribution."""
        first = TORCH.members[name].bundled_from
        if first is None or torch.version < first:
            return False
        return all(
            constraint.parent is None and constraint.location is None and constraint.admits(torch.version)
            for constraint in constraints
        )

    def _located(self, name: str, location: Location) -> dict[Version, list[Build]]:
        file = file_at(location, name)
        version = public_version(file.version)
        if version is None or self.target_python.rank(file) is None:
            return {}
        return {
            version: [
                Build(
                    name, version, file.version, Variant.in_label(file.version) or UNREAD, file, False, True
                )
            ]
        }


def _tag(build: Build) -> str:
    return build.label.partition("+")[2]
