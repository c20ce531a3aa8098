"""A file's verdict on each device, from the table or from its own code, with the reason in words."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gpuenv.base.errors import NetworkError, PermanentNetworkError
from gpuenv.compat import Cause, CudaVersion, Device, Runs, Verdict, judge
from gpuenv.compat.cuda import judge_toolkit
from gpuenv.data.tables import toolkits
from gpuenv.data.torch_tables import TableCode
from gpuenv.model.binaries import DamagedFileError
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.links import DistFile
from gpuenv.model.plan import Evidence
from gpuenv.resolver.context import Context
from gpuenv.resolver.model import VERDICT_COSTS, Cost

Verdicts = Mapping[Device, Verdict]


def foreign_verdicts(variant: str, devices: Iterable[Device]) -> Verdicts:
    kind = "the CPU build" if variant == "cpu" else f"a {variant} build"
    return dict.fromkeys(devices, Verdict(Runs.NO, f"it is {kind}, which does not use NVIDIA GPUs"))


def table_verdicts(table: TableCode, devices: Iterable[Device]) -> Verdicts:
    return {device: _table_verdict(table, device) for device in devices}


def _table_verdict(table: TableCode, device: Device) -> Verdict:
    code = table.code
    runs, reason, _, cause = judge(code, device)
    if cause is Cause.DRIVER:
        too_old = judge_toolkit(toolkits(), code.cuda, device) if code.cuda else None
        return too_old or Verdict(runs, f"it {reason}", cause=cause)
    if runs is Runs.NATIVE:
        for library, held in table.partial.items():
            if judge(held, device).runs is Runs.NO:
                return Verdict(Runs.PARTIAL, f"{library} has code only for {held}", library)
    return Verdict(runs, f"it has code for {code}")


def runtime_verdicts(cuda: CudaVersion, devices: Iterable[Device]) -> Verdicts | None:
    """Return the refusals that follow from the toolkit alone, which saves reading the file."""
    return {d: verdict for d in devices if (verdict := judge_toolkit(toolkits(), cuda, d))} or None


def measured_verdicts(
    context: Context,
    name: str,
    file: DistFile,
    devices: Iterable[Device],
    torch_cuda: CudaVersion | None,
    *,
    expect_code: bool = False,
) -> tuple[Verdicts, Evidence]:
    """Empty for a wheel without GPU code, unless it must have some: then nothing is known."""
    try:
        verdicts = context.repository.verdicts(name, file, devices, torch_cuda)
    except (DamagedFileError, NetworkError) as error:
        if not is_unreadable(error, context):
            raise
        return dict.fromkeys(devices, Verdict(Runs.UNKNOWN, f"it could not be read: {error.message}")), "none"
    if verdicts is not None:
        return verdicts, "measured"
    if expect_code:
        return dict.fromkeys(
            devices, Verdict(Runs.UNKNOWN, "it is not in the data, and shows no GPU code")
        ), "none"
    return {}, "measured"


def is_unreadable(error: Exception, context: Context) -> bool:
    """Whether trying again would not help. A passing fault must not change the answer."""
    return isinstance(error, DamagedFileError | PermanentNetworkError) or context.repository.settings.offline


def refusal(verdicts: Verdicts, *, strict: bool) -> tuple[Device, Verdict] | None:
    """Return the first device whose verdict rules the file out, with that verdict."""
    return next(((d, v) for d, v in verdicts.items() if v.runs.is_refused(strict=strict)), None)


def costs(verdicts: Verdicts) -> dict[Cost, str]:
    return {VERDICT_COSTS[verdict.runs]: "" for verdict in verdicts.values() if verdict.runs in VERDICT_COSTS}


def verdict_warning(package: str, device: Device, verdict: Verdict) -> Diagnostic | None:
    """Return the warning for any verdict but `native`."""
    gpu = device.gpu
    message = {
        Runs.PARTIAL: f"{package} runs on {gpu} only in part: {verdict.reason}",
        Runs.JIT: f"{package} runs on {gpu} only by compiling PTX, which is slow at first and may fail: "
        f"{verdict.reason}",
        Runs.UNKNOWN: f"whether {package} runs on {gpu} is unknown: {verdict.reason}",
        Runs.NO: f"{package} will not run on {gpu}: {verdict.reason}",
    }.get(verdict.runs)
    return Diagnostic.warning("not-native", message) if message else None
