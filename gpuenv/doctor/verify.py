"""Verifying a stack: importing it in its own Python, and launching kernels on each local GPU."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuenv.base import process
from gpuenv.base.errors import GpuenvError
from gpuenv.base.text import command_line, listing
from gpuenv.binaries.abi import is_cuda_library
from gpuenv.compat import Capability, Gpu, Variant
from gpuenv.doctor.symbols import TORCH_LIBRARY
from gpuenv.environment.discovery import Environment, script_results
from gpuenv.environment.distributions import Installed
from gpuenv.model.diagnostics import Diagnostic, Remedy
from gpuenv.model.target import Target

Gpus = Collection[Gpu] | None
"""The local GPUs that a stack was chosen for; None for whichever torch sees."""

VERIFY_SECONDS = 600
LAUNCH_SCRIPT = Path(__file__).with_name("scripts") / "launch.py"

_CODES = {
    "no kernel image": "no-kernel",
    "driver on your system is too old": "driver-too-old",
    "driver version is insufficient": "driver-too-old",
    "undefined symbol": "undefined-symbol",
    "GLIBC_": "glibc",
    "cannot open shared object": "missing-library",
    "DLL load failed": "missing-library",
}
# What packages that look for the GPU as they are imported say where there is none.
_NEEDS_A_GPU = (
    "libcuda.so",
    "libnvidia-ml.so",
    "no NVIDIA driver",
    "No CUDA GPUs are available",
    "driver version is insufficient",
    "0 active drivers",
    "Unknown compute capability",
)
_CHECK_DRIVER = (
    "see that the driver's libcuda can be loaded, and that no CUDA_* or PYTORCH_* variable is wrong"
)
_BUSY = ("out of memory", "busy or unavailable", "CUBLAS_STATUS_ALLOC_FAILED")
_NOT_THE_PACKAGE = ("test", "tests", "docs", "examples", "benchmarks", "scripts", "tools", "build", "setup")


@dataclass
class Verification:
    """The packages that were really imported, and the GPUs that really ran kernels."""

    imported: list[str] = field(default_factory=list)
    """The names of the packages."""
    launched: list[Gpu] = field(default_factory=list)
    """Each GPU on which kernels ran and gave the right result."""
    problems: list[Diagnostic] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)
    why_no_launch: str = "no GPU is present"

    @property
    def summary(self) -> str:
        if not self.imported:
            return "Nothing was imported"
        if self.launched:
            names = [gpu.name for gpu in self.launched]
            gpus = [f"{names.count(n)} x {n}" if names.count(n) > 1 else n for n in dict.fromkeys(names)]
            return f"Imported {listing(self.imported)}, and launched a kernel on {listing(gpus)}"
        return f"Imported {listing(self.imported)}; only the import was checked, as {self.why_no_launch}"

    def warn(self, message: str, code: str = "not-checked") -> None:
        self.warnings.append(Diagnostic.warning(code, message))

    def to_json(self) -> dict[str, Any]:
        launched = [{"name": g.name, "capability": g.capability and str(g.capability)} for g in self.launched]
        return {"imported": self.imported, "launched": launched}


def gpus_here(target: Target, variant: Variant | None) -> list[Gpu] | None:
    """Return the local NVIDIA GPUs that a build is meant for; None if it is for another vendor's."""
    from gpuenv.hardware.local.machine import detect_local

    if variant == "cpu":
        return []
    if variant and not variant.cuda:
        return None
    here = next((machine for machine in target.machines if machine.local), None)
    if here is None and target.gpus:
        with contextlib.suppress(GpuenvError):
            here = detect_local()
    capabilities = {gpu.capability for gpu in target.gpus}
    return [gpu for gpu in here.cuda_gpus if gpu.capability in capabilities] if here else []


def verify(env: Environment, package_names: Iterable[str], gpus: Gpus = None) -> Verification:
    """Import the packages in `env`, and launch kernels on each GPU that torch sees.

    It is a problem if torch sees none of `gpus`, and only a warning if a kernel fails on any other.
    """
    installed = env.distributions()
    names = sorted(dict.fromkeys(package_names), key=lambda name: name != "torch")
    modules = {_module(name, installed.get(name)): name for name in names}
    result = Verification()
    for step in _run(env, list(modules)):
        if step["step"] == "import":
            name = modules[step["subject"]]
            _judge_import(result, step, name, installed.get(name), gpus)
            if name == "torch" and name not in result.imported:
                break  # the rest would only repeat its error
        elif step["step"] == "driver":
            _judge_driver(result, step, installed.get("torch"), gpus)
        else:
            _judge_launch(result, step, gpus)
    if gpus and "torch" in result.imported and not (result.launched or result.problems or result.warnings):
        result.why_no_launch = "this torch cannot launch kernels"
        result.warn(f"no kernel was launched on {listing(dict.fromkeys(gpus))}")
    elif gpus and "torch" not in result.imported:
        result.why_no_launch = "torch was not imported"
    doctor = command_line(["gpuenv", "doctor", "--run", "--fix", "--python", env.executable])
    result.problems = [p._replace(fix=p.remedy.manual or doctor, from_run=True) for p in result.problems]
    return result


def _module(name: str, installed: Installed | None) -> str:
    guess = name.replace("-", "_")
    offered = installed.modules() if installed else [guess]
    # The longest that starts the name: `spconv` for spconv-cu126, `MinkowskiEngine` for minkowskiengine.
    starts = [module for module in offered if guess.startswith(module.lower())]
    public = [module for module in offered if module[0] != "_" and module not in _NOT_THE_PACKAGE]
    return max(starts, key=len) if starts else (public or offered)[0]


