"""Projects, repositories and environments for trying locks with the tools that read them."""

import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from gpuenv.formats.read.lockfile import read_lock

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
MIXED_FLEET = "host,gpu,driver,platform\na,RTX 3090,580.95,linux-x86_64\nb,RTX 3090,581.15,windows-x86_64\n"

# A backend without build requirements, so that building needs no index.
_BACKEND = """\
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None, files=None):
    info = "{stem}-1.0.dist-info"
    files = dict(files or {{"{stem}.py": ""}})
    files[info + "/METADATA"] = {metadata!r}
    files[info + "/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[info + "/RECORD"] = "".join(name + ",,\\n" for name in [*files, info + "/RECORD"])
    with zipfile.ZipFile(os.path.join(folder, "{stem}-1.0-py3-none-any.whl"), "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "{stem}-1.0-py3-none-any.whl"

def build_editable(folder, config_settings=None, metadata_directory=None):
    return build_wheel(folder, files={{"{stem}.pth": os.getcwd()}})
"""


def names(reqs):
    return [str(req) for req in reqs]


def make_project(folder, name, requires=()):
    folder, stem = Path(folder), name.replace("-", "_")
    folder.mkdir(parents=True, exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    metadata += "".join(f"Requires-Dist: {line}\n" for line in requires)
    (folder / "backend.py").write_text(_BACKEND.format(stem=stem, metadata=metadata))
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = {list(requires)}\n'
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    return folder.absolute()


def commit(folder):
    """Commit everything in `folder` to its branch `main`, and return the commit."""
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "x", "--allow-empty"]):
        run(*git, *arguments)
    return run(*git, "rev-parse", "HEAD").stdout.strip()


def run(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def uv(*arguments, **options):
    return run(find_uv_bin(), *arguments, **options)


def installed(venv):
    sites = [str(path) for path in Path(venv).glob("lib/python*/site-packages")]
    found = {canonicalize_name(d.name): d.version for d in distributions(path=sites)}
    return {name: version for name, version in found.items() if name != "pip"}


def install_with(tool, lock, *options, check=True):
    """Plain `pip install -r` or `uv pip install -r` into a new venv; what it then holds, or the failure."""
    venv = Path(f"venv-{tool}")
    uv("venv", "-q", "--clear", "--no-project", "-p", sys.executable, venv)
    python = venv / "bin" / "python"
    if tool == "uv":
        result = uv("pip", "install", "-p", python, "-r", lock, *options, check=check)
    else:
        pip = [sys.executable, "-m", "pip", "--python", python]
        result = run(*pip, "install", "--no-compile", "--no-cache-dir", "-r", lock, *options, check=check)
    return installed(venv) if check else result


def versions(lock):
    """What a lock for one platform tells pip to install."""
    return {p.name: p.version for p in read_lock(Path(lock)).packages if p.source == "wheel"}
