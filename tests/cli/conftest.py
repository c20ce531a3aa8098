import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios

import pytest


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("NO_COLOR", "COLUMNS", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


class Terminal:
    """A program in a real terminal of 80 columns."""

    def __init__(self, *command):
        self.keys, screen = pty.openpty()
        fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
        self.process = subprocess.Popen(command, start_new_session=True, **streams)
        os.close(screen)

    def read(self, *, until=None):
        """Up to a text, or else to the program's end."""
        shown = b""
        while not (until and until.encode() in shown):
            try:
                more = select.select([self.keys], [], [], 60)[0] and os.read(self.keys, 4096)
            except OSError:
                break
            if not more:
                break
            shown += more
        return shown.decode().replace("\r", "")


@pytest.fixture
def terminal():
    opened = []

    def start(*command):
        opened.append(Terminal(*command))
        return opened[-1]

    yield start
    for one in opened:
        one.process.kill()
        one.process.wait()
        os.close(one.keys)


@pytest.fixture
def on_screen(terminal):
    return lambda *arguments: terminal(sys.executable, "-m", "gpuenv", *arguments).read()
