"""What Python 3.6 and 3.7 need: uv does not fully support them, and their own pip is often too old."""

from __future__ import annotations

import json
import re
from pathlib import Path

from packaging.specifiers import SpecifierSet

from gpuenv.base import process
from gpuenv.base.errors import NetworkError, ToolError
from gpuenv.base.urls import is_local
from gpuenv.environment.discovery import Environment
from gpuenv.index.client import IndexClient
from gpuenv.model.dependencies import allows, parse_version
from gpuenv.model.plan import Package

OLDEST_PYTHON_FOR_UV = (3, 8)
PIP_FOR_PYTHON_36 = Package("pip", "21.3.1")
"""A wheelhouse brings it, as the pip that comes with Python 3.6 is too old for most manylinux wheels."""

_OLDEST_PIP = SpecifierSet(">=21.3")  # it knows manylinux_2_X and editable wheels, and runs on Python 3.6


def for_old_pip(requirement: str) -> str:
    """Take the name off a wheel's URL, which the pip that comes with Python 3.6 reads only without it."""
    return re.sub(r"^\S+ @ (?=\S+\.whl\b)", "", requirement)


def pip_arguments(env: Environment, client: IndexClient, folder: Path) -> list[str]:
    """Return what makes `env`'s Python run a recent pip: its own, or a wheel downloaded to `folder`."""
    own = env.distributions().get("pip")
    if own is None or not allows(_OLDEST_PIP, own.version):
        if wheel := _download_pip(env, client, folder) or (None if own else _bundled_pip(env)):
            return [str(wheel / "pip")]
        if own is None:
            raise ToolError(
                f"{env.executable} has no pip, and the index has none for it",
                hints=["install pip there, or use `--installer uv`"],
            )
    return ["-m", "pip"]


def _download_pip(env: Environment, client: IndexClient, folder: Path) -> Path | None:
    try:
        listed = client.project("pip")
    except NetworkError as error:
        client.reporter.detail(error.message)
        return None
    releases = {
        version: file
        for file in listed
        if not client.settings.restrictions.against_upload("pip", file.url, file.upload_time)
        if file.is_wheel and not file.yanked and (is_local(file.url) or not client.settings.offline)
        if (version := parse_version(file.version)) and not version.is_prerelease
    }
    for version in sorted(releases, reverse=True):
        file, path = releases[version], folder / "pip.whl"
        pythons = file.requires_python or client.metadata(file).requires_python
        if allows(SpecifierSet(pythons or ""), env.python.full):
            client.download(file.url, path, file.sha256)
            return path
    return None


def _bundled_pip(env: Environment) -> Path | None:
    question = "import json, os; print(json.dumps(os.path.dirname(os.__file__)))"
    library = Path(json.loads(process.run([env.executable, "-I", "-c", question]).stdout))
    folders = [library / "ensurepip" / "_bundled", Path("/usr/share/python-wheels")]
    return next((wheel for folder in folders for wheel in sorted(folder.glob("pip-*.whl"))[-1:]), None)
