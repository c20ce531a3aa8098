"""The commands that put back what a repair replaced. They use pip or uv: gpuenv refuses a broken stack."""

from __future__ import annotations

from gpuenv.doctor.stack import source_of
from gpuenv.formats.locations import location_text
from gpuenv.index.model import Sources
from gpuenv.index.variants import variant_in_label
from gpuenv.install.changes import Changes
from gpuenv.install.distributions import Installed
from gpuenv.install.environment import Environment
from gpuenv.text import command_line, redact


def _requirement(old: Installed) -> list[str]:
    if source := source_of(old):
        return ["-e", source.url] if source.editable else [f"{old.name} @ {location_text(source)}"]
    if "archive_info" in old.direct_url:
        return [f"{old.name} @ {old.direct_url.get('url')}"]
    return [f"{old.name}=={old.version}"]


def _index(old: Installed, sources: Sources) -> str | None:
    """None for the user's own default."""
    variant = variant_in_label(old.version)
    if variant and sources.torch_index and not old.direct_url:
        return f"{sources.torch_index.rstrip('/')}/{variant}"
    return sources.index_url if sources.index_url != Sources().index_url else None


def undo_commands(changes: Changes, env: Environment, sources: Sources) -> list[str]:
    """Call it before the change, while the old packages' records can be read."""
    has_pip = "pip" in changes.before

    def pip(action: str, *words: str) -> str:
        if has_pip:
            return command_line([env.executable, "-m", "pip", action, *map(redact, words)])
        return command_line(["uv", "pip", action, "--python", env.executable, *map(redact, words)])

    added = sorted(changes.names - changes.before.keys())
    by_index: dict[str | None, list[str]] = {}
    for old in (old for name, old in changes.before.items() if name in changes.names):
        by_index.setdefault(_index(old, sources), []).extend(_requirement(old))
    # Removal comes first, as the cu12 and cu13 packages share files.
    commands = [pip("uninstall", *added)] if added else []
    for index, words in by_index.items():
        # uv takes `--index-url` too, but lets UV_DEFAULT_INDEX overrule it.
        options = ["--index-url" if has_pip else "--default-index", index] if index else []
        commands.append(pip("install", "--no-deps", "--force-reinstall", *options, *words))
    return commands
