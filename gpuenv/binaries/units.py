"""Whether one library runs on a GPU, judged unit by unit."""

from __future__ import annotations

from collections.abc import Iterable

from gpuenv.binaries.abi import cuda_major_of
from gpuenv.compat import Cause, CudaVersion, Device, GpuCode, Runs, Verdict, judge
from gpuenv.compat.verdicts import best, worst
from gpuenv.data.roles import Units
from gpuenv.model.binaries import Library, Unit

# A mistake leaves two kinds of unit, seldom three. This many kinds, in this many units, are a design.
_KINDS_BY_DESIGN, _UNITS_BY_DESIGN = 3, 10
BULK_UNITS = 8


def is_specialised(unit: Unit) -> bool:
    """Whether it has only `a` and `f` code, which nobody builds except for features of those GPUs."""
    return all(arch.suffix for arch in unit.code.sass | unit.code.ptx)


def covers(general: GpuCode, special: GpuCode) -> bool:
    """Whether `general` runs on the GPUs that `special` was built for, so that it can stand in."""
    devices = (Device.of(arch.capability) for arch in special.sass | special.ptx)
    return all(judge(general, device).runs is not Runs.NO for device in devices)


def widest(units: Iterable[Unit]) -> Unit:
    return max(units, key=lambda unit: (len({arch.capability for arch in unit.code.sass}), unit.copies))


def _arrangement(units: list[Unit]) -> Units:
    """How the units of a library that the data does not list were meant."""
    kinds = {(unit.code.sass, unit.code.ptx) for unit in units}
    if len(kinds) < _KINDS_BY_DESIGN or sum(unit.copies for unit in units) < _UNITS_BY_DESIGN:
        return Units.EACH
    general = widest(units).code
    return Units.WIDEST if all(covers(general, unit.code) for unit in units) else Units.ANY


def _judge_unit(library: Library, unit: Unit, device: Device) -> Verdict:
    if unit.is_opaque:
        reason = f"{library.filename} holds GPU code that is neither SASS nor PTX, or is corrupt"
        return Verdict(Runs.UNKNOWN, reason, library.path)
    code = unit.code
    runtime = max(filter(None, map(cuda_major_of, library.needed)), default=0)
    if runtime > (code.cuda.major if code.cuda else 0):
        code = code._replace(cuda=CudaVersion(runtime, 0))
    total = sum(other.copies for other in library.units)
    part = f" in {unit.copies} of its {total} translation units" if len(library.kernels) > 1 else ""
    verdict = judge(code, device, part)
    return verdict._replace(reason=f"{library.filename} {verdict.reason}", library=library.path)


def judge_units(library: Library, units: Units | None, device: Device) -> Verdict:
    """Return the verdict on a library with kernels. Without `units`, their arrangement is inferred."""
    kernels = library.kernels
    verdicts = {unit: _judge_unit(library, unit, device) for unit in kernels}
    arrangement = units or _arrangement(kernels)
    if arrangement is Units.BULK and (bulk := [unit for unit in kernels if unit.copies >= BULK_UNITS]):
        return verdicts[bulk[0]]
    if arrangement in (Units.ANY, Units.WIDEST):
        deciding = best(verdicts.values()) if arrangement is Units.ANY else verdicts[widest(kernels)]
        failed = [verdict for verdict in verdicts.values() if verdict.runs is Runs.NO]
        if units:  # the data says that it checks the GPU; only a guess says so of any other
            failed = [
                verdict for verdict in failed if verdict.cause is Cause.DRIVER and units is Units.WIDEST
            ]
        return worst([deciding, *(verdict._replace(runs=Runs.PARTIAL) for verdict in failed)])
    general = [unit.code for unit in kernels if not is_specialised(unit)]
    for unit, verdict in verdicts.items():
        if (
            verdict.runs is Runs.NO
            and is_specialised(unit)
            and any(covers(code, unit.code) for code in general)
        ):
            verdicts[unit] = verdict._replace(runs=Runs.PARTIAL)
    return worst(verdicts.values())
