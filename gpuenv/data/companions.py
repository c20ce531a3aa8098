"""The compiled packages around torch, from `index_cache/companions.toml` and a lab's own settings."""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing
from gpuenv.compat import Capability, CudaVersion, Variant
from gpuenv.data.tables import read_toml
from gpuenv.data.toolchains import library_projects
from gpuenv.settings.config import load_config

T = TypeVar("T")
PLACEHOLDERS = frozenset(
    {
        *("name", "version", "variant", "cuda", "cuda_major", "python_digits", "cpu", "pypi_tags"),
        "gpu_folder",
        *("torch", "torch_digits", "torch_series", "torch_series_digits", "cxx11_abi"),
    }
)


class Rules(NamedTuple):
    """The requirements of one release. The ranges are version specifiers."""

    ref: str | None = None
    torch: str = ""
    """Outside this range it cannot work."""
    likely: str = ""
    """Outside this range nobody is known to have compiled it."""
    tested: str = ""
    """The range that the project itself supports."""
    cuda: str = ""
    python: str = ""
    min_capability: Capability | None = None
    max_capability: Capability | None = None
    requires: tuple[str, ...] | None = None
    """The dependencies of its source; None to read them from the source."""
    also_requires: tuple[str, ...] = ()
    """What this release needs and does not declare, beside what every release does."""
    files: tuple[str, ...] = ()
    """Further templates for its wheels on the companion's index, where they break the usual pattern."""
    variants: tuple[str, ...] = ()
    """The CUDA variants that name its wheels there. Each serves any torch of its CUDA major."""
    avoid: str | None = None
    pure: bool = False
    only_when_asked: bool = False


class WheelIndex(NamedTuple):
    """A host of wheels for each build of torch. The templates take `PLACEHOLDERS`."""

    name: str
    root: str
    pages: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """For hosts without an index: the wheels' own addresses."""
    local: tuple[str, ...] = ()
    """Where a page mixes builds: how the local version of this torch's wheels ends."""
    lists_releases: bool = False


class ThirdPartyIndex(NamedTuple):
    wheels: WheelIndex
    packages: tuple[str, ...]
    torch: str
    platforms: tuple[str, ...]
    min_capability: Capability | None


