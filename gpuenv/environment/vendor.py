"""Recognising a torch that no wheel can stand in for: that of NGC, Jetson, conda, or a build from source."""

from __future__ import annotations

import os
import re

from gpuenv.base.errors import ProblemError
from gpuenv.compat import Variant
from gpuenv.environment.distributions import Installed

_PACKAGE_MANAGERS = {"conda": "conda", "debian": "the system", "rpm": "the system", "spack": "Spack"}


def vendor_of(installed: Installed) -> str | None:
    """Who built it, in words that fit "comes from ..."; None for a wheel from PyPI or PyTorch's index."""
    public, _, local = installed.version.lower().partition("+")
    if re.search(r"(^|[._])nv\d", local):
        return "NVIDIA (an NGC container or JetPack)"
    if manager := _PACKAGE_MANAGERS.get(installed.installer):
        return manager
    if installed.root.as_posix() == "/usr/lib/python3/dist-packages":
        return "the system"
    if installed.name != "torch":
        return None
    if installed.editable or (public.endswith("a0") and not Variant.in_label(installed.version)):
        return "a build from source"
    if local and not Variant.in_label(installed.version):
        return f"a build labelled `{local}`"
    # JetPack's newer wheels carry plain versions. Unlike PyTorch's, they use the system's CUDA libraries.
    is_cuda = installed.variant and installed.variant.cuda
    brings_cuda = any(line.startswith(("nvidia", "cuda")) for line in installed.requires)
    if is_cuda and not local and not brings_cuda and "linux_aarch64" in installed.platform_tags:
        return "NVIDIA (an NGC container or JetPack)"
    return None


def vendor_refusal(torch: Installed, message: str, *details: str) -> ProblemError:
    return ProblemError(
        message,
        details=[
            f"torch {torch.version} comes from {vendor_of(torch)}, so gpuenv leaves it in place",
            *details,
        ],
        hints=[
            "make a separate environment with `gpuenv install --venv DIR ...`",
            "to put one of PyTorch's own builds in its place, add `--replace-torch` to `gpuenv install`",
        ],
    )


def refuse_to_replace(torch: Installed) -> None:
    if vendor_of(torch):
        raise vendor_refusal(torch, "this would replace the installed torch")


def can_mend(package: Installed, library: str) -> bool:
    """Return whether the file is a wheel's. Those of conda or of a source tree are left alone."""
    recorded = map(os.path.realpath, package.library_sizes())
    return package.installer != "conda" and os.path.realpath(library) in recorded
