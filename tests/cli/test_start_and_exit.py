"""The first and last moments of the process."""

import subprocess
import sys

import pytest

INTERRUPT_AT_IMPORT = """
import os, signal, sys
from gpuenv.__main__ import main

module = sys.argv.pop(1)
sys.addaudithook(lambda event, given: event == "import" and given[0] == module and signal.raise_signal(2))
main()
"""
EXIT_WHILE_LOADING_CERTIFICATES = """
import time
from gpuenv.settings.model import IndexSettings
from gpuenv.base.tasks import submit
from gpuenv.net.tls import TlsContexts

submit(TlsContexts(IndexSettings(index_url=None)).for_url, "https://127.0.0.1/")
time.sleep(0.01)
"""


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False
    )


def test_nothing_is_imported_before_ctrl_c_can_be_caught():
    code = "import sys; before = set(sys.modules); import gpuenv.__main__; print(*set(sys.modules) - before)"
    assert sorted(python(code).stdout.split()) == ["gpuenv", "gpuenv.__main__", "gpuenv._version"]


@pytest.mark.parametrize("module", ["gpuenv.cli", "gc", "typer"])
def test_ctrl_c_during_start_up_shows_no_traceback(module):
    done = python(INTERRUPT_AT_IMPORT, module, "resolve", "--help")
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)


def test_a_program_may_end_while_certificates_are_being_loaded():
    assert [python(EXIT_WHILE_LOADING_CERTIFICATES).returncode for _ in range(4)] == [0] * 4
