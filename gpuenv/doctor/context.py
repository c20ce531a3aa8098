"""What every check is given."""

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
        """None where gpuenv has no model of the loader: off Linux, and on CPUs without torch's wheels."""
        platform = self.inventory.env.platform
        return import_torch(self.inventory, os.environ) if platform and platform.is_linux else None

    def describe(self, driver: Driver) -> str:
        name = f"{driver} (CUDA {driver.cuda})" if driver.version else str(driver)
        machines = [machine for machine in self.target.machines if machine.driver == driver]
        assumed = all("driver" in machine.assumed for machine in machines)
        return f"{name}, which is only assumed" if assumed else name
