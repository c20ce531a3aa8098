"""Errors that come when a package is imported."""

import re

from packaging.version import Version

from gpuenv.base.text import command_line
from gpuenv.binaries.abi import cuda_major_of, is_cuda_library
from gpuenv.compat import Variant
from gpuenv.compat.variants import ANY
from gpuenv.data.known_issues import Setting, judge
from gpuenv.doctor.logs.facts import CUDA, VERSION
from gpuenv.doctor.logs.parsing import distribution_of, importing_package, library_owner, pattern
from gpuenv.doctor.logs.rules import DOCTOR_FIX, LogMatch, rule
from gpuenv.doctor.symbols import (
    DRIVER_LIBRARY,
    TORCH_CUDA_LIBRARY,
    TORCH_LIBRARY,
    is_torch_symbol,
    nvidia_library_of,
    readable,
)
from gpuenv.model.diagnostics import Diagnostic

_SONAME_BEFORE = re.compile(r"lib[\w+-]{1,60}\.so[\d.]{0,12}$")
# The versions of numpy 1's interface, which ended at 0x11.
_OLD_NUMPY = pattern(r"compiled against API version 0x(?:[\da-f]|1[01]) but")
_UNSET_LIBRARY_PATH = "unset LD_LIBRARY_PATH"


def _failing_package(hit: LogMatch) -> str | None:
    start = hit.match.start()
    return library_owner(hit.log, start) or importing_package(hit.log, start)


def _shadowed(library: str, evidence: str) -> Diagnostic:
    cause = (
        f"{evidence}: another {library} was loaded in place of the one that came with torch, usually "
        "from an entry of LD_LIBRARY_PATH (a CUDA module or toolkit). `gpuenv doctor` names the entry "
        "and the corrected value, and finds a package that overwrote it"
    )
    return Diagnostic("shadowed-library", "torch", cause, _UNSET_LIBRARY_PATH)


@rule(r"undefined symbol: (\w{1,600})", r"Symbol not found: _(_Z\w{1,600})")
def undefined_symbol(hit: LogMatch) -> Diagnostic | None:
    symbol = hit.match[1]
    package = _failing_package(hit)
    if library := nvidia_library_of(symbol):
        if library == "libnccl":  # seldom on LD_LIBRARY_PATH, since CUDA's toolkit does not hold it
            cause = (
                f"{symbol} is missing, so the NCCL that was loaded is older than {package or 'torch'} needs: "
                "another nvidia-nccl package overwrote it, or a copy outside the environment comes first"
            )
            return Diagnostic("shadowed-library", package or "torch", cause, DOCTOR_FIX)
        if package in (None, "torch") or library != "libcudart":
            return _shadowed(library, f"{symbol} is missing")
        cause = (
            f"{package} was compiled with a newer CUDA than the runtime that was loaded, which lacks {symbol}"
        )
        return Diagnostic("undefined-symbol", package, cause, DOCTOR_FIX)
    if symbol.startswith("iJIT_"):
        cause = "conda's torch needs iJIT_NotifyEvent, which MKL 2024.1 removed"
        return Diagnostic("undefined-symbol", "torch", cause, 'conda install "mkl<2024.1"')
    if not is_torch_symbol(symbol):
        return None
    if package == "torch":
        cause = f"torch's own libraries disagree about {readable(symbol)}"
        cause += ": another libtorch is on LD_LIBRARY_PATH, or two installs are mixed"
        return Diagnostic("shadowed-library", "torch", cause, DOCTOR_FIX)
    cause = (
        f"{package or 'an extension'} was compiled against another torch: it needs {readable(symbol)}, which "
        f"{hit.facts.torch_name} does not have"
    )
    if "__cxx11" in symbol or re.search(r"(?:E|RK)Ss", symbol):
        abi = "new" if "__cxx11" in symbol else "old"
        cause += f". It uses the {abi} C++ ABI, which can differ even between variants of one torch release"
    return Diagnostic("undefined-symbol", package, cause, DOCTOR_FIX)


