"""Shell completion: typer's, for a shell that can be named, with a script of our own for PowerShell."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from typer import completion

from gpuenv.base import process
from gpuenv.base.errors import InputError, ToolError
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
# `Add-Content` keeps the encoding that the profile has. The path comes back as hex digits, because the
# console's encoding may lack a letter of the user's name.
_POWERSHELL_INSTALLER = """\
$ErrorActionPreference = 'Stop'
$folder = [IO.Directory]::CreateDirectory((Split-Path $PROFILE)).FullName
[IO.File]::WriteAllText((Join-Path $folder 'gpuenv-completion.ps1'), $Env:_GPUENV_SCRIPT)
$line = '. (Join-Path $PSScriptRoot gpuenv-completion.ps1)'
if (-not ([IO.File]::Exists($PROFILE) -and [IO.File]::ReadAllText($PROFILE) -match 'gpuenv-completion.ps1')) {
    Add-Content -LiteralPath $PROFILE -Value '', $line
}
[BitConverter]::ToString([Text.Encoding]::UTF8.GetBytes($PROFILE))
"""


def _install_for_powershell(shell: str) -> Path:
    """Have PowerShell add a line to its profile, and return the profile's path.

    typer's installer lifts the execution policy, rebinds Tab and adds one more copy each time.
    """
    hints = [f"add the output of `gpuenv --show-completion {shell}` to the file in `$PROFILE`"]
    program = shutil.which(shell) or shutil.which("pwsh")
    if program is None:
        raise ToolError(f"`{shell}` is not on PATH", hints=hints)
    command = [program, "-NoProfile", "-NonInteractive", "-Command", _POWERSHELL_INSTALLER]
    done = process.run(command, env=os.environ | {"_GPUENV_SCRIPT": _POWERSHELL_SCRIPT, "NO_COLOR": "1"})
    path = re.search(r"(?m)^[0-9A-F]{2}(-[0-9A-F]{2})+$", done.stdout)
    if done.returncode or path is None:
        details = done.stderr.strip().splitlines()[-3:]
        raise ToolError(
            f"`{program}` did not say where it installed the completion", details=details, hints=hints
        )
    return Path(bytes.fromhex(path[0].replace("-", "")).decode())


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
