"""The one command that fixes a finding."""

from __future__ import annotations

from collections.abc import Sequence

from gpuenv.base.errors import InputError
from gpuenv.base.text import command_line
from gpuenv.data.frameworks import is_gpu_runtime
from gpuenv.doctor.inventory import Inventory
from gpuenv.doctor.stack import is_catalogued, is_out_of_reach, name_to_request, stack_members
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.locations import location_text

_NEW_VENV = ".venv-gpuenv"
# `install` keeps what its name and version say is right, so these need `doctor --fix`.
_ONLY_THE_FILES_SHOW = ("damaged-file", "interrupted-install")


def why_left_alone(finding: Diagnostic, inventory: Inventory) -> str | None:
    """Why gpuenv will not make this change in the environment itself."""
    if finding.remedy.manual:
        return None
    if finding.remedy.other_python:
        return f"No torch for Python {inventory.env.python} runs there"
    if inventory.env.externally_managed:
        return "This Python belongs to the system's package manager"
    rebuilt = finding.package in inventory.packages and inventory.packages[finding.package or ""].source
    if inventory.vendor and finding.remedy.moves_stack and (finding.package == "torch" or not rebuilt):
        advice = (
            "" if finding.package == "torch" else ", so take its companions from there too, or compile them"
        )
        return f"This torch comes from {inventory.vendor} and is left in place{advice}"
    return None


def needs_its_source(finding: Diagnostic, inventory: Inventory) -> bool:
    package = inventory.packages.get(finding.package or "")
    return package is not None and finding.remedy.moves_stack and is_out_of_reach(package)


def _requirement(name: str, inventory: Inventory) -> str:
    source = inventory.packages[name].source if name in inventory.packages else None
    return f"{name} @ {location_text(source)}" if source else name_to_request(name)


def _may_be_shared(inventory: Inventory) -> bool:
    from gpuenv.environment.discovery import require_own_environment

    try:
        require_own_environment(inventory.env)
    except InputError:
        return True
    return False


def _is_beyond_install(finding: Diagnostic) -> bool:
    return finding.from_run or finding.code in _ONLY_THE_FILES_SHOW


def _is_unknown(finding: Diagnostic, inventory: Inventory) -> bool:
    """Whether gpuenv has neither data on the builds of the package at fault nor its source."""
    package = inventory.packages.get(finding.package or "")
    if package is None or _is_beyond_install(finding) or package.name not in finding.remedy.reinstall:
        return False
    return not (is_catalogued(package.name) or is_gpu_runtime(package.name) or package.source)


def _install_reaches(finding: Diagnostic, inventory: Inventory, members: Sequence[str]) -> bool:
    """Whether a plain `gpuenv install` of the stack makes the change."""
    packages = [inventory.packages[name] for name in members if name in inventory.packages]
    return (
        all(is_catalogued(p.name) and name_to_request(p.name) == p.name and not p.source for p in packages)
        and set(finding.remedy.reinstall) <= set(members)
        and not _is_beyond_install(finding)
        and not finding.remedy.remove
    )


def _without(options: Sequence[str], *flags: str) -> list[str]:
    """Each of `flags` is followed by its value."""
    pairs = zip(["", *options], options, strict=False)
    return [word for before, word in pairs if word not in flags and before not in flags]


def with_fix(finding: Diagnostic, inventory: Inventory, options: Sequence[str]) -> Diagnostic:
    """Return the problem with the command that carries out its remedy."""
    package, message, remedy = finding.package, finding.message, finding.remedy
    if remedy.manual:
        return finding._replace(fix=remedy.manual)
    if remedy.mend:
        return finding._replace(fix=command_line(["gpuenv", "doctor", "--fix", *options]))
    members = stack_members(inventory, [finding])
    where = [*options, "--system"] if _may_be_shared(inventory) else options
    if needs_its_source(finding, inventory):
        message += f". {package} came from a file or folder, not an index, so name its source to compile it"
        command = ["install", "ITS_FOLDER_OR_GIT_URL", *where]
    elif reason := why_left_alone(finding, inventory):
        message += f". {reason}; the fix makes a new environment"
        if remedy.other_python:
            options = _without(options, "--python", "--python-version")
        command = [
            "install",
            *(_requirement(name, inventory) for name in members),
            "--venv",
            _NEW_VENV,
            *options,
        ]
    elif remedy.requirement:
        command = ["install", remedy.requirement, *where]
    elif _install_reaches(finding, inventory, members):
        command = ["install", *members, *where]
    else:
        command = (
            ["doctor", "--run", "--fix", *options] if finding.from_run else ["doctor", "--fix", *options]
        )
        if _is_unknown(finding, inventory):
            message += (
                f". gpuenv knows no builds of {package}, so the fix can only try its newest release; "
                "to compile it for this stack, give `gpuenv install` its folder or git URL"
            )
    return finding._replace(message=message, fix=command_line(["gpuenv", *command]))