@rule(
    r"cuDNN version incompatibility: PyTorch was compiled against "
    r"\(([\d,\x20]{1,20})\) but[a-z\x20]{1,30}\(([\d,\x20]{1,20})\)"
)
def wrong_cudnn(hit: LogMatch) -> Diagnostic:
    built, found = (".".join(re.findall(r"\d+", numbers)) for numbers in hit.match.groups())
    return _shadowed("cuDNN", f"torch was built with cuDNN {built} and found {found}")


@rule(r"CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH")
def mixed_cudnn(hit: LogMatch) -> Diagnostic:
    return _shadowed("cuDNN", "the parts of cuDNN are of different versions")


def _missing(hit: LogMatch, soname: str) -> Diagnostic | None:
    package = importing_package(hit.log, hit.match.start())
    who = package or "a package"
    if DRIVER_LIBRARY.match(soname):
        return None
    if soname in ("libtorch_cuda_cu.so", "libtorch_cuda_cpp.so"):
        cause = f"{who} was compiled against a torch 1.x build that had {soname}; the installed one does not"
        return Diagnostic("torch-mismatch", package, cause, DOCTOR_FIX)
    if TORCH_CUDA_LIBRARY.match(soname):
        cause = f"{who} needs {soname}: the installed torch is the CPU build, or was not imported first"
        return Diagnostic("cpu-build", "torch", cause, DOCTOR_FIX)
    if TORCH_LIBRARY.match(soname):
        cause = f"{who} needs torch's {soname}: `import torch` must come first, and torch must be installed"
        return Diagnostic("missing-library", package, cause, DOCTOR_FIX)
    if not is_cuda_library(soname):
        return None
    major, torch_cuda = cuda_major_of(soname), hit.facts.torch_cuda
    if package == "torch":
        cause = (
            f"torch cannot find {soname}: the nvidia-* package that holds it is missing or was overwritten"
        )
    elif major and torch_cuda and torch_cuda.major != major:
        cause = f"{who} was built for CUDA {major} and needs {soname}, but torch brings CUDA {torch_cuda}"
    else:
        built = f"was built for CUDA {major} and " if major else ""
        cause = f"{who} {built}needs {soname}, which cannot be found; usually torch is for another CUDA"
    return Diagnostic("missing-library", package, cause, DOCTOR_FIX)


@rule(r": cannot open shared object file", r" not found in the system path")
def missing_library(hit: LogMatch) -> Diagnostic | None:
    before = hit.before(90).removesuffix(".*[0-9]")
    soname = _SONAME_BEFORE.search(before)
    # TensorFlow lists every optional library that it lacks.
    return _missing(hit, soname[0]) if soname and "dlerror" not in before else None


@rule(
    r"Unable to load any of \{(libcudnn\w{0,60}\.so[\d.]{0,12})",
    r"Library (lib\w{1,60}\.so[\d.]{0,12}) is not found",
)
def missing_plugin(hit: LogMatch) -> Diagnostic | None:
    return _missing(hit, hit.match[1])


@rule(r"DLL load failed while importing (\w{1,100}): The specified (procedure|module) could not be found")
def windows_extension(hit: LogMatch) -> Diagnostic | None:
    module, package = hit.match[1], importing_package(hit.log, hit.match.start())
    if not re.search(r"^_C|^_ext$|cuda", module) or package == "torch":
        return None
    code = "undefined-symbol" if hit.match[2] == "procedure" else "missing-library"
    cause = (
        f"{package or module} cannot load its extension, which usually means it was built for another torch"
    )
    return Diagnostic(code, package, f"{cause} or CUDA", DOCTOR_FIX)


