"""Whether a companion's release has a wheel, or a source, that goes with a torch build on the target."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from gpuenv.base.errors import NetworkError
from gpuenv.base.text import listing, redact
from gpuenv.compat import Runs
from gpuenv.data.companions import Rules, admits
from gpuenv.data.torch_tables import platform_tag_of, platforms_of
from gpuenv.index.catalog import Build
from gpuenv.index.companion_files import Offer
from gpuenv.model.binaries import DamagedFileError, Linkage, Verdict
from gpuenv.model.links import DistFile
from gpuenv.model.request import Location
from gpuenv.model.target import Target
from gpuenv.model.wheels import file_at, location_of
from gpuenv.resolver.candidates.abi import tag_against, tied_by_abi
from gpuenv.resolver.candidates.framework import Family, cuda_of
from gpuenv.resolver.candidates.verdicts import costs, is_unreadable, measured_verdicts, refusal
from gpuenv.resolver.context import Context, split_local
from gpuenv.resolver.model import Compromise, Cost, Misfit, Pick, Release, describe

_LATEST = Version("9999")


def rules_for(release: Release) -> Rules:
    """A source tree of unknown version is taken to be as recent as the latest release."""
    return release.companion.rules(release.version or max(release.companion.tagged_versions, default=_LATEST))


class Fitter:
    def __init__(self, context: Context, target: Target, family: Family) -> None:
        self.context = context
        self.family = family
        self.host = family.host
        self.devices = family.devices
        self.restrictions = context.client.sources.restrictions
        self.files = context.files(target)
        self._fits: dict[tuple[Any, ...], Pick | Misfit] = {}
        self._declared: dict[Release, tuple[Requirement, ...]] = {}
        self._prefetched: set[Release] = set()
        self._with_ptx: dict[str, Pick] = {}

    def fit(self, release: Release, torch: Build, *, prebuilt: bool, strict: bool) -> Pick | Misfit:
        key = (release, torch.file.url, prebuilt, strict)
        if key not in self._fits:
            self.context.check_deadline()
            self._fits[key] = pick = self._fit(release, torch, prebuilt, strict)
            if isinstance(pick, Pick) and pick.version and Cost.JIT in pick.compromises:
                self._with_ptx.setdefault(pick.name, pick)
        return self._fits[key]

    def presumed(self, release: Release) -> set[Compromise]:
        """Where a GPU is too new for one release, it is not worth reading large older ones to avoid PTX."""
        newer = self._with_ptx.get(release.companion.name)
        if not (newer and newer.version and release.version and release.version < newer.version):
            return set()
        wheel = self.sample_wheel(release)
        costly = wheel is not None and self.context.is_costly(wheel)
        return {made for made in newer.made if costly and made.cost is Cost.JIT}

    def declared(self, release: Release) -> tuple[Requirement, ...]:
        """The dependencies that hold for every file of a release, as far as one file shows them."""
        if release not in self._declared:
            self._declared[release] = self._read_declared(release)
        return self._declared[release]

    def prefetch(self, releases: Iterable[Release]) -> None:
        client = self.context.client
        for release in releases:
            if release not in self._prefetched and not self.rule_against(release):
                self._prefetched.add(release)
                if wheel := self.sample_wheel(release):
                    client.submit(client.metadata, wheel)

    def _read_declared(self, release: Release) -> tuple[Requirement, ...]:
        rules = rules_for(release)
        lines: tuple[str, ...] = ()
        if wheel := self.sample_wheel(release):
            lines = self.context.client.metadata(wheel).requires_dist
        elif rules.requires is not None or (release.location and release.location.kind != "wheel"):
            lines = self._source_requires(release, release.location)
        return self._requirements(release, (*lines, *([f"torch{rules.torch}"] if rules.torch else [])), wheel)

    def sample_wheel(self, release: Release) -> DistFile | None:
        if release.location:
            return file_at(release.location, str(release)) if release.location.kind == "wheel" else None
        files = self.files.on_pypi(release.companion, release.version) if release.version else []
        # A tagged wheel among the user's own files is one of many builds, and speaks for itself alone.
        return next((f for f in files if "+" not in f.version and self.host.rank(f) is not None), None)

    def rule_against(self, release: Release) -> Misfit | None:
        """What rules a release out with any torch."""
        rules, note = rules_for(release), f": {release.companion.note}" if release.companion.note else ""
        for gpu in (device.gpu for device in self.devices if device.gpu.capability):
            assert gpu.capability
            if rules.min_capability and gpu.capability < rules.min_capability:
                return Misfit(
                    "gpu", f"{release} needs capability {rules.min_capability} or higher, not {gpu}"
                )
            if rules.max_capability and gpu.capability > rules.max_capability:
                return Misfit(
                    "gpu", f"{release} supports capabilities up to {rules.max_capability}, not {gpu}"
                )
        if not release.location and not admits(rules.python, self.host.python.full):
            return Misfit("python", f"{release} needs Python {rules.python}, not {self.host.python}{note}")
        return None

    def _fit(self, release: Release, torch: Build, prebuilt: bool, strict: bool) -> Pick | Misfit:
        if misfit := self.rule_against(release) or self.rule_against_pair(release, torch):
            return misfit
        misfits, best = [], None
        for result in self._wheels(release, torch, strict):
            if isinstance(result, Misfit):
                misfits.append(result)
            elif best is None or _worst_cost(result) > _worst_cost(best):
                best = result
            if best and not best.compromises:
                break
        if strict and release.companion.compiles_on_first_use and self.devices:
            misfits.append(Misfit("gpu", f"{release} compiles on first use, so it cannot be checked"))
        elif not prebuilt and (best is None or _worst_cost(best) <= Cost.JIT):
            # Compiling is better than a wheel that may not run.
            built = self._from_source(release, torch)
            if isinstance(built, Pick):
                best = built
            elif built.aspect != "source" or not misfits:
                misfits.append(built)
        if best is None:
            return max(misfits or [self._no_wheel(release, torch)], key=lambda misfit: misfit.depth)
        return self._with_advice(best, release, strict)

    def _with_advice(self, pick: Pick, release: Release, strict: bool) -> Pick | Misfit:
        """Adds what the companions' data says against this release, and about using it."""
        avoid, advice = rules_for(release).avoid, release.companion.advice
        if avoid:
            warning = f"{pick} is a poor choice: {avoid}"
            unknown = dict.fromkeys(self.devices, Verdict(Runs.UNKNOWN, "it has no GPU code to check"))
            verdicts = pick.verdicts or unknown
            if strict and refusal(verdicts, strict=True):
                return Misfit("gpu", warning)
            compromises = {**costs(verdicts), **pick.compromises, Cost.KNOWN_BAD: warning}
            pick = replace(pick, compromises=compromises, verdicts=verdicts)
        return replace(pick, warnings=(*pick.warnings, advice)) if advice else pick

    def rule_against_pair(self, release: Release, torch: Build) -> Misfit | None:
        rules, companion, cuda = rules_for(release), release.companion, cuda_of(torch)
        if not admits(rules.torch, torch.version):
            return Misfit("torch", f"{release} needs torch{rules.torch}")
        if cuda is None and companion.needs_cuda:
            return Misfit("cuda", f"{release} works only with CUDA, not with {describe(torch)}")
        # A source tree that the user names may be a fork that lifts the limit.
        if cuda and not release.location and not admits(rules.cuda, cuda):
            note = f": {companion.note}" if companion.note else ""
            return Misfit("cuda", f"{release} needs CUDA {rules.cuda}{note}")
        return None

    def _wheels(self, release: Release, torch: Build, strict: bool) -> Iterator[Pick | Misfit]:
        if release.location:
            wheel = self.sample_wheel(release)
            places = iter([[Offer(wheel, "the given file")] if wheel else []])
        else:
            assert release.version
            places = self.files.offers(
                release.companion, release.version, torch, release.distribution, release.liked
            )
        for offers in places:
            ranked = [(rank, offer) for offer in offers if (rank := self.host.rank(offer.file)) is not None]
            for _, offer in sorted(ranked, key=lambda pair: (pair[1].file.yanked, pair[0])):
                yield self._judge_wheel(release, offer, torch, strict)
            if offers and not ranked and (misfit := self._not_installable(release, offers)):
                yield misfit

    def _not_installable(self, release: Release, offers: list[Offer]) -> Misfit | None:
        host = self.host
        for offer in offers:
            if needed := host.glibc_needed(offer.file):
                return Misfit("glibc", f"the wheel of {release} needs glibc {needed}, not {host.glibc_text}")
        if any(host.platform in platforms_of(platform_tag_of(offer.file.filename)) for offer in offers):
            return Misfit("python", f"{release} has no wheel for Python {host.python}")
        return None

    def _judge_wheel(self, release: Release, offer: Offer, torch: Build, strict: bool) -> Pick | Misfit:
        if misfit := self._forbidden(release, offer.distribution, offer.file):
            return misfit
        pick, cuda = self.tie_wheel(release, offer, torch), cuda_of(torch)
        if isinstance(pick, Misfit) or cuda is None or not self.devices:
            return pick
        if not self.context.may_read(pick.name, offer.file):
            return Misfit("source", f"{pick} is large, and was not read")
        verdicts, evidence = measured_verdicts(self.context, pick.name, offer.file, self.devices, cuda)
        pick = replace(
            pick, verdicts=verdicts, evidence=evidence, compromises={**pick.compromises, **costs(verdicts)}
        )
        if release.companion.compiles_on_first_use and not verdicts:
            pick = self._compiling_on_first_use(pick, torch)
        if refused := refusal(pick.verdicts, strict=strict):
            device, verdict = refused
            runs = "does not run" if verdict.runs is Runs.NO else "is not known to run natively"
            return Misfit(
                "driver" if verdict.driver_at_fault else "gpu",
                f"{pick} {runs} on {device.gpu}: {verdict.reason}",
            )
        return pick

    def _forbidden(self, release: Release, name: str, file: DistFile | None) -> Misfit | None:
        """Return what the user's settings say against a file or, without one, against a source tree."""
        if file and file.is_wheel:
            reason = self.restrictions.against_wheel(name)
        else:
            reason = self.restrictions.against_source(name)
        if file and not (reason or release.location):
            reason = self.family.catalog.against_upload(name, file)
        what = file.filename if file else f"the source of {release}"
        return Misfit("dependency", f"{what} cannot be used: {reason}") if reason else None

    def tie_wheel(self, release: Release, offer: Offer, torch: Build) -> Pick | Misfit:
        """Whether a wheel goes with a torch, whatever the GPUs."""
        file, cuda = offer.file, cuda_of(torch)
        label = f"{offer.distribution} {file.version}"
        if misfit := tag_against(label, file, torch):
            return misfit
        metadata = self.context.client.metadata(file)
        if not self.host.has_python(metadata.requires_python):
            return Misfit(
                "python", f"{label} needs Python {metadata.requires_python}, not {self.host.python}"
            )
        requires = self._requirements(release, metadata.requires_dist, file)
        for requirement in (r for r in requires if r.name.lower() == "torch"):
            specifier, local = split_local(requirement.specifier)
            if not specifier.contains(torch.version, prereleases=True):
                return Misfit("torch", f"{label} needs {requirement}")
            if local and not torch.label.endswith(f"+{local}"):
                return Misfit("cuda", f"{label} needs {requirement}")
        pick = Pick(
            release.companion.name,
            offer.distribution,
            release.version,
            file.version,
            file=file,
            location=release.location or (location_of(file) if offer.host else None),
            requires=requires,
            extras=release.extras,
            reason=f"wheel from {offer.host}" if offer.host else "wheel from the package index",
        )
        linkage = self._linkage(file)
        if linkage.cuda_major and (cuda is None or linkage.cuda_major != cuda.major):
            return Misfit("cuda", f"the wheel of {label} is built for CUDA {linkage.cuda_major}")
        if linkage.torch_abi == "cxx":
            tied = tied_by_abi(pick, offer, linkage, torch, self.family.catalog)
            if isinstance(tied, Misfit):
                return tied
            pick = tied
        if not offer.made_for_torch and not linkage.torch_abi:
            pick = self._with_support(pick, release, torch)
        return pick if linkage.torch_abi else replace(pick, unbundled=linkage.unbundled)

    def _linkage(self, file: DistFile) -> Linkage:
        try:
            return self.context.reader.linkage(file)
        except (DamagedFileError, NetworkError) as error:
            if not is_unreadable(error, self.context):
                raise
            return Linkage()  # reading its code fails the same way, which makes the verdict `unknown`

    def _from_source(self, release: Release, torch: Build) -> Pick | Misfit:
        companion = release.companion
        found = self._source(release)
        if found is None:
            return self._no_wheel(release, torch)
        location, sdist = found
        if not location.editable and (misfit := self._forbidden(release, companion.name, sdist)):
            return misfit
        if sdist and not self.host.has_python(sdist.requires_python):
            return Misfit("python", f"{release} needs Python {sdist.requires_python}, not {self.host.python}")
        requires = self._requirements(release, self._source_requires(release, location), None)
        for requirement in (r for r in requires if r.name.lower() == "torch"):
            if not split_local(requirement.specifier)[0].contains(torch.version, prereleases=True):
                return Misfit("torch", f"{release} needs {requirement}")
        pick = Pick(
            companion.name, companion.name, release.version, str(release.version or ""), requires=requires
        )
        pick = self._with_support(replace(pick, extras=release.extras), release, torch)
        if rules_for(release).pure or companion.compiles_on_first_use:
            pick = replace(
                pick, file=sdist, location=None if sdist else location, reason="installs as Python"
            )
            return self._compiling_on_first_use(pick, torch) if companion.compiles_on_first_use else pick
        return self._compiled(pick, release, torch, location, is_sdist=sdist is not None)

    def _compiled(
        self, pick: Pick, release: Release, torch: Build, location: Location, *, is_sdist: bool
    ) -> Pick | Misfit:
        cuda = cuda_of(torch)
        if cuda and not self.devices:
            return Misfit("gpu", f"{release} must be compiled, and no GPU was named to compile it for")
        if cuda is None and torch.variant != "cpu":
            return Misfit(
                "cuda", f"{release} must be compiled, and gpuenv does not compile for {torch.variant}"
            )
        capabilities = sorted({device.capability for device in self.devices}) if cuda else []
        ref = f" at {location.ref}" if location.ref else ""
        origin = "its sdist" if is_sdist else redact(location.url) + ref
        pick = replace(
            pick,
            source="build",
            location=location,
            verdicts=dict.fromkeys(
                self.devices if cuda else (), Verdict(Runs.NATIVE, "it is compiled for it")
            ),
            reason=f"compiled for {listing(capabilities) or 'the CPU'} from {origin}",
        )
        from gpuenv.builder.toolchain.feasibility import can_compile

        if cuda and not can_compile(cuda, capabilities, self.host.platform, self.context.client.sources):
            warning = (
                f"compiling {pick} needs a CUDA {cuda.major} toolkit, which gpuenv cannot find or fetch here"
            )
            pick = replace(pick, compromises={**pick.compromises, Cost.NO_TOOLCHAIN: warning})
        return pick

    def _no_wheel(self, release: Release, torch: Build) -> Misfit:
        companion = release.companion
        kind = "CUDA" if cuda_of(torch) else torch.variant
        turned_off = self.files.is_turned_off(companion)
        skipped = ", unless on its own index, which is turned off" if turned_off else ""
        return Misfit("source", f"{release} has no fitting {kind} wheel for {self.host.platform}{skipped}")

    def _source(self, release: Release) -> tuple[Location, DistFile | None] | None:
        companion = release.companion
        if release.location:
            return None if release.location.kind == "wheel" else (release.location, None)
        if release.version is None or release.distribution not in (None, companion.name):
            return None
        found = self.files.source(companion, release.version)
        return found if found and (companion.sdist or found[1] is None) else None

    def _source_requires(self, release: Release, location: Location | None) -> tuple[str, ...]:
        """From the data where it speaks for this source, so that resolving needs no clone."""
        known = rules_for(release).requires
        given = release.location
        official = given is None or self.context.companions.find_by_repository(given.url) is release.companion
        if known is not None and official:
            return known
        return self.context.source_info(location).requires if location else ()

    def _requirements(
        self, release: Release, lines: tuple[str, ...], wheel: DistFile | None
    ) -> tuple[Requirement, ...]:
        name = release.companion.name
        distribution = wheel.filename.partition("-")[0] if wheel else name
        found = self.host.applicable(distribution, (*lines, *release.companion.also_requires), release.extras)
        return tuple({str(r): r for r in found if self.context.stack_name(r.name) != name}.values())

    def _with_support(self, pick: Pick, release: Release, torch: Build) -> Pick:
        rules = rules_for(release)
        found = {}
        if not admits(rules.tested, torch.version):
            found[Cost.UNTESTED] = (
                f"{pick} is known to work with torch{rules.tested}, not with {torch.version}"
            )
            if not admits(rules.likely, torch.version):
                found[Cost.NEVER_COMPILED] = ""
        return replace(pick, compromises={**pick.compromises, **found})

    def _compiling_on_first_use(self, pick: Pick, torch: Build) -> Pick:
        cuda = cuda_of(torch)
        if cuda is None:
            return pick
        reason = f"it compiles on first use, with a CUDA {cuda.major} nvcc (see `gpuenv build --print-env`)"
        return replace(
            pick, verdicts=dict.fromkeys(self.devices, Verdict(Runs.UNKNOWN, reason)), evidence="none"
        )


def _worst_cost(pick: Pick) -> int:
    """The lower, the worse."""
    return min(pick.compromises, default=len(Cost))
