"""The shortest chain of facts that shows why no stack exists."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

from packaging.utils import canonicalize_name

from gpuenv.base.text import listing
from gpuenv.compat import Runs, judge
from gpuenv.index.catalog import FAMILY, Build
from gpuenv.model.fleet import describe_group
from gpuenv.model.target import Device
from gpuenv.model.variants import is_variant
from gpuenv.resolver.candidates.framework import carries_tag, cuda_of
from gpuenv.resolver.candidates.verdicts import refusal
from gpuenv.resolver.model import Misfit, Need, Query, Release, describe
from gpuenv.resolver.policy import Chooser

_RELEASES_TRIED = 40
_RELEASES_SHOWN = 3


class Reason(NamedTuple):
    message: str
    details: tuple[str, ...] = ()
    about_python: bool = False
    holds_for_any_file: bool = False
    premises: tuple[str, ...] = ()
    """Those of `details` that only lead up to the cause."""

    def after(self, facts: Sequence[str]) -> Reason:
        return self._replace(details=(*facts, *self.details), premises=(*facts, *self.premises))


def minimal_core(chooser: Chooser, query: Query) -> Query:
    """`query` with only the needs and pins without which it could be met. torch's own are dropped last."""
    needs = list(query.needs)
    for need in sorted(query.needs, key=lambda need: (need.name == "torch", need.in_family, need.by is None)):
        rest = [other for other in needs if other is not need]
        if not chooser.can_meet(replace(query, needs=tuple(rest))):
            needs = rest
    core = replace(query, needs=tuple(needs), ordinary={})
    if not query.ordinary or not (stack := chooser.choose(core)):
        return core
    picks = chooser.complete(stack).picks.values()
    likely = {"numpy", *(canonicalize_name(r.name) for pick in picks for r in pick.requires)}
    pins = dict(query.ordinary)
    if not chooser.can_meet(replace(core, ordinary={name: pins[name] for name in likely & set(pins)})):
        pins = {name: pins[name] for name in pins if name in likely}
    for name in list(pins):
        if not chooser.can_meet(replace(core, ordinary={key: pins[key] for key in pins if key != name})):
            del pins[name]
    return replace(core, ordinary=pins)


