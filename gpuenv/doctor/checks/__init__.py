"""The checks. Each takes a `CheckContext`, and yields problems and warnings."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gpuenv.compat import Driver
from gpuenv.doctor.inventory import Inventory
from gpuenv.doctor.torch_import import TorchImport, import_torch
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.target import Platform, Target

Results = Iterator[Diagnostic]


@dataclass
class CheckContext:
    inventory: Inventory
    target: Target
    strict: bool = False

    @property
    def platform(self) -> Platform:
        return self.inventory.env.platform or self.target.platform

    @cached_property
    def torch_import(self) -> TorchImport | None:
        """What `import torch` would load; None off Linux, and on CPUs that torch has no wheels for."""
        platform = self.inventory.env.platform
        return import_torch(self.inventory, os.environ) if platform and platform.is_linux else None

    def describe(self, driver: Driver) -> str:
        name = f"{driver} (CUDA {driver.cuda})" if driver.version else str(driver)
        machines = [machine for machine in self.target.machines if machine.driver == driver]
        assumed = all("driver" in machine.assumed for machine in machines)
        return f"{name}, which is only assumed" if assumed else name
