"""Problems, warnings and notes. Code looks at their codes and fields; the message is for people."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from gpuenv.compat import Gpu


class Remedy(NamedTuple):
    """The change to an environment that removes a problem. With no field set, the stack is chosen again."""

    requirement: str | None = None
    """A limit on one ordinary package, such as `numpy<2`."""
    reinstall: tuple[str, ...] = ()
    """Packages that must be installed afresh even if their version stays."""
    remove: tuple[str, ...] = ()
    manual: str | None = None
    """A command that only the user can run, as it changes their shell or their system."""
    library_path: tuple[str, ...] = ()
    """The folders that `manual` puts at the front of LD_LIBRARY_PATH."""
    other_python: bool = False
    """Whether no torch for this Python runs on the target, so that it takes a new environment."""
    mend: bool = False
    """Whether changing the package's files in place is enough."""

    @property
    def moves_stack(self) -> bool:
        return not (self.requirement or self.manual or self.mend)


class Diagnostic(NamedTuple):
    """Something to tell the user about a target, a request, a plan, a lock, a log or an environment."""

    code: str
    package: str | None
    message: str
    fix: str = ""
    """What to run or do about a problem. `doctor` derives it from `remedy`."""
    remedy: Remedy = Remedy()
    gpus: tuple[Gpu, ...] = ()
    """Those that the package's code was found not to run on."""
    outside: bool = False
    """Whether the packages are sound, and the cause is in the system or the shell around them."""
    from_run: bool = False
    """Whether only running the stack showed it."""
    severity: Literal["problem", "warning", "note"] = "problem"

    @classmethod
    def warning(cls, code: str, message: str, package: str | None = None) -> Diagnostic:
        """Return a warning: the user may have to act on it, but it does not fail the command."""
        return cls(code, package, message, severity="warning")

    @classmethod
    def note(cls, code: str, message: str, package: str | None = None) -> Diagnostic:
        """Return a note: a reason or a piece of advice."""
        return cls(code, package, message, severity="note")

    def as_warning(self) -> Diagnostic:
        return self._replace(severity="warning")

    def __str__(self) -> str:
        return self.message

    def to_json(self) -> dict[str, Any]:
        return {"code": self.code, "package": self.package, "message": self.message, "fix": self.fix}


def messages(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Return their messages, without repeats."""
    return list(dict.fromkeys(each.message for each in diagnostics))
