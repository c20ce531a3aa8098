import os
import sys

import pytest

from gpuenv.base import process
from gpuenv.base.errors import ToolError

URL = "https://bob:s3cret@example.org/simple"


def python(code):
    return [sys.executable, "-ISuc", f"import os, sys, time; {code}"]


def test_output_is_utf8_whatever_its_bytes_and_the_exit_code_is_returned():
    code = r"os.write(1, sys.stdin.buffer.read() + b'\xff'); sys.exit(7)"
    assert process.run(python(code), stdin="Zoë") == (7, "Zoë\ufffd", "")


def test_logs_lose_their_credentials_and_data_does_not(tmp_path):
    command = python(f"print({URL!r}); print({URL!r}, file=sys.stderr)")
    bare, lines = "https://example.org/simple", []
    assert process.run(command) == (0, f"{URL}\n", f"{bare}\n")
    assert process.run(command, stderr="merge").stdout.split() == [bare, bare]
    assert process.stream(command, lines.append, cwd=tmp_path, env=os.environ) == 0
    assert lines == [bare, bare]


def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(ToolError, match=r"cannot run .*absent"):
        process.run([tmp_path / "absent"])


def test_a_program_past_its_time_is_an_error():
    with pytest.raises(process.TimeLimitError, match=r"did not finish within 0\.05 s"):
        process.run(python("time.sleep(600)"), timeout=0.05)


@pytest.mark.skipif(os.name == "nt", reason="asks with a signal whether the program is alive")
def test_a_watcher_that_raises_stops_the_program():
    def watch(log):
        if log.endswith("\n"):
            raise InterruptedError(int(log))

    with pytest.raises(InterruptedError) as caught:
        process.run(python("print(os.getpid(), file=sys.stderr); time.sleep(600)"), timeout=0.05, watch=watch)
    with pytest.raises(ProcessLookupError):
        os.kill(caught.value.args[0], 0)
