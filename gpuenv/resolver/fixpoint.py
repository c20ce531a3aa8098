"""The loop between the GPU stack and the ordinary packages, on one platform.

resolvelib chooses the stack and uv completes the tree. Each limit on the stack that turns up there goes back
to resolvelib, and each release whose limits cannot be met goes back to uv, until nothing changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuenv.base.errors import NetworkError
from gpuenv.data.known_issues import Effect, Issue, judge
from gpuenv.index.catalog import FAMILY
from gpuenv.index.uv.compile import Job, Stub, Tree, Uv, UvFailure, requirement_line
from gpuenv.model.request import Request
from gpuenv.model.restrictions import ALL
from gpuenv.resolver.candidates import runtime
from gpuenv.resolver.candidates.followers import FamilyPicker, clash, limits_of
from gpuenv.resolver.candidates.framework import cuda_of
from gpuenv.resolver.classify import Demand, adopt, read_demand
from gpuenv.resolver.model import Need, Pick, Query, Stack, is_pin, unsettled
from gpuenv.resolver.policy import Chooser
from gpuenv.resolver.required_hashes import trusted_sources
from gpuenv.resolver.transitive import Dependents

MAX_ROUNDS = 80


class Conflict(Exception):
    """No solution. Either the stack's `query` cannot be met, or uv's `failure` says why."""

    def __init__(self, solver: Solver, query: Query, failure: UvFailure | None = None) -> None:
        self.chooser = solver.chooser
        self.tree = solver.tree
        self.query = query
        self.failure = failure


@dataclass(frozen=True)
class Solution:
    demand: Demand
    query: Query
    """The demand's, with the limits that the tree added."""
    stack: Stack | None
    tree: Tree | None
    """None where uv could not be asked."""
    held_back: Mapping[str, list[Need]] = field(default_factory=dict)
    """By ordinary package: what a newer release of it needed, and could not have."""
    warnings: tuple[str, ...] = ()
    issues: tuple[Issue, ...] = ()
    """The known ones that could not be avoided."""
    requires: Mapping[str, tuple[Requirement, ...]] = field(default_factory=dict)
    """By ordinary package that depends on the stack: all its requirements."""

    @property
    def is_partial(self) -> bool:
        return any(issue.effect is Effect.PARTIAL for issue in self.issues)


