"""Which variant of a release to prefer."""

from __future__ import annotations

from collections.abc import Iterable

from gpuenv.compat.drivers import Driver, Support, runtime_support
from gpuenv.compat.variants import Variant


def variant_rank(
    variant: Variant, drivers: Iterable[Driver | None], *, is_default: bool
) -> tuple[int, int, int]:
    """Sort key: the default (PyPI's) if the drivers support it in full, then the newest that they do.

    After those comes, within each major, the CUDA that is least ahead of the drivers.
    """
    cuda = variant.cuda
    if cuda is None:
        return (-1, 0, 0)
    if all(runtime_support(driver, cuda) is Support.FULL for driver in drivers if driver):
        return (0 if is_default else 1, -cuda.major, -cuda.minor)
    return (2, -cuda.major, cuda.minor)
