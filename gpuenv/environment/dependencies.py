"""What installed packages need, by their own metadata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from packaging.requirements import Requirement

from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import Installed
from gpuenv.model.dependencies import expand, parse, reachable
from gpuenv.model.tags import marker_environment
from gpuenv.model.target import Platform


def needs(installed: Installed, env: Environment, extras: Iterable[str] = ()) -> tuple[Requirement, ...]:
    """The requirements that apply in `env`, with normalized names."""
    markers = marker_environment(env.python, env.platform or Platform.LINUX_X86_64)
    return expand(installed.name, installed.requires, extras, markers)


def mentions(installed: Installed) -> set[str]:
    """Every name that it may need. Nothing records which extras were asked for, so all of them count."""
    return {requirement.name for requirement, _ in filter(None, map(parse, installed.requires))}


def closure(root: Installed, installed: Mapping[str, Installed], env: Environment) -> set[str]:
    """The names that `root` needs, directly or through others."""
    known = {**installed, root.name: root}
    found = reachable(
        {root.name: ()}, lambda name, extras: needs(known[name], env, extras) if name in known else ()
    )
    return {requirement.name for _, requirement in found}
