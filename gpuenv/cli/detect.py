"""`gpuenv detect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuenv.cli.flags import OutputFlags, TargetFlags
from gpuenv.cli.output import print_json, print_table, say
from gpuenv.model.diagnostics import messages

if TYPE_CHECKING:
    from gpuenv.model.target import Machine


def _rows(machines: Sequence["Machine"]) -> list[tuple[str, str]]:
    from gpuenv.model.fleet import describe_gpus, describe_group

    machine, driver = machines[0], machines[0].driver
    # Machines of one kind can differ in how many cards they have.
    same_count = all(len(other.gpus) == len(machine.gpus) for other in machines)
    gpus = describe_gpus(machine.gpus if same_count else dict.fromkeys(machine.gpus))
    gpus += [f"{name} ({family})" for name, family in machine.other_gpus]
    rows = [("machine" if len(machines) == 1 else "machines", describe_group(machines))]
    rows += [("GPU", gpu) for gpu in gpus or ["none"]]
    if driver:
        rows.append(("driver", f"{driver.version or 'unknown'}, CUDA {driver.cuda}"))
    rows.append(("platform", str(machine.platform)))
    if machine.glibc:
        rows.append(("glibc", "{}.{}".format(*machine.glibc)))
    return [(label, f"{text} (assumed)" if label in machine.assumed else text) for label, text in rows]


def _show(machines: Sequence["Machine"]) -> None:
    from gpuenv.model.fleet import group_machines

    for number, group in enumerate(group_machines(machines)):
        if number:
            say()
        print_table(_rows(group))


def command(
    target: TargetFlags,
    output: OutputFlags,
    output_file: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Add the machines to this TOML file, or update them."
        ),
    ] = None,
) -> None:
    """Describe this machine, or the machines that the options name."""
    from gpuenv.operations.detect import detect

    machines, warnings = detect(target, output.reporter, output_file)
    if output.json:
        from gpuenv.hardware.parse.machine_file import FORMAT_VERSION, machine_to_json

        print_json(
            {
                "version": FORMAT_VERSION,
                "machines": list(map(machine_to_json, machines)),
                "warnings": messages(warnings),
            }
        )
    else:
        _show(machines)
    for warning in warnings:
        output.reporter.warn(warning.message)