def _run(env: Environment, modules: list[str]) -> list[dict[str, Any]]:
    """Run the launch script and return its steps. A crash or a hang is the last step's error."""
    if not modules:
        return []
    try:
        finished = process.run([env.executable, LAUNCH_SCRIPT, *modules], timeout=VERIFY_SECONDS)
        output, last_line = finished.stdout, finished.stderr.strip().splitlines()[-1:]
        ending = ": ".join([f"Python {_how_it_ended(finished.returncode)}", *last_line])
    except process.TimeLimitError as error:
        output, ending = error.stdout, f"it had not finished after {VERIFY_SECONDS} s"
    steps: list[dict[str, Any]] = []
    for record in script_results(output):
        if "step" in record:
            steps.append({**record, "error": ending})
        elif steps:
            steps[-1].update(record)
    return steps or [{"step": "import", "subject": modules[0], "error": ending}]


def _how_it_ended(code: int) -> str:
    if code < 0 and sys.platform != "win32":
        return f"was killed ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def _problem(package: str, doing: str, error: str, otherwise: str) -> Diagnostic:
    """Return the problem of a step that failed. `otherwise` is the code of an error that is not known."""
    code = next((code for text, code in _CODES.items() if text in error), otherwise)
    message = f"{doing} failed: {' '.join(error.split())[:500]}"
    outside = code in ("missing-library", otherwise) and _is_system_fault(error)
    return Diagnostic(code, package, message, remedy=Remedy(reinstall=(package,)), outside=outside)


def _is_system_fault(error: str) -> bool:
    """Return whether all that is missing is a GPU, its driver, or a library that torch does not bring."""
    if missing := re.findall(r"([^\s/:]+): cannot open shared object", error):
        return not any(is_cuda_library(name) or TORCH_LIBRARY.match(name) for name in missing)
    return any(text in error for text in (*_NEEDS_A_GPU, "FFmpeg"))


def _judge_import(
    result: Verification, step: dict[str, Any], name: str, installed: Installed | None, gpus: Gpus
) -> None:
    error, file = step["error"], step.get("file")
    if error and not gpus and any(text in error for text in _NEEDS_A_GPU):
        result.warn(f"{name} was not checked: it cannot be imported without an NVIDIA driver")
    elif error:
        result.problems.append(_problem(name, f"`import {step['subject']}`", error, "import-failed"))
    elif file and installed and not installed.editable and (folder := _shadowing_folder(file, installed)):
        message = f"`import {step['subject']}` finds {file}, not the {name} that is installed"
        remedy = Remedy(manual=f"take {folder} out of PYTHONPATH")
        result.problems.append(Diagnostic("shadowed-package", name, message, remedy=remedy, outside=True))
    else:
        result.imported.append(name)


def _shadowing_folder(file: str, installed: Installed) -> str | None:
    path = Path(os.path.abspath(file))
    if path.resolve().is_relative_to(installed.root.resolve()):
        return None
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return next((folder for folder in folders if path.is_relative_to(os.path.abspath(folder))), None)


def _judge_driver(result: Verification, step: dict[str, Any], torch: Installed | None, gpus: Gpus) -> None:
    error = step["error"]
    if not error:
        return
    if torch and torch.variant == "cpu":
        result.why_no_launch = "this is a CPU build"
    elif any(text in error for text in _BUSY):
        result.why_no_launch = "CUDA did not start"
        result.warn("no GPU was checked: they are busy, or their memory is full")
    elif gpus or (gpus is None and "too old" in error):
        result.why_no_launch = "CUDA did not start"
        result.problems.append(_start_problem(error)._replace(gpus=tuple(gpus or ())))
    elif "no NVIDIA driver" not in error:
        result.why_no_launch = "torch finds no GPU here"


def _start_problem(error: str) -> Diagnostic:
    """Return the problem for CUDA not starting. Another torch helps only if the driver is too old."""
    from gpuenv.doctor.logs.explain import explain

    problem = _problem("torch", "starting CUDA", error, "launch-failed")
    if problem.code == "driver-too-old":
        return problem
    known = next((each for each in explain(error).problems if each.code == "driver-broken"), None)
    problem = problem._replace(remedy=Remedy(manual=_CHECK_DRIVER))
    if known is None:
        return problem
    if known.remedy.manual:  # the other fixes would only see the GPU again
        problem = problem._replace(message=f"{problem.message}: {known.message}", remedy=known.remedy)
    return problem._replace(code=known.code, outside=True)


def _judge_launch(result: Verification, step: dict[str, Any], gpus: Gpus) -> None:
    gpu = Gpu(step["subject"], "cuda", Capability(*step["capability"]) if step["capability"] else None)
    error = step["error"]
    if not error:
        result.launched.append(gpu)
        return
    result.why_no_launch = "no kernel could be launched"
    if any(text in error for text in _BUSY):
        result.warn(f"{gpu} was not checked: it is busy, or its memory is full")
    elif gpus is None or gpu.capability is None or gpu.capability in {other.capability for other in gpus}:
        problem = _problem("torch", f"a kernel launch on {gpu}", error, "launch-failed")
        result.problems.append(problem._replace(gpus=(gpu,)))
    else:
        result.warn(f"this machine's {gpu} is not part of the target, and the stack fails on it", "other-gpu")
