"""Signals, and standard streams that are closed or full."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

GPUENV = [sys.executable, "-m", "gpuenv"]
DETECT = ["detect", "--gpu", "none", "--glibc", "2.28", "--platform", "linux-x86_64"]


def explaining(number, inherited):
    """A gpuenv that is waiting for its input, and the pipe that it reads."""
    os.mkfifo("log")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    process = subprocess.Popen(
        [*GPUENV, "explain", "log", "--json"],
        text=True,
        preexec_fn=lambda: signal.signal(number, inherited),
        **streams,
    )
    return process, Path("log").open("w")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_gives_130_and_one_message(number):
    process, log = explaining(number, signal.SIG_DFL)
    with log:
        process.send_signal(number)
        out, err = process.communicate()

    assert (process.returncode, err) == (130, "error: interrupted\n")
    assert json.loads(out)["error"]["message"] == "interrupted"


def test_nohup_is_obeyed():
    process, log = explaining(signal.SIGHUP, signal.SIG_IGN)
    with log:
        process.send_signal(signal.SIGHUP)
        log.write("nothing known")

    assert (json.loads(process.communicate()[0])["problems"], process.returncode) == ([], 0)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["--help"], DETECT])
def test_a_closed_pipe_ends_in_silence(arguments, unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)

    done = subprocess.run([*GPUENV, *arguments], stdout=writer, stderr=subprocess.PIPE)

    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def redirected(redirection, *arguments):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *GPUENV, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["--version"], [*DETECT, "--json"]])
def test_output_to_a_full_disk_is_one_error(arguments, unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)

    done = redirected(">/dev/full", *arguments)

    assert (done.returncode, done.stderr) == (3, "error: cannot write the output: No space left on device\n")


@pytest.mark.parametrize(
    ("redirection", "arguments", "code"), [(">&-", DETECT, 0), ("2>&-", DETECT, 0), ("<&-", ["explain"], 2)]
)
def test_a_closed_stream_is_an_empty_one(redirection, arguments, code):
    assert redirected(redirection, *arguments).returncode == code


def test_a_file_that_ends_early_is_not_taken_for_ctrl_c(gpuenv, monkeypatch):
    def cut_short(*arguments):
        raise EOFError

    monkeypatch.delenv("GPUENV_TRACEBACK")
    monkeypatch.setattr("gpuenv.base.files.read_bytes", cut_short)

    assert "internal error: EOFError" in gpuenv("explain", "log").err
