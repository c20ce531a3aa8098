"""wheelhouse.json: the source behind each wheel that was built, whose own hash no lock can know."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpuenv.base.errors import InputError
from gpuenv.base.files import read_text, write_atomic
from gpuenv.formats.pins import hashes_of
from gpuenv.index.pages import name_and_version
from gpuenv.model.plan import Package, Plan

REQUIREMENTS_NAME = "requirements.txt"
RECORD_NAME = "wheelhouse.json"
RECORD_VERSION = 1


class BuiltWheel(NamedTuple):
    sha256: str
    source: str
    """The sdist's `sha256:...`, a git commit, or empty for a folder."""
    torch: str | None = None
    """The version and variant of the torch that it was compiled against."""


def read_record(folder: Path) -> dict[str, BuiltWheel]:
    """The built wheels by file name."""
    path = folder / RECORD_NAME
    if not path.is_file():
        return {}
    text = read_text(path)
    try:
        document = json.loads(text)
        if document["version"] <= RECORD_VERSION:
            wheels = document["built"].items()
            built = {name: BuiltWheel(e["sha256"], e["source"], e.get("torch")) for name, e in wheels}
            if not all(
                name_and_version(n) and re.fullmatch(r"[0-9a-f]{64}", w.sha256) for n, w in built.items()
            ):
                raise ValueError("not a wheel's name and hash")
            return built
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged, or is not gpuenv's",
            hints=["delete it, then run `gpuenv lock --wheelhouse` again"],
        ) from error
    raise InputError(f"{path} was written by a newer gpuenv", hints=["upgrade gpuenv"])


def write_record(folder: Path, built: Mapping[str, BuiltWheel]) -> None:
    wheels = {name: built[name]._asdict() for name in sorted(built)}
    write_atomic(
        folder / RECORD_NAME, json.dumps({"version": RECORD_VERSION, "built": wheels}, indent=2) + "\n"
    )


def torch_of(plan: Plan, package: Package) -> str | None:
    versions = sorted({p.version.partition("+")[0] for p in plan.packages if p.name == "torch"})
    return f"{' '.join(versions)}+{plan.variant}" if package.source == "build" else None


def source_names(package: Package) -> list[str]:
    """Return what a built wheel's record may give as its source."""
    location = package.location
    return [location.ref or ""] if location and location.kind == "git" else hashes_of(package) or [""]
