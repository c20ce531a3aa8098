"""Where a CUDA library is, for a package that does not get it from torch."""

from __future__ import annotations

import os
import shutil
from functools import cache, cached_property

from gpuenv.doctor.inventory import Inventory
from gpuenv.doctor.loader import Loaded
from gpuenv.doctor.torch_import import start_python

_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
_LIBRARY_FOLDERS = ("lib64", "lib", "nvvm/lib64", "bin", "bin/x64", "nvvm/bin", "Library/bin")


def cuda_home() -> str:
    """Return the toolkit that the variables or the `nvcc` on PATH lead to, as torch and CuPy look for it."""
    if home := next(filter(None, map(os.environ.get, _HOME_VARIABLES)), None):
        return home
    nvcc = shutil.which("nvcc")
    return os.path.dirname(os.path.dirname(os.path.realpath(nvcc))) if nvcc else "/usr/local/cuda"


class LibraryFinder:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        platform = inventory.env.platform
        self.process = start_python(inventory, os.environ) if platform and platform.is_linux else None
        """Python before it imports anything; None where the loader is not glibc's."""
        self.in_toolkit = cache(self._in_toolkit)

    @cached_property
    def _toolkit_folders(self) -> list[str]:
        env = self._inventory.env
        roots = [str(env.prefix), cuda_home()] if env.kind == "conda" else [cuda_home()]
        folders = [os.path.join(root, folder) for root in roots for folder in _LIBRARY_FOLDERS]
        return folders if self.process else [*folders, *os.get_exec_path()]

    def _in_toolkit(self, filename: str) -> str | None:
        paths = (os.path.join(folder, filename) for folder in self._toolkit_folders)
        return next(filter(os.path.isfile, paths), None)

    def installed(self, filename: str) -> str | None:
        """Return the path of a library in a package, or else in the machine's toolkit."""
        copies = filter(os.path.isfile, self._inventory.recorded_as(filename))
        return next(copies, None) or self.in_toolkit(filename)

    def is_on_path(self, filename: str, package: str) -> bool:
        """Return whether the loader finds a library when this package asks for it by name."""
        if self.process is None:
            return False
        callers = (Loaded(each) for each in self._inventory.libraries(package) if each.rpath or each.runpath)
        found = (self.process.find(filename, caller) for caller in (self.process.program, *callers))
        return any(isinstance(each, Loaded) for each in found)
