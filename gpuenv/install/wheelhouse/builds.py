"""Makes an ordinary package that has no wheel installable where there is no network."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from gpuenv.base.errors import ToolError
from gpuenv.hardware.local.system import this_glibc
from gpuenv.index.client import IndexClient
from gpuenv.model.links import DistFile
from gpuenv.model.plan import Package
from gpuenv.model.request import Location
from gpuenv.model.tags import DEFAULT_GLIBC, wheel_tag_ranks
from gpuenv.model.target import Target
from gpuenv.settings.tools import run_uv, uv_platform
from gpuenv.settings.uv_output import (
    read_tree,
)
from gpuenv.sources.fetch import complete_tree, project_in

_DEFAULT_BUILD_REQUIRES = ("setuptools", "wheel")


class UnfitBuildError(ToolError):
    """No wheel that the target can use could be made on this machine."""


def build_plain_wheel(name: str, location: Location, target: Target, client: IndexClient, work: Path) -> Path:
    """Build in isolation, with the target's Python version where this machine has it."""
    tree = complete_tree(location, client)
    if location.kind != "directory":  # the cached tree must stay as it is
        tree = shutil.copytree(tree, work / "tree", symlinks=True)
    found = run_uv(["python", "find", "--no-project", "--no-python-downloads", target.python], None)
    python = found.stdout.strip() if found.returncode == 0 else sys.executable
    client.reporter.status(f"Building a wheel of {name}")
    project = project_in(tree, location).folder
    command = ["build", "--wheel", "--no-sources", "--python", python, "--out-dir", work / "dist", project]
    done = run_uv(command, client.settings)
    wheel = next((work / "dist").glob("*.whl"), None)
    if done.returncode or wheel is None:
        raise UnfitBuildError(
            f"{name} could not be built here",
            details=done.stderr.strip().splitlines()[-15:],
            hints=["install what its build needs, then run the same command again"],
        )
    ranks = wheel_tag_ranks(target.python, target.platform, target.glibc)
    needs_newer_glibc = "-linux_" in wheel.name and (this_glibc() or (99, 0)) > (
        target.glibc or DEFAULT_GLIBC
    )
    if DistFile(wheel.name, "", "").rank(ranks) is None or needs_newer_glibc:
        raise UnfitBuildError(
            f"{name} has compiled code, and a wheel built here would not suit the target",
            hints=[f"fill the wheelhouse on a machine with the target's system and Python {target.python}"],
        )
    return wheel


def build_requirements(name: str, location: Location, target: Target, client: IndexClient) -> list[Package]:
    """The wheels that an installer needs to build this source on the target."""
    project = project_in(complete_tree(location, client), location)
    wanted = project.build_requires
    if not wanted or not (project.folder / "pyproject.toml").is_file() or "setuptools" in " ".join(wanted):
        wanted += _DEFAULT_BUILD_REQUIRES
    command = ["pip", "compile", "-", "--no-header", "--no-annotate", "--only-binary", ":all:"]
    command += ["--python", sys.executable, "--python-version", target.python.full]
    done = run_uv(
        [*command, "--python-platform", uv_platform(target.platform, target.glibc)],
        client.settings,
        stdin="\n".join(wanted),
    )
    if done.returncode:
        raise ToolError(
            f"cannot find wheels for what {name} needs to be built",
            details=done.stderr.strip().splitlines()[-15:],
            hints=[f"build a wheel of {name} on the target and add its folder with `--find-links`"],
        )
    return [Package(tool, node.version) for tool, node in read_tree(done.stdout).items() if node.version]
