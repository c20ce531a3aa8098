"""Telling what kind of description a `--machine` file holds, by its content alone."""

import json
import re
from pathlib import Path

from gpuenv.base.errors import InputError
from gpuenv.base.files import decode_text, read_bytes
from gpuenv.hardware.description import Description, MachineList, check_machine_count, located
from gpuenv.hardware.parse import kubernetes, machine_file, slurm_nodes
from gpuenv.hardware.parse.pasted import read_pasted
from gpuenv.hardware.parse.spreadsheet import read_spreadsheet
from gpuenv.model.diagnostics import Diagnostic

MAX_LINE_LENGTH = 100_000

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # the second is `.xls`, or `.xlsx` with a password
_OWN_ACCOUNT = re.compile(r"NVIDIA-SMI +\d|NVSMI LOG|<nvidia_smi_log>|GPU models and conf|\(UUID: GPU-")
_NO_ANSWER = re.compile(r"ssh: |not found|Permission denied|verification failed|timed out")
_FORMS = (
    "it can be `gpuenv detect --json`, a machine file, a CSV or `.xlsx` with host, GPU and driver "
    "columns, or the output of nvidia-smi, collect_env, sinfo, `scontrol show node` or "
    "`kubectl get nodes --show-labels`"
)


def _read_json(text: str, name: str) -> MachineList | None:
    # Warnings or the command itself may come before the JSON.
    opening = re.search(r"(?:\A\s*|\n)\{(?=\s*\")", text[:MAX_LINE_LENGTH])
    if opening is None:
        return None
    try:
        # Whatever follows the object, such as a shell's prompt, is not ours.
        document, end = json.JSONDecoder().raw_decode(text, opening.end() - 1)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}", hints=["save the whole output again"]) from None
    if isinstance(document, dict) and "machines" in document:
        if text[end:].lstrip().startswith("{"):
            raise InputError("it holds several JSON objects", hints=["give each its own `--machine`"])
        return machine_file.read_json(document, name)
    return kubernetes.read_json(document, name)


def _read_text(text: str, name: str) -> MachineList | None:
    if max(map(len, text.split("\n"))) > MAX_LINE_LENGTH:
        raise InputError(f"it has a line of more than {MAX_LINE_LENGTH:,} characters", hints=[_FORMS])
    if machine_file.looks_like_toml(text[:MAX_LINE_LENGTH]):
        return machine_file.read_toml(text, name)
    return _read_by_host(text) or read_spreadsheet(text, name) or _read_output(text, name)


def _read_output(text: str, name: str) -> MachineList | None:
    cluster = kubernetes.read_text(text, name) or slurm_nodes.read_text(text)
    if cluster is None:
        return read_pasted(text, name) or read_spreadsheet(text, name, headed=False)
    if _OWN_ACCOUNT.search(text) and (beside := read_pasted(text, name)):
        return MachineList(cluster.hosts + beside.hosts, cluster.notes + beside.notes)
    return cluster


def _read_by_host(text: str) -> MachineList | None:
    """The output of pdsh or clush: each line starts with its host, and the hosts' lines are mixed."""
    outputs: dict[str, list[str]] = {}
    for line in filter(str.strip, text.split("\n")):
        if labelled := re.match(r"([\w.-]+):(?: |$)", line):
            outputs.setdefault(labelled[1], []).append(line[labelled.end() :])
        elif not re.search(r"^pdsh@|[$#%>]( |$)", line):  # only its own complaints and a prompt have no host
            return None
    outputs.pop("clush", None)
    check_machine_count(len(outputs))
    hosts, notes = [], list[Diagnostic]()
    for host, lines in outputs.items():
        output = "\n".join(lines)
        if found := _read_output(output, host):
            hosts += [(host, description) for _, description in found.hosts]
            notes += found.notes
        elif _NO_ANSWER.search(output):
            hosts.append((host, Description(failure=lines[-1])))
        else:
            return None
    return MachineList(hosts, tuple(notes)) if hosts else None


def _without_wrapping(text: str) -> str:
    """Without the colours of a terminal and the code fences of a chat; lines keep their numbers."""
    if "\x1b" in text:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    return re.sub(r"(?m)^[ \t]*```\w*[ \t]*$", "", text) if "```" in text else text


def recognise(text: str, name: str) -> MachineList:
    """The machines in a text. `name` is for a machine that the text does not name."""
    text = _without_wrapping(text)
    if not text.strip():
        raise InputError("it is empty", hints=[_FORMS])
    if "\0" in text:
        raise InputError("it is not text", hints=["save a workbook as `.xlsx` or CSV", _FORMS])
    found = _read_json(text, name) or _read_text(text, name)
    if found is None:
        raise InputError("no machine is described in it", hints=[_FORMS])
    return found


def read_machines(path: Path) -> MachineList:
    name, origin = ("pasted", "standard input") if str(path) == "-" else (path.stem, str(path))
    data = read_bytes(path)
    try:
        if data.startswith(_WORKBOOKS):
            from gpuenv.hardware.parse.workbook import read_workbook

            return read_workbook(data, name)
        return recognise(decode_text(data, "it"), name)
    except InputError as error:
        raise located(error, origin) from None
