"""Real, tiny environments, and plans made by hand to install into them."""

import hashlib
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from gpuenv.base.reporting import Reporter
from gpuenv.compat import Variant
from gpuenv.environment.discovery import find_environment
from gpuenv.hardware.local.system import this_platform
from gpuenv.index.client import IndexClient
from gpuenv.install.installer import installing
from gpuenv.model.plan import Package, Plan
from gpuenv.model.request import Location
from gpuenv.model.target import Machine, Target
from gpuenv.settings.model import IndexSettings
from tests.support.wheels import write_wheel


class Recorder(Reporter):
    def __init__(self):
        self.warnings = []

    def warn(self, message):
        self.warnings.append(message)


def make_venv(folder, **options):
    venv.create(folder, symlinks=os.name != "nt", **options)
    return find_environment(str(folder))


def other_python(version):
    """The path of that Python, from pyenv or PATH; skips the test where there is none."""
    root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for path in filter(
        None, [*root.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    ):
        if subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return str(path)
    return pytest.skip(f"needs Python {version}")


def output_of(env, code):
    done = subprocess.run([env.executable, "-B", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def versions(env):
    return {name: installed.version for name, installed in env.distributions().items()}


def snapshot(folder):
    """Every file's content, but for the lock file and compiled modules."""
    paths = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.suffix not in (".lock", ".pyc")
    }


def torch_files(version, variant):
    cuda = Variant(variant).cuda
    label = version if "+" in version else f"{version}+{variant}"
    return {
        "torch/__init__.py": "from . import version\nfrom .version import __version__\n",
        "torch/lib/.keep": "",
        "torch/version.py": f"__version__ = {label!r}\ncuda = {cuda and str(cuda)!r}\nhip = None\n",
    }


class Shop:
    """A folder of wheels, each of which comes with its entry for a plan."""

    def __init__(self, folder, env):
        self.folder, self.env, self.reporter = folder, env, Recorder()
        folder.mkdir()
        settings = IndexSettings(index_url=None, find_links=(folder.as_uri(),), torch_index=None)
        self.client = IndexClient(settings, self.reporter)

    def wheel(self, name, version, *, requires=(), files=None, url_in=None, **fields):
        path = write_wheel(self.folder / (url_in or ""), name, version, requires=requires, files=files)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        location = url_in and Location("wheel", path.as_uri(), sha256=digest)
        return Package(name, version, location=location, hashes=(f"sha256:{digest}",), **fields)

    def torch(self, version, variant, *, requires=(), files=()):
        files = torch_files(version, variant) | dict(files)
        return self.wheel("torch", version, requires=requires, files=files, url_in=variant, in_stack=True)

    def plan(self, *packages, variant=None):
        return Plan(
            Target((Machine(("here",), this_platform()),), self.env.python), Variant.named(variant), packages
        )

    def install(self, *packages, variant=None, **options):
        with installing(self.plan(*packages, variant=variant), self.env, self.client, **options) as swap:
            return swap.changes


@pytest.fixture
def env(tmp_path):
    return make_venv(tmp_path / "my env")


@pytest.fixture
def shop(tmp_path, env):
    return Shop(tmp_path / "wheels", env)
