"""The machines and the Python to lock for: those of the options, or else those that the lock records."""

import re
import shlex
from dataclasses import fields, replace
from pathlib import Path

from gpuenv.base.errors import InputError
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import command_line
from gpuenv.cli.target_options import TargetOptions
from gpuenv.formats.header import NewerLockError
from gpuenv.formats.write.destination import recorded_header
from gpuenv.model.fleet import group_machines
from gpuenv.model.target import PythonVersion, Target

_TAKES_VALUE = {f"--{f.name.replace('_', '-')}": f.default is None for f in fields(TargetOptions)}
_NAMES_MACHINES = re.compile(r"--(gpu|machine|slurm|ssh|kubernetes)(=.*)?")


def lock_target(
    options: TargetOptions, path: Path | None, python: PythonVersion | None, reporter: Reporter
) -> tuple[Target, list[str]]:
    """Return the target, and the options that the lock's command gives for it. `python` is the inputs'."""
    given = replace(options, python_version=None).arguments()
    try:
        header = recorded_header(path)
    except InputError as error:
        if isinstance(error, NewerLockError) or not (given or options.described):
            raise
        header = None
    if header is None or not header.fleet:
        return options.target(reporter, python), options.arguments()
    python = options.requested_python() or python or header.python
    earlier = _target_words(header.command)
    if _names_machines(earlier) and given and not _names_machines(given):
        raise InputError(
            f"`{given[0]}` alone would put this machine in place of those that {path} records",
            hints=[f"name the machines too; the lock was made with `{command_line(earlier)}`"],
        )
    # A lock that was made from the fleet in the settings follows that fleet.
    if given or (options.described and not _names_machines(earlier)):
        return options.target(reporter, python), options.arguments()
    kinds = len(group_machines(header.fleet))
    what = "machine" if kinds == 1 else f"{kinds} kinds of machine"
    reporter.status(f"keeping the {what} that {path} records; target options replace them")
    return Target(header.fleet, python), [*earlier, *options.arguments()]


def _names_machines(words: list[str]) -> bool:
    return any(map(_NAMES_MACHINES.fullmatch, words))


def _target_words(command: str) -> list[str]:
    """Return the options in a recorded command that describe machines."""
    try:
        words = iter(shlex.split(command))
    except ValueError:
        return []
    found = []
    for word in words:
        if word.partition("=")[0] in _TAKES_VALUE and word != "--python-version":
            found += [word, next(words, "")] if _TAKES_VALUE.get(word) else [word]
    return found
