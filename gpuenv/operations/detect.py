"""`gpuenv detect`: describe machines, and record them in a file."""

from dataclasses import replace
from pathlib import Path

from gpuenv.base.errors import InputError
from gpuenv.base.reporting import Reporter
from gpuenv.hardware.selection import Fleet
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.fleet import other_vendor_notes
from gpuenv.operations.options import TargetOptions


def detect(target: TargetOptions, reporter: Reporter, output_file: Path | None = None) -> Fleet:
    """Return this machine, or those that `target` names, with warnings. Add them to `output_file`."""
    if str(output_file) == "-":
        raise InputError("`-o` needs a file to update", hints=["`--json` prints the machines instead"])
    target.requested_python()  # unused here, but a mistake in it is still reported
    fleet = replace(target, use_config=False).fleet(reporter)
    machines, notes = fleet.machines, fleet.notes
    warnings = list(notes)
    for gpu in dict.fromkeys(gpu for machine in machines for gpu in machine.cuda_gpus if not gpu.arch):
        message = f"`{gpu.name}` does not say which GPU it is; name it with `--gpu`"
        warnings.append(Diagnostic.warning("unknown-gpu", message))
    warnings += [note for note in other_vendor_notes(machines) if note not in notes]
    if machines[0].login_node:
        message = "this looks like a cluster's login node; `--slurm` or `--gpu` describes its GPU nodes"
        warnings.append(Diagnostic.warning("login-node", message))
    if output_file:
        from gpuenv.base.locks import updating
        from gpuenv.hardware.parse.machine_file import write_machines

        with updating(output_file, reporter):
            write_machines(output_file, fleet.hosts())
        reporter.status(f"wrote {output_file}")
    return fleet._replace(notes=tuple(warnings))
