"""Which parts of a wheel to read for each question."""

from __future__ import annotations

from gpuenv.base.reporting import SILENT, Reporter
from gpuenv.binaries.linkage import essential_paths, linkage_of
from gpuenv.binaries.partial import glimpse_bulk, glimpse_links
from gpuenv.binaries.reader import parse_library
from gpuenv.binaries.records import Measurement
from gpuenv.binaries.wheel import Wheel
from gpuenv.data.roles import Units, listed_role
from gpuenv.model.binaries import Library, Linkage

_SMALL_BYTES = 4 * 2**20
_FIRST_REQUEST_FOR_LINKS, _FIRST_REQUEST_FOR_CODE = 2**17, 2**24


def _telling_paths(wheel: Wheel) -> list[str]:
    return [path for path in wheel.paths if not ((role := listed_role(path)) and role.is_harmless)]


def is_small(wheel: Wheel) -> bool:
    """Whether reading it all now is cheaper than coming back."""
    return wheel.packed_size(_telling_paths(wheel)) <= _SMALL_BYTES


def measure(wheel: Wheel, reporter: Reporter = SILENT) -> Measurement:
    paths = _telling_paths(wheel)
    libraries = wheel.read(paths, reporter=reporter)
    return Measurement(linkage_of(libraries, wheel.paths), libraries)


def read_linkage(wheel: Wheel) -> Linkage:
    paths = essential_paths(wheel.paths)
    # auditwheel rewrites the names that libraries link to at their ends, and can leave the old ones in front.
    if any(".libs/" in path for path in wheel.paths):
        libraries = wheel.read(paths, lambda path, content: parse_library(path, content, gpu_code=False))
    else:
        libraries = wheel.read(paths, glimpse_links, first_request=_FIRST_REQUEST_FOR_LINKS)
    return linkage_of(libraries, wheel.paths)


def read_torch_kernels(wheel: Wheel) -> list[Library]:
    paths = [path for path in wheel.paths if (role := listed_role(path)) and role.units is Units.BULK]
    return wheel.read(paths, glimpse_bulk, first_request=_FIRST_REQUEST_FOR_CODE)
