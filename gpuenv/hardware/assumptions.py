"""Turns descriptions into machines, with a default and a warning for each fact that is missing."""

from collections.abc import Iterable, Sequence

from gpuenv.base.errors import InputError, NoSolutionError
from gpuenv.base.text import listing
from gpuenv.compat import Capability, Driver, DriverVersion, Gpu
from gpuenv.compat.drivers import has_dropped, last_branch
from gpuenv.data.tables import toolkits
from gpuenv.hardware.description import Description, Host
from gpuenv.hardware.local import system
from gpuenv.hardware.names import host_kind, is_known
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.fleet import describe_names
from gpuenv.model.target import Machine, Platform

DEFAULT_DRIVER_BRANCH = 535


def _first_branch(capability: Capability) -> int:
    """Return the oldest driver branch that supports a compute capability."""
    if toolkit := toolkits().first_for(capability):
        return toolkit.linux_driver.branch
    return 0 if is_known(capability) else max(toolkit.linux_driver.branch for toolkit in toolkits())


def nearest_branch(gpus: Iterable[Gpu]) -> int | None:
    """Return the driver branch nearest to the default that supports all the cards; None if there is none."""
    kinds = {gpu.capability for gpu in gpus if gpu.capability}
    first = max(map(_first_branch, kinds), default=0)
    branch = min([max(first, DEFAULT_DRIVER_BRANCH), *filter(None, map(last_branch, kinds))])
    return branch if branch >= first else None


def by_driver(gpus: Iterable[Gpu]) -> list[tuple[Gpu, ...]]:
    """Split the cards into as few groups as it takes for one driver to support each group."""
    machines: list[tuple[Gpu, ...]] = []
    for gpu in gpus:
        index = next((n for n, cards in enumerate(machines) if nearest_branch([*cards, gpu])), None)
        if index is None:
            machines.append((gpu,))
        else:
            machines[index] += (gpu,)
    return machines


def _cannot_drive(driver: Driver, gpu: Gpu) -> str | None:
    """Return why the driver does not support the GPU, or None if it does."""
    if gpu.capability is None or not is_known(gpu.capability) or host_kind(gpu) == "jetson":
        return None
    first, last = toolkits().first_for(gpu.capability), last_branch(gpu.capability)
    if driver.version:
        too_old, branch = driver.version.branch < _first_branch(gpu.capability), driver.version.branch
    else:
        too_old = first is not None and driver.cuda < first.version
        branch = toolkits().at_or_before(driver.cuda).linux_minor_driver.branch
    if too_old and first:
        return f"it needs driver {first.linux_driver.branch} (CUDA {first.version}) or newer"
    return f"the last driver for it is {last}" if has_dropped(branch, gpu.capability) else None


def _driver(name: str, description: Description, platform: Platform) -> Driver:
    """Return the stated or assumed driver; raise `NoSolutionError` if it cannot drive the GPUs."""
    gpus = list(dict.fromkeys(description.cuda_gpus))
    windows = platform is Platform.WINDOWS_X86_64 or description.wsl
    version, cuda = description.driver, description.cuda
    if version is None and cuda is None:
        branch = nearest_branch(gpus)
        if branch is None:
            raise NoSolutionError(
                f"no one driver supports {listing(gpus)}, which are all in {name}",
                hints=["leave out the card that is not used for computing"],
            )
        return toolkits().driver(DriverVersion.parse(str(branch)), windows=windows)
    if cuda and any(host_kind(gpu) == "jetson" for gpu in gpus):
        version = None  # Jetson Linux numbers its driver in a series of its own
    driver = toolkits().driver(version, cuda, windows=windows)
    if description.observed:
        return driver
    if version and cuda:
        # A written CUDA version is often the installed toolkit's, which says nothing of the driver.
        implied = toolkits().driver(version, windows=windows)
        if cuda < implied.cuda or version.branch < toolkits().at_or_before(cuda).linux_driver.branch:
            driver = implied
    for gpu in gpus:
        if reason := _cannot_drive(driver, gpu):
            branch = nearest_branch(gpus)
            fix = f"driver {branch} supports {listing(gpus)}"
            if branch is None:
                fix = "no one driver supports all these cards: describe each machine by itself, or no driver"
            raise NoSolutionError(
                f"{driver} cannot drive {gpu}{f' on {name}' if name != 'target' else ''}: {reason}",
                hints=["check the card and the driver in the first lines of `nvidia-smi`", fix],
            )
    return driver


