"""`gpuenv lock`."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuenv.base.text import listing
from gpuenv.cli.output import OutputOptions, print_json
from gpuenv.cli.request_options import RequestOptions
from gpuenv.cli.source_options import SourceOptions
from gpuenv.cli.target_options import TargetOptions

if TYPE_CHECKING:
    from gpuenv.operations.lock.run import Locked


@dataclass
class LockOptions:
    path: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where to write; else standard output."),
    ] = None
    format: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="requirements, pylock, uv, conda or dockerfile; else by the file's name.",
            autocompletion=lambda: ["requirements", "pylock", "uv", "conda", "dockerfile"],
        ),
    ] = None
    upgrade: Annotated[bool, typer.Option("--upgrade", "-U", help="Do not keep the versions in FILE.")] = (
        False
    )
    upgrade_package: Annotated[
        list[str] | None,
        typer.Option("--upgrade-package", "-P", metavar="NAME", help="Let this package move. Repeats."),
    ] = None
    split: Annotated[
        bool, typer.Option("--split", help="Write the fewest locks that cover the machines, if one cannot.")
    ] = False
    wheelhouse: Annotated[
        Path | None, typer.Option("--wheelhouse", metavar="DIR", help="Also download or build every wheel.")
    ] = None
    force: Annotated[bool, typer.Option("--force", help="Overwrite what a person wrote in FILE.")] = False

    def arguments(self) -> list[str]:
        """The options that shape a lock's content."""
        words = ["--format", self.format] if self.format else []
        words += ["--wheelhouse", str(self.wheelhouse)] if self.wheelhouse else []
        return words + ["--split"] * self.split


def command(
    request_options: RequestOptions,
    options: LockOptions,
    target_options: TargetOptions,
    source_options: SourceOptions,
    output: OutputOptions,
) -> None:
    """Write every package pinned, with hashes, for the target's GPUs."""
    from gpuenv.cli.plan_view import show_warnings
    from gpuenv.formats.write.destination import choose_destination
    from gpuenv.index.client import IndexClient
    from gpuenv.index.head_start import ask_ahead
    from gpuenv.model.requirements import parse_requirement
    from gpuenv.operations.lock.target import lock_target

    path, kind = choose_destination(options.path, options.format)
    files = request_options.requirement_files or []
    # The stack has to fit the project that it is written into.
    project = [str(path or "pyproject.toml")] if kind == "uv" else []
    inputs = replace(request_options, requirement_files=[*files, *project]).load(source_options.settings())
    target, target_words = lock_target(target_options, path, inputs.python, output.reporter)
    client = IndexClient(inputs.settings, output.reporter)
    ask_ahead(client, inputs.request)
    from gpuenv.base.locks import updating
    from gpuenv.operations.lock.run import LockJob, make_locks

    # Whether the cache was enough must not show in the lock.
    rest = [
        *target_words,
        *replace(source_options, offline=False).arguments(),
        *options.arguments(),
    ]
    job = LockJob(
        inputs,
        kind,
        path,
        arguments=[*request_options.arguments(), *rest],
        hint_options=[*rest, *(["-o", str(path)] if path else [])],
        split=options.split,
        upgrade=options.upgrade,
        upgrades=[parse_requirement(text) for text in options.upgrade_package or ()],
        wheelhouse=options.wheelhouse,
        force=options.force,
    )
    with updating(path, output.reporter) if path else nullcontext():
        locks = make_locks(job, target, client)
    for lock in locks:
        show_warnings(lock.plan, output.reporter)
        output.reporter.status(_summary(lock))
    if output.json and options.split:
        machines = ({"machines": [machine.name for machine in lock.plan.target.machines]} for lock in locks)
        print_json({"groups": [_to_json(lock) | names for lock, names in zip(locks, machines, strict=True)]})
    elif output.json:
        print_json(_to_json(locks[0]))
    elif path is None:
        sys.stdout.write(locks[0].text)


def _summary(lock: "Locked") -> str:
    plan, count = lock.plan, len({package.name for package in lock.plan.packages})
    torch = listing(dict.fromkeys(package.version for package in plan.packages if package.name == "torch"))
    # Each platform has its own oldest driver, and the plan gives the first one's.
    platforms = list(dict.fromkeys(machine.platform for machine in plan.target.machines if machine.gpus))
    there = f" on {platforms[0]}" if len(platforms) > 1 else ""
    facts = [
        *([f"torch {torch}" + f" ({plan.variant})" * ("+" not in torch)] if torch else []),
        f"Python {plan.target.python}",
        *([f"driver {plan.oldest_driver} or newer{there}"] if plan.oldest_driver else []),
    ]
    where = f" in {lock.path}" if lock.path else ""
    return f"Locked {count} package{'s' * (count != 1)}{where}: {', '.join(facts)}"


def _to_json(lock: "Locked") -> dict[str, Any]:
    return lock.plan.to_json() | ({"file": str(lock.path)} if lock.path else {"lock": lock.text})
