"""Which package a path or a traceback points to."""

import re
from itertools import takewhile

from packaging.utils import canonicalize_name

from gpuenv.doctor.logs.cleaning import pattern

_SITE = re.compile(r"(?:site|dist)-packages/(?:[\w.+-]{1,100}\.egg/)?(?!\.\./)([A-Za-z_]\w*)")
_FRAME = re.compile(r"(?:site|dist)-packages/(?:[\w.+-]{1,100}\.egg/)?([A-Za-z_]\w*)[\w/]{0,200}\.py")
_LIBRARY = re.compile(r"([\w.+-]{1,100})/(?:lib/)?(\w{1,100})[\w.-]{0,60}\.(?:so|pyd|dll)[\d.]*\W{0,3}$")
_CALLS_EXTENSION = re.compile(
    r"\b(?:_C|_ext|ext_module|_backend|\w+_(?:cuda|gpu|backends?))\.\w|torch\.ops\."
)
# In order of trust. The name goes into a command that installs it, so none is better than a wrong one.
_FAILED_BUILDS = (
    pattern(r"Building (?:wheel|editable) for ([\w.-]{1,80}) \([\w.]{1,20}\)(?: \.\.\. error| did not run)"),
    pattern(r"Failed building (?:wheel|editable) for ([\w.-]{1,80})(?=\x20|$)"),
    pattern(r"Failed to (?:download and )?build [`']([A-Za-z][\w.-]{0,80})(?=[=`'\x20])"),
    pattern(r"pyproject\.toml based projects \(([\w.-]{1,80})\)"),
    pattern(r"/pip-(?:install|wheel)-\w{1,20}/([\w.-]{1,80}?)(?:_[\da-f]{32})?/"),
)
_SUFFIX = re.compile(r"(?:_\d)?_(?:cuda|backends|extras|bindings)$|Backend$")
_TRACEBACK_LENGTH = 6000
_PATH_LENGTH = 400

# Import names that say nothing of their distribution.
_DISTRIBUTIONS = {
    "amp_C": "apex",
    "cupy_backends": "cupy",
    "fused_layer_norm_cuda": "apex",
    "nvidia": "torch",
    "selective_scan_cuda": "mamba-ssm",
    "torio": "torchaudio",
}


def distribution_of(module: str) -> str:
    return _DISTRIBUTIONS.get(module) or _SUFFIX.sub("", module).strip("_").replace("_", "-").lower()


def library_owner(log: str, end: int) -> str | None:
    """The package of the library whose path ends at `end`."""
    path = log[max(0, end - _PATH_LENGTH) : end].rpartition("Error: ")[2]
    library = _LIBRARY.search(path)
    if library is None:
        return None
    if modules := _SITE.findall(path):
        return distribution_of(modules[-1])
    folder, stem = library.groups()
    if stem.startswith("lib"):
        return None
    return distribution_of(folder if stem.startswith("_") else stem)


def _traceback_before(log: str, end: int) -> str:
    return log[max(0, end - _TRACEBACK_LENGTH) : end].rpartition("Traceback (most recent")[2]


def importing_package(log: str, end: int) -> str | None:
    """The package whose import failed: the innermost, unless that is torch loading a library for another."""
    traceback = _traceback_before(log, end)
    modules = _FRAME.findall(traceback)
    if "load_library" in traceback:
        modules = [module for module in modules if module != "torch"]
    return distribution_of(modules[-1]) if modules else None


def launching_extension(log: str, end: int) -> str | None:
    """The package whose compiled code the traceback was calling, where it shows such a call."""
    traceback = _traceback_before(log, end)
    frames = [frame for frame in _FRAME.finditer(traceback) if frame[1] != "torch"]
    if not frames:
        return None
    # The innermost frames may be the package's own error handling, so all of its last ones count.
    own = takewhile(lambda frame: frame[1] == frames[-1][1], reversed(frames))
    calls = (traceback[frame.end() :].split("-packages/")[0].split('File "')[0] for frame in own)
    return distribution_of(frames[-1][1]) if any(map(_CALLS_EXTENSION.search, calls)) else None


def package_being_built(log: str) -> str | None:
    """The one whose build failed, and not another that was built beside it."""
    found = next(filter(None, (each.search(log) for each in _FAILED_BUILDS)), None)
    return canonicalize_name(found[1]) if found and found[1][0].isalnum() else None