@rule(r"WinError 126\].{0,120}?Error loading .{0,400}?torch/lib/(\w{1,60}\.dll)")
def windows_torch(hit: LogMatch) -> Diagnostic:
    """Explain a torch DLL that does not load. Windows' message is localized, and names no missing DLL."""
    name, torch = hit.match[1], hit.facts.torch
    runtime = "Microsoft's Visual C++ Redistributable"
    if name == "fbgemm.dll" and (torch is None or torch.base_version == "2.4.0"):
        cause = "the fbgemm.dll of torch 2.4.0 needs libomp140.x86_64.dll, which is in neither it nor Windows"
        if torch:
            return Diagnostic("missing-library", "torch", cause, 'gpuenv install "torch==2.4.1"')
        cause += f". 2.4.1 does not. With any other release, the usual cause is that {runtime} is missing"
        return Diagnostic("missing-library", "torch", cause, 'gpuenv install "torch!=2.4.0"')
    cause = (
        f"torch's {name} needs a DLL that Windows cannot find. Usually {runtime} is missing; "
        "if it is there, a file of torch or of the GPU's driver is gone"
    )
    return Diagnostic("missing-library", "torch", cause, f"install {runtime} (vc_redist.x64.exe)")


@rule(r"WinError 127\] The specified procedure could not be found")
def windows_operators(hit: LogMatch) -> Diagnostic | None:
    package = importing_package(hit.log, hit.match.start())
    if package is None or "load_library" not in hit.before(2000):
        return None
    cause = f"{package} needs a function that torch's libraries do not have: it was built for another torch"
    return Diagnostic("undefined-symbol", package, cause, DOCTOR_FIX)


@rule(
    r"PyTorch and (\w{1,30}?) were compiled with different CUDA (?:major )?versions"
    rf"(?:\. PyTorch has CUDA [Vv]ersion=? ({CUDA}) "
    rf"(?:whereas|and) \w{{1,30}}? has CUDA [Vv]ersion=? ({CUDA}))?"
)
def different_cuda(hit: LogMatch) -> Diagnostic:
    package = distribution_of(hit.match[1])
    ours, theirs = (f"CUDA {version}" for version in hit.match.groups()[1:])
    cause = f"for {theirs} and torch for {ours}" if hit.match[2] else "for another CUDA than torch"
    fix = _install_together(hit, package)
    return Diagnostic("variant-mismatch", package, f"{package} was built {cause}", fix)


def _install_together(hit: LogMatch, package: str) -> str:
    torch = hit.facts.torch
    return command_line(["gpuenv", "install", f"torch=={torch.public}" if torch else "torch", package])


@rule(r"Could not run '(torch(?:vision|audio))::\w{1,100}' with arguments from the 'CUDA' backend")
def cpu_companion(hit: LogMatch) -> Diagnostic:
    package = hit.match[1]
    cause = f"{package} is the CPU build, beside a torch that is built for CUDA"
    return Diagnostic("variant-mismatch", package, cause, _install_together(hit, package))


@rule(rf"xFormers was built for: `? `?PyTorch ({VERSION}) with CUDA (\d+|None) \(you have ({VERSION})")
def xformers_build(hit: LogMatch) -> Diagnostic | None:
    built, installed = Version(hit.match[1]), Version(hit.match[3])
    if installed.local == "cpu":
        return None
    cuda = {(Variant.named(version.local) or ANY).cuda for version in (built, installed)}
    code = "variant-mismatch" if built.public == installed.public and len(cuda) > 1 else "torch-mismatch"
    cause = f"xformers was built for torch {built} and cannot load beside torch {installed}"
    if built == installed:
        cause = f"xformers cannot load beside torch {installed}, though built for it: Python or CUDA differ"
    return Diagnostic(code, "xformers", cause, DOCTOR_FIX)


@rule(
    r"operator (torch\w{1,30})::\w{1,100} does not exist",
    r"Couldn't load custom C\+\+ ops()",
    r"partially initialized module '(torchvision)' [^.]{0,200}has no attribute 'extension'",
)
def unloaded_operators(hit: LogMatch) -> Diagnostic:
    package = (hit.match[1] or "torchvision").replace("_", "-")
    cause = (
        f"{package}'s compiled operators did not load: it was built for another release or variant of torch"
    )
    return Diagnostic("torch-mismatch", package, cause, _install_together(hit, package))


