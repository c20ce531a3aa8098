"""The entry point. It imports only the command that was asked for, which keeps start-up short."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

from gpuenv._version import __version__

COMMANDS = ("detect", "resolve", "lock", "install", "build", "inspect", "doctor", "explain", "check", "cache")
_STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code."""
    words = list(arguments)
    if words in (["--version"], ["-V"]):
        print(f"gpuenv {__version__}")
        return 0
    from gpuenv.cli.app import invoke

    if len(words) > 1 and words[0] in ("-q", "--quiet", "-v", "--verbose"):  # as pip and uv allow
        words[:2] = words[1], words[0]
    return invoke(words, words[:1] if words and words[0] in COMMANDS else COMMANDS)


def _treat_stops_as_ctrl_c() -> None:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that half-done steps are undone."""
    is_stopping = False

    def stop(number: int, frame: object) -> None:
        nonlocal is_stopping
        if not is_stopping:  # `timeout` and Slurm signal twice, which must not cut the undoing short
            is_stopping = True
            raise KeyboardInterrupt

    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)


def _run_and_flush() -> int:
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 141  # as if by SIGPIPE
    except OSError as error:  # `run` reports all others
        _write_and_flush(f"error: cannot write the output: {error.strerror}\n")
        return 3


def _write_and_flush(text: str) -> None:
    """Write `text` and flush both streams. A failing flush at exit would change the exit code."""
    for stream, rest in ((sys.stdout, ""), (sys.stderr, text)):
        try:
            if rest:
                stream.write(rest)
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> None:
    code: int | None = None
    # Registered first, so it runs last. Requests that nobody waits for may still be inside OpenSSL, which
    # an ordinary exit tears down under them.
    atexit.register(lambda: code is None or os._exit(code))
    gc.set_threshold(200_000)  # imports and index pages make many objects and almost no garbage
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    _treat_stops_as_ctrl_c()
    code = _run_and_flush()
    for number in _STOPS:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)  # nothing is left to undo
    _write_and_flush("")
    sys.exit(code)
