"""Turn a conflict into an error with its reason and the smallest changes that were checked to work."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

from gpuenv.base.errors import GpuenvError, NoSolutionError
from gpuenv.base.text import command_line, listing
from gpuenv.compat import DriverVersion, Gpu
from gpuenv.compat.drivers import has_dropped
from gpuenv.compat.environment import Rule
from gpuenv.compat.packages import CUDA_MAJORS, with_major
from gpuenv.data.tables import toolkits
from gpuenv.model.diagnostics import messages
from gpuenv.model.fleet import describe_group, group_machines
from gpuenv.model.request import InstallRequirement, Request
from gpuenv.model.target import Machine, Platform, PythonVersion, Target
from gpuenv.model.tree import Tree, ancestors
from gpuenv.resolver.candidates.verdicts import costs
from gpuenv.resolver.context import Context
from gpuenv.resolver.environment import solve
from gpuenv.resolver.explain.conflicts import Reasons, minimal_core
from gpuenv.resolver.explain.framework_conflicts import Reason
from gpuenv.resolver.model import Cost, Relaxed, Stack
from gpuenv.resolver.policy import Policy
from gpuenv.resolver.relax import relax, solve_on_each
from gpuenv.resolver.solution import Conflict, Solution
from gpuenv.settings.model import TORCH_INDEX

PYTHONS = tuple(PythonVersion(3, minor) for minor in range(6, 16))
_GLIBCS = (17, 28, 31, 34, 35, 39)
_LAST_LENIENT_GLIBC = (2, 40)
_WSL_GLIBC = (2, 35)
_GROUPS_SHOWN = 6
HINT_SECONDS = 45
_CAVEATS = {
    Cost.UNKNOWN: "as far as can be checked",
    Cost.JIT: "by compiling PTX",
    Cost.KNOWN_BAD: "with a known fault",
    Cost.UNTESTED: "on a torch that one package does not support",
}


def attempt(context: Context, request: Request, target: Target) -> Solution | None:
    """Solve for a hint, returning None on any failure."""
    try:
        return solve(Policy(context, target), request, stack_is_enough=True)
    except (Conflict, GpuenvError):
        return None


def refuse(
    policies: Sequence[Policy], request: Request, conflict: Conflict, command: str, options: Sequence[str]
) -> NoSolutionError:
    """Return the error for a conflict on one of the platforms, each of which has a policy."""
    policy = conflict.policy
    blamed: Sequence[str] = ()
    if fault := conflict.fault:
        blamed = [*fault.packages, *ancestors(conflict.tree, fault.packages)]
        reason = Reason(fault.message, _how_it_came(conflict.tree, fault.packages))
    elif conflict.failure:
        details = tuple(conflict.failure.details)
        reason = Reason(
            "the requirements cannot all be met", details, about_python=conflict.failure.about_python
        )
    else:
        core = minimal_core(policy, conflict.query)
        blamed, reason = (
            [constraint.source for constraint in core.constraints],
            Reasons(policy, core).explain(),
        )
    policy.context.repository.reporter.detail(f"looking for fixes, since {reason.message}")
    checked = Hints(policies, request, conflict, command, options)
    policy.context.deadline = time.monotonic() + HINT_SECONDS
    hints = list(checked.all(reason))
    if not hints:
        without = [*checked.under_wsl(), *checked.leaving_out(blamed)]
        hints = [*(checked.pins_and_python() if reason.about_python else ()), *without]
    if policy.context.is_late:
        hints.append(
            f"the search for fixes stopped after {HINT_SECONDS} s; a second run, or `--relax`, gets further"
        )
    catalog = policy.catalog
    unreached = [catalog.torch_index_error, catalog.pypi_error, *policy.companions.files.unreachable.values()]
    caveats = [f"this answer lacks an index: {error.message}" for error in unreached if error]
    if any(policy.context.repository.host_kind(gpu) == "jetson" for gpu in policy.target.gpus):
        hints.append("before JetPack 7, a Jetson needs NVIDIA's own torch wheel: pass its path or URL")
    assumed = [note for note in policy.target.notes if note.code == "assumed"]
    return NoSolutionError(
        reason.message,
        details=(*reason.details, *messages(assumed), *caveats),
        hints=hints or ["no one change of a pin, the driver or Python was found to help"],
    )


def _how_it_came(tree: Tree, names: Sequence[str]) -> tuple[str, ...]:
    """Return which packages bring these in."""
    lines = []
    for name in names:
        roots = [each for each in ancestors(tree, [name]) if not set(tree[each].parents) & set(tree)]
        if roots := roots or ancestors(tree, [name])[:1]:
            lines.append(f"{name} comes with {listing(f'{root} {tree[root].version}' for root in roots)}")
    return tuple(lines)


class Hints:
    def __init__(
        self,
        policies: Sequence[Policy],
        request: Request,
        conflict: Conflict,
        command: str,
        options: Sequence[str],
    ) -> None:
        self.policies = policies
        self.context = conflict.policy.context
        self.target = conflict.policy.target
        self.others = [policy.target for policy in policies if policy is not conflict.policy]
        self.request = request
        self.conflict = conflict
        self.command, self.options = command, options

    def all(self, reason: Reason) -> Iterator[str]:
        only_framework = not (self.conflict.failure or self.conflict.fault) and all(
            c.in_framework for c in self.conflict.query.constraints
        )
        yield from self._other_cuda()
        yield from self._by_mending()
        # These take one solve each, and other pins can take many: they come first if the time runs out.
        quick = list(self._options())
        if not self.conflict.failure:
            quick += self._apart()
            for fact, found in (("glibc", self._glibc()), ("driver", self._driver())):
                for version, hint in found:
                    if self._is_assumed(fact):  # the machine may well have it already, so no pin need move
                        yield f"{hint}; if the machine has it, add `--{fact} {version}`"
                    else:
                        quick.append(hint)
        yield from self._other_pins(self.policies, self.conflict)
        yield from quick
        if only_framework or reason.about_python:
            yield from self._python()
        if only_framework:
            yield from self._torch_index()

    def _other_cuda(self) -> Iterator[str]:
        """Yield the request with names and extras for another CUDA: `jax[cuda12]` for `jax[cuda13]`."""
        for major in CUDA_MAJORS if self.conflict.fault else ():
            reqs = tuple(_for_major(req, major) for req in self.request.requirements)
            changed = [new for new, old in zip(reqs, self.request.requirements, strict=True) if new != old]
            solution = changed and attempt(
                self.context, replace(self.request, requirements=reqs), self.target
            )
            if not solution or any((r.name, e) in solution.missing_extras for r in changed for e in r.extras):
                continue
            if any(req.origin or req.location or req.marker for req in reqs):
                yield f"this works: ask for {listing(f'`{req}`' for req in changed)} instead"
            else:
                yield f"this works: {command_line(['gpuenv', self.command, *map(str, reqs), *self.options])}"
            return

    def _by_mending(self) -> Iterator[str]:
        if self.request.mends or self.conflict.failure:
            return
        if stack := self._gives_everywhere(replace(self.request, mends=True)):
            yield f"`gpuenv install` gets {stack}, and mends its files so that it loads"
            older = "{}.{}".format(*min(self.target.glibc or _LAST_LENIENT_GLIBC, _LAST_LENIENT_GLIBC))
            yield f"to lock that, give `--glibc {older}`, and install the lock with gpuenv instead of pip"

    def _is_assumed(self, fact: str) -> bool:
        return all(fact in machine.assumed for machine in self.target.machines)

    def leaving_out(self, names: Sequence[str]) -> Iterator[str]:
        reqs = self.request.requirements
        for name in dict.fromkeys(names):
            rest = tuple(r for r in reqs if name not in (r.name, self.context.stack_name(r.name or "")))
            if not rest or rest == reqs:
                continue
            request = replace(self.request, requirements=rest)
            if stack := self._gives_everywhere(request):
                yield f"without {name} you get {stack}"
            elif relaxed := self._relaxed(request):
                yield f"without {name}, {_works(relaxed)} with `--relax`: {', '.join(relaxed.described())}"

    def _relaxed(self, request: Request) -> Relaxed | None:
        with suppress(GpuenvError):
            result = solve_on_each(self.policies, request)
            if isinstance(result, Conflict):
                return relax(self.policies, request, result)
        return None

    def under_wsl(self) -> Iterator[str]:
        if self.target.platform is Platform.WINDOWS_X86_64 and not self.others:
            linux = (
                replace(m, platform=Platform.LINUX_X86_64, glibc=_WSL_GLIBC) for m in self.target.machines
            )
            if stack := self._gives(replace(self.target, machines=tuple(linux))):
                yield f"Ubuntu 22.04 or newer under WSL gets {stack}"

    def _gives(self, target: Target) -> str | None:
        """Describe the stack that the request gets on another target, if any."""
        return _outcome(attempt(self.context, self.request, target))

    def _gives_everywhere(self, request: Request, python: PythonVersion | None = None) -> str | None:
        here, *others = (replace(t, python=python or t.python) for t in (self.target, *self.others))
        outcome = _outcome(attempt(self.context, request, here))
        return outcome if outcome and all(attempt(self.context, request, t) for t in others) else None

    def pins_and_python(self) -> Iterator[str]:
        """Yield a hint that changes both pins and Python, as old code on a new GPU often needs."""
        for python in (python for python in PYTHONS if python.minor > self.target.python.minor):
            policies = [Policy(self.context, replace(p.target, python=python)) for p in self.policies]
            try:
                result = solve_on_each(policies, self.request)
            except GpuenvError:
                return
            if isinstance(result, Conflict) and (hints := list(self._other_pins(policies, result, python))):
                yield from hints
                return

    def _other_pins(
        self, policies: Sequence[Policy], conflict: Conflict, python: PythonVersion | None = None
    ) -> Iterator[str]:
        try:
            relaxed = relax(policies, self.request, conflict)
        except GpuenvError:
            return
        if relaxed is None or not relaxed.moves:
            return
        reqs = (*relaxed.request.requirements, *relaxed.request.constraints)
        works = _works(relaxed)
        if python:
            moves = ", ".join(relaxed.described())
            yield f"{works}, and `--python-version {python} --relax` applies it: Python {python}, {moves}"
        elif any(req.origin or req.location or req.marker for req in reqs):
            yield f"{works}, and `--relax` applies it: {', '.join(relaxed.described())}"
        else:
            words = ["gpuenv", self.command, *map(str, reqs), *self.options]
            # That the GPU stack goes back is plain from the reason; nothing else explains the others.
            older = [req.name for req in relaxed.downgraded() if not self.context.stack_name(req.name or "")]
            caveat = f", with a downgrade of {listing(dict.fromkeys(older))}" if older else ""
            yield f"{works}{caveat}: {command_line(words)}"

    def _options(self) -> Iterator[str]:
        request = self.request
        without = {
            f"--variant {request.variant}": replace(request, variant=None),
            "--strict": replace(request, strict=False),
            "--exclude-newer": replace(request, exclude_newer=None),
        }
        for option, changed in without.items():
            if changed != request and (stack := self._gives_everywhere(changed)):
                yield f"without `{option}` you get {stack}"

    def _apart(self) -> Iterator[str]:
        groups = group_machines(self.target.machines)
        return self._machines_apart(groups) if len(groups) > 1 else self._gpus_apart(groups[0][0])

    def _machines_apart(self, groups: Sequence[Sequence[Machine]]) -> Iterator[str]:
        answers = [(group, self._gives(replace(self.target, machines=(group[0],)))) for group in groups]
        served = [(group, stack) for group, stack in answers if stack]
        hopeless = [machine for group, stack in answers if not stack for machine in group]
        elsewhere = (
            self._gives(replace(other, machines=(group[0],)))
            for other in self.others
            for group in group_machines(other.machines)
        )
        if not hopeless and all(elsewhere):
            yield "one lock for each group of machines works: add `--split`"
        elif hopeless and served:
            yield f"nothing serves {describe_group(hopeless)}; `--skip NAME` leaves a machine out"
        for group, stack in served[:_GROUPS_SHOWN]:
            yield f"{describe_group(group)} ({listing(dict.fromkeys(group[0].cuda_gpus))}) alone gets {stack}"

    def _gpus_apart(self, machine: Machine) -> Iterator[str]:
        kinds = list(dict.fromkeys(machine.cuda_gpus))
        alone = {gpu: self._gives(self._only(machine, [gpu])) for gpu in kinds if len(kinds) > 1}
        served = [gpu for gpu in alone if alone[gpu]]
        for gpu in served:
            others = [other for other in kinds if other != gpu]
            yield f"{gpu} alone gets {alone[gpu]}{self._how_to_hide(machine, others)}"
        unserved = [gpu for gpu in kinds if gpu not in served]
        for left_out in [unserved] if unserved else [[gpu] for gpu in kinds]:
            rest = [gpu for gpu in kinds if gpu not in left_out]
            if len(rest) > 1 and (stack := self._gives(self._only(machine, rest))):
                yield f"without {listing(left_out)} you get {stack}{self._how_to_hide(machine, left_out)}"

    def _only(self, machine: Machine, gpus: Sequence[Gpu]) -> Target:
        return replace(self.target, machines=(replace(machine, gpus=(*gpus, *machine.other_gpus)),))

    def _how_to_hide(self, machine: Machine, gpus: list[Gpu]) -> str:
        if not machine.local:
            return ""
        value = self.context.repository.visible_devices_without(gpus)
        return f": set CUDA_VISIBLE_DEVICES={value}, here and when you run" if value else ""

    def _may_help(self, *rules: Rule) -> bool:
        return self.conflict.fault is None or self.conflict.fault.rule in rules

    def _driver(self) -> Iterator[tuple[str, str]]:
        drivers = [device.driver for device in self.target.devices if device.driver]
        if not (drivers and self._may_help(Rule.DRIVER, Rule.OVERWRITE)):
            return
        windows, oldest = drivers[0].windows, min(driver.cuda for driver in drivers)
        newer = [toolkit for toolkit in toolkits() if toolkit.version > oldest]
        # PTX needs the toolkit's own driver; everything else, only the first of its major.
        steps = {t.oldest_driver(windows=windows, in_full=full) for t in newer for full in (False, True)}
        newest = reduce(with_driver, sorted(steps), self.target)
        if newest == self.target or not self._gives(newest):  # one solve instead of one for each driver
            return
        for version in sorted(steps):
            target = with_driver(self.target, version)
            if target != self.target and (stack := self._gives(target)):
                yield str(version), f"driver {version} or newer gets {stack}"
                return

    def _glibc(self) -> Iterator[tuple[str, str]]:
        have = self.target.glibc if self._may_help(Rule.GLIBC) else None
        for glibc in ((2, minor) for minor in _GLIBCS if have and minor > have[1]):
            machines = tuple(replace(m, glibc=max(m.glibc or glibc, glibc)) for m in self.target.machines)
            if stack := self._gives(replace(self.target, machines=machines)):
                version = f"{glibc[0]}.{glibc[1]}"
                yield version, f"glibc {version} or newer, as in a container, gets {stack}"
                return

    def _python(self) -> Iterator[str]:
        have = self.target.python
        for python in sorted(PYTHONS, key=lambda python: (abs(python.minor - have.minor), -python.minor)):
            if str(python) == str(have) or not self._may_lift_conflict(python):
                continue
            if stack := self._gives_everywhere(self.request, python):
                yield f"Python {python} gets {stack}: add `--python-version {python}`"
                return

    def _may_lift_conflict(self, python: PythonVersion) -> bool:
        """Return whether another Python is worth a run of uv: not if the stack's conflict remains on it."""
        if self.conflict.failure or self.conflict.fault:
            return True
        try:
            return Policy(self.context, replace(self.target, python=python)).can_meet(self.conflict.query)
        except GpuenvError:
            return False

    def _torch_index(self) -> Iterator[str]:
        settings = self.context.settings
        if settings.torch_index is None:
            # Offline, so the shipped data answers and the index that the user turned off is not contacted.
            offline = replace(settings, torch_index=TORCH_INDEX, offline=True)
            solution = attempt(
                Context(self.context.repository.with_settings(offline)), self.request, self.target
            )
            stack = solution.stack if solution else None
            if stack and any(s.build and s.location for s in stack.selections.values()):
                yield f"by gpuenv's data, {stack} runs: it is on PyTorch's index (`--torch-index`)"


