"""Recognise a requested release that installs here only because it leaves out its need of the stack."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet

from gpuenv.model.dependencies import extras_in, parse_version
from gpuenv.model.links import DistFile
from gpuenv.model.locations import location_of
from gpuenv.model.target_python import TargetPython
from gpuenv.model.tree import Node
from gpuenv.resolver.candidates.companion_files import is_quick_to_read
from gpuenv.resolver.context import Context


def omits_dependencies(
    context: Context, target_python: TargetPython, name: str, node: Node, allowed: SpecifierSet
) -> bool:
    """Return whether the latest release requires the stack, and `node` does in an extra or requires nothing.

    The latest need not be installable here: that is often why uv went back.
    """
    chosen = parse_version(node.version)
    if chosen is None or context.repository.holds_no_gpu_code(name):
        return False
    files = {
        version: file
        for file in sorted(context.repository.project(name), key=lambda file: file.is_wheel)
        if (version := parse_version(file.version)) and version >= chosen and not file.yanked
    }
    latest = max((v for v in files if allowed.contains(v, prereleases=False)), default=chosen)
    if latest == chosen or chosen not in files:
        return False

    def names_stack(lines: tuple[str, ...], extras: list[str]) -> bool:
        return any(context.stack_name(each.name) for each in target_python.applicable(name, lines, extras))

    if not names_stack(_requirements(context, files[latest]) or (), list(node.extras)):
        return False
    lines = _requirements(context, files[chosen])
    return lines is not None and (not lines or names_stack(lines, extras_in(lines)))


def _requirements(context: Context, file: DistFile) -> tuple[str, ...] | None:
    if file.is_wheel:
        return context.repository.metadata(file).requires_dist
    return context.repository.source_info(location_of(file)).requires if is_quick_to_read(file) else None
