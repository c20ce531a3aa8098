"""Choose, lock and install a PyTorch stack that runs on your GPUs. See docs/reference/api.md."""

from gpuenv._version import __version__

TYPE_CHECKING = False  # `typing` is slow to import, and Ctrl-C cannot be caught yet
if TYPE_CHECKING:
    from gpuenv.api import Gpu, Machine, Package, Plan, detect, resolve
    from gpuenv.base.errors import (
        GpuenvError,
        InputError,
        NetworkError,
        NoSolutionError,
        ProblemError,
        ToolError,
    )

__all__ = [
    "Gpu",
    "GpuenvError",
    "InputError",
    "Machine",
    "NetworkError",
    "NoSolutionError",
    "Package",
    "Plan",
    "ProblemError",
    "ToolError",
    "__version__",
    "detect",
    "resolve",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """The API is imported on first use, so that the command line does not pay for it."""
        if name not in __all__:
            raise AttributeError(f"module 'gpuenv' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module("gpuenv.base.errors" if name.endswith("Error") else "gpuenv.api"), name)
