"""`gpuenv detect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuenv.base.errors import InputError
from gpuenv.cli.output import OutputOptions, print_json, print_table, say
from gpuenv.cli.target_options import TargetOptions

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
    target: TargetOptions,
    output: OutputOptions,
    output_file: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Add the machines to this TOML file, or update them."
        ),
    ] = None,
) -> None:
    """Describe this machine, or the machines that the options name."""
    from gpuenv.model.fleet import other_vendor_notes

    reporter = output.reporter
    if str(output_file) == "-":
        raise InputError("`-o` needs a file to update", hints=["`--json` prints the machines instead"])
    target.requested_python()
    machines, notes = target.fleet(reporter, use_config=False)
    unsettled = dict.fromkeys(gpu for machine in machines for gpu in machine.gpus if gpu.capability is None)
    warnings = [
        *notes,
        *(f"`{gpu.name}` does not say which GPU it is; name it with `--gpu`" for gpu in unsettled),
    ]
    warnings += [note for note in other_vendor_notes(machines) if note not in notes]
    if machines[0].login_node:
        warnings.append(
            "this looks like a cluster's login node; `--slurm` or `--gpu` describes its GPU nodes"
        )
    if output_file:
        from gpuenv.base.locks import updating
        from gpuenv.hardware.parse.machine_file import write_machines

        with updating(output_file, reporter):
            write_machines(output_file, machines)
        reporter.status(f"wrote {output_file}")
    if output.json:
        from gpuenv.hardware.parse.machine_file import FORMAT_VERSION, machine_to_json

        print_json(
            {
                "version": FORMAT_VERSION,
                "machines": list(map(machine_to_json, machines)),
                "warnings": warnings,
            }
        )
    else:
        _show(machines)
    for warning in warnings:
        reporter.warn(warning)