class Solver:
    def __init__(
        self, chooser: Chooser, request: Request, *, hashes: bool = False, lowest: bool = False
    ) -> None:
        """With `lowest`, each ordinary package that is asked for gets its oldest admitted release."""
        self.lowest = lowest
        self.chooser = chooser
        self.context = chooser.context
        self.host = chooser.family.host
        self.request = request
        self.uv = Uv(self.context.client, self.host, hashes=hashes)
        self.dependents = Dependents(self.context, self.host, self.uv)
        self.limits: dict[str, list[Need]] = {}
        self.rejected: dict[tuple[str, Version | None], str] = {}
        self.excluded: dict[str, list[str]] = {}
        self.held_back: dict[str, list[Need]] = {}
        self.waived: set[Need] = set()
        """Limits that a package only checks on import, and that nothing could meet."""
        self.averted: list[Issue] = []
        """Known issues between ordinary packages, whose limits uv is given."""
        self.departed: set[str] = set()
        self.swinging: set[str] = set()
        self.tree: Tree = {}
        self.first_failure: UvFailure | None = None

    def solve(self, *, stack_is_enough: bool = False) -> Solution:
        """With `stack_is_enough`, uv is not asked about a request for nothing but torch's family."""
        for _ in range(MAX_ROUNDS):
            self.context.check_deadline()
            demand = read_demand(self.context, self.host, self.request)
            query = self._query(demand, self.limits)
            stack = self._choose(query)
            only_family = not demand.ordinary and all(need.in_family for need in query.needs if need.required)
            if stack_is_enough and only_family:
                return Solution(demand, query, stack, None, issues=self._torch_issues(query, stack))
            if stack:
                stack = self.chooser.complete(stack)
                if self.chooser.misnamed(stack):
                    continue
                extras = runtime.from_torch_index(self.chooser.family, stack)
                stack = replace(stack, picks={**stack.picks, **{pick.name: pick for pick in extras}})
                if self.uv.hashes:
                    runtime.prefetch_triton(self.context.client, stack)
            job = self._job(demand, query, stack)
            try:
                self.tree = self._compile(job, only_family)
            except UvFailure as failure:
                self._learn_from_failure(failure, job, demand, query, stack)
                continue
            except NetworkError as error:
                if not only_family or self.uv.hashes:
                    raise
                warning = f"the ordinary dependencies are not listed: {error.message}"
                issues = self._torch_issues(query, stack)
                return Solution(demand, query, stack, None, warnings=(warning,), issues=issues)
            if not self._learn_from_tree(job, demand, stack):
                issues = self._issues(job, stack)
                if self._learn_from_issues(issues, query):
                    continue
                warnings = (*self.uv.warnings(job), *self.dependents.warnings(self.tree))
                requires = self.dependents.requires
                return Solution(demand, query, stack, self.tree, self.held_back, warnings, issues, requires)
        raise unsettled(MAX_ROUNDS, self.first_failure.details if self.first_failure else ())

    def _compile(self, job: Job, only_family: bool) -> Tree:
        error = self.chooser.family.catalog.pypi_error
        if only_family and error and not self.context.client.sources.offline:
            raise error  # uv would only wait for the same index
        return self.uv.compile(job) if job.requirements else {}

    def _query(self, demand: Demand, limits: Mapping[str, list[Need]]) -> Query:
        learnt = (need for needs in limits.values() for need in needs)
        return replace(demand.query, needs=(*demand.query.needs, *learnt), rejected=dict(self.rejected))

    def _choose(self, query: Query) -> Stack | None:
        if not any(need.required for need in query.needs):
            return None
        if stack := self.chooser.choose(query):
            return stack
        raise Conflict(self, replace(query, rejected={}), self.first_failure if self.rejected else None)

    def _job(self, demand: Demand, query: Query, stack: Stack | None) -> Job:
        names = [*FAMILY, *(name for companion in self.context.companions for name in companion.names)]
        stubs = dict.fromkeys(names, Stub())
        picks = [pick for pick in stack.picks.values() if pick.source != "bundled"] if stack else []
        for pick in picks:
            stubs[pick.distribution] = Stub(pick.label or "0", tuple(map(str, pick.requires)))
        asked = [need for need in demand.query.needs if need.required]
        wanted = {need.name for need in asked}
        # Followers need torch even where, as with torchaudio 2.11, their metadata forgets it.
        wanted |= {"torch"} if any(need.in_family and need.required for need in query.needs) else set()
        requirements = [
            *map(requirement_line, demand.ordinary),
            *(pick.distribution for pick in picks if pick.name in wanted),
            *runtime.still_wanted([wish for wish, required in demand.runtime.items() if required], stack),
        ]
        constraints = [requirement_line(wish._replace(extras=())) for wish in demand.constraints]
        constraints += [str(issue.needs) for issue in self.averted]
        constraints += [
            name + ",".join(f"!={v}" for v in versions) for name, versions in self.excluded.items()
        ]
        # A limit that the search let the user's pin overrule is left out.
        overruled = self._torch_issues(query, stack)
        constraints += [
            str(issue.needs)
            for issue in (self.chooser.family.issues(stack.torch) if stack else ())
            if issue.needs and issue not in overruled
        ]
        pinned = {
            str(wish.name): part.version
            for wish in demand.runtime
            for part in SpecifierSet(wish.specifier)
            if is_pin([part])
        }
        preferred = {name: v for name, v in {**query.preferred, **pinned}.items() if name not in stubs and v}
        return Job(
            tuple(requirements),
            stubs,
            # Nothing else compares ROCm's or a nightly's triton with what other packages ask of it.
            frozenset(name for name in stubs if not self.context.stack_name(name)),
            tuple(constraints),
            preferred,
            self._options(demand, picks),
            buildable=trusted_sources(self.context, self.host, (*demand.ordinary, *demand.constraints)),
        )

    def _options(self, demand: Demand, picks: Iterable[Pick]) -> tuple[str, ...]:
        options = ["--prerelease=allow"] * self.request.pre + ["--resolution=lowest-direct"] * self.lowest
        if cutoff := self.request.exclude_newer:
            restrictions = self.context.client.sources.restrictions

            def users(name: str) -> str | None:
                found = restrictions.cutoff(name)
                return found.moment if found else None

            # These options replace the user's own cut-off in uv, so they must not be later than it.
            if own := users(ALL):
                cutoff = min(cutoff, datetime.fromisoformat(own))
            options.append(f"--exclude-newer={cutoff.isoformat()}")
            pins = {name for name, specifier in demand.query.ordinary.items() if is_pin(specifier)}
            pins |= {
                canonicalize_name(r.name) for pick in picks for r in pick.requires if is_pin(r.specifier)
            }
            options += [f"--exclude-newer-package={name}={users(name) or 'false'}" for name in sorted(pins)]
        return tuple(options)

    def _learn_from_failure(
        self, failure: UvFailure, job: Job, demand: Demand, query: Query, stack: Stack | None
    ) -> None:
        if (name := failure.unbuildable) and not self.context.stack_name(name):
            adopt(self.context, name, sdist=True)
            return
        self.first_failure = self.first_failure or failure
        picks = list(stack.picks.values()) if stack else []
        blamed = [pick for pick in reversed(picks) if pick.version and failure.mentions(pick.distribution)]
        if stack and not blamed:
            issues = self.chooser.family.issues(stack.torch)
            if any(issue.needs and failure.mentions(issue.needs.name) for issue in issues):
                blamed = [stack.picks["torch"]]
        if blamed and self._resolves_without_stack(job, demand):
            for version in (blamed[0].version, *self._clashing_alike(blamed[0], picks, query)):
                self.rejected[blamed[0].name, version] = " ".join(failure.details[:1])
            self.limits.pop(blamed[0].name, None)
            return
        for name, needs in self.held_back.items():
            if failure.mentions(name):
                raise Conflict(self, self._query(demand, {**self.limits, name: needs}))
        causes = [
            str(i._replace(found=None)) for i in self.averted if i.needs and failure.mentions(i.needs.name)
        ]
        if causes:
            failure = UvFailure(failure.message, details=[*causes, *failure.details])
        raise Conflict(self, query, failure)

    def _clashing_alike(self, pick: Pick, picks: list[Pick], query: Query) -> Iterator[Version | None]:
        """The next releases that clash with the other companions too. Each would cost a wheel's reading."""
        limits = limits_of(other for other in picks if other is not pick and other.name not in FAMILY)
        if pick.name in FAMILY or not clash(pick, pick.requires, limits):
            return
        needs = [need for need in query.needs if need.name == pick.name]
        for release in self.chooser.search(query).releases(pick.name, needs):
            if release.version and pick.version and release.version < pick.version:
                if not clash(release, self.chooser.fitter.declared(release), limits):
                    return
                yield release.version

    def _resolves_without_stack(self, job: Job, demand: Demand) -> bool:
        """If not, trying other stacks is futile."""
        alone = self._job(demand, demand.query, None)
        try:
            self.uv.compile(replace(alone, requirements=tuple(map(requirement_line, demand.ordinary))))
        except UvFailure:
            return False
        return True

    def _learn_from_tree(self, job: Job, demand: Demand, stack: Stack | None) -> bool:
        """Whether anything new turned up."""
        found = {
            name: [need for need in needs if need not in self.waived]
            for name, needs in self.dependents.needs(self.tree, job).items()
        }
        if adopted := {name for name in found if self.context.stack_name(name)}:
            self.limits = {name: needs for name, needs in self.limits.items() if name not in adopted}
            return True
        for pick in stack.picks.values() if stack else ():
            needs = self.context.needs_in(pick.requires, str(pick)) if pick.name not in FAMILY else []
            if unmet := [
                need for need in needs if need in self.limits.get(pick.name, ()) or not _meets(stack, need)
            ]:
                found[pick.name] = unmet
        # A package that has left the tree keeps its limits, or the stack could swing back to it. What it
        # brought in goes with it, unless that has brought the package back before.
        self.swinging |= self.departed & set(found)
        self.departed |= set(self.limits) - set(found)
        limits = {
            name: [need._replace(required=need.required and name in self.swinging) for need in needs]
            for name, needs in self.limits.items()
            if name not in found
        }
        if all(_meets(stack, need) for needs in found.values() for need in needs):
            # A limit that has changed or lapsed may no longer hold the stack where it is.
            loosened = any((limits | found)[name] != needs for name, needs in self.limits.items())
            self.limits = limits | found
            return loosened
        for name in sorted(found, key=lambda name: self._priority(name, found[name], demand)):
            if self.chooser.can_meet(self._query(demand, {**limits, name: found[name]})):
                limits[name] = found[name]
            elif not self._waive(name, found[name], demand, limits):
                self._hold_back(name, found[name], demand, limits, stack)
        self.limits = limits
        return True

    def _waive(self, name: str, needs: list[Need], demand: Demand, limits: Mapping[str, list[Need]]) -> bool:
        """Set aside the known issues' limits that can be done without, unless an older release helps."""
        checked = {need for need in needs if need.effect}
        floors = [need.floor() if need in checked else need for need in needs]
        if not checked or not (
            self._is_fixed(name, demand)
            or self.chooser.can_meet(self._query(demand, {**limits, name: floors}))
        ):
            return False
        bearable = {need for need in checked if need.effect and not demand.query.refuses(need.effect)}
        if not bearable:
            raise Conflict(self, self._query(demand, {**limits, name: needs}))
        self.waived |= bearable
        return True

    def _learn_from_issues(self, issues: Iterable[Issue], query: Query) -> bool:
        """Return whether an ordinary package turned out to need a limit on another."""
        new = [
            issue
            for issue in issues
            if issue.needs and not self.context.stack_name(issue.needs.name)
            if query.refuses(issue.effect) and issue not in self.averted
        ]
        self.averted += new
        return bool(new)

    def _torch_issues(self, query: Query, stack: Stack | None) -> tuple[Issue, ...]:
        """Return those that are certain before uv has chosen the ordinary packages."""
        return tuple(FamilyPicker(self.chooser.family, query).issues(stack.torch)) if stack else ()

    def _issues(self, job: Job, stack: Stack | None) -> tuple[Issue, ...]:
        versions = {name: job.stubs.get(name, node).version for name, node in self.tree.items()}
        issues = list(self.dependents.issues(self.tree, job, versions))
        if stack and "torch" in self.tree:
            setting = self.chooser.family.setting._replace(cuda=cuda_of(stack.torch))
            issues += judge("torch", stack.torch.version, setting, beside=versions)
        return tuple(issues)

    def _priority(self, name: str, needs: list[Need], demand: Demand) -> tuple[bool, bool, bool]:
        """Pins cannot move, and older releases lower a floor but seldom lift a cap."""
        capped = any(part.operator in ("<", "<=", "==", "~=") for need in needs for part in need.specifier)
        only_checked = not any(need.required for need in needs)  # these give way to any dependency
        return only_checked, not self._is_fixed(name, demand), not capped

    def _is_fixed(self, name: str, demand: Demand) -> bool:
        node = self.tree.get(name)
        return bool(node and node.location) or is_pin(demand.query.ordinary.get(name, SpecifierSet()))

    def _hold_back(
        self,
        name: str,
        needs: list[Need],
        demand: Demand,
        limits: Mapping[str, list[Need]],
        stack: Stack | None,
    ) -> None:
        if stack and name in stack.picks:
            self.rejected[name, stack.picks[name].version] = f"it needs {needs[0]}"
            return
        if self._is_fixed(name, demand):
            raise Conflict(self, self._query(demand, {**limits, name: needs}))

        def fits(older: list[Need]) -> bool:
            return self.chooser.can_meet(self._query(demand, {**limits, name: older}))

        allowed = demand.query.ordinary.get(name, SpecifierSet())
        self.excluded.setdefault(name, []).extend(
            self.dependents.unfit_versions(name, self.tree[name], allowed, fits)
        )
        self.held_back.setdefault(name, needs)


def _meets(stack: Stack | None, need: Need) -> bool:
    pick = stack.picks.get(need.name) if stack else None
    return (
        pick is not None
        and pick.source != "bundled"
        and need.admits(pick.version)
        and need.extras <= pick.extras
        and (need.distribution in (None, pick.distribution))
        and (need.local is None or pick.label.lower().endswith(f"+{need.local}"))
        and (need.location is None or pick.location is not None)
    )
