"""The requests and the machines."""

from pathlib import Path
from typing import NamedTuple

import tomli

PYTHON, GLIBC = "3.12", "2.35"


class Machine(NamedTuple):
    """A Linux machine with NVIDIA's driver and no CUDA toolkit."""

    gpu: str
    capability: int
    driver: int
    cuda: int
    """The newest CUDA major that the driver runs."""
    ptx: tuple
    """The newest PTX that the driver compiles."""

    def gpuenv_options(self):
        target = ["--gpu", self.gpu, "--driver", str(self.driver)]
        return [*target, "--platform", "linux-x86_64", "--glibc", GLIBC, "--python-version", PYTHON]


# The three drivers came with CUDA 12.2, 12.4 and 13.0.
MACHINES = (
    Machine("GTX 1080 Ti", 61, 535, 12, (8, 2)),
    Machine("A100", 80, 550, 12, (8, 4)),
    Machine("RTX 5090", 120, 580, 13, (9, 0)),
)
UV_OPTIONS = ["--python-version", PYTHON, "--python-platform", f"x86_64-manylinux_{GLIBC.replace('.', '_')}"]


class Request(NamedTuple):
    """One table of a list; requests.toml explains the keys."""

    text: str
    listed_in: str
    code: str
    kernels: str = ""
    triton: bool = False
    jit: bool = False


def read_requests(paths=()):
    """Returns the requests in these lists, or in every list of this folder."""
    return [
        Request(text, path.stem, **keys)
        for path in paths or sorted(Path(__file__).parent.glob("*.toml"))
        for text, keys in tomli.loads(path.read_text()).items()
    ]
