"""Parses each output format of nvidia-smi. Every reader returns None for text in another format."""

import html
import re

from gpuenv.compat import DriverVersion, Gpu
from gpuenv.hardware.description import Description, reported_cuda, reported_driver, reported_gpu
from gpuenv.hardware.names import UNNAMED_GPU, lookup_gpu
from gpuenv.model.target import Platform

_ERROR = re.compile(
    r"Failed to initialize NVML.*|NVIDIA-SMI has failed.*?(?=\.|$)|NVIDIA-SMI couldn't find.*?(?=\. |$)"
    r"|No devices were found|Unable to determine the device handle.*",
    re.MULTILINE,
)
# Driver 610 renamed both fields.
_DRIVER = re.compile(r"(?:KMD|Driver)[ _]Version *[:>]\s*(\d[\d.]*)", re.IGNORECASE)
_CUDA = re.compile(r"CUDA[ _](?:UMD[ _])?Version *[:>]\s*(\d[\d.]*)", re.IGNORECASE)
_TABLE_HEADER = re.compile(r"NVIDIA-SMI +(\d[\d.]*) +(?:Driver|KMD) Version")
_TABLE_ROW = re.compile(
    r"\| *\d{1,3} +(\S[^|\n]{0,99}?) +(On|Off|TCC|WDDM|MCDM|N/A|ERR!) *\| *(?:[0-9A-Fa-f]{4,8}:|N/A)"
)
_TABLE_ADDRESS = re.compile(r":[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d\s+(?:On|Off|N/A)\b")
_LIST_ROW = re.compile(r"^[ \t>]*GPU \d+: (.{1,200}?)(?: \((?:UUID|S/N): [^)\n]*\)?)? *$", re.MULTILINE)
_QUERY_FIELDS = {"gpu_name": "name", "compute_capability": "compute_cap"}


def find_error(text: str) -> str:
    match = _ERROR.search(text)
    return match[0].strip() if match else ""


def _first(pattern: str | re.Pattern[str], text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _versions(text: str) -> Description:
    driver, cuda = reported_driver(_first(_DRIVER, text)), reported_cuda(_first(_CUDA, text))
    return Description(driver=driver, cuda=cuda, observed=True)


def _device_id(text: str | None) -> int | None:
    """Return the PCI device id from the device and vendor ids run together, as in `0x233510DE`."""
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{4})10de", (text or "").strip().lower())
    return int(match[1], 16) if match else None


def split_runs(text: str) -> list[str]:
    """Split the text into one piece for each run of nvidia-smi."""
    starts: list[int] = []
    for opening in (_TABLE_HEADER, "=NVSMI LOG=", "<nvidia_smi_log>"):
        starts += [match.start() for match in re.finditer(opening, text)][1:]
    starts.sort()
    return [text[start:end] for start, end in zip([0, *starts], [*starts, len(text)], strict=True)]


def read_table(text: str) -> Description | None:
    """Parse the output of plain `nvidia-smi`."""
    header = _TABLE_HEADER.search(text)
    rows = _TABLE_ROW.findall(text)
    if not (header or rows):
        return None
    # A row that a mail program wrapped is still a GPU.
    damaged = (UNNAMED_GPU,) * (len(_TABLE_ADDRESS.findall(text)) - len(rows))
    found = _versions(text[header.start() :] if header else text)
    found = found._replace(gpus=(*(lookup_gpu(name) for name, _ in rows), *damaged))
    if "TCC/WDDM" in text or any(mode in ("TCC", "WDDM", "MCDM") for _, mode in rows):
        return found._replace(platform=Platform.WINDOWS_X86_64)
    # Under WSL the program has a Linux number and the driver a Windows one, which has two parts.
    driver = str(found.driver)
    wsl = bool(header and header[1] != driver and re.fullmatch(r"\d{3}\.\d\d", driver))
    return found._replace(linux=bool(rows), wsl=wsl)


