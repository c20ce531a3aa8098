"""How the library tells its caller what it is doing. The library itself never prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Unwrapped(str):
    """A status or warning that stays on one line even on a terminal, as it holds a command to paste."""


class Reporter:
    """Ignores everything; the command line's subclass prints to standard error."""

    interactive = False
    """Whether a child process may draw its own progress on standard error."""

    def status(self, message: str) -> None:
        """Report a step that the user should see."""

    def detail(self, message: str) -> None:
        """Report a step that is shown only with `-v`."""

    def warn(self, message: str) -> None:
        """Report something that the user may have to act on."""

    def confirm(self, question: str) -> bool:
        """Ask before an action; the answer is no where nobody can be asked."""
        return False

    @contextmanager
    def progress(self, label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Report a long step. Call the yielded function with each amount done, from any thread."""
        yield lambda amount: None


SILENT = Reporter()
