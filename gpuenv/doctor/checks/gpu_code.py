"""Whether each package has code that the target's GPUs and drivers can run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuenv.base.text import command_line, listing
from gpuenv.binaries.abi import cuda_major_of, essential_paths, is_cuda_library
from gpuenv.binaries.verdict import judge_package
from gpuenv.compat import Cause, CudaVersion, Device, Runs, Support, Verdict, judge, runtime_support
from gpuenv.compat.cuda import oldest_driver
from gpuenv.data.tables import toolkits
from gpuenv.doctor.checks import CheckContext, Results
from gpuenv.doctor.torch_builds import advice_on, nearest_build, newest_for, table_code
from gpuenv.model.binaries import Library
from gpuenv.model.dependencies import allows
from gpuenv.model.diagnostics import Diagnostic, Remedy

_WORDING = {
    Runs.NO: "cannot run on",
    Runs.PARTIAL: "runs only in part on",
    Runs.JIT: "runs only by compiling PTX at start-up on",
    Runs.UNKNOWN: "could not be judged for",
}
_CUDNN_CORE = ("libcudnn_ops.", "libcudnn_ops_infer.")


def _cannot_run(context: CheckContext, code: str, name: str, cause: str) -> Diagnostic:
    """Return a problem for a package that cannot run; for torch, it names the nearest build that can."""
    inventory, version = context.inventory, context.inventory.torch_version
    if name != "torch" or inventory.vendor:
        return Diagnostic(code, name, cause, remedy=_remedy(name))
    needs = [(device.capability, device.driver) for device in context.target.devices]
    build = nearest_build(version, needs, context.platform, inventory.env.python)
    if build is None:
        last = newest_for(inventory.env.python, context.platform)
        later = nearest_build(version, needs, context.platform, None)
        if last and later and later.version > last:
            cause += f". {advice_on(later, version)}"
            return Diagnostic(code, name, cause, remedy=Remedy(other_python=True))
    return Diagnostic(code, name, f"{cause}. {advice_on(build, version)}")


def check_variant(context: CheckContext) -> Results:
    """Check that torch is built for the vendor of the target's GPUs."""
    inventory, variant = context.inventory, context.inventory.variant
    if inventory.torch is None:
        return
    if variant is None:
        cause = f"cannot tell which CUDA {inventory.torch_name} was built for: its version.py does not say"
        yield Diagnostic.warning("not-checked", cause)
    elif context.target.gpus and inventory.torch_cuda is None:
        code = "cpu-build" if variant == "cpu" else "variant-mismatch"
        kind = "the CPU build" if variant == "cpu" else "not a CUDA build"
        cause = f"{inventory.torch_name} is {kind}, and cannot use {listing(context.target.gpus)}"
        vendors = ({gpu.accelerator for gpu in m.gpus} for m in context.target.machines if m.cuda_gpus)
        if all(variant.accelerator in each for each in vendors):
            yield Diagnostic.warning(code, cause, "torch")
        else:
            yield _cannot_run(context, code, "torch", cause)
    elif not context.target.gpus:
        for gpu in context.target.other_gpus:
            if gpu.accelerator != variant.accelerator:
                cause = f"{inventory.torch_name} cannot use {gpu}; that takes a `{gpu.accelerator}` variant"
                yield Diagnostic.warning("unused-gpu", cause)
        if inventory.torch_cuda and any(machine.local for machine in context.target.machines):
            cause = "no NVIDIA GPU was found here, so no kernels were judged; name one with `--gpu`"
            yield Diagnostic.warning("no-gpu", cause)


def check_other_vendors(context: CheckContext) -> Results:
    inventory = context.inventory
    vendor = inventory.variant and inventory.variant.accelerator
    if gpus := listing(gpu for gpu in context.target.other_gpus if gpu.accelerator == vendor):
        cause = f"{inventory.torch_name} {_WORDING[Runs.UNKNOWN]} {gpus}: gpuenv reads only NVIDIA's GPU code"
        launch = Remedy(manual=command_line(["gpuenv", "doctor", "--run", "--python", inventory.env.prefix]))
        problem = Diagnostic("no-kernel", "torch", cause, remedy=launch)
        yield problem if context.strict else problem.as_warning()


def _driver_too_old(
    context: CheckContext, name: str, cuda: CudaVersion, *, whole_major: bool = False
) -> Diagnostic | None:
    """Return a problem if any of the target's drivers is too old for `cuda`."""
    behind = [
        (device.gpu, device.driver)
        for device in context.target.devices
        if device.driver and runtime_support(device.driver, cuda) is Support.NONE
    ]
    if not behind:
        return None
    driver = behind[0][1]
    needed = oldest_driver(toolkits(), cuda, windows=driver.windows)
    cause = (
        f"{context.inventory.title(name)} is built for CUDA {cuda.major if whole_major else cuda}, "
        f"which needs driver {needed} or newer; the target has {context.describe(driver)}"
    )
    return _cannot_run(context, "driver-too-old", name, cause)._replace(gpus=tuple(gpu for gpu, _ in behind))


def _remedy(name: str) -> Remedy:
    return Remedy() if name == "torch" else Remedy(reinstall=(name,))


