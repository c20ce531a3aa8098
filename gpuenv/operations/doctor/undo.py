"""The commands that put back what a repair replaced. They use pip or uv: gpuenv refuses a broken stack."""

from __future__ import annotations

import shutil

from gpuenv.base.text import command_line, redact
from gpuenv.compat import Variant
from gpuenv.environment.changes import Changes
from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import Installed
from gpuenv.install.pip_line import index_arguments
from gpuenv.model.locations import location_text
from gpuenv.settings.model import IndexSettings
from gpuenv.settings.tools import uv_executable


def _requirement(old: Installed) -> list[str]:
    if source := old.source:
        return ["-e", source.url] if source.editable else [f"{old.name} @ {location_text(source)}"]
    if old.direct_url and old.direct_url.archive_info:
        return [f"{old.name} @ {old.direct_url.url}"]
    return [f"{old.name}=={old.version}"]


def _source_options(old: Installed, settings: IndexSettings, *, for_pip: bool) -> tuple[str, ...]:
    """Return the options that find `old` again; none for the default index."""
    # uv takes `--index-url` too, but lets UV_DEFAULT_INDEX overrule it.
    index_option = "--index-url" if for_pip else "--default-index"
    variant = Variant.in_label(old.version)
    if variant and settings.torch_index and not old.direct_url:
        return index_option, f"{settings.torch_index.rstrip('/')}/{variant}"
    words = index_arguments(settings)
    return tuple(index_option if word == "--index-url" else word for word in words)


def undo_commands(changes: Changes, env: Environment, settings: IndexSettings) -> list[str]:
    """Return the commands. Call it before the change, while the old packages' records can be read."""
    has_pip = "pip" in changes.before

    def pip(action: str, *words: str) -> str:
        if has_pip:
            return command_line([env.executable, "-m", "pip", action, *map(redact, words)])
        uv = "uv" if shutil.which("uv") else uv_executable()  # pipx does not put gpuenv's uv on PATH
        return command_line([uv, "pip", action, "--python", env.executable, *map(redact, words)])

    added = sorted(changes.names - changes.before.keys())
    by_source: dict[tuple[str, ...], list[str]] = {}
    for old in changes.leaving:
        by_source.setdefault(_source_options(old, settings, for_pip=has_pip), []).extend(_requirement(old))
    # Removal comes first, as the cu12 and cu13 packages share files. pip's question would eat a pasted line.
    uninstall = ["uninstall", "--yes"] if has_pip else ["uninstall"]
    commands = [pip(*uninstall, *added)] if added else []
    for options, words in by_source.items():
        commands.append(pip("install", "--no-deps", "--force-reinstall", *options, *words))
    return commands
