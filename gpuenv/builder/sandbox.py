"""A throw-away environment that sees the user's packages and cannot change them.

The user's site folders come after its own on `sys.path`. pip installs into it, and refuses to uninstall what
lies outside it.
"""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpuenv.base import process
from gpuenv.base.errors import InputError, ToolError
from gpuenv.base.text import listing
from gpuenv.builder.toolchain.compilers import output_of
from gpuenv.builder.toolchain.cuda_home import write_launcher
from gpuenv.builder.torch_build import TorchBuild
from gpuenv.data.frameworks import TORCH
from gpuenv.environment.discovery import Environment, python_in
from gpuenv.index.client import IndexClient
from gpuenv.model.plan import Package
from gpuenv.model.restrictions import constraint_lines
from gpuenv.model.tags import marker_environment
from gpuenv.model.target import Platform
from gpuenv.settings.tools import pip_environment, run_uv
from gpuenv.sources.project import Project

_NEVER_INSTALLED = (*TORCH.indexed, "triton")
_SATISFIED_BY = {"numpy": "numpy", "oldest-supported-numpy": "numpy"}
_UNDECLARED_IMPORTS = {
    "Cython": "cython",
    "numpy": "numpy",
    "packaging": "packaging",
    "pkg_resources": "setuptools<81",
    "psutil": "psutil",
    "pybind11": "pybind11",
    "wheel": "wheel",
}
_LEADS_OUTSIDE = re.compile(
    r"PIP_(TARGET|USER|PREFIX|ROOT|PYTHON)|UV_(PYTHON|SYSTEM_PYTHON|PROJECT_ENVIRONMENT|TARGET|PREFIX)"
    r"|PYTHON(PATH|HOME|STARTUP|INSPECT|SAFEPATH)|PYTORCH_NVCC|LDSHARED|LDCXXSHARED|CONDA_PREFIX"
)


def build_requirements(project: Project, torch: TorchBuild | None, env: Environment) -> list[str]:
    """Return the declared and implied build requirements. `torch` is None until it is installed."""
    wanted = list(project.build_requires)
    wanted += [name for module, name in _UNDECLARED_IMPORTS.items() if module in project.imports]
    if project.backend is None or project.backend.startswith("setuptools"):
        # Older setuptools do not read [project]; newer ones lack the part that old torch imports.
        wanted += [
            "setuptools>=61" if "project" in project.pyproject and env.python[:2] > (3, 6) else "setuptools"
        ]
        if torch and torch.needs_pkg_resources:
            wanted += ["setuptools>=49.6,<70", "wheel"]
        distributions = env.distributions()
        installed = distributions.get("setuptools")
        has_bdist_wheel = installed and Requirement("s>=70.1").specifier.contains(installed.version)
        if torch and not has_bdist_wheel:  # until it is installed, torch may bring a newer setuptools
            wanted.append("wheel")
        # From 71 on, setuptools takes an installed `packaging` for its own, and fails with an old one.
        if "packaging" in distributions and env.python[:2] > (3, 7):
            wanted.append("packaging>=22")
    if re.search(r"""["']pip3?\b""", project.setup_py) or "pip" in project.imports:
        wanted.append("pip")
    ninja = shutil.which("ninja", path=os.pathsep.join([*os.get_exec_path(), str(env.scripts_dir)]))
    uses_ninja = re.search("(?i)cpp_extension|cmake", project.build_scripts)
    if uses_ninja and not (ninja and re.match(r"\d+\.\d+", output_of(ninja, "--version"))):
        wanted.append("ninja")
    return wanted


