"""Parses the machines in an Excel workbook. Each sheet is read like the same table saved as CSV."""

import csv
import io
import warnings
import zipfile
from typing import Any

import openpyxl

from gpuenv.base.errors import InputError
from gpuenv.base.files import MAX_INPUT_BYTES, clean_text
from gpuenv.hardware.description import Description, MachineList, check_machine_count, located
from gpuenv.hardware.parse.columns import usual_role
from gpuenv.hardware.parse.spreadsheet import read_spreadsheet
from gpuenv.model.diagnostics import Diagnostic

MAX_CELLS = 5_000_000

_SAVE_AGAIN = "save it as `.xlsx` without a password, or as CSV"


def _load(data: bytes, *, computed: bool) -> list[Any]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_INPUT_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_INPUT_BYTES // 2**20} MiB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which are not read
            return openpyxl.load_workbook(io.BytesIO(data), data_only=computed, keep_links=False).worksheets
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"cannot read it as a workbook: {error}", hints=[_SAVE_AGAIN]) from None


def _rows(sheet: Any, formulas: Any) -> list[list[str]]:
    """Return a sheet's text, row for row. A cell merged over several rows counts for each."""
    cells = {}
    # `iter_rows` would create every cell up to the last formatted one, which can be a million rows down.
    for place, cell in sheet._cells.items():
        if cell.value is not None:
            cells[place] = clean_text(str(cell.value)).strip().replace("\n", "; ")
        elif cell.data_type != "str" and formulas.cell(*place).data_type == "f":
            cells[place] = "a formula with no saved value"
    for merged in sheet.merged_cells.ranges:
        if text := cells.get((merged.min_row, merged.min_col)):
            cells |= {(row, merged.min_col): text for row in range(merged.min_row, merged.max_row + 1)}
    height, width = (max((place[axis] for place in cells), default=0) for axis in (0, 1))
    if height * width > MAX_CELLS:
        raise InputError(
            f"it spans more than {MAX_CELLS:,} cells", hints=["copy the table to a new workbook"]
        )
    return [[cells.get((row + 1, column + 1), "") for column in range(width)] for row in range(height)]


def _read_sheet(rows: list[list[str]], origin: str) -> MachineList | None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    for headed in (True, False):
        if found := read_spreadsheet(text.getvalue(), origin, headed=headed):
            return found
    roles = {usual[1] for cell in next(filter(any, rows), []) if (usual := usual_role(cell))}
    if "host" in roles and roles & {"driver", "cuda", "system", "glibc"}:
        raise InputError(
            "it describes machines but has no GPU column",
            hints=["move its columns to the sheet with the GPUs, or add `ignore` to its name"],
        )
    return None


def read_workbook(data: bytes, name: str) -> MachineList:
    """Return the machines of every sheet that has a table of them."""
    hosts: dict[str, Description] = {}
    notes: list[Diagnostic] = []
    for sheet, formulas in zip(_load(data, computed=True), _load(data, computed=False), strict=True):
        if "ignore" in sheet.title.lower():
            continue
        try:
            rows = _rows(sheet, formulas)
            found = _read_sheet(rows, f"{name}:{sheet.title}")
            if found is None and rows:
                message = f"the sheet `{sheet.title}` of {name} has no table of machines: left out"
                notes.append(Diagnostic.warning("left-out", message))
            elif found:
                notes += found.notes
                for host, description in found.hosts:
                    if hosts.setdefault(host, description) != description:
                        raise InputError(
                            f"an earlier sheet describes {host} differently",
                            hints=["add `ignore` to the name of the sheet that is out of date"],
                        )
            check_machine_count(len(hosts))
        except InputError as error:
            raise located(error, f"sheet `{sheet.title}`") from None
    if not hosts:
        raise InputError("no sheet has a table of machines", hints=["give it host, GPU and driver columns"])
    return MachineList(list(hosts.items()), tuple(notes))