@rule(r"Could not load this library: [^\x20]{1,400}?\.(?:so|pyd|dll)")
def unloaded_library(hit: LogMatch) -> Diagnostic | None:
    if re.search("undefined ?symbol|cannot ?open ?shared|GLIBC", hit.log):  # the cause itself is shown
        return None
    package = library_owner(hit.log, hit.match.end())
    if package == "torchcodec":  # it fails alike without FFmpeg
        return None
    cause = f"torch could not load {package or 'an extension'}, probably built for another torch or CUDA"
    return Diagnostic("torch-mismatch", package, cause, DOCTOR_FIX)


@rule(r"Failed to initialize NumPy: module compiled against API version")
def old_numpy(hit: LogMatch) -> Diagnostic | None:
    if not _OLD_NUMPY.search(hit.log):
        return None
    cause = "the installed numpy is older than the one that torch was built with"
    return Diagnostic("numpy-abi", "torch", cause, 'gpuenv install --upgrade "numpy<2"')


def _may_need_numpy_1(hit: LogMatch) -> bool:
    torch = hit.facts.torch
    issues = judge("torch", Version(torch.base_version), Setting(hit.facts.platform)) if torch else ()
    return torch is None or any(issue.code == "numpy-abi" for issue in issues)


@rule(
    r"compiled using NumPy 1\.x cannot be run in NumPy",
    r"_ARRAY_API not found",
    r"numpy\.dtype size changed, may indicate binary incompatibility\. Expected 96",
    r"Numpy is not available",
)
def numpy_abi(hit: LogMatch) -> Diagnostic | None:
    in_torch = re.search("Failed ?to ?initialize ?NumPy|Numpy ?is ?not ?available", hit.log)
    package = "torch" if in_torch else importing_package(hit.log, hit.match.start())
    if re.search("No ?module ?named ?'numpy'", hit.log):
        return Diagnostic("numpy-abi", "torch", "numpy is not installed", "gpuenv install torch numpy")
    # torch says that numpy is not available whatever kept it from loading.
    if "available" in hit.match[0] and (_OLD_NUMPY.search(hit.log) or not _may_need_numpy_1(hit)):
        return None
    cause = f"{package or 'a compiled module'} was built for numpy 1, and numpy 2 is installed"
    if in_torch:
        cause += ". torch works with numpy 2 from 2.3, and on Windows from 2.4.1"
    return Diagnostic("numpy-abi", package, cause, 'gpuenv install "numpy<2"')


@rule(r"version [`']GLIBC_([\d.]{1,10})' not found(?: \(required by ([^)]{1,400}))?")
def old_glibc(hit: LogMatch) -> Diagnostic:
    package = library_owner(hit.log, hit.match.end()) if hit.match[2] else _failing_package(hit)
    cause = (
        f"{package or 'a library'} needs glibc {hit.match[1]}, newer than this system's. glibc cannot be "
        "upgraded on its own: it takes an older wheel, or a container with a newer system"
    )
    return Diagnostic("glibc", package, cause, DOCTOR_FIX)


@rule(r"version [`']((?:GLIBCXX|CXXABI)_[\d.]{1,10})' not found(?: \(required by ([^)]{1,400}))?")
def old_libstdcxx(hit: LogMatch) -> Diagnostic:
    package = library_owner(hit.log, hit.match.end()) if hit.match[2] else _failing_package(hit)
    cause = f"{package or 'a library'} needs {hit.match[1]}, and the libstdc++ that was loaded is older"
    fix = "conda install -c conda-forge libstdcxx-ng" if "conda" in hit.log else DOCTOR_FIX
    return Diagnostic("glibc", package, cause, fix)


@rule(r": cannot enable executable stack as shared object requires(: Permission denied)?")
def executable_stack(hit: LogMatch) -> Diagnostic:
    package = _failing_package(hit)
    cause = f"{package or 'a package'} loads a library that asks for an executable stack"
    if hit.match[1]:
        cause += ", which a security policy such as SELinux's forbids"
        return Diagnostic("glibc", package, cause, "patchelf --clear-execstack THAT_LIBRARY")
    cause += ", which glibc 2.41 and later refuse"
    if "libtorch_cpu" in hit.before(30):
        cause += ". PyPI's torch does not ask for one from 1.13.1"
    return Diagnostic("glibc", package, cause, DOCTOR_FIX)
