"""What one refresh is asked to do, and what came of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement

from gpuenv.data.torch_tables import Tables, platforms_of
from gpuenv.index.client import IndexClient
from gpuenv.model.links import DistFile
from gpuenv.model.variants import public_version

# Pythons that gpuenv does not serve, and PyPI's torch 1.7.0 for Windows, which has no metadata.
_IGNORED = ("-cp27-", "-cp35-", "torch-1.7.0-cp36-cp36m-win", "torch-1.7.0-cp37-cp37m-win", "-cp38-cp38m-")


@dataclass
class RefreshJob:
    client: IndexClient
    folder: Path
    releases: Sequence[Requirement]
    """Rows about any other release are left as they are."""
    reread: bool = False
    """Whether to read files again that the tables already describe."""
    prune: bool = False
    """Whether to drop the files that a page, itself read, no longer lists."""
    changes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What could not be reached or read. Its rows were kept."""

    @property
    def prunes(self) -> bool:
        """Whether to drop unlisted files now. A page that was refused does not show that they are gone."""
        return self.prune and not self.client.degraded_fetches

    def tables(self) -> Tables:
        return Tables(self.folder)

    def covers(self, project: str, label: str | None = None) -> bool:
        specifiers = [wanted.specifier for wanted in self.releases if wanted.name == project]
        if label is None:
            return bool(specifiers)
        version = public_version(label)
        return version is not None and not version.is_prerelease and any(version in s for s in specifiers)

    def wants(self, project: str, file: DistFile) -> bool:
        if not file.is_wheel or any(tag in file.filename for tag in _IGNORED):
            return False
        return bool(platforms_of(file.wheel_name.platform)) and self.covers(project, file.version)

    def count(self, number: int, what: str) -> None:
        if number:
            self.changes.append(f"{what}: {number}")
