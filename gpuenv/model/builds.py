"""A wheel of torch, or of a package that follows it."""

from __future__ import annotations

from typing import NamedTuple

from packaging.version import Version

from gpuenv.compat import Variant
from gpuenv.model.links import DistFile


class Build(NamedTuple):
    """One wheel."""

    name: str
    version: Version
    """Without its local part."""
    label: str
    """The file's own version."""
    variant: Variant
    """`ANY` also for a package outside torch's family that does not say; `UNREAD` until it is read."""
    file: DistFile
    from_user_index: bool
    """From the user's own indexes or find-links, as opposed to PyTorch's index."""
    listed: bool
    """False where its index was not reached, and only the shipped data speaks for it."""
