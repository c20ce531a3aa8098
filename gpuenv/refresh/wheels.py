"""Listing the torch family's wheels on PyPI, with their dates and requirements, and on PyTorch's index."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date

from packaging.version import Version

from gpuenv.base.errors import GpuenvError, NetworkError
from gpuenv.base.tasks import Once
from gpuenv.data.declared import torch_requirement
from gpuenv.data.frameworks import TORCH
from gpuenv.data.torch_tables import ANY, DIGEST_LENGTH, ROOT, IndexWheel, PypiWheel, platforms_of
from gpuenv.index.catalog import read_variant
from gpuenv.index.torch_index import TorchIndex, with_variants
from gpuenv.model.links import DistFile, Metadata, WheelName
from gpuenv.model.target import Platform
from gpuenv.model.variants import public_version
from gpuenv.refresh.job import RefreshJob
from gpuenv.refresh.tables import write_index, write_pypi
from gpuenv.settings.model import TORCH_INDEX

READERS = 8


class _PypiRefresh:
    def __init__(self, job: RefreshJob) -> None:
        tables = job.tables()
        self.job = job
        self._once = Once()
        self.pairs = tables.pairs
        self.wheels = {wheel.filename: wheel for name in TORCH.members for wheel in tables.pypi_wheels(name)}
        self.requires = dict(tables.requires)

    def project(self, name: str) -> None:
        job = self.job
        page = [file for file in job.client.project(name) if "+" not in file.version]
        if not page:
            raise NetworkError("the index lists no files")
        released: dict[str, str] = {}
        for file in sorted(page, key=lambda file: file.upload_time or "", reverse=True):
            if file.upload_time:
                released[file.version] = file.upload_time[:10]
        files = [file for file in page if job.wants(name, file)]
        with ThreadPoolExecutor(READERS) as pool:
            reads = {file: pool.submit(self._read, name, file) for file in files if self._needs_reading(file)}
        outcomes: Counter[str] = Counter()
        for file in files:
            old = self.wheels.get(file.filename)
            try:
                if file in reads:
                    day = old.released if old else released.get(file.version)
                    new = self._row(name, file, day, *reads[file].result())
                else:
                    new = self.wheels[file.filename]._replace(yanked=file.yanked)
            except GpuenvError as error:
                job.unchecked.append(f"{file.filename}: {error.message}")
                continue
            self.wheels[file.filename] = new
            outcomes["added" if old is None else "changed"] += new != old
        listed = {file.filename for file in page}
        for wheel in list(self.wheels.values()):
            if wheel.project == name and wheel.filename not in listed and job.covers(name, wheel.version):
                outcomes["dropped" if job.prunes else "no longer listed, and kept"] += 1
                if job.prunes:
                    del self.wheels[wheel.filename]
        for outcome, number in outcomes.items():
            job.count(number, f"{name} wheels on PyPI {outcome}")

    def _needs_reading(self, file: DistFile) -> bool:
        old = self.wheels.get(file.filename)
        return self.job.reread or old is None or not (file.sha256 or "").startswith(old.digest)

    def _read(self, name: str, file: DistFile) -> tuple[Metadata, str | None]:
        if not file.sha256:
            raise NetworkError("the index gives no hash for it")
        metadata = self.job.client.metadata(file)
        if TORCH.fits_any_variant(name, Version(file.version)):
            return metadata, ANY
        tags = file.wheel_name
        build = name, file.version, tags.build, tags.platform  # its Pythons come from one pipeline
        return metadata, self._once(build, read_variant, self.job.client, name, file)

    def _row(
        self, name: str, file: DistFile, day: str | None, metadata: Metadata, stated: str | None
    ) -> PypiWheel:
        if day is None:
            raise NetworkError("the index gives no upload time for it")
        variant = stated or self._variant_of_its_torch(name, file, metadata)
        confidence = "read" if stated == ANY else "measured" if stated else "inferred"
        key, digest = self._key(name, file.version, metadata), (file.sha256 or "")[:DIGEST_LENGTH]
        return PypiWheel(
            name, file.version, file.filename, day, variant, digest, key, file.yanked, confidence
        )

    def _variant_of_its_torch(self, name: str, file: DistFile, metadata: Metadata) -> str:
        """Infer the variant of a wheel that states none, from the oldest PyPI torch that it accepts."""
        platforms = platforms_of(file.wheel_name.platform)
        if pair := self.pairs.get((name, file.version)):
            metadata = Metadata((f"torch{pair}",))
        accepted = torch_requirement(metadata)
        matching = [
            wheel
            for wheel in self.wheels.values()
            if wheel.project == "torch"
            and wheel.version in accepted
            and platforms_of(WheelName.parse(wheel.filename).platform) == platforms
        ]
        if name != "torch" and matching:
            return min(matching, key=lambda wheel: Version(wheel.version)).variant
        if name != "torch" and Platform.LINUX_X86_64 not in platforms:
            return "cpu"
        raise NetworkError("it does not state its variant")

    def _key(self, name: str, version: str, metadata: Metadata) -> str:
        """Return the number under which a release's metadata is stored, adding it if it is new."""
        number = 1
        while self.requires.setdefault((name, version, str(number)), metadata) != metadata:
            number += 1
        return str(number)


def refresh_pypi(job: RefreshJob) -> None:
    refresh = _PypiRefresh(job)
    for name in filter(job.covers, TORCH.members):
        job.client.reporter.status(f"Reading {name} on PyPI")
        try:
            refresh.project(name)
        except NetworkError as error:
            job.unchecked.append(f"{name} on PyPI: {error.message}")
    write_pypi(job.folder, refresh.wheels.values(), refresh.requires)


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
    wheels = {(w.folder, w.filename): w for name in TORCH.indexed for w in tables.index_wheels(name)}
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
