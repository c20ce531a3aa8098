"""The packages of an environment and their libraries, each read once and none imported."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from gpuenv.base.errors import InputError
from gpuenv.binaries.abi import is_library_name
from gpuenv.binaries.reader import (
    exported_among,
    exported_symbols,
    read_library,
    undefined_symbols,
)
from gpuenv.compat import CudaVersion, Variant
from gpuenv.data.frameworks import is_gpu_runtime
from gpuenv.doctor.symbols import TORCH_LIBRARY, nvidia_library_of
from gpuenv.environment.dependencies import closure, requirements_of
from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import Installed, vendor_of
from gpuenv.model.binaries import Library
from gpuenv.model.dependencies import parse_version

_PYTHON_TAG = re.compile(r"\.(?:cpython-|cp)3(\d+)[a-z]*-")


def canonical(path: str, realpath: Callable[[str], str] = os.path.realpath) -> str:
    """Resolve the links in a path's folder but not in its name, as the loader does for `$ORIGIN`."""
    folder, name = os.path.split(path)
    return os.path.join(realpath(folder), name)


def alternatives(libraries: Iterable[Library]) -> list[list[Library]]:
    """Group libraries whose paths differ only in numbers. A package loads one of each group.

    For example, bitsandbytes has one for each CUDA, dgl for each torch, and torchcodec for each FFmpeg.
    """
    groups: dict[str, list[Library]] = {}
    for library in libraries:
        groups.setdefault(re.sub(r"\d+", "", library.path), []).append(library)
    return list(groups.values())


def links_torch(library: Library) -> bool:
    return library.torch_abi is not None or any(map(TORCH_LIBRARY.match, library.needed))


def _symbols(read: Callable[[str], frozenset[str]], path: str) -> frozenset[str]:
    """Return what `read` finds, or nothing for a file that is damaged."""
    try:
        return read(path)
    except InputError:
        return frozenset()


