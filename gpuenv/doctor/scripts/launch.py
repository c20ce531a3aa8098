"""Imports the modules named on the command line, and launches kernels on each GPU that torch sees.

Each step is announced before it starts, so that a crash can be put down to it.
"""

import importlib
import json
import os
import sys


def report(**fields: object) -> None:
    print("\ngpuenv:" + json.dumps(fields), flush=True)


def described(error: BaseException) -> str:
    return "{}: {}".format(type(error).__name__, error)


def import_module(name: str) -> None:
    report(step="import", subject=name)
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        report(error=described(error))
    else:
        report(error=None, file=getattr(module, "__file__", None))


def launch(device: str) -> None:
    """Run torch's kernels and the BLAS library's, with results that are exact in any precision."""
    import torch

    numbers = torch.arange(64, dtype=torch.float32, device=device).reshape(8, 8)
    total = ((numbers * 2) @ torch.ones(8, 8, device=device)).sum().item()
    if total != 2 * 8 * sum(range(64)):
        raise ArithmeticError("the kernels ran and gave a wrong result, {}".format(total))


def launch_on_each_gpu() -> None:
    import torch

    build = getattr(torch, "version", None)
    kind = "xpu" if getattr(build, "xpu", None) else "cuda"
    is_nvidia = kind == "cuda" and not getattr(build, "hip", None)
    backend = getattr(torch, kind, None)
    if backend is None or not hasattr(torch, "arange"):
        return
    report(step="driver", subject=kind)
    try:
        backend.init()
        count = backend.device_count()
        names = [backend.get_device_name(index) for index in range(count)]
        capabilities = [backend.get_device_capability(i) if is_nvidia else None for i in range(count)]
    except Exception as error:
        report(error=described(error))
        return
    report(error=None)
    for index in range(count):
        report(step="launch", subject=names[index], capability=capabilities[index])
        try:
            launch("{}:{}".format(kind, index))
        except Exception as error:
            report(error=described(error))
        else:
            report(error=None)


def main() -> None:
    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != own_folder]
    launched = False
    for name in sys.argv[1:]:
        import_module(name)
        # As early as possible, since the next import may take Python down.
        if "torch" in sys.modules and not launched:
            launch_on_each_gpu()
            launched = True


if __name__ == "__main__":
    main()
