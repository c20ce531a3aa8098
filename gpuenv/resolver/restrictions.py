"""Holding packages to the user's restrictions, whether they were resolved or come from a lock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuenv.base.errors import NetworkError, NoSolutionError
from gpuenv.base.tasks import submit
from gpuenv.base.urls import file_name
from gpuenv.data.companions import admits
from gpuenv.data.frameworks import TORCH
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.links import DistFile
from gpuenv.model.plan import Package
from gpuenv.model.request import InstallRequirement, Request
from gpuenv.model.restrictions import Restrictions
from gpuenv.model.target import Target
from gpuenv.model.target_python import TargetPython
from gpuenv.model.variants import public_version
from gpuenv.resolver.classify import applies
from gpuenv.resolver.context import Context
from gpuenv.resolver.repository import Repository
from gpuenv.resolver.required_hashes import (
    has_hash,
    hash_hints,
    promised_hashes,
    require_hashes,
    unhashed,
    wrongly_hashed,
)

_WAY_OUT = "use releases that the setting allows, or change the setting"
_NO_SUCH_HASH = "{} requires a hash for every package, and none was given for {}"


def check_request(context: Context, target_python: TargetPython, request: Request) -> None:
    """Stop on what is wrong with a request's hashes, before anything is resolved."""
    require_hashes(
        context, _applying(request.requirements, target_python), _applying(request.constraints, target_python)
    )


def _applying(reqs: Sequence[InstallRequirement], target_python: TargetPython) -> list[InstallRequirement]:
    return [req for req in reqs if applies(req, target_python)]


def forbidden(
    packages: Sequence[Package], target: Target, repository: Repository, request: Request | None
) -> list[Diagnostic]:
    """Return what `check` reports: the wrong hashes, and whatever the restrictions forbid."""
    judge = Judge(repository, target, request)
    faults: dict[str | None, str] = {}
    if request:
        reqs = (
            _applying(request.requirements, judge.target_python),
            _applying(request.constraints, judge.target_python),
        )
        if setting := judge.restrictions.hashes_required_by:
            faults |= {req.name: _NO_SUCH_HASH.format(setting, req) for req in unhashed(*reqs)}
        for req in wrongly_hashed(Context(repository), *reqs):
            faults[req.name] = f"no file of {req} has the hash that {req.origin} gives for it"
    for package, fault in judge.faults(packages):
        faults.setdefault(package.name, fault)
    return [Diagnostic("forbidden", name, message, _WAY_OUT) for name, message in faults.items()]


def restricted(
    packages: Sequence[Package], target: Target, repository: Repository, request: Request | None = None
) -> tuple[Package, ...]:
    """Return the packages with the hashes of forbidden files taken out, or stop if one is forbidden.

    `request` is what they were resolved from. Without one they are a lock's, and their hashes are the user's.
    """
    if repository.settings.restrictions == Restrictions():
        return tuple(packages)
    judge = Judge(repository, target, request)
    if faults := [fault for _, fault in judge.faults(packages)]:
        hints = [_WAY_OUT]
        if any(map(judge.lacks_hash, packages)):
            hints = hash_hints(judge.restrictions)
        raise NoSolutionError(
            "your settings for pip or uv forbid these packages", details=faults, hints=hints
        )
    return tuple(map(judge.narrowed, packages))


