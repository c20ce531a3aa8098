"""The plain `pip install` command that gives a plan's stack, for pasting into a README."""

from __future__ import annotations

from dataclasses import replace
from urllib.parse import unquote

from gpuenv.base.text import command_line, redact
from gpuenv.data.frameworks import is_gpu_runtime
from gpuenv.formats.pins import index_options
from gpuenv.model.locations import location_text
from gpuenv.model.plan import Package, Plan
from gpuenv.model.request import Location
from gpuenv.settings.model import IndexSettings


def pip_command(plan: Plan, settings: IndexSettings) -> str | None:
    """Return the command, without what must be compiled, or what the named packages pull in by themselves."""
    named = [
        package
        for package in plan.packages
        if package.source == "wheel"
        and (package.requested or not is_gpu_runtime(package.name))
        and (package.requested or package.in_stack or package.reason or package.location)
    ]
    words: list[str] = []
    indexes = list(settings.extra_index_urls)
    for package in sorted(named, key=lambda package: (package.name != "torch", not package.in_stack)):
        name = f"{package.name}[{','.join(package.extras)}]" if package.extras else package.name
        if index := _variant_index(package, settings):
            indexes.append(index)
        if index or package.location is None:
            words.append(f"{name}=={package.version}")
        else:
            words += _direct(name, package.location)
    if not words:
        return None
    words += index_arguments(replace(settings, extra_index_urls=tuple(dict.fromkeys(indexes))))
    return command_line(["pip", "install", *map(redact, words)])


def index_arguments(settings: IndexSettings) -> list[str]:
    words = [word for option in index_options(settings) for word in option]
    return words if settings.index_url else ["--no-index", *words]


def _variant_index(package: Package, settings: IndexSettings) -> str | None:
    """The folder of PyTorch's index that it is in, if its version's label makes pip take it from there."""
    root = f"{redact(settings.torch_index).rstrip('/')}/" if settings.torch_index else None
    if not (root and package.location and package.location.url.startswith(root)):
        return None
    folder = package.location.url.removeprefix(root).rpartition("/")[0]
    is_labelled = f"+{folder.rpartition('/')[2]}" in unquote(package.version)
    return f"{root}{folder}" if folder and is_labelled else None


def _direct(name: str, location: Location) -> list[str]:
    if location.kind == "directory":
        folder = location.url + name[len(name.partition("[")[0]) :]
        return ["-e", folder] if location.editable else [folder]
    return [f"{name} @ {location_text(location, None)}"]
