"""The commands that put back what a repair replaced. They use pip or uv: gpuenv refuses a broken stack."""

from __future__ import annotations

import shutil

from gpuenv.base.text import command_line, redact
from gpuenv.compat import Variant
from gpuenv.doctor.stack import source_of
from gpuenv.environment.changes import Changes
from gpuenv.environment.discovery import Environment
from gpuenv.environment.distributions import Installed
from gpuenv.model.locations import location_text
from gpuenv.settings.model import IndexSettings
from gpuenv.settings.tools import uv_executable


def _requirement(old: Installed) -> list[str]:
    if source := source_of(old):
        return ["-e", source.url] if source.editable else [f"{old.name} @ {location_text(source)}"]
    if "archive_info" in old.direct_url:
        return [f"{old.name} @ {old.direct_url.get('url')}"]
    return [f"{old.name}=={old.version}"]


def _source_options(old: Installed, settings: IndexSettings, *, for_pip: bool) -> tuple[str, ...]:
    """Nothing for the user's own default."""
    # uv takes `--index-url` too, but lets UV_DEFAULT_INDEX overrule it.
    index_option = "--index-url" if for_pip else "--default-index"
    variant = Variant.in_label(old.version)
    if variant and settings.torch_index and not old.direct_url:
        return index_option, f"{settings.torch_index.rstrip('/')}/{variant}"
    options = []
    if settings.index_url != IndexSettings().index_url:
        options += [index_option, settings.index_url] if settings.index_url else ["--no-index"]
    for url in settings.extra_index_urls:
        options += ["--extra-index-url", url]
    for url in settings.find_links:
        options += ["--find-links", url]
    return tuple(options)


def undo_commands(changes: Changes, env: Environment, settings: IndexSettings) -> list[str]:
    """Call it before the change, while the old packages' records can be read."""
    has_pip = "pip" in changes.before

    def pip(action: str, *words: str) -> str:
        if has_pip:
            return command_line([env.executable, "-m", "pip", action, *map(redact, words)])
        uv = "uv" if shutil.which("uv") else uv_executable()  # pipx does not put gpuenv's uv on PATH
        return command_line([uv, "pip", action, "--python", env.executable, *map(redact, words)])

    added = sorted(changes.names - changes.before.keys())
    by_source: dict[tuple[str, ...], list[str]] = {}
    for old in (old for name, old in changes.before.items() if name in changes.names):
        by_source.setdefault(_source_options(old, settings, for_pip=has_pip), []).extend(_requirement(old))
    # Removal comes first, as the cu12 and cu13 packages share files. pip's question would eat a pasted line.
    commands = [pip("uninstall", *["--yes"] * has_pip, *added)] if added else []
    for options, words in by_source.items():
        commands.append(pip("install", "--no-deps", "--force-reinstall", *options, *words))
    return commands
