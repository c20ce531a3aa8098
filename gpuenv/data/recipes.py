"""Build recipes, from `index_cache/recipes.toml` and the user's `[companions.NAME.build]` tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing
from gpuenv.compat import Capability, CudaVersion
from gpuenv.data import toolchains
from gpuenv.data.tables import read_toml
from gpuenv.settings.config import load_config

_METADATA_KEYS = ("source", "aliases", "when")
_KINDS: dict[str, type] = {
    "variables": dict,
    "arguments": list,
    "cmake_arguments": list,
    "requires": list,
    "libraries": list,
    "nvcc_flags": list,
    "cxx_flags": list,
    "architectures": list,
    "gpu_code": bool,
    "needs_cuda": bool,
    "first_use": bool,
    "replace_architectures": bool,
    "raise_nvcc_standard": bool,
    "same_cuda_minor": bool,
    "independent_extensions": bool,
    "memory_per_job": float,
    "advice": str,
    "refuse": str,
}
_KIND_NAMES = {
    dict: "a table of variable names and strings",
    list: "a list of strings",
    bool: "true or false",
    float: "a positive number",
    str: "a string",
}


@dataclass(frozen=True)
class Recipe:
    """The settings for compiling one package. docs/reference/companions.md describes each field."""

    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    cmake_arguments: list[str] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    nvcc_flags: list[str] = field(default_factory=list)
    cxx_flags: list[str] = field(default_factory=list)
    architectures: list[str] = field(default_factory=list)
    gpu_code: bool | None = None
    needs_cuda: bool = False
    first_use: bool = False
    replace_architectures: bool = True
    raise_nvcc_standard: bool = True
    same_cuda_minor: bool = False
    independent_extensions: bool = False
    memory_per_job: float = 2.5
    advice: str = ""
    refuse: str = ""


@cache
def shipped_recipes() -> dict[str, dict[str, Any]]:
    tables = read_toml("recipes.toml")
    return {alias: table for name, table in tables.items() for alias in (name, *table.get("aliases", ()))}


def fill_in(text: str, values: Mapping[str, str]) -> str:
    """Replace each known `{placeholder}`; other braces are the package's own."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)


def _has_kind(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and value > 0
    if isinstance(value, dict):
        names = all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in value)
        return kind is dict and names and _has_kind(list(value.values()), list)
    if isinstance(value, list):
        return kind is list and all(_has_kind(item, str) for item in value)
    return isinstance(value, kind) and "\0" not in str(value)


def _holds(condition: object, version: object) -> bool:
    if isinstance(condition, bool):
        return condition == (version is not None)
    return SpecifierSet(str(condition)).contains(str(version or 0), prereleases=True) and version is not None


def _settings(table: Any, cuda: CudaVersion | None, torch: str, origin: str) -> dict[str, Any]:
    """Validate a recipe's table, and return its settings merged with each `when` section that applies."""

    def refuse(reason: str) -> InputError:
        return InputError(
            f"{origin}: {reason}", hints=["docs/reference/companions.md lists the settings of a recipe"]
        )

    sections = table.get("when", []) if isinstance(table, Mapping) else None
    if not isinstance(sections, list) or not all(isinstance(section, Mapping) for section in sections):
        raise refuse("it must be a table, and its `when` a list of tables")
    settings: dict[str, Any] = {}
    for section in (table, *sections):
        conditions = {} if section is table else {"cuda": cuda, "torch": torch}
        try:
            applies = all(_holds(section[key], value) for key, value in conditions.items() if key in section)
        except ValueError as error:
            raise refuse(f"a `when` has a condition that is no version range ({error})") from error
        for key, value in section.items():
            if key in _METADATA_KEYS or key in conditions:
                continue
            if key not in _KINDS:
                raise refuse(f"there is no setting `{key}`")
            if not _has_kind(value, _KINDS[key]):
                raise refuse(f"`{key}` must be {_KIND_NAMES[_KINDS[key]]}")
            if applies and key in settings and isinstance(value, list | dict):
                settings[key] = settings[key] + value if isinstance(value, list) else settings[key] | value
            elif applies:
                settings[key] = value
    known = toolchains.table()["libraries"]
    if unknown := [name for name in settings.get("libraries", ()) if name not in known]:
        raise refuse(f"gpuenv can provide {listing(known)}, but not `{unknown[0]}`")
    try:
        for text in settings.get("architectures", ()):
            Capability.parse(text)
    except ValueError as error:
        raise refuse(str(error)) from error
    return settings


def load_recipe(name: str | None, cuda: CudaVersion | None, torch_version: str) -> Recipe:
    """Return a package's recipe for this torch and CUDA; the defaults if it has none."""
    name = canonicalize_name(name or "")
    settings = _settings(shipped_recipes().get(name, {}), cuda, torch_version, f"the recipe for {name}")
    config = load_config()
    for listed, companion in config.companions.items():
        if canonicalize_name(listed) == name and "build" in companion:
            overrides = _settings(
                companion["build"], cuda, torch_version, f"[companions.{listed}.build] in {config.path}"
            )
            settings |= overrides | {
                "variables": settings.get("variables", {}) | overrides.get("variables", {})
            }
    return Recipe(**settings)