class Reasons:
    """Explains a minimal core."""

    def __init__(self, chooser: Chooser, core: Query) -> None:
        self.chooser = chooser
        self.family = chooser.family
        self.catalog = chooser.family.catalog
        self.host = chooser.family.host
        self.query = core
        self.search = chooser.search(core)

    def explain(self) -> Reason:
        needs = self.query.needs
        if self._no_torch_at_all():
            return self._family([Need("torch")])
        facts = [f"{need.by} needs {need}" for need in needs if need.by]
        companions = list(dict.fromkeys(need.name for need in needs if not need.in_family and need.required))
        if len(companions) > 1:
            return self._companions(companions).after(facts)
        return (self._companion(companions[0]) if companions else self._family(needs)).after(facts)

    def _no_torch_at_all(self) -> bool:
        """Then the companion that happens to be left in the core is not to blame."""
        needs = self.query.needs
        if any(need.in_family for need in needs):
            return False
        companions = (self.chooser.context.companions.find(need.name) for need in needs)
        uses_torch = any(companion and "torch" in companion.also_requires for companion in companions)
        return uses_torch and not self.chooser.can_meet(replace(self.query, needs=(Need("torch"),)))

    def _family(self, needs: Sequence[Need]) -> Reason:
        by_name = {name: [need for need in needs if need.name == name] for name in FAMILY}
        followers = [name for name in FAMILY[1:] if any(need.required for need in by_name[name])]
        for name in ("torch", *followers):
            may_be_bundled = name == "functorch" and not by_name[name][0].specifier
            if not may_be_bundled and (absent := self._absent(name, by_name[name])):
                return absent
        subject = _subject("torch", by_name["torch"])
        torches = list(self.family.torches(by_name["torch"], self.query))
        if not torches:
            return self._no_variant(subject, by_name["torch"])
        facts = []
        for name in followers:
            own = by_name[name]
            going = [
                t
                for t in torches
                if self.family.bundles(name, own, t) or self.family.follower(name, own, t, self.query)
            ]
            newest = next(self.family.followers(name, own, self.query), None)
            if newest and len(going) < len(torches):
                facts.append(f"{describe(newest)} goes with torch{self.catalog.torch_specifier(newest)}")
            if not going:
                others = listing(
                    [subject, *(_subject(n, by_name[n]) for n in followers[: followers.index(name)])]
                )
                message = f"no build of {_subject(name, own)} goes with {others}"
                return Reason(message, about_python=True).after(facts)
            torches = going
        if followers:
            subject = f"{subject} for {listing(_subject(name, by_name[name]) for name in followers)}"
        running = [t for t in torches if not ((cuda_of(t) or self.query.strict) and self._refused(t))]
        if running:
            misfit = self.search.picker.picks(running[0], needs)
            issues = self.search.picker.issues(running[0])
            if any(self.query.refuses(issue.effect) and not issue.needs for issue in issues):
                assert isinstance(misfit, Misfit)
                message = f"each build of {subject} that could run here has a known fault"
                details = (misfit.reason, *self._only_pypi())
                return Reason(message, details, about_python=misfit.aspect == "gpu").after(facts)
            why = (misfit.reason,) if isinstance(misfit, Misfit) else ()
            return Reason(f"no build of {subject} fits the other requirements", why).after(facts)
        return self._devices(subject, torches).after(facts)

    def _absent(self, name: str, needs: Sequence[Need]) -> Reason | None:
        """Whether the trouble is that no file exists, whatever the GPUs."""
        subject, host = _subject(name, needs), self.host
        if next(self.family.matching(name, needs, self.query), None):
            return None
        if located := next((need.location for need in needs if need.location), None):
            filename = located.url.rpartition("/")[2]
            return Reason(f"{filename} is not for Python {host.python} on {host.platform}", about_python=True)
        everything = [
            self.family.settled(b) if all(n.admits(b.version) for n in needs) else b
            for b in self.catalog.builds(name)
        ]
        released = [build for build in everything if all(need.admits(build.version) for need in needs)]
        if not released:
            if len([need for need in needs if need.specifier]) > 1:
                return Reason(f"no release of {name} meets {listing(needs)} at once")
            versions = sorted({build.version for build in everything if not build.version.is_prerelease})
            known = (
                f"its releases there go from {versions[0]} to {versions[-1]}"
                if versions
                else "the index has none"
            )
            return Reason(f"no release of {subject} has a wheel for {host.platform}", (known,))
        tagged = [build for build in released if all(carries_tag(build, need) for need in needs)]
        if not tagged:
            return Reason(f"{subject} does not exist for {host.platform}", self._variants_of(released))
        late = [self.catalog.against_upload(name, build.file) for build in tagged]
        if all(late):
            return Reason(f"{subject} is too new: {late[-1]}")
        if reason := self._glibc(subject, tagged):
            return reason
        if any(host.rank(build.file) is not None for build in tagged):
            return Reason(
                f"{subject} has only yanked releases or pre-releases", ("pin one exactly, or add `--pre`",)
            )
        details = (f"it has wheels for Python {_pythons(tagged)}",)
        message = f"{subject} has no wheel for Python {host.python} on {host.platform}"
        return Reason(message, details, about_python=True)

    def _glibc(self, subject: str, builds: Iterable[Build]) -> Reason | None:
        needed = min(filter(None, (self.host.glibc_needed(build.file) for build in builds)), default=None)
        return Reason(f"{subject} needs glibc {needed}, not {self.host.glibc_text}") if needed else None

    def _variants_of(self, builds: Iterable[Build]) -> tuple[str, ...]:
        names = sorted(
            {b.variant for b in builds if b.variant and is_variant(b.variant)},
            key=lambda v: (v[:2], len(v), v),
        )
        return (f"it is built for {listing(names)}", *self._only_pypi()) if names else self._only_pypi()

    def _only_pypi(self) -> tuple[str, ...]:
        unused = self.catalog.client.sources.torch_index is None
        return ("PyTorch's own index is turned off, so only PyPI's builds were considered",) * unused

    def _no_variant(self, subject: str, needs: Sequence[Need]) -> Reason:
        query, host = self.query, self.host
        if query.until and next(self.family.torches(needs, replace(query, until=None)), None):
            message = f"no release of {subject} for Python {host.python} had come out by {query.until}"
            return Reason(message, about_python=True)
        builds = [build for builds in self.family.matching("torch", needs, query) for build in builds]
        admitted = [b for b in self.catalog.builds("torch") if all(need.admits(b.version) for need in needs)]
        wanted = [b for b in admitted if (b.variant == query.variant if query.variant else cuda_of(b))]
        if reason := self._glibc(subject, wanted):
            return reason
        message = (
            f"{subject} has no {query.variant or 'CUDA'} build for Python {host.python} on {host.platform}"
        )
        return Reason(message, self._variants_of(builds), about_python=True)

    def _refused(self, torch: Build, device: Device | None = None) -> bool:
        verdicts = self.family.verdicts(torch)[0]
        chosen = {d: v for d, v in verdicts.items() if device in (None, d)}
        return refusal(chosen, strict=self.query.strict) is not None

    def _devices(self, subject: str, torches: list[Build]) -> Reason:
        """Blames one device if one is enough, else two, else all."""
        devices = self.family.devices
        serving = {device: [t for t in torches if not self._refused(t, device)] for device in devices}
        for device in devices:
            if not serving[device]:
                return self._device(subject, torches, device)
        pairs = (
            pair for pair in combinations(devices, 2) if not set(serving[pair[0]]) & set(serving[pair[1]])
        )
        blamed = next(pairs, tuple(devices))
        details = [f"{self._name(d, with_driver=True)} runs {_span(serving[d])}" for d in blamed]
        both = "both" if len(blamed) == 2 else "all of"
        message = f"no one build of {subject} runs on {both} {listing(map(self._name, blamed))}"
        return Reason(message, (*details, *self._only_pypi()))

    def _device(self, subject: str, torches: list[Build], device: Device) -> Reason:
        verdicts = {torch: self.family.verdicts(torch)[0].get(device) for torch in torches}
        close = [t for t in torches if (v := verdicts[t]) and (v.runs is not Runs.NO or v.driver_at_fault)]
        if close:
            torch = min(close, key=lambda torch: cuda_of(torch) or (0, 0))
            verdict = verdicts[torch]
            assert verdict
            natively = " natively" * (verdict.runs is not Runs.NO)
            message = (
                f"no build of {subject} runs{natively} on {self._name(device, with_driver=not natively)}"
            )
            return Reason(
                message, (f"{describe(torch)} comes closest, but {verdict.reason}", *self._only_pypi())
            )
        message = f"no build of {subject} runs on {self._name(device)}"
        return Reason(message, (self._where_code_is(torches, device), *self._only_pypi()), about_python=True)

    def _where_code_is(self, torches: list[Build], device: Device) -> str:
        """Which builds have the code for `device` that none of `torches` has."""
        capability = device.capability
        tables = (
            (build, self.catalog.code(build)) for build in self.catalog.builds("torch") if build.variant
        )
        having = sorted(
            (
                build
                for build, table in tables
                if table and judge(table.code, capability, None) is Runs.NATIVE
            ),
            key=lambda build: (build.version, cuda_of(build)),
        )
        versions = [torch.version for torch in torches]
        between = [build for build in having if min(versions) <= build.version <= max(versions)]
        if not having:
            return f"no build that gpuenv knows for {self.host.platform} has {capability} code"
        if between and self.query.variant and (own := self.family.verdicts(torches[0])[0].get(device)):
            return f"{describe(torches[0])} does not have {capability} code: {own.reason}"
        if between:
            return f"{describe(between[-1])} has {capability} code, but not for this Python or date"
        if having[-1].version < min(versions):
            return f"the last build with {capability} code is {describe(having[-1])}"
        first = next(build for build in having if build.version > max(versions))
        which = "first" if first is having[0] else "next"
        return f"the {which} build with {capability} code is {describe(first)}"

    def _name(self, device: Device, *, with_driver: bool = False) -> str:
        machines = self.chooser.target.machines
        owners = [
            machine for machine in machines if device.gpu in machine.gpus and machine.driver == device.driver
        ]
        place = f" in {describe_group(owners)}" if len(machines) > 1 else ""
        return f"{device.gpu}{place}" + (f" with {device.driver}" if with_driver and device.driver else "")

    def _companion(self, name: str) -> Reason:
        needs = [need for need in self.query.needs if need.name == name]
        family_needs = [need for need in self.query.needs if need.in_family]
        subject = _subject(name, needs)
        releases = list(self.search.releases(name, needs))
        companion = self.chooser.context.companions.find(name)
        assert companion
        if not releases:
            known = listing(companion.tagged_versions)
            details = [f"gpuenv knows the releases {known}"] if known else []
            if companion.unrelated_on_pypi:
                details.append(f"`{name}` on PyPI is {companion.unrelated_on_pypi}, and is never used")
            return Reason(f"no release of {name} meets {listing(needs)}", tuple(details))
        others = [str(need) for need in family_needs if need.specifier or need.local]
        beside = f"with {listing(others)} " if others else ""
        message = f"no release of {subject} works {beside}on {self._target()}"
        reasons = [self.release(release, family_needs) for release in islice(releases, _RELEASES_TRIED)]
        telling = _unlike(reasons)[:_RELEASES_SHOWN]
        details = [detail for reason in telling for detail in reason.details]
        details += ["its other releases do no better"] * (len(releases) > len(telling))
        may_help = not all(reason.holds_for_any_file for reason in reasons)
        turned_off = may_help and self.chooser.fitter.files.is_turned_off(companion)
        if turned_off and not any("turned off" in detail for detail in details):
            details.append(f"{name}'s own wheel index is turned off")
        return Reason(message, tuple(dict.fromkeys(details)), any(reason.about_python for reason in telling))

    def release(self, release: Release, family_needs: list[Need]) -> Reason:
        """Why one release of a companion cannot be had: details only, for the caller's message."""
        if misfit := self.chooser.fitter.rule_against(release):
            return Reason("", (misfit.reason,), misfit.aspect == "python", holds_for_any_file=True)
        declared = self.search.get_dependencies(release)
        needs = [*family_needs, *(need for need in declared if need.in_family and not need.release)]
        torches = list(self.search.torches(needs))
        if not torches:
            reason = self._family(needs)
            limits = [need for need in declared if need.in_family and need.specifier]
            facts = [f"{release} needs {listing(limits)}"] if limits else []
            if not any(need.in_family and need.required for need in needs):
                facts.append(f"{release} does not use torch, but gpuenv chooses its CUDA by torch's builds")
            # A follower's range says little beside the reason why no such torch runs.
            cause = sorted(reason.details, key=lambda detail: detail in reason.premises)
            cause = [detail for detail in cause if detail not in self._only_pypi()] or cause
            return Reason("", (*facts, reason.message, *cause[:1]), reason.about_python)
        results = [self.search.fit(release, torch) for torch in torches]
        misfits = [result for result in results if isinstance(result, Misfit)]
        if len(misfits) == len(results):
            misfit = max(misfits, key=lambda misfit: misfit.depth)
            context = [f"the best torch for it here is {describe(torches[0])}"] * (misfit.aspect == "cuda")
            return Reason(
                "",
                (misfit.reason, *context),
                about_python=misfit.aspect == "python",
                holds_for_any_file=misfit.aspect == "dependency",
            )
        for need in (need for need in declared if not need.in_family):
            inner = replace(self.query, needs=(*needs, need))
            if not self.chooser.can_meet(inner):
                reason = Reasons(self.chooser, inner)._companion(need.name)
                return Reason("", (f"{release} needs {need}", *reason.details[:2]), reason.about_python)
        return Reason(
            "",
            (f"{release} needs {listing(n for n in declared if not n.release)}, which do not fit together",),
        )

    def _companions(self, names: list[str]) -> Reason:
        details = []
        for name in names:
            alone = [need for need in self.query.needs if need.name == name or need.in_family]
            if stack := self.chooser.choose(replace(self.query, needs=tuple(alone))):
                details.append(f"by itself, {stack.picks[name]} would get {stack}")
        subjects = (
            _subject(name, [need for need in self.query.needs if need.name == name]) for name in names
        )
        return Reason(f"no one torch goes with {listing(subjects)} on {self._target()}", tuple(details))

    def _target(self) -> str:
        devices = self.family.devices
        if len(devices) > 2:
            return "all these GPUs"
        return (
            listing(self._name(device, with_driver=True) for device in devices) or "a machine without a GPU"
        )