def _for_major(req: InstallRequirement, major: int) -> InstallRequirement:
    if req.location or not req.name:
        return req
    return req._replace(
        name=with_major(req.name, major), extras=tuple(with_major(e, major) for e in req.extras)
    )


def _outcome(solution: Solution | None) -> str | None:
    if solution is None or solution.stack is None:
        return "a solution" if solution else None
    chosen = (
        c.name
        for c in solution.classified.query.constraints
        if c.required and not (c.in_framework or c.pinned)
    )
    selections = [solution.stack.selections[name] for name in dict.fromkeys(chosen)]
    stack = str(solution.stack) + (f" with {listing(selections)}" if selections else "")
    return ", ".join([stack, *_caveats(solution.stack)])


def _works(relaxed: Relaxed) -> str:
    caveats = _caveats(relaxed.stack)
    if relaxed.is_partial and _CAVEATS[Cost.KNOWN_BAD] not in caveats:
        caveats.append(_CAVEATS[Cost.KNOWN_BAD])
    return ", ".join(["this works", *caveats])


def _caveats(stack: Stack | None) -> list[str]:
    selections = stack.selections.values() if stack else ()
    made = {cost for selection in selections for cost in (*selection.compromises, *costs(selection.verdicts))}
    return [caveat for cost, caveat in _CAVEATS.items() if cost in made]


def with_driver(target: Target, version: DriverVersion) -> Target:
    """Return `target` with each older driver upgraded to `version`, if that supports its GPUs."""
    machines = []
    for group in group_machines(target.machines):
        machine, driver = group[0], group[0].driver
        capabilities = (gpu.capability for gpu in machine.gpus if gpu.capability)
        if driver and not any(has_dropped(version.branch, capability) for capability in capabilities):
            raised = toolkits().driver(version, windows=driver.windows)
            if (raised.cuda, raised.runs_up_to) > (driver.cuda, driver.runs_up_to):
                group = [replace(member, driver=raised) for member in group]
        machines += group
    same = {machine.driver for machine in machines} == {machine.driver for machine in target.machines}
    return target if same else replace(target, machines=tuple(machines))