def read_list(text: str) -> Description | None:
    """Parse the output of `nvidia-smi -L`. MIG slices do not count as GPUs."""
    gpus = tuple(map(lookup_gpu, _LIST_ROW.findall(text)))
    return _versions(text)._replace(gpus=gpus) if gpus else None


def read_uuids(text: str) -> list[list[str]]:
    """Return each GPU's UUID, followed by those of its MIG slices, from `nvidia-smi -L`."""
    return [
        re.findall(r"UUID: ([^)\s]+)", block) or [""]
        for block in re.split(r"^GPU \d+:", text, flags=re.MULTILINE)[1:]
    ]


def read_report(text: str) -> Description | None:
    """Parse the output of `nvidia-smi -q`, as text or XML, whole or cut short."""
    head, *sections = re.split(r"<product_name>|\bProduct Name +: ", text)
    if not sections or not (
        "<product_name>" in text or re.search(r"NVSMI|Attached GPUs|Product Brand", text)
    ):
        return None
    gpus = []
    for section in sections:
        name = html.unescape(re.split(r"[<\n]", section, maxsplit=1)[0])
        pci_id = _device_id(_first(r"(?:<pci_device_id>|Device Id +: )(\w+)", section))
        gpus.append(lookup_gpu(name, pci_id))
    found = _versions(re.split("=NVSMI LOG=|<nvidia_smi_log>", head)[-1])._replace(gpus=tuple(gpus))
    if re.search(r"(?:<current_dm>|Driver Model\s+Current +: )(?:WDDM|TCC|MCDM)", text):
        return found._replace(platform=Platform.WINDOWS_X86_64)
    return found


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _fields(header: str, delimiter: str) -> list[str]:
    fields = (cell.lower().replace(" ", "_") for cell in _cells(header, delimiter))
    return [_QUERY_FIELDS.get(field, field) for field in fields]


def _query_columns(lines: list[str]) -> tuple[list[str], str, list[str]] | None:
    """Return a query's fields (from its header or command line), its delimiter and its other lines."""
    for number, line in enumerate(lines):
        asked = re.search(r"--query-gpu[= ][\"']?([\w.,]+)", line)
        if asked and "noheader" not in line:
            continue
        delimiter = "," if asked else max(",;\t", key=line.count)  # it may have been through a spreadsheet
        fields = _fields(asked[1] if asked else line, delimiter)
        if "name" in fields or "compute_cap" in fields:
            return fields, delimiter, lines[number + 1 :]
    return None


def read_queries(text: str) -> list[Description]:
    """Parse `nvidia-smi --query-gpu` CSV. A repeated header or another driver starts a new machine."""
    columns = _query_columns(text.splitlines())
    if columns is None:
        return []
    fields, delimiter, lines = columns
    runs: list[list[tuple[Gpu, DriverVersion | None]]] = [[]]
    for line in lines:
        cells = _cells(line, delimiter)
        is_prompt = runs[0] and re.search(r"[$#>] *$|[$>] ", line)
        if is_prompt or not any(cells) or (runs[0] and len(cells) == 1 < len(fields)):
            continue
        if len(cells) != len(fields):
            return []
        if _fields(line, delimiter) == fields:
            runs.append([])
            continue
        row = dict(zip(fields, cells, strict=True))
        name = row.get("name") or f"compute capability {row.get('compute_cap')}"
        driver = reported_driver(row.get("driver_version"))
        if driver and runs[-1] and runs[-1][-1][1] not in (None, driver):
            runs.append([])
        runs[-1].append(
            (reported_gpu(name, row.get("compute_cap"), _device_id(row.get("pci.device_id"))), driver)
        )
    return [
        Description(tuple(gpu for gpu, _ in run), min((d for _, d in run if d), default=None), observed=True)
        for run in filter(None, runs)
    ]


def read_query(text: str) -> Description | None:
    """Parse the first machine's `--query-gpu` output."""
    return next(iter(read_queries(text)), None)
