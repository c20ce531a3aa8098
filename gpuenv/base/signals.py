"""Keeps Ctrl-C, SIGTERM and SIGHUP from cutting a rollback short."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


@dataclass
class Stops:
    held: bool = False
    """Whether a signal has to wait for the end of the block."""
    waiting: list[int] = field(default_factory=list)


@contextlib.contextmanager
def guarded(*, held: bool = False) -> Iterator[Stops]:
    """Let at most one signal interrupt the block, and none once `held` is set. The rest act after it."""
    stops = Stops(held)
    # Python runs handlers in the main thread only, so no other thread is ever interrupted.
    names = _NAMES if threading.current_thread() is threading.main_thread() else ()
    numbers = [int(getattr(signal, name)) for name in names if hasattr(signal, name)]
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}

    def receive(number: int, frame: FrameType | None) -> None:
        if stops.held:
            stops.waiting.append(number)
        else:
            stops.held = True
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, receive)
        yield stops
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if stops.waiting:
            signal.raise_signal(stops.waiting[0])
