"""Completion is installed, and then used in the real shells."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.nvml import write_program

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
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("POWERSHELL_TELEMETRY_OPTOUT", "1")
    monkeypatch.setenv("POWERSHELL_UPDATECHECK", "Off")
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "ZDOTDIR"):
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


def powershell(script):
    Path("script.ps1").write_text(script)
    done = subprocess.run(["pwsh", "-File", "script.ps1"], capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout.splitlines()


def tab(typed):
    return f"(TabExpansion2 '{typed}' {len(typed)}).CompletionMatches.CompletionText -join ' '\n"


@pytest.mark.parametrize("shell", ["pwsh"], indirect=True)
def test_powershell_completes(shell):
    lines = powershell("".join(map(tab, TYPED)))

    assert [line.removeprefix("./") for line in lines] == list(TYPED.values())


@pytest.mark.parametrize(("script", "message"), [(None, "No such file"), ("exit 1", "exit status 1")])
def test_a_powershell_that_does_not_run_is_named(script, message, gpuenv, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        write_program(tmp_path / "pwsh", script)

    result = gpuenv("--install-completion", "pwsh")

    assert result.code == 3
    assert message in result.err


def test_the_script_is_for_the_named_shell(gpuenv):
    assert gpuenv("--show-completion", "zsh").out.startswith("#compdef gpuenv")
    assert "Register-ArgumentCompleter" in gpuenv("--show-completion", "pwsh").out
    assert gpuenv("--show-completion", "csh").code == 2
