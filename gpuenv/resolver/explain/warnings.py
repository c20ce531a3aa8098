"""What the user should know about a solution: the warnings, and why it is not something newer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from itertools import takewhile

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gpuenv.base.text import listing
from gpuenv.compat import Support, support
from gpuenv.compat.pairing import Rejection
from gpuenv.data.companions import admits, third_party_indexes
from gpuenv.data.frameworks import TORCH
from gpuenv.model.builds import Build
from gpuenv.model.dependencies import parse_version
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.target import Platform
from gpuenv.resolver.candidates.companion_files import upload_date
from gpuenv.resolver.candidates.verdicts import verdict_warning
from gpuenv.resolver.classify import variant_in_tag
from gpuenv.resolver.context import MOST_LARGE_READS, Context
from gpuenv.resolver.fixpoint import Solution
from gpuenv.resolver.issues import issue_warning
from gpuenv.resolver.model import Constraint, Release, Selection, Stack
from gpuenv.resolver.policy import Policy
from gpuenv.resolver.transitive import files_by_version

LONG_BEHIND = timedelta(days=365)
_SUIT_LESS_WELL = "the newer ones suit this target, or the other packages, less well"


def selection_warnings(selection: Selection) -> Iterator[Diagnostic]:
    """Yield what was put up with to choose a package, and the advice on it."""
    for message in filter(None, selection.compromises.values()):
        yield Diagnostic.warning("compromise", message, selection.name)
    for message in selection.warnings:
        yield Diagnostic.warning("advice", message, selection.name)


def unread_warnings(context: Context) -> list[Diagnostic]:
    return [
        Diagnostic.warning(
            "unread-wheels",
            f"only {MOST_LARGE_READS} of the large wheels of {name} were read; pin a release to have it read",
        )
        for name in sorted(context.unread)
    ]


class Explainer:
    def __init__(
        self, policy: Policy, solution: Solution, selections: list[Selection], imposed: str | None
    ) -> None:
        """`imposed` is why torch is at its version, where that was decided outside the solution."""
        self.imposed = imposed
        self.policy = policy
        self.catalog = policy.family.catalog
        self.target = policy.target
        self.solution = solution
        self.query = solution.query
        self.selections = selections

    def warnings(self) -> Iterator[Diagnostic]:
        yield from self.solution.warnings
        yield from self._settings()
        yield from self._held_back()
        yield from self._passed_over()
        if stack := self.solution.stack:
            yield from self._machine(stack)
            yield from self._authors_builds(stack)
            yield from self._runtime_pins(stack)
            yield from self._selections(stack)
            yield from self._behind(stack, far=True)
        elif self.target.devices:
            yield Diagnostic.warning(
                "no-torch",
                "nothing here declares a need for torch, so no GPU was checked; add torch if it is needed",
            )

    def notes(self) -> Iterator[Diagnostic]:
        stack = self.solution.stack
        if stack is None:
            return
        variant = stack.variant
        drivers = {d.driver: None for d in self.target.devices if support(variant, d) is Support.MINOR}
        if older := listing(drivers):
            note = f"CUDA {variant.cuda} runs on {older} by minor-version compatibility, so without PTX"
            yield Diagnostic.note("minor-version", note)
        yield from self._behind(stack, far=False)
        yield from self._third_parties(stack)

    def torch_reason(self, stack: Stack) -> str:
        """Why this torch, and not the newest."""
        if self.imposed:
            return self.imposed
        torch, family = stack.torch, self.policy.family
        assert torch
        constraints = [constraint for constraint in self.query.constraints if constraint.name == "torch"]
        if any(constraint.pinned and constraint.by is None for constraint in constraints):
            return "as pinned"
        if str(torch.version) == self.query.preferred.get("torch", "").partition("+")[0]:
            return "kept, since it fits"
        newer = [t for t in family.torches([], self.query) if t.version > torch.version]
        if not newer:
            return self._newest_of(torch)
        following = min(build.version for build in newer)
        if capping := [constraint for constraint in constraints if not constraint.admits(following)]:
            return f"{capping[0].by or 'the request'} limits it to {capping[0].specifier}"
        followers = self.policy.search(self.query).followers
        results = [followers.selections(build, []) for build in newer if build.version == following]
        rejections = [result for result in results if isinstance(result, Rejection)]
        if len(rejections) == len(results):
            return "the newest that runs here" if rejections[0].aspect == "gpu" else rejections[0].reason
        others = [str(selection) for selection in self.selections if selection.name not in TORCH.members]
        others = others or [selection.name for selection in self.selections if selection.name != "torch"]
        return f"the newest that suits {listing(others)}" if others else "the best that runs here"

    def _newest_of(self, torch: Build) -> str:
        """What keeps later releases from being candidates at all."""
        target_python, query = self.policy.family.target_python, self.query
        releases = self.catalog.releases("torch")
        newer = takewhile(lambda version: version > torch.version, releases)
        later = [build for version in newer if not version.is_prerelease for build in releases[version]]
        if query.until:
            return f"the newest as of {query.until}"
        if not later:
            return "the newest release"
        if all(self.catalog.against_upload("torch", build.file) for build in later):
            return "the newest before the cut-off in your settings"
        kind = query.variant or ("CUDA" if torch.variant.cuda else torch.variant)
        later = [b for b in later if (b.variant.cuda if kind == "CUDA" else b.variant == kind)]
        if not later or any(target_python.rank(build.file) is not None for build in later):
            return f"the newest {kind} build"
        if any(target_python.glibc_needed(build.file) for build in later):
            return f"the newest for glibc {target_python.glibc_text}"
        return f"the newest for Python {target_python.version}"

    def _settings(self) -> Iterator[Diagnostic]:
        catalog = self.catalog
        if self.policy.context.repository.settings.offline:
            if not all(selection.listed for selection in self.selections) or catalog.torch_index_error:
                yield Diagnostic.warning(
                    "offline",
                    "offline: the choice comes from gpuenv's shipped data, and newer builds may exist",
                )
        else:
            for title, error in (
                ("PyTorch's index", catalog.torch_index_error),
                ("PyPI", catalog.pypi_error),
            ):
                if error:
                    yield (
                        Diagnostic.warning(
                            "index-unreachable",
                            f"{title} could not be reached, so gpuenv's shipped data stands in, "
                            f"and newer builds may exist: {error.message}",
                        )
                    )
        for message in self.policy.context.repository.degraded_fetches:
            yield Diagnostic.warning("degraded-fetch", message)
        yield from unread_warnings(self.policy.context)
        for host, error in self.policy.companions.files.unreachable.items():
            yield Diagnostic.warning(
                "index-unreachable", f"prebuilt wheels on {host} were not considered: {error.message}"
            )

    def _machine(self, stack: Stack) -> Iterator[Diagnostic]:
        variant = stack.variant
        if self.target.devices:
            return
        others = self.target.other_gpus
        unused = [(name, kind) for name, kind, _ in others if variant.accelerator != kind]
        for name, kind in unused if self.query.variant != "cpu" else ():
            torches = self.catalog.builds("torch") if stack.torch else []
            builds = [b for b in torches if b.variant.accelerator == kind]
            newest = max(builds, key=lambda b: (b.version, b.variant.version), default=None)
            option = f"`--variant {newest.variant}`" if newest else f"a `--variant` that starts with `{kind}`"
            build = "CPU" if variant == "cpu" else variant
            yield Diagnostic.warning(
                "unused-gpu",
                f"{name} is not an NVIDIA GPU, and the {build} build does not use it: ask for {option}",
            )
        if stack.variant.cuda:
            yield Diagnostic.warning(
                "no-gpu",
                f"there is no NVIDIA GPU, so {stack} was checked against none; name one with `--gpu`",
            )
        elif variant != "cpu":
            if not others or len(unused) < len(others):
                yield Diagnostic.warning(
                    "unknown-gpu-code",
                    f"whether {stack} runs is unknown: gpuenv reads only NVIDIA's GPU code",
                )
        elif not (self.query.variant or others) and self.target.platform is not Platform.MACOS_ARM64:
            yield Diagnostic.warning(
                "no-gpu",
                "there is no NVIDIA GPU, so this is the CPU build; name another machine's with `--gpu`",
            )

    def _authors_builds(self, stack: Stack) -> Iterator[Diagnostic]:
        """The builds that suited the machine on which the requirements were written, and not this target."""
        classified, wanted = self.solution.classified, self.query.file_variant
        if wanted not in (None, stack.variant):
            yield Diagnostic.warning(
                "build-replaced",
                f"the requirements name the {wanted} build, which does not fit here: {stack} replaces it",
            )
        for req in classified.dropped_tags:
            selection = stack.selections.get(self.policy.context.stack_name(req.name or "") or "")
            same = (
                selection
                and selection.name in TORCH.members
                and variant_in_tag(req.specifier) in (stack.variant, wanted)
            )
            if selection and not same and not req.specifier.lower().endswith(selection.label.lower()):
                yield Diagnostic.warning(
                    "build-replaced", f"the build {req} is not used here: {selection} replaces it"
                )

    def _runtime_pins(self, stack: Stack) -> Iterator[Diagnostic]:
        tree, changed = self.solution.tree or {}, []
        for req, required in self.solution.classified.runtime.items():
            node = tree.get(req.name or "")
            if node and not admits(req.specifier, node.version or "0"):
                changed.append(f"{req} (now {node.version})")
            elif req.name and required and not node:
                changed.append(f"{req} (not needed)")
        if changed and stack.torch:
            yield Diagnostic.warning(
                "pins-set-aside",
                f"{stack} decides its own GPU libraries, so these pins were set aside: {', '.join(changed)}",
            )

    def _selections(self, stack: Stack) -> Iterator[Diagnostic]:
        torch_verdicts = stack.selections["torch"].verdicts if stack.torch else {}
        for selection in self.selections:
            label = str(stack) if selection.name == "torch" else str(selection)
            for device, verdict in selection.verdicts.items():
                repeats = selection.name in TORCH.followers and torch_verdicts.get(device) == verdict
                if not repeats and (warning := verdict_warning(label, device, verdict)):
                    yield warning
            yield from selection_warnings(selection)
            yield from self._missing_libraries(selection, stack)
            if selection.file and selection.file.yanked:
                yield Diagnostic.warning("yanked", f"{selection} was yanked from its index")
        for issue in self.solution.issues:
            yield issue_warning(issue, stack.torch, self.target.devices)

    def _missing_libraries(self, selection: Selection, stack: Stack) -> Iterator[Diagnostic]:
        """Newer builds of torch bring NVIDIA's library wheels, which others can use; older ones do not."""
        companion, tree = self.policy.context.companions.find(selection.name), self.solution.tree
        extra = companion and companion.libraries_extra
        if tree is None or not (selection.unbundled or extra) or not stack.variant.cuda:
            return
        has_torch = any(other.name == "torch" for other in self.selections)
        if has_torch and stack.torch and stack.torch.version >= TORCH.shares_libraries_from:
            return
        if not any(name.startswith(("nvidia-cuda-runtime", "nvidia-cuda-nvrtc")) for name in tree):
            missing = listing(selection.unbundled) or "CUDA's libraries"
            other = (
                f", or ask for `{selection.name}[{extra}]`"
                if extra and self._has_extra(selection, extra)
                else ""
            )
            yield Diagnostic.warning(
                "missing-library",
                f"{selection} needs {missing}, which no wheel supplies: load a CUDA toolkit{other}",
            )

    def _has_extra(self, selection: Selection, extras: str) -> bool:
        lines = (
            self.policy.context.repository.metadata(selection.file).requires_dist if selection.file else ()
        )
        applicable = partial(self.policy.family.target_python.applicable, selection.distribution, lines)
        return len(applicable(extras.split(","))) > len(applicable())

    def _behind(self, stack: Stack, *, far: bool) -> Iterator[Diagnostic]:
        """The requested packages that are not at their latest: by over a year, or else by less."""
        if self.query.until or self.policy.context.repository.settings.restrictions.cutoff("torch"):
            return
        own = [constraint for constraint in self.query.constraints if constraint.by is None]
        for name in dict.fromkeys(
            "torch" if constraint.in_family else constraint.name for constraint in own if constraint.required
        ):
            selection = stack.selections[name]
            limits = [constraint for constraint in own if constraint.name == name]
            kept = name in self.query.preferred and not (name == "torch" and self.imposed)
            led = name == "torch" and any(n.in_family and n.name != name and n.specifier for n in own)
            if selection.version is None or kept or led or any(constraint.pinned for constraint in limits):
                continue
            latest, dates = self._latest(name, selection.version, limits)
            if far and _long_behind(*dates):
                why = self._why_not(name, latest, stack)
                yield Diagnostic.warning(
                    "outdated", f"{selection} is more than 12 months behind {name} {latest}: {why}"
                )
            elif not (far or _long_behind(*dates)) and name != "torch" and latest > selection.version:
                yield Diagnostic.note(
                    "outdated",
                    f"{selection} is not the latest, {latest}: {self._why_not(name, latest, stack)}",
                )

    def _latest(
        self, name: str, chosen: Version, limits: list[Constraint]
    ) -> tuple[Version, tuple[date | None, date | None]]:
        """The latest release that the user's own limits admit; the days of `chosen` and of that."""
        companion, files = self.policy.context.companions.find(name), self.policy.companions.files
        versions = files.versions(companion, []) if companion else self.catalog.releases(name)
        admitted = (
            v for v in versions if not v.is_prerelease and all(constraint.admits(v) for constraint in limits)
        )
        latest = next(admitted, chosen)
        if companion is None:
            return latest, (self.catalog.released(name, chosen), self.catalog.released(name, latest))
        return latest, (files.released(companion, chosen), files.released(companion, latest))

    def _why_not(self, name: str, latest: Version, stack: Stack) -> str:
        companion = self.policy.context.companions.find(name)
        if companion is None:
            return self.torch_reason(stack)
        from gpuenv.resolver.explain.conflicts import Reasons

        chosen = stack.selections[name].version or latest
        if (name, latest) in self.query.rejected:
            return "the dependencies of the newer ones cannot be met"
        for constraint in self.query.constraints:
            if constraint.name == name and constraint.by and not constraint.admits(latest):
                return f"{constraint.by} limits it to {constraint.specifier}"
        releases = self.policy.search(self.query).releases(name, [])
        later = [release for release in releases if release.version and release.version > chosen]
        if not later:
            return _SUIT_LESS_WELL
        following = min(later, key=_version)
        constraints = [constraint for constraint in self.query.constraints if constraint.in_family]
        alone = (*constraints, Constraint(name, SpecifierSet(f"=={following.version}")))
        if possible := self.policy.choose(replace(self.query, constraints=alone)):
            return next(filter(None, possible.selections[name].compromises.values()), _SUIT_LESS_WELL)
        return "; ".join(Reasons(self.policy, self.query).release(following, constraints).details[:2])

    def _held_back(self) -> Iterator[Diagnostic]:
        asked = {req.name for req in self.solution.classified.ordinary}
        for name, constraints in self.solution.held_back.items():
            node = (self.solution.tree or {}).get(name)
            # One that is held back and then proves to be compiled against torch has no version in the tree.
            if node is None or (held := parse_version(node.version)) is None:
                continue
            files = files_by_version(self.policy.context, self.policy.family.target_python, name)
            latest = next((version for version in files if not version.is_prerelease), held)
            days = (upload_date(files[v][0]) if v in files else None for v in (held, latest))
            long_behind = _long_behind(*days)
            if long_behind or name in asked:
                gap = f", more than 12 months behind {latest}" * long_behind
                cause = f"{constraints[0].by} needs {listing(_telling(constraints))}"
                yield Diagnostic.warning("held-back", f"{name} is held at {node.version}{gap}: {cause}")

    def _passed_over(self) -> Iterator[Diagnostic]:
        """The newest release of each package whose dependencies could not be met."""
        newest = {
            name: (version, why) for (name, version), why in reversed(list(self.query.rejected.items()))
        }
        for name, (version, why) in newest.items():
            yield Diagnostic.warning(
                "passed-over",
                f"{name} {version} was passed over, since its dependencies cannot be met: {why}",
            )

    def _third_parties(self, stack: Stack) -> Iterator[Diagnostic]:
        settings = self.policy.context.repository.settings
        for name, index in third_party_indexes().items():
            compiled = [
                selection.name
                for selection in self.selections
                if selection.source == "build" and selection.name in index.packages
            ]
            lowest = index.min_capability
            if (
                compiled
                and name not in settings.third_party_indexes
                and self.target.platform.value in index.platforms
                and all(lowest is None or device.capability >= lowest for device in self.target.devices)
                and self._could_use(index.torch, stack)
            ):
                yield Diagnostic.note(
                    "third-party",
                    f"a third party may have {listing(compiled)} prebuilt: try `--third-party-index {name}`",
                )

    def _could_use(self, torch_range: str, stack: Stack) -> bool:
        constraints = [constraint for constraint in self.query.constraints if constraint.in_family]
        constraints.append(Constraint("torch", SpecifierSet(torch_range)))
        best = next(self.policy.search(self.query).torches(constraints), None)
        if best is None or stack.torch is None:
            return False
        return not _long_behind(*(self.catalog.released("torch", b.version) for b in (best, stack.torch)))


def _long_behind(chosen: date | None, latest: date | None) -> bool:
    return bool(chosen and latest and latest - chosen > LONG_BEHIND)


def _version(release: Release) -> Version:
    return release.version or Version("0")


def _telling(constraints: list[Constraint]) -> list[Constraint]:
    return [constraint for constraint in constraints if constraint.specifier] or constraints
