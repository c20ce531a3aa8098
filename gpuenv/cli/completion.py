"""Shell completion: typer's, for a shell that can be named, with a script of our own for PowerShell."""

import codecs
import shutil
import subprocess
from pathlib import Path
from typing import Any

from typer import completion

from gpuenv.base.errors import InputError, ToolError
from gpuenv.base.files import decode_text, write_atomic
from gpuenv.cli.output import say

POWERSHELLS = ("powershell", "pwsh")
SHELLS = ("bash", "zsh", "fish", *POWERSHELLS)
_typer: Any = completion  # it imports these functions without exporting them

# typer's script fails where nothing matches, and can leave its variable set, which silences later commands.
_POWERSHELL_SCRIPT = """\
Register-ArgumentCompleter -Native -CommandName gpuenv -ScriptBlock {
    param($word, $command, $cursor)
    $typed = $command.CommandElements | Where-Object { $_.Extent.StartOffset -lt $cursor }
    $option = if ($word -match '^--[^=]+=') { $Matches[0] } else { '' }
    try {
        $Env:_GPUENV_COMPLETE = 'complete_powershell'
        $Env:_TYPER_COMPLETE_ARGS = $typed.Extent.Text -join ' '
        $Env:_TYPER_COMPLETE_WORD_TO_COMPLETE = $word
        $found = gpuenv
    } finally {
        $Env:_GPUENV_COMPLETE = $Env:_TYPER_COMPLETE_ARGS = $Env:_TYPER_COMPLETE_WORD_TO_COMPLETE = $null
    }
    $found | Where-Object { $_ } | ForEach-Object {
        $text, $help = $_ -split ':::', 2
        [System.Management.Automation.CompletionResult]::new("$option$text", $text, 'ParameterValue', $help)
    }
}
"""
_POWERSHELL_FILE = "gpuenv-completion.ps1"
# As numbers, because the console's encoding may lack a letter of the user's name.
_PRINT_PROFILE = "[Text.Encoding]::UTF8.GetBytes($PROFILE)"


def _powershell_profile(shell: str) -> Path:
    program = shutil.which(shell) or shutil.which("pwsh")
    if program:
        command = [program, "-NoProfile", "-NonInteractive", "-Command", _PRINT_PROFILE]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        numbers = done.stdout.split()
        if done.returncode == 0 and numbers and all(number.isdigit() for number in numbers):
            return Path(bytes(map(int, numbers)).decode())
    raise ToolError(
        f"`{program}` did not say where its profile is" if program else f"`{shell}` is not on PATH",
        hints=[f"add the output of `gpuenv --show-completion {shell}` to the file in `$PROFILE`"],
    )


def _install_for_powershell(shell: str) -> Path:
    """Not typer's way, which lifts the execution policy, rebinds Tab and adds one more copy each time."""
    profile = _powershell_profile(shell)
    write_atomic(profile.with_name(_POWERSHELL_FILE), _POWERSHELL_SCRIPT)
    old = profile.read_bytes() if profile.exists() else b""
    if _POWERSHELL_FILE not in decode_text(old):
        encoding = "utf-16-le" if old.startswith(codecs.BOM_UTF16_LE) else "ascii"  # as `>` writes in 5.1
        write_atomic(profile, old + f'\n. "$PSScriptRoot/{_POWERSHELL_FILE}"\n'.encode(encoding))
    return profile


def set_up(option: str, named: list[str]) -> int:
    """Print or install the script for the named shell, or else for the one that started us."""
    shell = " ".join(named) or _typer._get_shell_name()
    if shell not in SHELLS:
        raise InputError(
            f"there is no completion for `{shell}`" if shell else "cannot tell which shell this is",
            hints=[f"name one of {', '.join(SHELLS)}, as in `gpuenv {option} bash`"],
        )
    names = {"shell": shell, "prog_name": "gpuenv", "complete_var": "_GPUENV_COMPLETE"}
    if option == "--show-completion":
        print(_POWERSHELL_SCRIPT.rstrip() if shell in POWERSHELLS else _typer.get_completion_script(**names))
        return 0
    path = _install_for_powershell(shell) if shell in POWERSHELLS else _typer.install(**names)[1]
    if shell == "zsh":  # the first Tab loads the file, which only defines the function
        path.write_text(f"{path.read_text()}\n_gpuenv_completion\n")
    say(f"Installed completion for {shell} in {path}; it starts with the next shell")
    return 0
