"""Choosing the Python of a new venv."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from gpuenv.base.errors import InputError, NetworkError, NoSolutionError
from gpuenv.base.text import listing
from gpuenv.data.frameworks import TORCH
from gpuenv.environment.venvs import BasePython, Pythons
from gpuenv.index.client import IndexClient
from gpuenv.model.dependencies import allows
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.links import DistFile
from gpuenv.model.request import Request
from gpuenv.model.tags import wheel_tag_ranks
from gpuenv.model.target import PythonVersion, Target
from gpuenv.operations.repository import IndexRepository
from gpuenv.resolver.core import usable_pythons


def choose_python(
    request: Request,
    target: Target,
    client: IndexClient,
    pythons: Pythons,
    requires_python: str | None,
    resolve: Callable[[Request, Target], object],
) -> tuple[BasePython, list[Diagnostic]]:
    """Return a Python that gets the best stack; failing that, one that gets any, with a warning."""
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
        warnings.append(
            Diagnostic.warning(
                "better-python", f"Python {listing(best, 'or')} would get a better stack, but {why}"
            )
        )
    if missing := lacking(chosen):
        warnings.append(
            Diagnostic.warning(
                "pin-needs-build",
                f"the pinned {listing(missing)} must be built, for want of wheels for Python {chosen}",
            )
        )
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
