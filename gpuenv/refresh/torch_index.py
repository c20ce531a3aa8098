"""Which wheels of torch, torchvision and torchaudio are on PyTorch's index."""

from __future__ import annotations

from collections import Counter
from datetime import date

from gpuenv.base.errors import NetworkError
from gpuenv.data.frameworks import TORCH
from gpuenv.data.torch_tables import ROOT, IndexWheel
from gpuenv.index.torch_index import TorchIndex, with_variants
from gpuenv.model.variants import public_version
from gpuenv.refresh.job import RefreshJob
from gpuenv.refresh.tables import write_index
from gpuenv.settings.model import TORCH_INDEX


def _listed(job: RefreshJob, index: TorchIndex, name: str) -> dict[tuple[str, str], IndexWheel]:
    entries = with_variants(index.files(name))
    if not entries:
        raise NetworkError("the index lists no files")
    source = f"{'download.pytorch.org' if index.root == TORCH_INDEX else 'a mirror'} {date.today()}"
    return {
        (variant or ROOT, file.filename): IndexWheel(
            name, file.version, file.filename, variant or ROOT, "read", source
        )
        for file, variant in entries
        if job.wants(name, file)
        and (public_version(file.version) or TORCH.indexed[name]) >= TORCH.indexed[name]
        and file.version.partition("+")[2] in ("", variant)
    }


def refresh_torch_index(job: RefreshJob, index: TorchIndex) -> None:
    tables = job.tables()
    wheels = {
        (wheel.folder, wheel.filename): wheel for name in TORCH.indexed for wheel in tables.index_wheels(name)
    }
    for name in filter(job.covers, TORCH.indexed):
        job.client.reporter.status(f"Listing {name} on PyTorch's index")
        try:
            listed = _listed(job, index, name)
        except NetworkError as error:
            job.unchecked.append(f"{name} on PyTorch's index: {error.message}")
            continue
        outcomes: Counter[str] = Counter()
        for key, old in list(wheels.items()):
            if old.project == name and key not in listed and job.covers(name, old.label):
                outcomes["dropped" if job.prunes else "no longer listed, and kept"] += 1
                if job.prunes:
                    del wheels[key]
        for key, new in listed.items():
            if key not in wheels or wheels[key].confidence != "read":
                outcomes["confirmed" if key in wheels else "added"] += 1
                wheels[key] = new
        for outcome, number in outcomes.items():
            job.count(number, f"{name} wheels on PyTorch's index {outcome}")
    write_index(job.folder, wheels.values())
