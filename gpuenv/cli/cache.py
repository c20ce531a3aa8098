"""`gpuenv cache`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuenv.base.errors import InputError
from gpuenv.base.text import plural
from gpuenv.cli.flags import OutputFlags, SourceFlags
from gpuenv.cli.output import print_json, print_table, say

if TYPE_CHECKING:
    from gpuenv.operations.cache import CacheResult

_ACTIONS = ["show", "dir", "refresh", "clear"]


def command(
    source: SourceFlags,
    output: OutputFlags,
    action: Annotated[
        str,
        typer.Argument(
            metavar="[show|dir|refresh|clear]",
            help="What to do; by default, show.",
            show_default=False,
            autocompletion=lambda: _ACTIONS,
        ),
    ] = "show",
    parts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PART]...", help="What to clear: index, builds, toolchains, sources; else all."
        ),
    ] = None,
) -> None:
    """Show, refresh or clear cached index data and built wheels.

    `refresh` asks again for every cached index page; the source options give it passwords and mirrors.
    """
    from gpuenv.operations.cache import cache

    if action not in _ACTIONS:
        raise InputError(f"`{action}` is not a cache action", hints=["use show, dir, refresh or clear"])
    if parts and action != "clear":
        raise InputError(f"`cache {action}` takes no arguments", hints=["only `cache clear` takes parts"])
    result = cache(action, parts or (), source, output.reporter)
    if output.json:
        print_json(_to_json(action, result))
    elif action == "dir":
        say(str(result.folder), whole=True)
    elif action == "refresh":
        say(f"Refreshed {plural(result.refreshed, 'index page')}")
    else:
        _show_usage(result, removed=action == "clear")


def _to_json(action: str, result: "CacheResult") -> dict[str, Any]:
    usages = {part: {"entries": usage.entries, "bytes": usage.size} for part, usage in result.usages.items()}
    facts: dict[str, dict[str, Any]] = {
        "show": {"parts": usages, "wheels": list(map(str, result.wheels))},
        "refresh": {"refreshed": result.refreshed},
        "clear": {"removed": usages},
    }
    return {"path": str(result.folder), **facts.get(action, {})}


def _show_usage(result: "CacheResult", *, removed: bool) -> None:
    from gpuenv.net.faults import size_text

    if removed:
        say(f"Removed {size_text(sum(usage.size for usage in result.usages.values()))} from {result.folder}")
        return
    say(str(result.folder), label="cache")
    rows = [(part, usage.entries, size_text(usage.size)) for part, usage in result.usages.items()]
    print_table([("part", "entries", "size"), *rows])
    for wheel in result.wheels:
        say(str(wheel.relative_to(result.folder)), label="built")