@dataclass(frozen=True, eq=False)
class Companion:
    name: str
    module: str = ""
    aliases: tuple[str, ...] = ()
    distributions: Mapping[str, CudaVersion | None] = field(default_factory=dict)
    """Where the name says which CUDA a wheel is for; None is the CPU."""
    on_torch_index: bool = False
    index: WheelIndex | None = None
    sdist: bool = False
    git: str | None = None
    subdirectory: str | None = None
    unrelated_on_pypi: str | None = None
    absent_from_pypi: bool = False
    also_requires: tuple[str, ...] = ()
    """What it needs and does not declare."""
    needs_cuda: bool = False
    cuda_libraries: tuple[str, ...] = ()
    """For a source that compiles without torch: NVIDIA's projects whose libraries its CUDA build links."""
    compiles_on_first_use: bool = False
    optional_for: tuple[str, ...] = ()
    """The packages that depend on it and work without it. It then counts only once it is enabled."""
    libraries_extra: str | None = None
    """The extra that brings CUDA's libraries, for when no torch does."""
    note: str | None = None
    advice: str | None = None
    base: Rules = field(default_factory=Rules)
    releases: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By version or specifier: the rules that replace `base`, later ones last."""

    @property
    def min_capability(self) -> Capability | None:
        return self.base.min_capability

    @property
    def uses_torch(self) -> bool:
        """Whether it needs torch, or has wheels or sources that are chosen or compiled for one."""
        needs_torch = any(Requirement(line).name == "torch" for line in self.also_requires)
        compiles_against_torch = bool(self.git or self.sdist) and not self.cuda_libraries
        return needs_torch or compiles_against_torch or bool(self.on_torch_index or self.index)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.aliases, *self.distributions]))

    @property
    def tagged_versions(self) -> list[Version]:
        return [Version(key) for key, rules in self.releases.items() if key[0].isdigit() and "ref" in rules]

    def rules(self, version: Version) -> Rules:
        rules = self.base
        for key, changes in self.releases.items():
            if admits(f"=={key}" if key[0].isdigit() else key, version):
                rules = rules._replace(**changes)
        return rules


@cache
def _specifier(text: str) -> SpecifierSet:
    return SpecifierSet(text)


def admits(specifier: str, version: object) -> bool:
    return not specifier or _specifier(specifier).contains(str(version), prereleases=True)


class Companions:
    def __init__(self, tables: Mapping[str, Mapping[str, Any]], *, checked: bool = False) -> None:
        listed = [_companion(name, _Table(name, table, checked)) for name, table in tables.items()]
        self._all = [companion for companion in listed if not companion.optional_for]
        self._optional = [companion for companion in listed if companion.optional_for]
        self._by_name = {name: companion for companion in self._all for name in companion.names}

    def __iter__(self) -> Iterator[Companion]:
        return iter(self._all)

    def add(self, companion: Companion) -> None:
        self._all.append(companion)
        self._by_name.update(dict.fromkeys(companion.names, companion))

    def wake(self, requested: Collection[str]) -> None:
        """Enable the optional companions that are requested without a package that they are optional for."""
        for companion in self._optional:
            alone = not any(name in requested for name in companion.optional_for)
            if companion.name in requested and alone and companion.name not in self._by_name:
                self.add(companion)

    def find(self, distribution: str) -> Companion | None:
        name = canonicalize_name(distribution)
        if name in self._by_name:
            return self._by_name[name]
        # `cupy-cuda110` and `dgl-cu113`: names for a CUDA that the data does not offer.
        stem = self._by_name.get(re.sub(r"-cu(da)?\d+x?$", "", name))
        return stem if stem and stem.distributions else None

    def find_by_repository(self, url: str) -> Companion | None:
        return next((c for c in self._all if c.git and _repository(c.git) == _repository(url)), None)


def _repository(url: str) -> str:
    return re.sub(r"^[\w+]+://([^/@]*@)?|(\.git)?/*$", "", url.lower())


class _Table:
    """Reads typed values from a TOML table, and reports a user's mistakes in it."""

    def __init__(self, title: str, values: object, checked: bool) -> None:
        self.title = title
        self.checked = checked
        if not isinstance(values, Mapping):
            raise self.error("must be a table")
        self.rest = dict(values)
        self.known: dict[str, None] = {}

    def error(self, problem: str) -> InputError:
        return InputError(
            f"in gpuenv's settings, [companions.{self.title}] {problem}",
            hints=["docs/reference/companions.md describes each key"],
        )

    def take(self, key: str, kind: type[T], check: Callable[[Any], object] | None = None) -> T | None:
        self.known[key] = None
        value = self.rest.pop(key, None)
        if value is None:
            return None
        items = value if isinstance(value, list) else [value]
        if not isinstance(value, kind) or (kind is list and not all(isinstance(i, str) for i in items)):
            names = {str: "a string", bool: "true or false", list: "a list of strings", dict: "a table"}
            raise self.error(f"has a `{key}` that is not {names[kind]}")
        try:
            if check and self.checked:
                for item in items:
                    check(item)
        except ValueError as error:
            raise self.error(f"has a bad `{key}`: {str(error).splitlines()[0]}") from error
        return value

    def texts(self, key: str, check: Callable[[str], object] | None = None) -> tuple[str, ...]:
        return tuple(self.take(key, list, check) or ())

    def inner(self, key: str, values: object) -> _Table:
        return _Table(f"{self.title}.{key}", values, self.checked)

    def finish(self) -> None:
        if self.rest:
            raise self.error(f"has the unknown key `{next(iter(self.rest))}`; it takes {listing(self.known)}")


def _check_template(template: str) -> None:
    for _, name, form, conversion in string.Formatter().parse(template):
        if name is not None and (name not in PLACEHOLDERS or form or conversion):
            raise ValueError(f"{{{name}}} is not one of {listing(sorted(PLACEHOLDERS))}")


def _check_cuda_library(name: str) -> None:
    if name not in (known := library_projects()):
        raise ValueError(f"{name} is not one of {listing(known)}")


def _cuda_of(name: str) -> CudaVersion:
    variant = Variant.named(name)
    if variant is None or variant.cuda is None:
        raise ValueError(f"`{name}` is not a CUDA variant, such as cu126")
    return variant.cuda


