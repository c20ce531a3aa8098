"""The settings of a build, for people who run it themselves and for packages that compile on first use."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from gpuenv.base import cache, store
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
    """`name` adds that package's recipe. The stand-in CUDA_HOME stays in the cache."""
    spec = BuildSpec.place(name or "an extension", None, None, env, target)
    _, tools = planning.prepare(spec.choices(client), client)
    spec.add_libraries(tools, None, client)
    # Nobody will mend the search path afterwards, so it names the real folders.
    folders = [*tools.runtime_dirs, *tools.cuda_library_dirs]
    run_path = [str(folder) for folder in folders if not folder.is_relative_to("/usr/lib")]
    # What compiles on first use runs where it is compiled, and deepspeed's CPU code needs `-march=native`.
    corrections = replace(spec.corrections(run_path), any_processor=False)
    python = Path(os.path.realpath(env.executable))
    key = [
        tools.gcc,
        str(tools.cuda),
        asdict(tools) | {"cuda": None},
        asdict(corrections),
        python,
        cache.cache_dir(),
        [path.read_bytes() for path in (WRAPPER, DISPATCH_HEADER)],
    ]
    home = store.entry_path("toolchains", f"home-torch-{spec.torch.version}", key)
    if tools.gcc:
        store.ensure(
            home, lambda folder: write_stand_in(folder, tools, corrections, python, home), client.reporter
        )
    if tools.gcc and any(character.isspace() for character in str(home)):
        client.reporter.warn("setuptools splits CC at spaces: set GPUENV_CACHE_DIR to a path without any")
    path_prefix = home / "bin" if tools.gcc else tools.cuda and tools.cuda.tools_dir
    return BuildVariables(
        spec.variables(tools, home), str(path_prefix) if path_prefix else None, spec.arguments(tools)
    )