class Judge:
    def __init__(self, repository: Repository, target: Target, request: Request | None = None) -> None:
        self.repository = repository
        self.restrictions = self.repository.settings.restrictions
        self.target, self.target_python = target, TargetPython(target)
        self.request = request
        reqs = (*request.requirements, *request.constraints) if request else self.restrictions.constraints
        self.reqs = _applying(reqs, self.target_python)

    def faults(self, packages: Sequence[Package]) -> list[tuple[Package, str]]:
        """Return each forbidden package, with the first reason."""
        installed = [package for package in packages if package.source != "bundled"]
        pending = [(p, submit(next, self._reasons(p), None)) for p in installed]
        reasons = ((package, found.result()) for package, found in pending)
        return [(p, f"{p.name} {p.version}".rstrip() + f": {reason}") for p, reason in reasons if reason]

    def narrowed(self, package: Package) -> Package:
        """Return a package from which pip and uv can take only an allowed file, with no setting."""
        hashes = self._promised(package) if self.restrictions.hashes_required_by else set(package.hashes)
        if not (package.location or package.in_stack):
            hashes -= {f"sha256:{f.sha256}" for f in self._files(package) if self._against(package, f)}
        return replace(package, hashes=tuple(sorted(hashes)))

    def lacks_hash(self, package: Package) -> bool:
        """Return whether hashes are required, and none of the given ones is of a file that can be used."""
        if not self.restrictions.hashes_required_by or package.source == "bundled":
            return False
        if not (hashes := self._promised(package)):
            return True
        files = [file for file in self._usable_files(package) if not self._against(package, file)]
        return bool(files) and all(has_hash(self.repository, file, hashes) is False for file in files)

    def _promised(self, package: Package) -> set[str]:
        location = package.location
        if location and location.kind in ("git", "directory"):
            return set()
        if self.request is None:
            return promised_hashes(None, [InstallRequirement(None, location=location, hashes=package.hashes)])
        own = [
            req._replace(name=None)
            for req in self.reqs
            if req.name == package.name or (location and req.location and req.location.url == location.url)
        ]
        hashes = promised_hashes(None, own)
        # gpuenv pins these files itself, and computes no other kind of hash.
        return {h for h in hashes if h.startswith("sha256:")} if location or package.in_stack else hashes

    def _reasons(self, package: Package) -> Iterator[str]:
        restrictions, name, version = self.restrictions, package.name, public_version(package.version)
        if name in restrictions.excluded:
            yield f"{restrictions.excluded[name]} excludes it, and gpuenv leaves no dependency out"
        is_named = self.request is None or any(req.name == name for req in self.request.requirements)
        if restrictions.no_deps and not (is_named or package.requested):
            yield f"{restrictions.no_deps} allows no dependencies, and gpuenv leaves none out"
        if version and version.is_prerelease and (reason := restrictions.against_prerelease(name)):
            yield reason
        for req in self.reqs:
            if req.name == name and req in restrictions.constraints and not _meets(package, req):
                yield f"{req.origin} allows only {req}"
        location = package.location
        if location and location.kind in ("git", "directory"):
            if not location.editable and (reason := restrictions.against_source(name)):
                yield reason
        else:
            reasons = [self._against(package, file) for file in self._usable_files(package)]
            if reasons and all(reasons):
                yield str(reasons[0])
        if self.lacks_hash(package):
            what = "the file that suits this target" if self._promised(package) else "it"
            yield _NO_SUCH_HASH.format(restrictions.hashes_required_by, what)

    def _against(self, package: Package, file: DistFile) -> str | None:
        restrictions, name = self.restrictions, package.name
        if reason := restrictions.against_wheel(name) if file.is_wheel else restrictions.against_source(name):
            return reason
        is_direct = any(req.location and req.location.url == file.url for req in self.reqs)
        if is_direct or (package.location and not package.in_stack):  # as in uv, a URL needs no date
            return None
        if package.in_stack or name in TORCH.members:
            return self.repository.catalog(self.target.platform).against_upload(name, file)
        return restrictions.against_upload(name, file.url, file.upload_time)

    def _usable_files(self, package: Package) -> list[DistFile]:
        if package.in_stack and package.files:
            return list(package.files)
        if location := package.location:
            return [DistFile(file_name(location.url), location.url, package.version, location.sha256)]
        files = [f for f in self._files(package) if not f.is_wheel or self.target_python.rank(f) is not None]
        # An installer takes only a file with one of the package's hashes.
        pinned = [f for f in files if not f.sha256 or f"sha256:{f.sha256}" in package.hashes]
        return pinned or files

    def _files(self, package: Package) -> list[DistFile]:
        if not self.restrictions.limits_on_files:
            return []
        try:
            files = self.repository.project(package.name)
        except NetworkError:
            if not self.repository.settings.offline:
                raise
            return []  # uv has the same restrictions for what is in its cache
        version, tag = public_version(package.version), package.version.partition("+")[2]
        return [
            file for file in files if public_version(file.version) == version and file.version.endswith(tag)
        ]


def _meets(package: Package, req: InstallRequirement) -> bool:
    """A file without a `+cu` tag is PyPI's build, whose name does not tell the variant."""
    if req.location:
        return bool(package.location and package.location.url == req.location.url)
    is_untagged_build = package.in_stack and "+" not in package.version
    specifier = req.specifier.partition("+")[0] if is_untagged_build else req.specifier
    return not package.version or admits(specifier, package.version)
