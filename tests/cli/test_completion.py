"""Completion is installed, and then used in the real shells."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

TYPED = {
    "gpuenv res": "resolve",
    "gpuenv lock --wheelh": "--wheelhouse",
    "gpuenv lock --platform mac": "macos-arm64",
    "gpuenv check pin": "pins.txt",
}


@pytest.fixture
def shell(request, gpuenv, tmp_path, monkeypatch):
    if not (shutil.which(request.param) and shutil.which("gpuenv")):
        pytest.skip(f"needs {request.param}, and gpuenv on PATH")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "ZDOTDIR"):
        monkeypatch.delenv(name, raising=False)
    Path("pins.txt").touch()
    assert gpuenv("--install-completion", request.param).code == 0
    return request.param


@pytest.mark.parametrize("shell", ["bash", "zsh"], indirect=True)
def test_the_first_tab_completes(shell, terminal):
    screen = terminal(shell, "-i")
    for typed, word in TYPED.items():
        # Ctrl-A goes to the start of the line, so that the shell prints what it was completed to.
        os.write(screen.keys, f"{typed}\t\x01printf '<%s>' \n".encode())

        assert f"<{word}>" in screen.read(until=f"<{word}>")


@pytest.mark.parametrize("shell", ["fish"], indirect=True)
def test_fish_completes(shell):
    script = "; ".join(f"complete -C '{typed}'" for typed in TYPED)

    done = subprocess.run([shell, "-c", script], capture_output=True, text=True)

    assert [line.split("\t")[0] for line in done.stdout.splitlines()] == list(TYPED.values())


def test_the_script_is_for_the_named_shell(gpuenv):
    assert gpuenv("--show-completion", "zsh").out.startswith("#compdef gpuenv")
    assert gpuenv("--show-completion", "csh").code == 2
