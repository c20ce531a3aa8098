"""The dependencies of installed packages, by their own metadata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from packaging.requirements import Requirement

from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import Installed
from gpuenv.model.dependencies import expand, parse, reachable
from gpuenv.model.tags import marker_environment
from gpuenv.model.target import Platform


def requirements_of(
    installed: Installed, env: Environment, extras: Iterable[str] = ()
) -> tuple[Requirement, ...]:
    """Return the requirements that apply in `env`, with normalized names."""
    markers = marker_environment(env.python, env.platform or Platform.LINUX_X86_64)
    return expand(installed.name, installed.requires, extras, markers)


def mentions(installed: Installed) -> set[str]:
    """Return every name that it may require, under any extra: nothing records which were asked for."""
    return {requirement.name for requirement, _ in filter(None, map(parse, installed.requires))}


def closure(root: Installed, installed: Mapping[str, Installed], env: Environment) -> set[str]:
    """Return the names that `root` requires, directly or indirectly."""
    known = {**installed, root.name: root}
    found = reachable(
        {root.name: ()},
        lambda name, extras: requirements_of(known[name], env, extras) if name in known else (),
    )
    return {requirement.name for _, requirement in found}