def _assumed_platform(description: Description) -> Platform:
    if any(host_kind(gpu) for gpu in set(description.cuda_gpus)):
        return Platform.LINUX_AARCH64
    here = system.this_platform() or Platform.LINUX_X86_64
    needs_linux = description.linux or description.wsl or description.glibc
    if (needs_linux and not here.is_linux) or (description.cuda_gpus and here is Platform.MACOS_ARM64):
        return Platform.LINUX_X86_64
    return here


def _complete(names: list[str], description: Description) -> tuple[Machine, list[Diagnostic]]:
    """Return the machine and its warnings, in which `{for}` stands for the machines' names."""
    from gpuenv.model.tags import DEFAULT_GLIBC  # slow to import, and `detect --json` needs no default

    platform = description.platform or _assumed_platform(description)
    if description.cuda_gpus and platform is Platform.MACOS_ARM64:
        raise InputError(
            f"{platform} has no NVIDIA driver, so it cannot use {description.cuda_gpus[0]}",
            hints=["leave out the GPU, or name another platform"],
        )
    driver = _driver(names[0], description, platform) if description.cuda_gpus else None
    glibc = (description.glibc or DEFAULT_GLIBC) if platform.is_linux else None
    assumed = {}
    if driver and not (description.driver or description.cuda):
        assumed["driver"] = str(driver)
    if glibc and not description.glibc:
        assumed["glibc"] = "glibc {}.{}".format(*glibc)
    if not description.platform:
        assumed["platform"] = str(platform)
    warnings = []
    if assumed:
        options = listing(f"`--{key}`" for key in assumed)
        message = f"assuming {listing(assumed.values())}{{for}}; say otherwise with {options}"
        warnings.append(Diagnostic.warning("assumed", message))
    if driver and description.cuda and driver.cuda != description.cuda:
        message = f"not using CUDA {description.cuda}{{for}}: {driver} is for CUDA {driver.cuda}"
        warnings.append(Diagnostic.warning("unused-option", message))
    return Machine(
        tuple(names), platform, description.gpus, driver, glibc, assumed=frozenset(assumed)
    ), warnings


def complete(hosts: Sequence[Host]) -> tuple[list[Machine], list[Diagnostic]]:
    """Return one machine for all the hosts that are described alike, and a note for each assumption."""
    kinds: dict[Description, list[str]] = {}
    for name, description in hosts:
        kinds.setdefault(description, []).append(name)
    names_by_warning: dict[Diagnostic, list[str]] = {}
    machines = []
    for description, names in kinds.items():
        machine, warnings = _complete(names, description)
        machines.append(machine)
        for note in warnings:
            names_by_warning.setdefault(note, []).extend(names)
    notes = []
    for note, names in names_by_warning.items():
        which = "" if len(names) == len(hosts) else f" for {describe_names(names)}"
        notes.append(note._replace(message=note.message.replace("{for}", which)))
    return machines, notes


def description_of(machine: Machine) -> Description:
    """Return what was stated about a machine, without what was assumed."""
    driver = None if "driver" in machine.assumed else machine.driver
    return Description(
        gpus=machine.gpus,
        driver=driver.version if driver else None,
        cuda=driver.cuda if driver else None,
        platform=None if "platform" in machine.assumed else machine.platform,
        glibc=None if "glibc" in machine.assumed else machine.glibc,
        wsl=driver is not None and machine.wsl,
    )
