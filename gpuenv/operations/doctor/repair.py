"""The smallest change that removes a report's problems."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpuenv.base.errors import NoSolutionError
from gpuenv.data.companions import load_companions
from gpuenv.data.frameworks import is_gpu_runtime
from gpuenv.doctor.commands import needs_its_source, why_left_alone
from gpuenv.doctor.examine import Report
from gpuenv.doctor.inventory import Inventory
from gpuenv.doctor.stack import is_catalogued, name_to_request, stack_members
from gpuenv.environment.changes import Changes
from gpuenv.environment.dependencies import mentions
from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import Installed
from gpuenv.index.client import IndexClient
from gpuenv.install.installer import preview
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.plan import Package, Plan
from gpuenv.model.request import InstallRequirement, Request
from gpuenv.model.requirements import parse_requirement
from gpuenv.model.target import Target
from gpuenv.model.variants import public_version
from gpuenv.operations.install.destination import Destination, narrow_target
from gpuenv.operations.install.planning import plan_for
from gpuenv.operations.repository import IndexRepository
from gpuenv.resolver.core import resolve_request

_CHOICE_OF_TORCH = ("no-kernel", "driver-too-old", "cpu-build", "variant-mismatch", "glibc")


@dataclass(frozen=True)
class Repair:
    """Decided, and not yet made."""

    env: Environment
    plan: Plan
    changes: Changes
    reinstall: frozenset[str]
    remove: frozenset[str]


def _held(inventory: Inventory, name: str) -> InstallRequirement:
    return InstallRequirement(name, f"=={public_version(inventory.packages[name].version)}")


def _requests(inventory: Inventory, findings: Sequence[Diagnostic], *, strict: bool) -> Iterator[Request]:
    """From the least disturbing on: leave torch as it is, then let it move."""
    limits = tuple(parse_requirement(f.remedy.requirement) for f in findings if f.remedy.requirement)
    at_fault = {finding.package for finding in findings if finding.remedy.moves_stack}
    if not at_fault:
        yield Request(limits)
        return
    members = stack_members(inventory, findings)

    def reqs(names: Sequence[str]) -> Iterator[InstallRequirement]:
        for name in names:
            source = inventory.packages[name].source if name in inventory.packages else None
            yield (
                InstallRequirement(name, location=source)
                if source
                else InstallRequirement(name_to_request(name))
            )

    keeps_torch = not any(f.package == "torch" and f.code in _CHOICE_OF_TORCH for f in findings)
    if inventory.torch and keeps_torch:
        # What works beside this torch stays out of the request, so that nothing is rebuilt for no reason.
        faulty = reqs([name for name in members if name in at_fault and name != "torch"])
        variant = None if inventory.vendor else inventory.variant
        torch = InstallRequirement("torch") if inventory.vendor else _held(inventory, "torch")
        yield Request((torch, *faulty, *limits), variant=variant, strict=strict)
    if not inventory.vendor:
        # Left to choose, the resolver never takes a build for AMD's or Intel's GPUs.
        is_other_make = inventory.torch_cuda is None and inventory.variant != "cpu"
        is_unsuited = any((f.package, f.code) == ("torch", "variant-mismatch") for f in findings)
        variant = inventory.variant if is_other_make and not is_unsuited else None
        yield Request((*reqs(members), *limits), variant=variant, strict=strict)


def _unwanted(inventory: Inventory, findings: Sequence[Diagnostic]) -> frozenset[str]:
    """The packages to remove, but for those that something else may need."""
    names = {name for finding in findings for name in finding.remedy.remove}
    users = [package for name, package in inventory.packages.items() if not is_gpu_runtime(name)]
    return frozenset(names.difference(*map(mentions, users)))


def _plan(request: Request, report: Report, client: IndexClient, stale: set[str]) -> Plan:
    env = report.context.inventory.env

    def resolve(request: Request, target: Target) -> Plan:
        preferred = {name: version for name, version in request.preferred.items() if name not in stale}
        request = replace(request, preferred=preferred, mends=True)
        return resolve_request(
            request, target, IndexRepository(client), for_download=True, options=report.options
        )

    request = replace(request, constraints=(*request.constraints, *client.settings.restrictions.constraints))
    target = narrow_target(report.context.target, Destination(env))
    return plan_for(request, target, env, resolve, upgrade=False, replace_vendor=False).to_install


def _is_poor(package: Package) -> bool:
    """Whether it loads only because it is hollow, like the xformers that has no kernels."""
    companion, version = load_companions().find(package.name), public_version(package.version)
    return bool(companion and version and companion.rules(version).avoid)


def _first_good(requests: Sequence[Request], report: Report, client: IndexClient, stale: set[str]) -> Plan:
    poor: list[Plan] = []
    for request in requests:
        unwanted = tuple(
            InstallRequirement(p.name, f"!={p.version}")
            for plan in poor
            for p in filter(_is_poor, plan.packages)
        )
        try:
            plan = _plan(replace(request, constraints=unwanted), report, client, stale)
        except NoSolutionError as error:
            if request is requests[-1] and not poor:
                raise
            client.reporter.detail(f"passed over a smaller change: {error.message}")
            continue
        if not any(map(_is_poor, plan.packages)):
            return plan
        poor.append(plan)
    return poor[0]


def mendable(report: Report) -> list[Installed]:
    """Return the packages whose problem a change to their own files solves."""
    names = dict.fromkeys(finding.package or "" for finding in report.problems if finding.remedy.mend)
    return [report.context.inventory.packages[name] for name in names]


def plan_repair(report: Report, client: IndexClient) -> Repair | None:
    """None where no problem is one that installing packages can solve."""
    inventory = report.context.inventory
    findings = [
        finding
        for finding in report.problems
        if not (
            finding.remedy.manual
            or finding.remedy.mend
            or needs_its_source(finding, inventory)
            or why_left_alone(finding, inventory)
        )
    ]
    if not findings:
        return None
    reinstall = frozenset(name for finding in findings for name in finding.remedy.reinstall)
    remove = _unwanted(inventory, findings)
    # Nothing says which release of an unknown package fits, so the newest is the one worth trying.
    stale = {name for name in reinstall if not is_catalogued(name) and not is_gpu_runtime(name)}
    plan = _first_good(
        list(_requests(inventory, findings, strict=report.context.strict)), report, client, stale
    )
    planned = {name_to_request(package.name) for package in plan.packages if package.in_stack}
    remove |= {name for name in inventory.packages if name_to_request(name) in planned - {name}}
    changes = preview(plan, inventory.env, reinstall=reinstall, remove=remove)
    return Repair(inventory.env, plan, changes, reinstall, remove)
