"""`gpuenv lock`: pin every package for the machines that the options name, or that the lock records."""

import re
import shlex
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuenv.base.errors import InputError
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import command_line
from gpuenv.formats.header import NewerLockError, recorded_header
from gpuenv.formats.write.files import choose_destination
from gpuenv.index.client import IndexClient
from gpuenv.model.fleet import group_machines
from gpuenv.model.requirements import parse_requirement
from gpuenv.model.target import PythonVersion, Target
from gpuenv.operations.options import (
    LockOptions,
    RequestOptions,
    SourceOptions,
    TargetOptions,
    as_arguments,
    by_flag,
)
from gpuenv.operations.resolve import prefetch

if TYPE_CHECKING:
    from gpuenv.operations.lock.make import Locked

_TAKES_VALUE = {flag: default is None for flag, default in by_flag(TargetOptions()).items()}
_NAMES_MACHINES = re.compile(r"--(gpu|machine|slurm|ssh|kubernetes)(=.*)?")


def lock(
    request: RequestOptions,
    target: TargetOptions,
    source: SourceOptions,
    options: LockOptions,
    reporter: Reporter,
) -> "list[Locked]":
    """Resolve the request, and write one lock, or with `options.split` the fewest that cover the target."""
    path, kind = choose_destination(options.path, options.format)
    files = list(request.requirement_files or ())
    if kind == "uv":  # the stack has to fit the project that it is written into
        files.append(str(path or "pyproject.toml"))
    inputs = replace(request, requirement_files=files).load(source.settings())
    machines, target_words = _target(target, path, inputs.python, reporter)
    client = IndexClient(inputs.settings, reporter)
    prefetch(client, inputs.request)
    from gpuenv.base.locks import updating
    from gpuenv.operations.lock.make import LockJob, make_locks

    # Whether the cache was enough must not show in the lock.
    rest = [*target_words, *replace(source, offline=False).arguments(), *options.arguments()]
    job = LockJob(
        inputs,
        options,
        kind,
        path,
        arguments=[*request.arguments(), *rest],
        hint_options=[*rest, *as_arguments({"-o": path})],
        upgrades=[parse_requirement(text) for text in options.upgrade_package or ()],
    )
    # A project is edited in place. Every other lock is replaced whole, in one step.
    with updating(path, reporter) if path and kind == "uv" else nullcontext():
        return make_locks(job, machines, client)


def _target(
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
    if header is None or not header.machines:
        return options.target(reporter, python), options.arguments()
    python = options.requested_python() or python or header.python
    previous = _target_words(header.command)
    if _names_machines(previous) and given and not _names_machines(given):
        raise InputError(
            f"`{given[0]}` alone would put this machine in place of those that {path} records",
            hints=[f"name the machines too; the lock was made with `{command_line(previous)}`"],
        )
    # A lock that was made from the fleet in the settings follows that fleet.
    if given or (options.described and not _names_machines(previous)):
        return options.target(reporter, python), options.arguments()
    kinds = len(group_machines(header.machines))
    what = "machine" if kinds == 1 else f"{kinds} kinds of machine"
    reporter.status(f"keeping the {what} that {path} records; target options replace them")
    return Target(header.machines, python), [*previous, *options.arguments()]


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