def _rules(table: _Table) -> dict[str, Any]:
    values: dict[str, Any] = {key: table.take(key, str) for key in ("ref", "avoid")}
    values |= {key: table.take(key, bool) for key in ("pure", "only_when_asked")}
    values |= {
        key: table.take(key, str, SpecifierSet) for key in ("torch", "likely", "tested", "cuda", "python")
    }
    for key in ("min_capability", "max_capability"):
        text = table.take(key, str, Capability.parse)
        values[key] = Capability.parse(text) if text else None
    lists = {
        "requires": Requirement,
        "also_requires": Requirement,
        "files": _check_template,
        "variants": _cuda_of,
    }
    for key, check in lists.items():
        items = table.take(key, list, check)
        values[key] = None if items is None else tuple(items)
    return {key: value for key, value in values.items() if value is not None}


def _wheel_index(name: str, table: _Table) -> WheelIndex:
    return WheelIndex(
        name=table.take("name", str) or name,
        root=table.take("root", str) or "",
        pages=table.texts("pages", _check_template),
        files=table.texts("files", _check_template),
        local=table.texts("local", _check_template),
        lists_releases=bool(table.take("lists_releases", bool)),
    )


def _release_keys(releases: Mapping[str, Any]) -> None:
    for key in releases:
        SpecifierSet(key if key[:1] in tuple("<>=!~") else f"=={key}")


def _distribution_cudas(distributions: Mapping[str, Any]) -> None:
    for cuda in distributions.values():
        if cuda != "cpu":
            CudaVersion.parse(cuda if isinstance(cuda, str) else "")


def _companion(name: str, table: _Table) -> Companion:
    index = None
    if (values := table.take("index", dict)) is not None:
        inner = table.inner("index", values)
        index = _wheel_index(name, inner)
        inner.finish()
        if not index.root or not (index.pages or index.files):
            raise inner.error("needs `root`, and `pages` or `files`")
    releases = {}
    for key, values in (table.take("releases", dict, _release_keys) or {}).items():
        inner = table.inner(f'releases."{key}"', values)
        releases[key] = _rules(inner)
        inner.finish()
    companion = Companion(
        name=name,
        module=table.take("module", str) or name.replace("-", "_"),
        aliases=tuple(map(canonicalize_name, table.texts("aliases"))),
        distributions={
            canonicalize_name(distribution): None if cuda == "cpu" else CudaVersion.parse(cuda)
            for distribution, cuda in (table.take("distributions", dict, _distribution_cudas) or {}).items()
        },
        on_torch_index=bool(table.take("on_torch_index", bool)),
        index=index,
        sdist=bool(table.take("sdist", bool)),
        git=table.take("git", str),
        subdirectory=table.take("subdirectory", str),
        unrelated_on_pypi=table.take("unrelated_on_pypi", str),
        absent_from_pypi=bool(table.take("absent_from_pypi", bool)),
        also_requires=table.texts("also_requires", Requirement),
        needs_cuda=bool(table.take("needs_cuda", bool)),
        cuda_libraries=table.texts("cuda_libraries", _check_cuda_library),
        compiles_on_first_use=bool(table.take("compiles_on_first_use", bool)),
        optional_for=tuple(map(canonicalize_name, table.texts("optional_for"))),
        libraries_extra=table.take("libraries_extra", str),
        note=table.take("note", str),
        advice=table.take("advice", str),
        base=Rules(**_rules(table)),
        releases=releases,
    )
    table.take("source", str)
    table.take("confidence", str)
    table.take("build", dict)  # the builder's
    table.finish()
    return companion


def load_companions() -> Companions:
    """Return the shipped companions, overridden key by key by the user's settings."""
    tables = dict(read_toml("companions.toml"))
    overrides = load_config().companions
    for name, table in overrides.items():
        shipped = tables.get(canonicalize_name(name), {})
        merged = {**shipped, **table}
        for key in ("index", "releases"):
            if isinstance(table.get(key), dict):
                merged[key] = {**shipped.get(key, {}), **table[key]}
        tables[canonicalize_name(name)] = merged
    return Companions(tables, checked=bool(overrides))


@cache
def third_party_indexes() -> dict[str, ThirdPartyIndex]:
    return {
        name: ThirdPartyIndex(
            _wheel_index(name, _Table(name, values, checked=False)),
            tuple(values["packages"]),
            values["torch"],
            tuple(values["platforms"]),
            Capability.parse(values["min_capability"]) if "min_capability" in values else None,
        )
        for name, values in read_toml("third_party_indexes.toml").items()
    }
