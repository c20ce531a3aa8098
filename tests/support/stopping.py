"""Stops the real command at one step after another."""

import itertools
import signal
import subprocess
import sys

# Runs a command line, and sends itself a signal before its nth write below the working folder, or nth child.
SIGNALLED = """
import itertools, os, sys
from gpuenv.cli.main import main
step, number, counter, here = int(sys.argv.pop(1)), int(sys.argv.pop(1)), itertools.count(), os.getcwd()
def hook(event, arguments):
    opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    writes = opens or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
    if event == "subprocess.Popen" or (writes and os.path.abspath(str(arguments[0])).startswith(here)):
        if next(counter) == step:
            os.write(2, b"signalled")
            os.kill(os.getpid(), number)
sys.addaudithook(hook)
main()
"""


def stopped_at_each_step(number, arguments, reset):
    """Yields each stopped run's step and standard error, until one gets through."""
    for step in itertools.count():
        reset()
        command = [sys.executable, "-c", SIGNALLED, step, int(number), *arguments]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if "signalled" not in done.stderr:
            assert (done.returncode, step > 1) == (0, True), done.stderr
            return
        assert done.returncode == (130 if number == signal.SIGINT else -number), done.stderr
        assert "Traceback" not in done.stderr
        yield step, done.stderr.replace("signalled", "")
