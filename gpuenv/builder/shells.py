"""Environment variables as text for a shell to read."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing


def _csh(text: str) -> str:
    # Quotes do not protect `!`.
    return shlex.quote(text).replace("!", "\\!")


def _fish(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _powershell(text: str) -> str:
    # It takes typographic quotes for quotes too.
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


class _Shell(NamedTuple):
    quote: Callable[[str], str]
    assignment: str
    path_prefix: str


# Each statement ends in `;`, because `eval` may join the lines.
_SHELLS = {
    "bash": _Shell(shlex.quote, "export {}={};", 'export PATH={}:"$PATH";'),
    "csh": _Shell(_csh, "setenv {} {};", 'setenv PATH {}:"$PATH";'),
    "fish": _Shell(_fish, "set -gx {} {};", "set -gx PATH {} $PATH;"),
    "powershell": _Shell(
        _powershell, "$env:{} = {};", "$env:PATH = {} + [IO.Path]::PathSeparator + $env:PATH;"
    ),
}
_ALIASES = {"sh": "bash", "zsh": "bash", "dash": "bash", "ksh": "bash", "tcsh": "csh", "pwsh": "powershell"}


def shell_named(name: str) -> str:
    shell = _ALIASES.get(name.lower(), name.lower())
    if shell not in _SHELLS:
        raise InputError(f"gpuenv does not know the shell `{name}`", hints=[f"give {listing(_SHELLS, 'or')}"])
    return shell


def login_shell(program: str, *, windows: bool) -> str:
    """The syntax for `$SHELL`."""
    name = program.rpartition("/")[2].removeprefix("bsd-")
    return name if name in _SHELLS else _ALIASES.get(name, "powershell" if windows and not name else "bash")


def script(variables: Mapping[str, str], path_prefix: str | None, shell: str) -> str:
    quote, assignment, prefix = _SHELLS[shell_named(shell)]
    for name, value in (*variables.items(), ("PATH", path_prefix or "")):
        if re.search(r"[\x00-\x1f\x7f]", value):
            raise InputError(
                f"the value of {name} holds a control character, which not every shell can be given",
                hints=["correct the recipe, or set GPUENV_CACHE_DIR to a plainer path"],
            )
    lines = [assignment.format(name, quote(value)) for name, value in variables.items()]
    return "\n".join([*lines, *([prefix.format(quote(path_prefix))] if path_prefix else [])]) + "\n"
