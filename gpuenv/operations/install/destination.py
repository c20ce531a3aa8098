"""Chooses where an install goes: an existing environment, or a new venv and its Python."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from gpuenv.base.errors import InputError, NetworkError, NoSolutionError
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import listing
from gpuenv.data.frameworks import TORCH
from gpuenv.environment.discovery import Environment, find_environment
from gpuenv.environment.venvs import BasePython, Pythons, existing_venv, same_python
from gpuenv.hardware.local.system import this_glibc, this_platform
from gpuenv.index.client import IndexClient
from gpuenv.model.dependencies import allows
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.links import DistFile
from gpuenv.model.request import Request
from gpuenv.model.tags import wheel_tag_ranks
from gpuenv.model.target import PythonVersion, Target
from gpuenv.operations.repository import IndexRepository


@dataclass(frozen=True)
class Destination:
    env: Environment | None = None
    venv: Path | None = None
    """The folder of the venv to make, if `env` is None. With neither, a dry run has nowhere in view."""
    base: BasePython | None = None
    """The Python to make it from, once that is settled."""

    @property
    def prefix(self) -> Path | None:
        return self.env.prefix if self.env else self.venv

    @property
    def python(self) -> PythonVersion | None:
        return self.env.python if self.env else self.base.version if self.base else None


def find_destination(python: str | None, venv: Path | None, reporter: Reporter) -> Destination:
    if venv is None:
        return Destination(find_environment(python))
    venv = Path(os.path.abspath(os.path.expanduser(venv)))
    named = None if python is None else find_environment(python)
    if env := existing_venv(venv, reporter):
        if named and not same_python(named.python, env.python):
            raise InputError(
                f"{venv} already has Python {env.python}, and `--python` names Python {named.python}",
                hints=["give `--venv` a new folder, or leave out `--python`"],
            )
        return Destination(env)
    return Destination(venv=venv, base=BasePython(named.python, named.executable) if named else None)


def with_python(
    destination: Destination, wanted: PythonVersion, origin: str, pythons: Pythons
) -> Destination:
    """Return `destination` with this Python. `origin` says who wants it, as in "the lock is for"."""
    if destination.python is None:
        if base := pythons.first_available([wanted]):
            return replace(destination, base=base)
        raise InputError(
            f"{origin} Python {wanted}, which is not installed and cannot be downloaded here",
            details=[f"installed: {', '.join(map(str, pythons.versions_present())) or 'none'}"],
            hints=[
                f"install Python {wanted} with pyenv, conda or `uv python install`, "
                "and name it with `--python`"
            ],
        )
    if not same_python(destination.python, wanted):
        where = destination.env.prefix if destination.env else "`--python`"
        raise InputError(
            f"{origin} Python {wanted}, but {where} has Python {destination.python}",
            hints=[f"make a new Python {wanted} environment: use `--venv NEW-DIR`, without `--python`"],
        )
    return destination


def narrow_target(target: Target, destination: Destination) -> Target:
    """Limit the target to the machines that can use an environment made here."""
    platform = destination.env.platform if destination.env else this_platform()
    if platform is None or platform not in target.platforms:
        raise InputError(
            f"the target is {' and '.join(map(str, target.platforms))}, "
            f"but the environment is {platform or 'on a platform that torch has no wheels for'}",
            hints=[
                "write a lock with `gpuenv lock ... -o FILE`, and run `gpuenv install -r FILE` on the target"
            ],
        )
    target = target.on(platform)
    # The installer takes only wheels that also load here.
    if (glibc := this_glibc()) and any((machine.glibc or glibc) > glibc for machine in target.machines):
        machines = (replace(machine, glibc=min(machine.glibc or glibc, glibc)) for machine in target.machines)
        note = Diagnostic.warning(
            "older-glibc",
            "the wheels are chosen for this machine's glibc {}.{}, which is older".format(*glibc),
        )
        target = replace(
            target, machines=tuple(machines), notes=(*target.notes, note), uncapped_glibc=target.newest_glibc
        )
    return target


def choose_python(
    request: Request,
    target: Target,
    client: IndexClient,
    pythons: Pythons,
    requires_python: str | None,
    resolve: Callable[[Request, Target], object],
) -> tuple[BasePython, list[Diagnostic]]:
    """Return a Python that gets the best stack; failing that, one that gets any, with a warning."""
    from gpuenv.resolver.core import usable_pythons  # installing a lock needs no resolver

    allowed = SpecifierSet(requires_python or "")
    pinned = _pinned_wheels(request, client)
    usable = usable_pythons(request, target, IndexRepository(client))
    best = [version for version in usable if version.full in allowed]

    def lacking(version: PythonVersion) -> list[str]:
        ranks = wheel_tag_ranks(version, target.platform, target.glibc)
        return [name for name, wheels in pinned.items() if all(req.rank(ranks) is None for req in wheels)]

    if base := pythons.first_available([version for version in best if not lacking(version)]):
        client.reporter.status(f"Chose Python {base.version}: the best stack has wheels for it")
        return base, []

    def preference(version: PythonVersion) -> tuple[int, bool, bool]:
        return len(lacking(version)), version not in best, version != target.python._replace(patch=None)

    others = [v for v in dict.fromkeys([*best, *pythons.versions_present()]) if v.full in allowed]
    refusal = None
    for base in filter(None, (pythons.first_available([v]) for v in sorted(others, key=preference))):
        try:
            resolve(request, replace(target, python=base.version))
        except NoSolutionError as error:
            if not usable:  # another Python would not help
                raise
            refusal = refusal or error
            continue
        return base, _report_python(base.version, best, lacking, client)
    if refusal and not best:
        raise refusal
    raise InputError(
        f"the stack needs Python {listing(best, 'or') or requires_python or 3}, which is not installed "
        "and cannot be downloaded here",
        hints=["install it with pyenv, conda or `uv python install`, and name it with `--python`"],
    )


def _report_python(
    chosen: PythonVersion,
    best: list[PythonVersion],
    lacking: Callable[[PythonVersion], list[str]],
    client: IndexClient,
) -> list[Diagnostic]:
    """Report the chosen Python, and return the warnings about it."""
    client.reporter.status(f"Chose Python {chosen}")
    warnings = []
    if best and chosen._replace(patch=None) not in best:
        missing = min(map(lacking, best), key=len)
        why = f"has no wheel of the pinned {listing(missing)}" if missing else "is not installed"
        message = f"Python {listing(best, 'or')} would get a better stack, but {why}"
        warnings.append(Diagnostic.warning("better-python", message))
    if missing := lacking(chosen):
        message = f"the pinned {listing(missing)} must be built, for want of wheels for Python {chosen}"
        warnings.append(Diagnostic.warning("pin-needs-build", message))
    return warnings


def _pinned_wheels(request: Request, client: IndexClient) -> dict[str, list[DistFile]]:
    """Return the wheels of each requirement with an upper bound. Old releases lack them for new Pythons."""
    lookups = {
        req: client.submit(client.project, req.name)
        for req in request.requirements
        if req.name and req.name not in TORCH.members and not (req.location or req.marker)
        if re.search("==|<|~=", req.specifier)
    }
    pinned = {}
    for req, lookup in lookups.items():
        try:
            files = lookup.result()
        except NetworkError:  # resolving reports it
            continue
        specifier = SpecifierSet(req.specifier)
        fitting = {version for version in {file.version for file in files} if allows(specifier, version)}
        if wheels := [file for file in files if file.is_wheel and file.version in fitting]:
            pinned[str(req.name)] = wheels
    return pinned