class Sandbox:
    def __init__(
        self, folder: Path, env: Environment, client: IndexClient, planned: Iterable[Package] = ()
    ) -> None:
        """`planned` are the packages that the environment will have by the time of the build."""
        self._folder, self._env, self._client = folder, env, client
        self._planned = {package.name: package.version for package in planned}
        self._wanted: list[str] = []
        made = process.run([env.executable, "-IB", "-m", "venv", "--without-pip", folder])
        python = python_in(folder)
        if made.returncode or python is None:
            raise ToolError(
                f"{env.executable} cannot make a virtual environment to build in",
                details=(made.stdout + made.stderr).strip().splitlines()[-3:],
                hints=["check the free space in TMPDIR, and that this Python has the `venv` module"],
            )
        self.python = python
        site = next(folder.glob("lib/*/site-packages"), folder / "Lib" / "site-packages")
        extra = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        lines = [f"import site; site.addsitedir({str(path)!a})\n" for path in (*env.site_dirs, *extra)]
        (site / "zz-gpuenv.pth").write_text("".join(lines), encoding="ascii")
        if os.name != "nt":
            for name in ("pip", "pip3", f"pip{env.python.major}.{env.python.minor}"):
                write_launcher(python.with_name(name), [python, "-m", "pip"])

    def _missing(self, lines: Iterable[str]) -> list[Requirement]:
        """Return all requirements on each project that the user's environment does not satisfy."""
        installed = {name: found.version for name, found in self._env.distributions().items()} | self._planned
        markers = marker_environment(self._env.python, self._env.platform or Platform.LINUX_X86_64)
        wanted, unmet = [], set()
        for line in lines:
            try:
                requirement = Requirement(line)
            except InvalidRequirement as error:
                raise InputError(
                    f"`{line}` is not a build requirement", hints=["correct `requires` in the recipe"]
                ) from error
            name = canonicalize_name(requirement.name)
            if name in _NEVER_INSTALLED or _SATISFIED_BY.get(name) in installed:
                continue
            if requirement.marker is None or requirement.marker.evaluate(markers):
                for limit in self._client.settings.restrictions.build_constraints:
                    if limit.name == name and (not limit.marker or Marker(limit.marker).evaluate(markers)):
                        requirement.specifier &= limit.specifier
                wanted.append(requirement)
                version = installed.get(name)
                if version is None or (version and not requirement.specifier.contains(version, True)):
                    unmet.add(name)
        return [requirement for requirement in wanted if canonicalize_name(requirement.name) in unmet]

    def require(self, requirements: Iterable[str]) -> None:
        """Install the requirements that the user's environment lacks, but never another torch."""
        before = self._missing(self._wanted)
        self._wanted += requirements
        missing = self._missing(self._wanted)
        if missing == before:
            return
        self._client.reporter.detail(f"installing {listing(missing)} for the build")
        (self._folder / "wanted.txt").write_text("\n".join(map(str, missing)), encoding="utf-8")
        never = "".join(f"{name}; sys_platform == 'never'\n" for name in _NEVER_INSTALLED)
        (self._folder / "never.txt").write_text(never, encoding="utf-8")
        restrictions = self._client.settings.restrictions
        limits = "\n".join(constraint_lines(restrictions.build_constraints))
        (self._folder / "limits.txt").write_text(limits, encoding="utf-8")
        arguments = ["pip", "install", "-q", "--python", str(self.python), "-r", "wanted.txt"]
        arguments += ["--overrides", "never.txt", "--constraints", "limits.txt"]
        if restrictions.require_build_hashes:
            arguments.append("--require-hashes")
        finished = run_uv(arguments, self._client.settings, cwd=self._folder)
        if finished.returncode:
            raise ToolError(
                f"cannot install {listing(missing)}, which the build needs",
                details=finished.stderr.strip().splitlines()[:6],
                hints=["check the index, or install them in the environment first"],
            )

    def variables(self) -> dict[str, str]:
        """Return the build's variables, without those that lead back to the user's environment."""
        variables = pip_environment(self._client.settings)
        variables = {name: value for name, value in variables.items() if not _LEADS_OUTSIDE.fullmatch(name)}
        path = [str(self.python.parent), *os.get_exec_path(), str(self._env.scripts_dir)]
        return variables | {
            "PATH": os.pathsep.join(path),
            "VIRTUAL_ENV": str(self._folder),
            "PIP_REQUIRE_VIRTUALENV": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "LC_MESSAGES": "C",
            "LANGUAGE": "en",
            "GIT_TERMINAL_PROMPT": "0",
        }
