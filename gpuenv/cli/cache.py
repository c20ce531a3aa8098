"""`gpuenv cache`"""

from typing import TYPE_CHECKING, Annotated

import typer

from gpuenv.base.errors import InputError, NetworkError
from gpuenv.cli.output import OutputOptions, print_json, print_table, say
from gpuenv.cli.source_options import SourceOptions

if TYPE_CHECKING:
    from gpuenv.operations.cache import Usage

_ACTIONS = ["show", "dir", "refresh", "clear"]


def command(
    settings: SourceOptions,
    output: OutputOptions,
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
    from gpuenv.base import cache
    from gpuenv.operations import cache as upkeep

    if action not in _ACTIONS:
        raise InputError(f"`{action}` is not a cache action", hints=["use show, dir, refresh or clear"])
    if parts and action != "clear":
        raise InputError(f"`cache {action}` takes no arguments", hints=["only `cache clear` takes parts"])
    if warning := cache.cache_warning():
        output.reporter.warn(warning)
    folder = str(cache.cache_dir())
    if action == "show":
        _show(folder, output)
    elif action == "refresh":
        _refresh(folder, settings, output)
    elif action == "clear":
        _report_cleared(folder, upkeep.clear(parts or ()), output)
    elif output.json:
        print_json({"path": folder})
    else:
        say(folder, whole=True)


def _usage_json(usages: dict[str, "Usage"]) -> dict[str, dict[str, int]]:
    return {part: {"entries": usage.entries, "bytes": usage.size} for part, usage in usages.items()}


def _show(folder: str, output: OutputOptions) -> None:
    from gpuenv.net.faults import size_text
    from gpuenv.operations import cache as upkeep

    usages = {part: upkeep.usage(part) for part in upkeep.PARTS}
    wheels = upkeep.built_wheels()
    if output.json:
        print_json({"path": folder, "parts": _usage_json(usages), "wheels": [str(path) for path in wheels]})
        return
    say(folder, label="cache")
    rows = [(part, usage.entries, size_text(usage.size)) for part, usage in usages.items()]
    print_table([("part", "entries", "size"), *rows])
    for wheel in wheels:
        say(str(wheel.relative_to(folder)), label="built")


def _refresh(folder: str, settings: SourceOptions, output: OutputOptions) -> None:
    from gpuenv.index.client import IndexClient
    from gpuenv.operations import cache as upkeep

    pages, errors = upkeep.refresh(IndexClient(settings.settings(), output.reporter))
    if errors:
        raise NetworkError(
            f"{len(errors)} of {pages + len(errors)} cached pages could not be refreshed",
            details=[error.message for error in errors[:5]],
            hints=[*errors[0].hints, "to forget an index that is gone, run `gpuenv cache clear index`"],
        )
    if output.json:
        print_json({"path": folder, "refreshed": pages})
    else:
        say(f"Refreshed {pages} index page{'s' * (pages != 1)}")


def _report_cleared(folder: str, removed: dict[str, "Usage"], output: OutputOptions) -> None:
    from gpuenv.net.faults import size_text

    if output.json:
        print_json({"path": folder, "removed": _usage_json(removed)})
    else:
        say(f"Removed {size_text(sum(usage.size for usage in removed.values()))} from {folder}")