def _unlike(reasons: Iterable[Reason]) -> list[Reason]:
    """The first of each set of reasons that read the same but for their numbers."""
    by_wording: dict[str, Reason] = {}
    for reason in reasons:
        by_wording.setdefault(re.sub(r"\d[\w.+]*", "", " ".join(reason.details)), reason)
    return list(by_wording.values())


def _subject(name: str, needs: Sequence[Need]) -> str:
    """`torch>=2,<3`: the name once, then the limits of all its needs."""
    limits = (str(need._replace(distribution=None))[len(name) :] for need in needs)
    return name + ",".join(dict.fromkeys(filter(None, limits)))


def _span(builds: Sequence[Build]) -> str:
    variants = sorted({build.variant or "" for build in builds}, key=lambda variant: (len(variant), variant))
    oldest, newest = min(b.version for b in builds), max(b.version for b in builds)
    versions = f"torch {oldest}" + (f" to {newest}" if newest != oldest else "")
    kinds = listing(variants, "or") if len(variants) < 4 else f"{variants[0]} to {variants[-1]}"
    return f"{versions}, in {kinds} builds"


def _pythons(builds: Iterable[Build]) -> str:
    minors = sorted({int(m) for build in builds for m in re.findall(r"-cp3(\d+)-", build.file.filename)})
    if not minors:
        return "of other versions"
    return f"3.{minors[0]} to 3.{minors[-1]}" if len(minors) > 1 else f"3.{minors[0]}"
