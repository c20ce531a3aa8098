"""Which installed packages must be chosen together, and where each can be had again."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpuenv.data.companions import load_companions
from gpuenv.data.frameworks import TORCH, is_gpu_runtime
from gpuenv.doctor.inventory import Inventory
from gpuenv.environment.distributions import Installed
from gpuenv.model.diagnostics import Diagnostic

_PROJECT_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")


def is_catalogued(name: str) -> bool:
    """Whether gpuenv's data says which builds of it go with which torch."""
    return name in TORCH.members or load_companions().find(name) is not None


def name_to_request(name: str) -> str:
    """`cupy` for cupy-cuda13x: with another CUDA, the name of the distribution changes too."""
    companion = load_companions().find(name)
    return companion.name if companion and companion.distributions else name


def is_out_of_reach(package: Installed) -> bool:
    """Whether it came from no index and its source is gone. On PyPI, its name may be somebody else's."""
    if is_catalogued(package.name) or is_gpu_runtime(package.name):
        return False
    if not _PROJECT_NAME.fullmatch(package.name):
        return True
    return not package.source and (bool(package.direct_url) or package.info.suffix != ".dist-info")


def stack_members(inventory: Inventory, findings: Iterable[Diagnostic]) -> list[str]:
    """torch, the compiled packages around it, and the packages at fault."""
    at_fault = {finding.package for finding in findings if finding.remedy.moves_stack}
    tied = {*TORCH.members, *(package.name for package in inventory.extensions)}
    compiled = {name for name in inventory.packages if is_catalogued(name) and inventory.paths(name)}
    names = [name for name in inventory.packages if name != "torch" and name in tied | compiled | at_fault]
    with_torch = inventory.torch is not None or any(name in tied for name in names)
    others = [
        name for name in names if not is_gpu_runtime(name) and not is_out_of_reach(inventory.packages[name])
    ]
    return ["torch", *others] if with_torch else others
