"""Whether one library runs on a GPU, judged unit by unit."""

from __future__ import annotations

from collections.abc import Iterable

from gpuenv.binaries.abi import cuda_major_of
from gpuenv.compat import Capability, CudaVersion, Driver, GpuCode, Runs, judge
from gpuenv.compat.kernels import driver_obstacle
from gpuenv.data.roles import Units
from gpuenv.model.binaries import Library, Unit, Verdict

# A mistake leaves two kinds of unit, seldom three. This many kinds, in this many units, are a design.
_KINDS_BY_DESIGN, _UNITS_BY_DESIGN = 3, 10
BULK_UNITS = 8


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: (verdict.runs.severity, not verdict.driver_at_fault))


def best(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: (verdict.runs.severity, not verdict.driver_at_fault))


def is_specialised(unit: Unit) -> bool:
    """Whether it has only `a` and `f` code, which nobody builds except for features of those GPUs."""
    return all(arch.suffix for arch in unit.code.sass | unit.code.ptx)


def covers(general: GpuCode, special: GpuCode) -> bool:
    """Whether `general` runs on the GPUs that `special` was built for, so that it can stand in."""
    return all(judge(general, arch.capability, None) is not Runs.NO for arch in special.sass | special.ptx)


def widest(units: Iterable[Unit]) -> Unit:
    return max(units, key=lambda unit: (len({arch.capability for arch in unit.code.sass}), unit.copies))


def _arrangement(units: list[Unit]) -> Units:
    """How the units of a library that the data does not list were meant."""
    kinds = {(unit.code.sass, unit.code.ptx) for unit in units}
    if len(kinds) < _KINDS_BY_DESIGN or sum(unit.copies for unit in units) < _UNITS_BY_DESIGN:
        return Units.EACH
    general = widest(units).code
    return Units.WIDEST if all(covers(general, unit.code) for unit in units) else Units.ANY


def _judge_unit(library: Library, unit: Unit, gpu: Capability, driver: Driver | None) -> Verdict:
    if unit.is_opaque:
        reason = f"{library.filename} holds GPU code that is neither SASS nor PTX, or is corrupt"
        return Verdict(Runs.UNKNOWN, reason, library.path)
    code = unit.code
    runtime = max(filter(None, map(cuda_major_of, library.needed)), default=0)
    if runtime > (code.cuda.major if code.cuda else 0):
        code = code._replace(cuda=CudaVersion(runtime, 0))
    runs = judge(code, gpu, driver)
    total = sum(other.copies for other in library.units)
    part = f" in {unit.copies} of its {total} translation units" if len(library.kernels) > 1 else ""
    if runs is Runs.NATIVE:
        reason = f"has code for {gpu}"
    elif runs is Runs.JIT:
        reason = f"has only PTX for {gpu}{part}, which the driver compiles on first use"
    elif driver and (obstacle := driver_obstacle(code, gpu, driver)):
        return Verdict(runs, f"{library.filename} {obstacle}", library.path, driver_at_fault=True)
    else:
        reason = f"has no code for {gpu}{part}, only for {code}"
    return Verdict(runs, f"{library.filename} {reason}", library.path)


def judge_units(library: Library, units: Units | None, gpu: Capability, driver: Driver | None) -> Verdict:
    """The library must have kernels. Without `units`, their arrangement is inferred."""
    kernels = library.kernels
    verdicts = {unit: _judge_unit(library, unit, gpu, driver) for unit in kernels}
    arrangement = units or _arrangement(kernels)
    if arrangement is Units.BULK and (bulk := [unit for unit in kernels if unit.copies >= BULK_UNITS]):
        return verdicts[bulk[0]]
    if arrangement in (Units.ANY, Units.WIDEST):
        deciding = best(verdicts.values()) if arrangement is Units.ANY else verdicts[widest(kernels)]
        failed = [verdict for verdict in verdicts.values() if verdict.runs is Runs.NO]
        if units:  # the data says that it checks the GPU; only a guess says so of any other
            failed = [verdict for verdict in failed if verdict.driver_at_fault and units is Units.WIDEST]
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
