"""What a check yields: a finding with the kind of change that removes it, or the text of a warning."""

from typing import NamedTuple

from gpuenv.model.target import Gpu


class Remedy(NamedTuple):
    """With no field set, the GPU stack must be chosen again as a whole."""

    requirement: str | None = None
    """A limit on one ordinary package, such as `numpy<2`."""
    reinstall: tuple[str, ...] = ()
    """Packages that must be installed afresh even if their version stays."""
    remove: tuple[str, ...] = ()
    manual: str | None = None
    """A command that only the user can run, as it changes their shell or their system."""
    other_python: bool = False
    """Whether no torch for this Python runs on the target, so that it takes a new environment."""
    mend: bool = False
    """Whether changing the package's files in place is enough."""

    @property
    def moves_stack(self) -> bool:
        return not (self.requirement or self.manual or self.mend)


class Finding(NamedTuple):
    code: str
    package: str | None
    message: str
    remedy: Remedy = Remedy()
    from_run: bool = False
    """Whether only running the stack showed it."""
    gpus: tuple[Gpu, ...] = ()
    """Those that the package's code was found not to run on."""
    outside: bool = False
    """Whether the packages are sound, and the cause is in the system or the shell around them."""
