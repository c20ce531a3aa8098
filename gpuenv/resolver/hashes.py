"""Prepare a plan for download: add file hashes, git commits and, where needed, URLs."""

from __future__ import annotations

from dataclasses import replace

from packaging.version import Version

from gpuenv.base.errors import NetworkError, NoSolutionError
from gpuenv.base.tasks import submit
from gpuenv.base.text import listing
from gpuenv.base.urls import is_local
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.links import DistFile
from gpuenv.model.locations import file_at, location_of
from gpuenv.model.plan import Package, Plan
from gpuenv.model.target_python import TargetPython
from gpuenv.model.variants import public_version
from gpuenv.resolver.context import Context
from gpuenv.resolver.transitive import files_by_version
from gpuenv.settings.model import routes_for


class Pinner:
    def __init__(self, context: Context, plan: Plan, *, with_files: bool, for_install: bool) -> None:
        self.context = context
        self.repository = context.repository
        self.target_python = TargetPython(plan.target)
        self.routes = routes_for(self.repository.settings, self.target_python)
        self.plan = plan
        self.with_files = with_files
        self.for_install = for_install
        self.warnings: list[Diagnostic] = []

    def pinned(self) -> Plan:
        pending = [submit(self._pin, package) for package in self.plan.packages]
        packages = tuple(future.result() for future in pending)
        return replace(self.plan, packages=packages, warnings=(*self.plan.warnings, *sorted(self.warnings)))

    def _pin(self, package: Package) -> Package:
        location = package.location
        if package.source == "bundled":
            return package
        if location and location.kind != "wheel":
            return self._pin_source(package)
        if package.name in self.routes and not location and package.source == "wheel":
            return self._pin_routed(package)
        if package.in_stack or location:
            file = file_at(location, package.name) if location and not package.files else package.files[0]
            known = package.hashes[0].removeprefix("sha256:") if len(package.hashes) == 1 else None
            return self._pin_file(package, file._replace(sha256=file.sha256 or known))
        torch = self.plan.package("torch")
        # UV_TORCH_BACKEND sends `triton==` to PyTorch's index, where a file of the same name has other bytes.
        redirected = package.name == "triton" and torch is not None and torch.location is not None
        if package.hashes and not (self.with_files or redirected):
            return package
        files = files_by_version(self.context, self.target_python, package.name).get(
            Version(package.version), []
        )
        files = [
            f for f in files if not (package.hashes and f.sha256) or f"sha256:{f.sha256}" in package.hashes
        ]
        # One file is enough to install, and each without a listed hash costs a download.
        files = [self._hashed(package, f) for n, f in enumerate(files) if f.sha256 or n == 0]
        if redirected and files and files[0].is_wheel:
            return self._pin_file(replace(package, location=location_of(files[0])), files[0])
        hashes = tuple(sorted(map(_hash, files))) if all(f.sha256 for f in files) else ()
        return replace(package, files=tuple(files), hashes=package.hashes or hashes)

    def _hashed(self, package: Package, file: DistFile) -> DistFile:
        """Add a file's hash, unless an install would fetch the file only to check it against itself."""
        if self.for_install and not (package.hashes or is_local(file.url)):
            return file
        return file._replace(sha256=self.repository.sha256(file))

    def _pin_routed(self, package: Package) -> Package:
        """Pin a package from an explicit index by URL, so that the index supplies nothing else."""
        routed = self.repository.routed_files(self.routes[package.name])
        fitting = files_by_version(self.context, self.target_python, package.name).get(
            Version(package.version), []
        )
        files = [file for file in package.files or fitting if file in routed]
        if not files:
            raise NoSolutionError(
                f"the index that {package.name} is sent to has no file of {package.version} for this target",
                hints=["pin a release that has one, or correct the package's source in pyproject.toml"],
            )
        file = next((file for file in files if _hash(file) in package.hashes), files[0])
        pinned = self._pin_file(replace(package, location=location_of(file)), file)
        return pinned if file.is_wheel else replace(pinned, files=())

    def _pin_file(self, package: Package, file: DistFile) -> Package:
        """Pin a package to the hash of the one file that was judged."""
        file = self._hashed(package, file)
        _verify_hash(package, file.filename, _hash(file))
        location = package.location or (location_of(file) if self._is_shadowed(package, file) else None)
        # To uv's cache, a URL with a hash added is another file than the one that it has just resolved.
        if location and (not self.for_install or package.in_stack or is_local(location.url)):
            location = location._replace(sha256=file.sha256)
        return replace(
            package, location=location, files=(file,), hashes=(_hash(file),) if file.sha256 else ()
        )

    def _is_shadowed(self, package: Package, file: DistFile) -> bool:
        """Return whether `name==version` would prefer a build with a local tag on the user's indexes."""
        version = public_version(file.version)
        return "+" not in file.version and any(
            "+" in other.version
            and public_version(other.version) == version
            and self.target_python.rank(other) is not None
            for other in self.repository.project(package.name)
        )

    def _pin_source(self, package: Package) -> Package:
        assert package.location
        try:
            location = self.repository.pin_location(package.location)
        except NetworkError as error:
            companion = self.context.companions.find(package.name)
            if not (companion and companion.git == package.location.url and package.location.ref):
                raise
            self.warnings.append(
                Diagnostic.warning(
                    "unpinned",
                    f"{package.name} is pinned to `{package.location.ref}`, not to a commit: {error.message}",
                )
            )
            return package
        if not location.sha256:
            return replace(package, location=location, hashes=())
        _verify_hash(package, f"the source of {package.name}", f"sha256:{location.sha256}")
        return replace(package, location=location, hashes=(f"sha256:{location.sha256}",))


def _verify_hash(package: Package, what: str, found: str) -> None:
    promised = [value for value in package.hashes if value.startswith("sha256:")]
    if promised and found not in promised:
        raise NetworkError(
            f"{what} does not have the hash that the requirements give for it",
            details=[f"they give {listing(promised[:3], 'or')}", f"it has {found}"],
            hints=["find out why the file differs; if that is expected, remove the `--hash` options"],
        )


def _hash(file: DistFile) -> str:
    return f"sha256:{file.sha256}"
