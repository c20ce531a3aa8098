"""`gpuenv build --print-env`: the variables for a manual or first-use build, and their shell syntax."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from gpuenv.base import cache, store
from gpuenv.base.errors import InputError
from gpuenv.base.text import listing
from gpuenv.builder.spec import BuildSpec
from gpuenv.builder.toolchain import planning
from gpuenv.builder.toolchain.cuda_home import DISPATCH_HEADER, WRAPPER, write_stand_in
from gpuenv.environment.discovery import Environment
from gpuenv.index.client import IndexClient
from gpuenv.model.target import Target


class BuildVariables(NamedTuple):
    variables: dict[str, str]
    path_prefix: str | None
    """The folder that must lead PATH."""
    arguments: list[str]
    """For setup.py."""


def settings_for(name: str | None, env: Environment, target: Target, client: IndexClient) -> BuildVariables:
    """Return the variables for compiling by hand, with the recipe of `name` if it is given."""
    spec = BuildSpec.create(name or "an extension", None, None, env, target)
    _, toolchain = planning.prepare(spec.choices(client), client)
    spec.add_libraries(toolchain, None, client)
    # Nothing will repair the run path afterwards, so it names the real folders.
    folders = [*toolchain.runtime_dirs, *toolchain.cuda_library_dirs]
    run_path = [str(folder) for folder in folders if not folder.is_relative_to("/usr/lib")]
    # What compiles on first use runs where it is compiled, and deepspeed's CPU code needs `-march=native`.
    corrections = replace(spec.corrections(run_path), any_processor=False)
    python = Path(os.path.realpath(env.executable))
    key = [
        toolchain.gcc,
        str(toolchain.cuda),
        asdict(toolchain) | {"cuda": None},
        asdict(corrections),
        python,
        cache.cache_dir(),
        [path.read_bytes() for path in (WRAPPER, DISPATCH_HEADER)],
    ]
    home = store.entry_path("toolchains", f"home-torch-{spec.torch.version}", key)
    if toolchain.gcc:
        store.ensure(
            home, lambda folder: write_stand_in(folder, toolchain, corrections, python, home), client.reporter
        )
    if toolchain.gcc and any(character.isspace() for character in str(home)):
        client.reporter.warn("setuptools splits CC at spaces: set GPUENV_CACHE_DIR to a path without any")
    path_prefix = home / "bin" if toolchain.gcc else toolchain.cuda and toolchain.cuda.tools_dir
    return BuildVariables(
        spec.variables(toolchain, home), str(path_prefix) if path_prefix else None, spec.arguments(toolchain)
    )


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
    """Return the name of the syntax that the program in `$SHELL` reads."""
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
