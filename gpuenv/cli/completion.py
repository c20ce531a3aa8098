"""Shell completion: typer's, for a shell that can be named."""

import subprocess
from typing import Any

from typer import completion

from gpuenv.cli.output import say
from gpuenv.errors import InputError, ToolError

SHELLS = ("bash", "zsh", "fish", "powershell", "pwsh")
_typer: Any = completion  # it imports these functions without exporting them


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
        print(_typer.get_completion_script(**names))
        return 0
    try:
        _, path = _typer.install(**names)
    except (OSError, UnicodeError, subprocess.CalledProcessError) as error:
        raise ToolError(
            f"cannot install completion for {shell}: {error}",
            hints=[f"have the shell's start-up file run the output of `gpuenv --show-completion {shell}`"],
        ) from error
    if shell == "zsh":  # the first Tab loads the file, which only defines the function
        path.write_text(f"{path.read_text()}\n_gpuenv_completion\n")
    say(f"Installed completion for {shell} in {path}; it starts with the next shell")
    return 0
