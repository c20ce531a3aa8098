"""Machines' own accounts of themselves, as people paste it: nvidia-smi, `collect_env` or lspci."""

import re

from gpuenv.base.errors import InputError
from gpuenv.compat import Gpu
from gpuenv.hardware.description import Description, MachineList, reported_driver, with_gpus, with_system
from gpuenv.hardware.matching import matching_cards
from gpuenv.hardware.names import UNNAMED_GPU, lookup_gpu
from gpuenv.hardware.parse import smi
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.target import Platform

_COLLECT_ENV_GPUS = re.compile(r"GPU models and configuration *:((?:.*)(?:\n[ \t>]*GPU \d+:.*|\n(?=\n))*)")
_LSPCI_ROW = re.compile(r"(?:VGA compatible|3D) controller(?: \[\w{4}\])?: NVIDIA Corporation (.{1,200})")


def _field(name: str, text: str) -> str:
    match = re.search(rf"^[ \t>]*{name} *: *(.*)", text, re.MULTILINE)
    return match[1] if match else ""


def _read_collect_env(text: str) -> Description | None:
    """torch's and vllm's. Their `CUDA runtime version` is an installed toolkit's, not the driver's."""
    block = _COLLECT_ENV_GPUS.search(text)
    if block is None:
        return None
    listed = [re.sub(r"^[\s>]*(GPU \d+:)?", "", line).strip() for line in block[1].splitlines()]
    names = [n for n in listed if n and not n.startswith(("Could not collect", "No CUDA", "MIG"))]
    system = " ".join(_field(name, text) for name in ("Python platform", "OS"))
    found = with_gpus(with_system(Description(observed=True), system), names)
    driver = reported_driver(_field("Nvidia driver version", text))
    if not found.gpus and (driver or _field("Is CUDA available", text) == "True"):
        found = found._replace(gpus=(UNNAMED_GPU,))
    glibc = re.match(r"glibc-2\.(\d\d)", _field("Libc version", text))
    return found._replace(driver=driver, glibc=(2, int(glibc[1])) if glibc else found.glibc)


def _lspci_gpu(text: str) -> Gpu:
    name = re.search(r"\[([^\]:]+)\]", text)
    device = re.search(r"(?:10de:|Device )([0-9a-f]{4})\b", text)
    return lookup_gpu(name[1] if name else text.partition(" (rev")[0], int(device[1], 16) if device else None)


def _read_lspci(text: str) -> Description | None:
    gpus = tuple(map(_lspci_gpu, _LSPCI_ROW.findall(text)))
    return Description(gpus, linux=True) if gpus else None


def _accounts(text: str) -> list[Description]:
    """What each form of output in the text says."""
    if error := smi.find_error(text):
        return [Description(failure=f"nvidia-smi says: {error}", broken_driver=True)]
    report, listed = _read_collect_env(text), smi.read_list(text)
    query = smi.read_query(text)
    accounts = list(filter(None, [report, smi.read_table(text), smi.read_report(text), query]))
    if (
        listed and report and report.gpus != report.cuda_gpus
    ):  # the report's own rows, which look like those of `-L`
        listed = None
    if listed and any(account.driver for account in accounts):  # that driver may be another machine's
        listed = listed._replace(driver=None, cuda=None)
    return [*accounts, *filter(None, [listed])] or list(filter(None, [_read_lspci(text)]))


def _can_be(one: Gpu, other: Gpu) -> bool:
    if one.capability and other.capability:
        return one.capability == other.capability
    ours, theirs = (set(matching_cards(gpu.name)) for gpu in (one, other))
    return not (ours and theirs and ours.isdisjoint(theirs))


def _joined(one: Description, other: Description) -> Description | None:
    """Both accounts as one machine's; None if they contradict each other."""
    # The table has the driver, and `-L` the names that it cut off.
    fewer, fuller = sorted(
        (other.cuda_gpus, one.cuda_gpus),
        key=lambda gpus: (len(gpus), sum(bool(gpu.capability) for gpu in gpus)),
    )
    if one.driver and other.driver and one.driver != other.driver:
        return None
    if not all(any(_can_be(gpu, card) for card in set(fuller)) for gpu in set(fewer)):
        return None
    return one.with_cuda_gpus(fuller)._replace(driver=one.driver or other.driver, cuda=one.cuda or other.cuda)


def _machines(text: str) -> list[Description]:
    """People paste several outputs together, from one machine or from several."""
    machines: list[Description] = []
    for account in _accounts(text):
        for place, machine in enumerate(machines):
            if joined := _joined(machine, account):
                machines[place] = joined
                break
        else:
            machines.append(account)
    return machines + smi.read_queries(text)[1:]


def _pieces(text: str) -> list[str]:
    reports = len(re.findall(r"PyTorch version *:", text))
    if reports < 2:
        return smi.split_runs(text)
    # vllm's report names the system before torch's version; torch's own starts with it.
    opening = "System Info" if text.count("System Info") == reports else "PyTorch version"
    before, *parts = re.split(f"(?={opening})", text)
    if _accounts(before):
        parts.insert(0, before)
    return [run for part in parts for run in smi.split_runs(part)]


def read_pasted(text: str, name: str) -> MachineList | None:
    found: list[tuple[str, Description | None]] = []
    for piece in _pieces(text):
        found += [(piece, machine) for machine in _machines(piece)] or [(piece, None)]
    notes = []
    hosts = []
    for piece, description in found:
        if description is None:
            if len(found) == 1 and "PyTorch version" not in piece:
                return None
            description = Description()
        if not (description.gpus or description.failure or _COLLECT_ENV_GPUS.search(piece)):
            raise InputError("the text stops before it names a GPU", hints=["paste the whole output"])
        if not (description.gpus or description.failure):
            notes.append(
                Diagnostic.warning(
                    "no-gpu", f"{name} reports no GPU, which is also what a broken driver looks like there"
                )
            )
        if description.platform is Platform.WINDOWS_X86_64 and smi.read_report(piece):
            notes.append(
                Diagnostic.warning(
                    "guessed-platform", f"taking {name} for Windows; `nvidia-smi -q` looks the same under WSL"
                )
            )
        hosts.append((name, description))
    return MachineList(hosts, tuple(notes))
