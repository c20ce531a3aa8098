"""The compilers that can be fetched, from `index_cache/toolchains.toml`, and their providers' URLs."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from packaging.version import Version

from gpuenv.base.masking import hide_setting
from gpuenv.compat import CudaVersion
from gpuenv.data.tables import read_toml, toolkits
from gpuenv.settings.model import IndexSettings

CUDA_ARCHIVES = "https://developer.download.nvidia.com/compute/cuda/redist"
CONDA_CHANNEL = "conda-forge"  # rattler knows its address


class ToolkitSource(NamedTuple):
    """A CUDA compiler that gpuenv can fetch."""

    provider: str
    version: CudaVersion
    release: str

    def __str__(self) -> str:
        origin = {"pypi": "PyPI", "archives": "NVIDIA's archives"}.get(self.provider, self.provider)
        return f"CUDA {self.version} from {origin}"


def table() -> dict[str, Any]:
    return read_toml("toolchains.toml")


def _setting(variable: str, mirror: str, settings: IndexSettings | None) -> str:
    url = (os.environ.get(variable) or (settings.mirrors.get(mirror) if settings else None) or "").strip()
    hide_setting(url)
    return url


def archives_url(settings: IndexSettings | None) -> str | None:
    """Return the root of NVIDIA's redistributable archives, or None if they are switched off."""
    chosen = _setting("GPUENV_CUDA_ARCHIVES", "cuda-archives", settings)
    if settings is None:
        other_hosts = "none" not in map(os.environ.get, ("GPUENV_COMPANION_INDEXES", "GPUENV_TORCH_INDEX"))
    elif settings.offline:
        return None
    else:
        other_hosts = settings.companion_indexes
    if chosen.lower() == "none" or not (chosen or other_hosts):
        return None
    return (chosen or CUDA_ARCHIVES).rstrip("/")


def conda_channel(settings: IndexSettings | None) -> str | None:
    chosen = _setting("GPUENV_CONDA_CHANNEL", "conda-forge", settings)
    if chosen.lower() == "none" or (settings and settings.offline):
        return None
    return (chosen or CONDA_CHANNEL).rstrip("/")


def toolkit_sources(cuda: CudaVersion) -> list[ToolkitSource]:
    """Return every toolkit of this major version that a provider has."""
    found = []
    for provider, row in table()["providers"].items():
        releases = {CudaVersion.parse(version): release for version, release in row["releases"].items()}
        if row.get("newer") and cuda.major == max(releases).major:
            releases.setdefault(cuda, str(cuda))
        found += [
            ToolkitSource(provider, version, name)
            for version, name in releases.items()
            if version.major == cuda.major
        ]
    return found


def library_projects() -> list[str]:
    return ["nvidia-cuda-runtime", *table()["math_headers"].values()]


def library_requirements(projects: Iterable[str], cuda: CudaVersion) -> list[str]:
    """Return requirements for NVIDIA's wheels of these projects; none for a CUDA that has no wheels."""
    row = table()["math_releases"].get(str(cuda.major))
    return [f"{name}{row['suffix']}{row.get(name, '')}" for name in projects] if row else []


def max_gcc(cuda: CudaVersion) -> int:
    return int(table()["max_gcc"].get(str(cuda), toolkits().at_or_before(cuda).max_gcc))


def min_gcc(torch_version: str) -> int:
    release = Version(Version(torch_version).base_version)
    return int(max(gcc for since, gcc in table()["min_gcc"].items() if Version(since) <= release))
