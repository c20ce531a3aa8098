"""Holding a request to the hashes that the user gave, before any package's code can run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuenv.base.errors import NetworkError, NoSolutionError
from gpuenv.base.tasks import submit
from gpuenv.base.text import listing
from gpuenv.base.urls import file_name, is_local
from gpuenv.model.links import DistFile
from gpuenv.model.locations import location_of
from gpuenv.model.request import InstallRequirement
from gpuenv.model.restrictions import Restrictions
from gpuenv.model.target_python import TargetPython
from gpuenv.model.variants import public_version
from gpuenv.resolver.context import Context
from gpuenv.resolver.repository import Repository
from gpuenv.resolver.transitive import files_by_version


def promised_hashes(name: str | None, reqs: Iterable[InstallRequirement]) -> set[str]:
    """Return the hashes that the requirements and constraints give for a package."""
    own = [req for req in reqs if req.name == name]
    in_urls = {f"sha256:{req.location.sha256}" for req in own if req.location and req.location.sha256}
    return in_urls.union(*(req.hashes for req in own))


def has_hash(repository: Repository, file: DistFile, hashes: Iterable[str]) -> bool | None:
    """Return whether a file has one of `hashes`; None where only the installer can tell."""
    hashes = set(hashes)
    if not (file.sha256 or is_local(file.url)):
        return None
    if f"sha256:{repository.sha256(file)}" in hashes:
        return True
    return False if all(value.startswith("sha256:") for value in hashes) else None


def hash_hints(restrictions: Restrictions) -> list[str]:
    if restrictions.require_hashes:
        off = f"turn off {restrictions.require_hashes} for one run of `gpuenv lock`"
    else:
        off = "run `gpuenv lock` once with PIP_NO_REQUIRE_HASHES=1"
    return [f"pin every package with its `--hash`; to have that done from the index, {off}"]


def unhashed(
    requirements: Sequence[InstallRequirement], constraints: Sequence[InstallRequirement]
) -> list[InstallRequirement]:
    """Return the requirements that have no hash. A folder or a repository cannot have one."""
    reqs = [*requirements, *constraints]
    return [
        req
        for req in requirements
        if (req.location and req.location.kind in ("git", "directory"))
        or not promised_hashes(req.name, reqs if req.name else [req])
    ]


def require_hashes(
    context: Context, requirements: Sequence[InstallRequirement], constraints: Sequence[InstallRequirement]
) -> None:
    """Stop if a required hash is missing, or if a release has none of the hashes given for it."""
    restrictions = context.repository.settings.restrictions
    if (setting := restrictions.hashes_required_by) and (missing := unhashed(requirements, constraints)):
        raise NoSolutionError(
            f"{setting} requires a hash for every package, and there is none for {listing(missing)}",
            hints=hash_hints(restrictions),
        )
    if wrong := wrongly_hashed(context, requirements, constraints):
        raise NetworkError(
            f"no file of {listing(wrong)} has the hash that the requirements give for it",
            details=[f"{req.origin} gives {listing(req.hashes[:3], 'or')}" for req in wrong],
            hints=["find out why the files differ, and whether this is the index that the hashes are from"],
        )


def wrongly_hashed(
    context: Context, requirements: Sequence[InstallRequirement], constraints: Sequence[InstallRequirement]
) -> list[InstallRequirement]:
    """Return the requirements whose hashes match no file of their release, on any platform."""
    names = {req.name for req in requirements}
    hashed = [req for req in (*requirements, *constraints) if req.hashes and req.name in names]
    pending = [(req, submit(_matches_no_file, context, req)) for req in hashed]
    return [req for req, is_wrong in pending if is_wrong.result()]


def _matches_no_file(context: Context, req: InstallRequirement) -> bool:
    repository, location = context.repository, req.location
    if location and location.kind in ("wheel", "sdist"):
        file = DistFile(file_name(location.url), location.url, "", location.sha256)
        if location.kind == "sdist":  # uv runs it for its metadata without checking `--hash`
            file = file._replace(sha256=repository.sha256(file))
        return has_hash(repository, file, req.hashes) is False
    version = public_version(req.specifier.lstrip("="))
    if location or req.name is None or version is None:
        return False
    companion = context.companions.find(req.name)
    on_torch_index = companion.on_torch_index if companion else context.stack_name(req.name)
    try:
        files = repository.project(req.name)
        if on_torch_index or "triton" in req.name:
            files += repository.torch_index_files(req.name)
    except NetworkError:  # the chosen file is still held to the hashes
        return False
    files = [file for file in files if public_version(file.version) == version]
    tag = req.specifier.partition("+")[2].lower()
    # A tagged build may lie on an index that was not asked.
    is_listed = any(not tag or file.version.lower().endswith(f"+{tag}") for file in files)
    return is_listed and all(has_hash(repository, file, req.hashes) is False for file in files)


def trusted_sources(
    context: Context, target_python: TargetPython, reqs: Sequence[InstallRequirement]
) -> tuple[str, ...]:
    """Return the packages that uv may build although it must build nothing else.

    Those are the user's editable folders, as in pip and uv; or, where hashes are required, the sources that
    have the promised hash.
    """
    restrictions, repository = context.repository.settings.restrictions, context.repository
    if not restrictions.hashes_required_by:
        editable = (req.name for req in reqs if req.location and req.location.editable)
        return tuple(name for name in editable if name and restrictions.against_source(name))
    trusted = []
    for req in reqs:
        if not req.name or restrictions.against_source(req.name):
            continue
        if req.location:
            if req.location.kind == "sdist" and promised_hashes(req.name, [req]):
                trusted.append(req.name)
        elif req.hashes and (version := public_version(req.specifier.lstrip("="))):
            files = files_by_version(context, target_python, req.name).get(version, [])
            hashes = promised_hashes(req.name, reqs)
            if files and all(
                not file.is_wheel and f"sha256:{repository.sha256(file)}" in hashes for file in files
            ):
                context.repository.source_info(
                    location_of(files[0])
                )  # fetches it, and checks that it has that hash
                trusted.append(req.name)
    return tuple(trusted)
