"""Lists, hashes and copies a local source folder, so that a build neither uses nor leaves stale files."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from gpuenv.base import cache, process
from gpuenv.base.archives import MAX_FILES, is_inside
from gpuenv.base.errors import InputError
from gpuenv.sources.project import Project

LINKED_FROM_BYTES = 8 * 2**20
"""Larger files are data sets and checkpoints: they are linked, and known by size and time."""
EDITABLE_RECORD = ".gpuenv-editable.json"
"""Lists the generated files that an editable install put into a folder."""
EDITABLE_RECORD_VERSION = 1

_IGNORED_FOLDERS = re.compile(
    r"__pycache__|node_modules|\.(git|hg|svn|tox|nox|eggs|\w+_cache|ipynb_checkpoints)|.+\.(egg-info|libs)"
)
_BUILD_FOLDERS = ("build", "dist", "_skbuild")
_PRODUCTS = (".o", ".pyc", ".pyd", ".whl")
_JOB_OUTPUT = (".log", ".out")
_WAY_UP = re.compile(r"""["']((?:\.\./){1,3})([\w.-]+)""")
_REACHES_UP = re.compile(
    r"""(?<!\.)\.\.[/"']|pardir|parent\.parent|parents\[|dirname\((?:os\.path\.|osp\.)?dirname"""
)


def tree_of(project: Project) -> Path:
    """Return the folder to copy: the whole repository, if the project uses files above itself."""
    if _REACHES_UP.search(project.setup_py):
        above = [project.folder, *project.folder.parents][:4]
        if repository := next((folder for folder in above if (folder / ".git").exists()), None):
            return repository if repository != Path.home() else project.folder
    # With no repository, as from a zip file: as far up as the files that setup.py names.
    levels = [
        up.count("/")
        for up, name in _WAY_UP.findall(project.setup_py)
        if name != ".." and (project.folder / up / name).exists()
    ]
    tree = Path(os.path.normpath(project.folder / ("../" * max(levels, default=0))))
    return project.folder if Path.home().is_relative_to(tree) else tree


def is_product(path: Path) -> bool:
    if path.suffix != ".so":
        return path.suffix in _PRODUCTS
    try:
        with path.open("rb") as file:
            start = file.read(4 * 2**20)
    except OSError:
        return True
    return b"PyInit_" in start or b"libc10.so" in start


def signature(content: bytes | str) -> str:
    """Return the hash of a file's bytes, or of a link's target."""
    return hashlib.sha256(os.fsencode(content)).hexdigest()


def installed_files(folder: Path) -> set[Path]:
    """Return the unchanged files that an editable install put into a project's folder."""
    try:
        record = json.loads((folder / EDITABLE_RECORD).read_bytes())
        files = record["files"] if record["version"] == EDITABLE_RECORD_VERSION else {}
        listed = {folder / name: value for name, value in files.items()}
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        return set()
    return {
        path
        for path, value in listed.items()
        if is_inside(path.parent, folder.resolve())
        if (path.is_symlink() or path.is_file())
        and signature(os.readlink(path) if path.is_symlink() else path.read_bytes()) == value
    }


def source_files(tree: Path) -> Iterator[Path]:
    """Yield the files and links in a fixed order, skipping the output of earlier builds."""
    count, cache_dir, installed = 0, cache.cache_dir(), set()
    for folder, folders, files in os.walk(tree):
        here = Path(folder)
        if here != tree and ("pyvenv.cfg" in files or "conda-meta" in folders or here == cache_dir):
            folders.clear()
            continue
        is_project = "setup.py" in files or "pyproject.toml" in files
        if EDITABLE_RECORD in files:
            installed |= {here / EDITABLE_RECORD, *installed_files(here)}
        subfolders = [
            name
            for name in folders
            if not (_IGNORED_FOLDERS.fullmatch(name) or (is_project and name in _BUILD_FOLDERS))
        ]
        folders[:] = sorted(name for name in subfolders if not (here / name).is_symlink())
        files = [name for name in files if not (is_project and name.endswith(_JOB_OUTPUT))]
        files = [name for name in files if here / name not in installed] if installed else files
        for name in sorted({*files, *subfolders} - {*folders, ".git"}):
            count += 1
            if count > MAX_FILES:
                raise InputError(
                    f"{tree} holds more than {MAX_FILES} files",
                    hints=["move the data out of the source folder, and leave a symbolic link in its place"],
                )
            if (here / name).is_symlink() or ((here / name).is_file() and not is_product(here / name)):
                yield here / name


def fingerprint(tree: Path) -> str:
    hasher = hashlib.sha256()
    for path in source_files(tree):
        status = path.stat() if path.exists() else path.lstat()
        if path.is_file() and status.st_size < LINKED_FROM_BYTES:
            content = hashlib.sha256(path.read_bytes()).hexdigest()
        elif path.is_dir():
            content = str([(str(inner), inner.stat().st_mtime_ns) for inner in _linked_sources(path)])
        else:
            content = f"{status.st_size} {status.st_mtime_ns}"
        hasher.update(os.fsencode(f"{path.relative_to(tree)}\0{content}\0"))
    return hasher.hexdigest()


def _linked_sources(link: Path) -> Iterator[Path]:
    """Yield the source files in a linked folder. It may be a data set, so the search is limited."""
    seen = 0
    for folder, folders, files in os.walk(link):
        folders.sort()
        paths = (
            Path(folder, name) for name in sorted(files) if re.search(r"\.(c|cc|cpp|cuh?|h|hpp|py)$", name)
        )
        yield from filter(Path.is_file, paths)
        seen += len(files) + 1
        if seen > MAX_FILES // 10:
            return


def copy_tree(tree: Path, copy: Path) -> None:
    copy.mkdir(parents=True)
    for path in source_files(tree):
        destination = copy / path.relative_to(tree)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and os.name == "nt":  # making a link needs a privilege there
            if path.exists():
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, destination)
        elif path.is_symlink():
            inside = is_inside(path, tree.resolve())
            destination.symlink_to(
                os.path.relpath(path.resolve(), path.parent.resolve()) if inside else path.resolve()
            )
        elif path.stat().st_size >= LINKED_FROM_BYTES and os.name != "nt":
            destination.symlink_to(path)
        else:
            shutil.copyfile(path, destination)
            destination.chmod(path.stat().st_mode | 0o600)
    if (tree / ".git").exists() and shutil.which("git"):
        # setup.py may ask git for its version. It gets a clone, in which it can do no harm.
        with contextlib.suppress(OSError, process.StartError):
            clone = copy.with_name(f"{copy.name}.clone")
            if process.run(["git", "clone", "-qn", "--shared", "--", tree, clone]).returncode == 0:
                (clone / ".git").rename(copy / ".git")
                process.run(["git", "--git-dir=.git", "read-tree", "HEAD"], cwd=copy)
