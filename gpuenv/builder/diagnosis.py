"""Finding the first real error among a build's thousands of lines, and its likely cause."""

import re
from collections.abc import Sequence

MAX_LINE = 300

_COMPILER_ERROR = re.compile(
    r"^\S[^\n]{0,400}?[\d)]\s?: (?:fatal |catastrophic )?error\b"
    r"|^(?:nvcc|ptxas|nvlink|fatbinary)\b.{0,200}\b(?:fatal|error)\s*:"
    r"|^\S*(?:g\+\+|gcc|c\+\+|cc1plus)\S*: (?:fatal |internal compiler )?error:"
    r"|^\S*\bld\S*: (?!warning|skipping)|undefined reference to|^CMake Error|^ninja: error|^Killed\b"
)
_PYTHON_ERROR = re.compile(r"^(?:[\w.]+(?:Error|Exception)\b|error: )")
_ONLY_AN_ECHO = re.compile(r"CalledProcessError|Error compiling objects|command '.*' failed")
_NEXT_STEP = re.compile(r"^(?:\[\d+/\d+\]|ninja:|FAILED:|Traceback|compilation terminated|\s*$)")

_CAUSES = (
    (
        r"No space left on device|Disk quota exceeded",
        "the disk is full: set TMPDIR to a folder with more room",
    ),
    (
        r"Killed|died due to signal 9|[Oo]ut of memory|memory exhausted|Cannot allocate memory",
        "the compiler ran out of memory: run again with MAX_JOBS=1, or ask for more memory",
    ),
    (
        r"Unsupported gpu architecture|Unknown CUDA arch",
        "the package names an architecture that this nvcc or torch does not know: try a newer release of it",
    ),
    (r"unsupported GNU version", "this nvcc refuses this g++: name an older one in CXX"),
    (
        r"\bTHC\w*(?:/\w+)?\.c?u?h\b|\bTH/\w+\.h",
        "torch 1.11 removed the THC headers: use torch<=1.10, or a newer release of the package",
    ),
    (
        r"DeprecatedTypeProperties",
        "the package passes `tensor.type()` where newer torch wants `tensor.scalar_type()`: "
        "use an older torch, or a newer release of the package",
    ),
    (r"\bAT_CHECK\b", "the package uses `AT_CHECK`, which torch has renamed `TORCH_CHECK`"),
    (
        r"namespace \"thrust\" has no member|__to_address",
        "the package was written for an older CUDA's Thrust: use a build of torch with an older CUDA",
    ),
    (
        r"hidden symbol .* isn't defined|against undefined hidden symbol|undefined reference to `void .*<",
        "a template is used in one file and defined in another; for a kernel, CUDA 13 then needs "
        '`nvcc_flags = ["-static-global-template-stub=false"]` in the recipe',
    ),
    (
        r"target specific option mismatch|ISA extension not enabled|needs isa option",
        "it needs this processor's instructions, and gpuenv drops `-march=native` so that a wheel runs on "
        'other machines: put `cxx_flags = ["-march=haswell"]` in the recipe, or `skylake-avx512` for AVX-512',
    ),
    (r"cub/cub\.cuh", "CUDA 10 has no CUB: unpack CUB 1.10 somewhere and set CUB_HOME to it"),
    (
        r"fatal error: (\S+): No such file",
        "the header `{}` is missing: fetch the source's git submodules, or add its folder to CPATH",
    ),
    (r"missing and no known rule", "a source file is missing: fetch the source's git submodules"),
    (
        r"cannot find -l([\w+.-]+)",
        "the library `{}` is missing: install it, or add its folder to LIBRARY_PATH",
    ),
    (
        r"No module named '([\w.]+)'",
        "the build imports `{}`: install it in the environment, or list it under `requires` in the recipe",
    ),
    (
        r"has no member|is not a member of|was not declared|is undefined|no matching function",
        "the package may not fit this release of torch or CUDA: check which ones it supports",
    ),
)


def first_error(lines: Sequence[str]) -> list[str]:
    """A compiler's first error with the lines that show it; else Python's; else how the output ends."""
    # Commands are far longer than errors, and hold words like `-Werror`.
    starts = [line[: MAX_LINE * 2] for line in lines]
    for number, line in enumerate(starts):
        if _COMPILER_ERROR.search(line):
            shown = [line]
            for following in starts[number + 1 : number + 4]:
                if _NEXT_STEP.match(following):
                    break
                shown.append(following)
            return shown
    raised = [line for line in starts if _PYTHON_ERROR.match(line) and not _ONLY_AN_ECHO.search(line)]
    return [line[:MAX_LINE] for line in raised[-1:] or [line for line in starts if line.strip()][-5:]]


def likely_cause(error: Sequence[str]) -> str | None:
    text = "\n".join(error)
    for pattern, cause in _CAUSES:
        if match := re.search(pattern, text):
            return cause.format(*match.groups())
    return None