def _judge(
    context: CheckContext, name: str, libraries: Sequence[Library], *, driver_reported: bool
) -> Results:
    """Report a package's verdicts. A driver that is already reported as too old is left out of them."""
    cuda, version = context.inventory.torch_cuda, context.inventory.packages[name].version
    verdicts = {
        d: judge_package(name, libraries, d.without_driver() if driver_reported else d, cuda, version=version)
        for d in context.target.devices
    }
    return _report(context, name, verdicts)


def _report(context: CheckContext, name: str, verdicts: Mapping[Device, Verdict]) -> Results:
    outcomes: dict[Verdict, list[Device]] = {}
    for device, verdict in verdicts.items():
        if verdict.runs is not Runs.NATIVE:
            outcomes.setdefault(verdict, []).append(device)
    for verdict, devices in outcomes.items():
        code, runs = verdict.cause.value, verdict.runs
        gpus = tuple(dict.fromkeys(device.gpu for device in devices))
        where = listing(gpus)
        if verdict.cause is Cause.DRIVER and devices[0].driver:
            where += f" with {context.describe(devices[0].driver)}"
        cause = f"{context.inventory.title(name)} {_WORDING[runs]} {where}: {verdict.reason}"
        if runs is Runs.NO:
            yield _cannot_run(context, code, name, cause)._replace(gpus=gpus)
        elif runs.is_refused(strict=context.strict):
            yield Diagnostic(code, name, cause, remedy=_remedy(name))
        else:
            yield Diagnostic.warning("not-native", cause, name)


def _with_gpu_code(libraries: Sequence[Library]) -> list[Library]:
    """Return the libraries to judge, without bundled CUDA libraries, which choose kernels at run time."""
    if not any(library.kernels for library in libraries):
        return []
    return [library for library in libraries if not is_cuda_library(library.filename)]


def _torch_libraries(context: CheckContext) -> list[Library]:
    """Return torch's libraries with GPU code. conda and Linux distributions keep them outside the package."""
    inventory = context.inventory
    libraries = inventory.libraries("torch")
    if context.torch_import and not any(library.kernels for library in libraries):
        loaded = [each.path for each in context.torch_import.in_use.loaded]
        libraries = list(inventory.with_kernels(path for path in loaded if "libtorch_cuda" in path))
    return _with_gpu_code(libraries)


def _judge_by_table(context: CheckContext, cuda: CudaVersion, *, driver_reported: bool) -> Results:
    """Report where the published build cannot run, for a torch whose own code was not found."""
    inventory, version = context.inventory, context.inventory.torch_version
    code = table_code(version, cuda, context.platform) if version and not inventory.vendor else None
    refused = {}
    for device in context.target.devices:
        verdict = code and judge(code, device.without_driver() if driver_reported else device)
        if verdict and verdict.runs is Runs.NO:
            refused[device] = verdict._replace(reason=f"the published build {verdict.reason}")
    unread = f"found no GPU code in the files of {inventory.torch_name}"
    if refused:
        yield from _report(context, "torch", refused)
    elif context.strict:
        yield Diagnostic("no-kernel", "torch", unread, remedy=Remedy(reinstall=("torch",)))
    else:
        yield Diagnostic.warning("not-checked", f"{unread}, so its kernels were not judged")


def check_torch_kernels(context: CheckContext) -> Results:
    cuda = context.inventory.torch_cuda
    if cuda is None or not context.target.devices:
        return
    too_old = _driver_too_old(context, "torch", cuda)
    if too_old:
        yield too_old
    if libraries := _torch_libraries(context):
        yield from _judge(context, "torch", libraries, driver_reported=too_old is not None)
    else:
        yield from _judge_by_table(context, cuda, driver_reported=too_old is not None)


def _cuda_majors(libraries: Sequence[Library]) -> set[int]:
    """Return the major versions of the CUDA libraries that a package cannot load without."""
    needs = {lib.path: set(filter(None, map(cuda_major_of, lib.needed))) for lib in libraries}
    if not any(needs.values()):
        return set()
    return {major for path in essential_paths(needs) for major in needs[path]}


def check_other_kernels(context: CheckContext) -> Results:
    inventory = context.inventory
    if not context.target.devices:
        return
    for package in inventory.others():
        libraries = inventory.libraries(package.name)
        majors = _cuda_majors(libraries)
        too_old = None
        if len(majors) == 1:
            too_old = _driver_too_old(context, package.name, CudaVersion(majors.pop(), 0), whole_major=True)
            if too_old:
                yield too_old
        if own := _with_gpu_code(libraries):
            yield from _judge(context, package.name, own, driver_reported=too_old is not None)


def check_cudnn_kernels(context: CheckContext) -> Results:
    """Check the kernels of a cuDNN other than the one that torch pins: it may have dropped some GPUs."""
    inventory = context.inventory
    if inventory.torch is None or not context.target.devices:
        return
    for name in sorted(inventory.torch_dependencies & inventory.packages.keys()):
        pin = inventory.requirement(inventory.torch, name) if name.startswith("nvidia-cudnn") else None
        if pin and not allows(pin.specifier, inventory.packages[name].version):
            core = [lib.path for lib in inventory.libraries(name) if lib.filename.startswith(_CUDNN_CORE)]
            yield from _judge(context, name, list(inventory.with_kernels(core)), driver_reported=True)
