"""`gpuenv build`: compile a wheel against the torch in an environment."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from gpuenv.base.errors import InputError, ToolError
from gpuenv.base.reporting import Reporter
from gpuenv.base.store import work_folder
from gpuenv.builder.core import Built
from gpuenv.builder.core import build as build_package
from gpuenv.builder.print_env import BuildVariables, settings_for
from gpuenv.builder.spec import cuda_libraries_of
from gpuenv.builder.torch_build import find_torch, without_torch
from gpuenv.compat import CudaVersion, Support, Variant, runtime_support
from gpuenv.environment.discovery import Environment, find_environment
from gpuenv.index.client import IndexClient
from gpuenv.model.locations import is_project
from gpuenv.model.plan import Package
from gpuenv.model.request import InstallRequirement, Request
from gpuenv.model.requirements import parse_requirement
from gpuenv.model.target import Target
from gpuenv.operations.options import SourceOptions, TargetOptions
from gpuenv.operations.repository import IndexRepository
from gpuenv.sources.fetch import describe_source

_PLAIN_REPOSITORY = re.compile(
    r"\w+://\S+\.git(@[^#\s]+)?(#\S*)?|https://(github|gitlab)\.com/[^/\s]+/[^/\s]+/?"
)


def build(
    requirement: str | None,
    wheel_dir: Path | None,
    python: str | None,
    machines: TargetOptions,
    source: SourceOptions,
    reporter: Reporter,
) -> Built | BuildVariables:
    """Build `requirement` into `wheel_dir`. Without a folder, return the settings for building by hand."""
    req = read_requirement(requirement) if requirement else None
    env = find_environment(python)
    target = machines.target(reporter, env.python)
    client = IndexClient(source.settings(), reporter)
    if req and wheel_dir:
        return _build_into(wheel_dir, req, env, target, client)
    return settings_for(req and _name_of(req, client), env, target, client)


def read_requirement(text: str) -> InstallRequirement:
    """Parse a requirement, in which a folder needs no `./`, and a repository no `git+`."""
    if is_project(Path(text)):
        text = os.path.abspath(text)
    elif _PLAIN_REPOSITORY.fullmatch(text):
        text = f"git+{text}"
    return parse_requirement(text)


def _name_of(req: InstallRequirement, client: IndexClient) -> str | None:
    return req.name or (describe_source(req.location, client).name if req.location else None)


def _copy_wheel(wheel: Path, folder: Path) -> None:
    """Copy `wheel` into `folder` by way of a work folder, which the next build removes after a kill."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with work_folder(folder) as work:
            shutil.copyfile(wheel, work / "wheel")
            (work / "wheel").replace(folder / wheel.name)
    except OSError as error:
        raise ToolError(
            f"cannot write {folder / wheel.name}: {error.strerror}",
            hints=["check the free space and the permissions there"],
        ) from error


def _variant_without_torch(
    req: InstallRequirement, env: Environment, target: Target, client: IndexClient
) -> Variant:
    """Return the variant for a package that links only CUDA: one whose libraries `env` has, if it has any."""
    from gpuenv.resolver.sources import variant_for

    installed = env.distributions()
    if "torch" in installed and (variant := installed["torch"].variant) and variant.cuda:
        return variant
    best = variant_for(req, target.on(target.platforms[0]), IndexRepository(client))
    runtimes = [
        CudaVersion(*Version(each.version).release[:2])
        for name, each in installed.items()
        if name.startswith("nvidia-cuda-runtime")
    ]
    if best.cuda is None or not runtimes or any(cuda.major == best.cuda.major for cuda in runtimes):
        return best
    return Variant.of_cuda(max(runtimes))


def _build_into(
    folder: Path, req: InstallRequirement, env: Environment, target: Target, client: IndexClient
) -> Built:
    """Build, and copy the wheel into `folder`."""
    if target.python[:2] != env.python[:2]:
        raise InputError(
            f"the wheel would be for Python {env.python}, like {env.executable}, and not for {target.python}",
            hints=["leave out `--python-version`, and name the environment with `--python PATH`"],
        )
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"cannot write a wheel into {folder}", hints=["name another folder with `-o DIR`"])
    from gpuenv.resolver.restrictions import restricted
    from gpuenv.resolver.sources import source_package

    name, constraints = _name_of(req, client) or "", client.settings.restrictions.constraints
    variant = None
    if libraries := cuda_libraries_of(name):
        variant = _variant_without_torch(req, env, target, client)
        torch = without_torch(env, variant.cuda, libraries)
    else:
        torch = find_torch(env)
    if req.location:
        listed_as = name if libraries else None
        package = Package(name, "", "build", location=req.location, hashes=req.hashes, companion=listed_as)
    else:
        limits = (limit.specifier for limit in constraints if limit.name == req.name and not limit.marker)
        specifier = ",".join(filter(None, [req.specifier, *limits]))
        package = source_package(
            req._replace(specifier=specifier), torch.version or "0", IndexRepository(client)
        )
    request = Request((req,), constraints)
    (package,) = restricted(
        [replace(package, requested=True)], target.on(target.platforms[0]), IndexRepository(client), request
    )
    stated = (machine.driver for machine in target.machines if "driver" not in machine.assumed)
    for driver in stated:
        if driver and torch.cuda and runtime_support(driver, torch.cuda) is Support.NONE:
            client.reporter.warn(
                f"{torch} cannot run on {driver}, so neither can this wheel; "
                "`gpuenv install` chooses a torch that does"
            )
    built = build_package(package, env, target, client, variant)
    _copy_wheel(built.wheel, folder)
    return built._replace(wheel=folder.absolute() / built.wheel.name)