class Inventory:
    """An environment's packages and shared libraries. Every lookup is cached."""

    def __init__(self, env: Environment) -> None:
        self.env = env
        self.packages = env.distributions()
        self.torch = self.packages.get("torch")
        self.unreadable: dict[str, InputError] = {}
        """The error for each file that could not be read as a library."""
        self.paths = cache(self._paths)
        self.libraries = cache(self._libraries)
        self.read = cache(self._read)
        self.exported = cache(partial(_symbols, exported_symbols))
        self.undefined = cache(partial(_symbols, undefined_symbols))
        self.nvidia_symbols = cache(self._nvidia_symbols)
        self._real_folder = cache(os.path.realpath)

    @cached_property
    def variant(self) -> Variant | None:
        return self.torch.variant if self.torch else None

    @property
    def torch_cuda(self) -> CudaVersion | None:
        return self.variant.cuda if self.variant else None

    @property
    def torch_version(self) -> Version | None:
        return parse_version(self.torch.version) if self.torch else None

    @cached_property
    def torch_name(self) -> str:
        """`torch 2.7.1+cu126`, though PyPI's build carries no such label."""
        if self.torch is None:
            return "torch"
        unlabelled = self.variant and "+" not in self.torch.version
        return f"torch {self.torch.version}{f'+{self.variant}' if unlabelled else ''}"

    @cached_property
    def torch_folder(self) -> str | None:
        return os.path.realpath((self.torch.source_dir or self.torch.root) / "torch") if self.torch else None

    @cached_property
    def import_path(self) -> list[Path]:
        """The site folders, and those that `.pth` files add."""
        return list(dict.fromkeys([*self.env.site_dirs, *(each.root for each in self.packages.values())]))

    @cached_property
    def vendor(self) -> str | None:
        """Who built the torch, if no published wheel can stand in for it."""
        return vendor_of(self.torch) if self.torch else None

    @cached_property
    def torch_dependencies(self) -> set[str]:
        return closure(self.torch, self.packages, self.env) if self.torch else set()

    def requirement(self, package: Installed, name: str) -> Requirement | None:
        """Return `package`'s requirement on `name`, if it has one."""
        if not any(line.lower().replace("_", "-").startswith(name) for line in package.requires):
            return None
        return next((wanted for wanted in requirements_of(package, self.env) if wanted.name == name), None)

    def title(self, name: str) -> str:
        return self.torch_name if name == "torch" else f"{name} {self.packages[name].version}"

    def others(self) -> Iterator[Installed]:
        """Return every package but torch and the runtime libraries that come with it."""
        return (p for name, p in self.packages.items() if name != "torch" and not is_gpu_runtime(name))

    @cached_property
    def extensions(self) -> list[Installed]:
        """The packages that were compiled against torch."""
        return [package for package in self.others() if any(map(links_torch, self.libraries(package.name)))]

    @property
    def stack(self) -> list[str]:
        """The names of torch, if it is installed, and of its extensions."""
        return [package.name for package in (self.torch, *self.extensions) if package]

    def _paths(self, name: str) -> list[str]:
        package = self.packages[name]
        listed = [] if package.editable else list(package.library_sizes())
        if package.editable or (not listed and not (package.info / "RECORD").is_file()):
            listed = [str(path) for path in package.files()]
        elif not listed or package.installer == "conda":  # a RECORD need not give sizes
            listed = package.recorded()
        likely = (path for path in listed if ".so" in path or path.endswith((".pyd", ".dll")))
        return [canonical(path, self._real_folder) for path in likely if is_library_name(path)]

    def is_for_this_python(self, path: str) -> bool:
        tag = _PYTHON_TAG.search(os.path.basename(path))
        return tag is None or int(tag[1]) == self.env.python.minor

    def _libraries(self, name: str) -> list[Library]:
        """Read a package's libraries, except those compiled for another Python."""
        found = (self.read(path) for path in self.paths(name) if self.is_for_this_python(path))
        return [library for library in found if library]

    @cached_property
    def _owners(self) -> dict[str, str]:
        # Of two packages with one file, torch's own has the better claim.
        names = sorted(self.packages, key=lambda name: name in self.torch_dependencies)
        return {path: name for name in names for path in self.paths(name)}

    def owner(self, path: str) -> str | None:
        return self._owners.get(path)

    @cached_property
    def _by_filename(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._owners:
            found.setdefault(os.path.basename(path), []).append(path)
        return found

    def recorded_as(self, filename: str) -> list[str]:
        """Return the paths where packages installed a library of this name, even if it is gone."""
        return self._by_filename.get(filename, [])

    def owners_of(self, filename: str) -> list[str]:
        return list(filter(None, map(self.owner, self.recorded_as(filename))))

    def _read(self, path: str) -> Library | None:
        # The kernels of NVIDIA's libraries take long to list, and only their links are wanted.
        owner = self.owner(path)
        try:
            return read_library(path, gpu_code=owner is not None and not is_gpu_runtime(owner))
        except InputError as error:
            self.unreadable[path] = error
            return None

    def with_kernels(self, paths: Iterable[str]) -> Iterator[Library]:
        """Read these libraries with their GPU code, which `read` may skip. Damaged ones are left out."""
        for path in paths:
            with contextlib.suppress(InputError):
                yield read_library(path)

    def _nvidia_symbols(self, path: str) -> dict[str, list[str]]:
        """Return the NVIDIA symbols that a library imports, by the library that should define them."""
        found: dict[str, list[str]] = {}
        for symbol in self.undefined(path):
            if stem := nvidia_library_of(symbol):
                found.setdefault(stem, []).append(symbol)
        return dict(sorted(found.items()))

    @staticmethod
    def lacking(symbols: Iterable[str], providers: Iterable[str]) -> list[str]:
        """Return the symbols that none of these libraries exports, the shortest first."""
        remaining = set(symbols)
        for path in providers:
            if not remaining:
                break
            with contextlib.suppress(InputError):
                remaining -= exported_among(path, remaining)
        return sorted(remaining, key=lambda symbol: (len(symbol), symbol))

    def shown(self, path: str) -> str:
        """Return a path relative to its site-packages, if it is in one."""
        for folder in map(self._real_folder, map(str, self.import_path)):
            if path.startswith(folder + os.sep):
                return path[len(folder) + 1 :]
        return path
