"""Decides from the evidence whether an environment works on a machine. Nothing here comes from gpuenv."""

import re
from collections import defaultdict
from fnmatch import fnmatch
from typing import NamedTuple

TRITON_CAPABILITY = 70
# A library with less than this share of the kernels of its package's largest cannot stand for the package.
MAIN_SHARE = 0.02
# Packages that work without their own kernels, or that their users call only on GPUs that have code.
OPTIONAL = (
    "torchao",
    "triton",
    "flashinfer-*",
    "cuda-*",
    "nccl-extensions",
    "*flash-mla",
    "*deep-ep",
    "*deep-gemm",
)
# What the benchmark's machine lacks and a user's may have.
_ABSENT_HERE = re.compile(r"libcuda\.so|libnvidia-ml\.so|libav\w+\.so|Found no NVIDIA driver")
_RUNTIME = re.compile(r"lib(?:cudart|cublas|cublasLt)(?:-\w+)?\.so\.(\d+)")


class Fault(NamedTuple):
    kind: str
    """One of kernels, driver, library, overwritten and import."""
    evidence: str


def _number(architecture):
    return int(architecture.rstrip("af"))


def _cubin_runs(architecture, capability):
    if architecture.endswith("a"):
        return _number(architecture) == capability
    return _number(architecture) // 10 == capability // 10 and _number(architecture) <= capability


def _ptx_runs(architecture, capability):
    return (
        int(architecture) <= capability if architecture.isdigit() else _cubin_runs(architecture, capability)
    )


def _code(library, machine):
    """Returns "native", "jit" or None."""
    if any(_cubin_runs(architecture, machine.capability) for architecture in library["cubins"]):
        return "native"
    has_ptx = any(_ptx_runs(architecture, machine.capability) for architecture in library["ptx"])
    return "jit" if has_ptx and tuple(library["ptx_version"]) <= machine.ptx else None


def _cuda_major(path, library):
    """Returns the CUDA major from what the library links, else what it opens, else its package's name."""
    for names in ([path, *library["links"]], library["opens"]):
        if majors := _RUNTIME.findall(" ".join(names)):
            return min(map(int, majors))
    named = re.search(r"-cu(?:da)?(1\d)", library["package"])
    return int(named[1]) if named else 0


def _library_fault(path, library, loads, machine):
    name = path.rpartition("/")[2]
    if (major := _cuda_major(path, library)) > machine.cuda:
        return Fault("driver", f"{name} is for CUDA {major}, and driver {machine.driver} runs {machine.cuda}")
    if not _code(library, machine):
        cubins, ptx = (" ".join(sorted(library[key], key=_number)) or "none" for key in ("cubins", "ptx"))
        return Fault("kernels", f"{name} has cubins {cubins}, PTX {ptx}")
    if path not in loads:
        return None
    if (error := loads[path]["error"]) and not _ABSENT_HERE.search(error):
        return Fault("library", f"{name} does not load: {error.rpartition('/')[2][:120]}")
    found = {opened.partition(".")[0] for opened in library["opens"] if opened not in loads[path]["missing"]}
    for opened in loads[path]["missing"]:
        if opened.partition(".")[0] not in found:
            return Fault("library", f"{name} opens {opened}, which the loader cannot find")
    return None


def _units(library):
    """Returns the number of compiled source files, for the architecture that has the most."""
    return max([*library["cubins"].values(), *library["ptx"].values()], default=0)


def _by_package(evidence):
    """Returns the main GPU libraries of each package that needs them, the largest first."""
    packages, largest = defaultdict(dict), {}
    for path, library in sorted(evidence["libraries"].items(), key=lambda item: -_units(item[1])):
        package = library["package"]
        is_main = _units(library) > largest.setdefault(package, _units(library)) * MAIN_SHARE
        if is_main and not any(fnmatch(package, pattern) for pattern in OPTIONAL):
            packages[package][path] = library
    return packages


def find_faults(request, evidence, machine):
    """Returns every reason why the environment does not work on the machine, import errors last."""
    faults = []
    packages = _by_package(evidence)
    for package, libraries in packages.items():
        # Packages ship libraries for one GPU or one CUDA beside the others, so one that works is enough.
        found = [
            _library_fault(path, library, evidence["loads"], machine) for path, library in libraries.items()
        ]
        if all(found):
            faults.append(
                Fault(found[0].kind, f"{package} {evidence['versions'][package]}: {found[0].evidence}")
            )
    if request.kernels and not any(fnmatch(package, request.kernels) for package in packages):
        faults.append(Fault("kernels", f"no {request.kernels} with GPU code is installed"))
    if request.triton and machine.capability < TRITON_CAPABILITY:
        faults.append(Fault("kernels", "its kernels are Triton's, which need capability 7.0"))
    for path, owners in evidence["overwritten"].items():
        if any(owner in packages for owner in owners):
            faults.append(Fault("overwritten", f"{' and '.join(owners)} both write {path}"))
    if evidence["error"] and not _ABSENT_HERE.search(evidence["traceback"]):
        faults.append(Fault("library" if ".so" in evidence["error"] else "import", evidence["error"]))
    return faults


def needs_jit(evidence, machine):
    """Returns the packages that have only PTX for the machine's GPU."""
    return [
        package
        for package, libraries in _by_package(evidence).items()
        if all(_code(library, machine) != "native" for library in libraries.values())
    ]


def doubt(request, evidence):
    """Returns why an environment without faults still cannot be called working, if there is a reason."""
    if request.jit:
        return "it compiles its kernels on first use"
    if evidence["error"]:
        return f"the import needs {_ABSENT_HERE.search(evidence['traceback'])[0]}, which is absent here"
    return ""
