"""Sorting the user's wishes into the GPU stack's and the ordinary ones."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from packaging.markers import Marker, UndefinedComparison
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuenv.base.errors import InputError
from gpuenv.base.text import redact
from gpuenv.data.companions import Companion
from gpuenv.index.catalog import FAMILY
from gpuenv.model.request import Location, Request, Wish
from gpuenv.model.variants import is_variant, public_version, variant_in_label
from gpuenv.model.wheels import file_at
from gpuenv.resolver.candidates.runtime import is_runtime_package
from gpuenv.resolver.context import Context, Host, split_local
from gpuenv.resolver.model import Need, Query


@dataclass(frozen=True)
class Demand:
    """A request as it applies to one platform and Python."""

    query: Query
    ordinary: tuple[Wish, ...]
    constraints: tuple[Wish, ...]
    runtime: Mapping[Wish, bool]
    """A file's pins of CUDA libraries and triton, which describe its author's torch; true if required."""
    dropped_tags: tuple[Wish, ...]
    """Wishes whose local tag describes the author's machine, and so binds nothing."""
    hashed: Mapping[str, Wish]
    """By stack name: the wishes that list the files' hashes."""


def read_demand(context: Context, host: Host, request: Request) -> Demand:
    needs: list[Need] = []
    ordinary: list[Wish] = []
    constraints: list[Wish] = []
    runtime: dict[Wish, bool] = {}
    dropped_tags: list[Wish] = []
    hashed: dict[str, Wish] = {}
    specifiers: dict[str, SpecifierSet] = {}
    context.companions.wake({wish.name for wish in request.requirements if wish.name})
    wishes = [(wish, True) for wish in request.requirements] + [(wish, False) for wish in request.constraints]
    for written, required in wishes:
        if not applies(written, host):
            continue
        wish = identified(context, written)
        name = wish.name and context.stack_name(wish.name)
        if name:
            need = _need(context, name, wish, required)
            if need.local and (wish.origin or name not in FAMILY):
                dropped_tags.append(wish)
                need = need._replace(local=None)
            needs.append(need)
            if wish.hashes:
                hashed[name] = wish
        elif wish.name and wish.origin and not wish.location and is_runtime_package(wish.name):
            runtime[wish] = runtime.get(wish, False) or required
        else:
            (ordinary if required else constraints).append(wish)
            if wish.name and wish.specifier:
                specifiers[wish.name] = specifiers.get(wish.name, SpecifierSet()) & wish.specifier
    tagged = (need.local for need in needs if need.local and is_variant(need.local))
    hinted = (
        variant_in_tag(wish.specifier) for wish in sorted(dropped_tags, key=lambda w: w.name != "torch")
    )
    query = Query(
        needs=tuple(needs),
        ordinary=specifiers,
        variant=request.variant or next(tagged, None),
        file_variant=next(filter(None, hinted), request.file_variant),
        preferred=request.preferred,
        preferred_variant=request.preferred_variant,
        until=request.exclude_newer and request.exclude_newer.date(),
        pre=request.pre or context.client.sources.channel != "stable",
        strict=request.strict,
        faultless=request.faultless,
        mends=request.mends,
    )
    return Demand(query, tuple(ordinary), tuple(constraints), runtime, tuple(dropped_tags), hashed)


def applies(wish: Wish, host: Host) -> bool:
    try:
        return not wish.marker or Marker(wish.marker).evaluate({**host.markers, "extra": ""})
    except UndefinedComparison as error:
        raise InputError(
            f"{wish.origin or wish}: the marker `{wish.marker}` compares what cannot be compared",
            hints=['write it like `python_version >= "3.9"`'],
        ) from error


def variant_in_tag(specifier: str) -> str | None:
    """`cu117` for `==1.13.1+cu117` and for `==2.1.0+pt113cu117`."""
    found = re.search(r"\+.*?(cu\d{3}|cu92|cpu)", specifier.lower())
    return variant_in_label(specifier) or (found[1] if found else None)


def _need(context: Context, name: str, wish: Wish, required: bool) -> Need:
    specifier, local = split_local(SpecifierSet(wish.specifier))
    companion = context.companions.find(name)
    liked = wish.name if companion and companion.distributions and wish.name != name else None
    if wish.location and name not in FAMILY:
        version = _version_at(context, companion, wish.location)
        specifier, local = SpecifierSet(f"=={version}" if version else ""), None
    extras = frozenset(wish.extras)
    return Need(name, specifier, local, location=wish.location, extras=extras, required=required, liked=liked)


def _version_at(context: Context, companion: Companion | None, location: Location) -> object | None:
    if location.kind == "wheel":
        return public_version(file_at(location, "it").version)
    if companion and context.companions.find_by_repository(location.url) is companion:
        ref = location.ref or ""
        for version in companion.tagged_versions:
            if len(ref) > 3 and (companion.rules(version).ref or "").lower().startswith(ref.lower()):
                return version
        if re.fullmatch(r"[vV]?\d+(\.\d+)+(\.?post\d+)?", ref):
            return public_version(ref)
        if companion.base.requires is not None or companion.tagged_versions:
            return None  # the data says enough, so the repository is not fetched just to resolve
    return public_version(context.source_info(location).version or "")


def identified(context: Context, wish: Wish) -> Wish:
    """A direct wish with its project's name. One that is compiled against torch joins the companions."""
    location = wish.location
    if location is None or (wish.name and context.stack_name(wish.name)):
        return wish
    if location.kind == "wheel":
        file = file_at(location, "it")
        name = canonicalize_name(file.filename.partition("-")[0])
        native = not context.stack_name(name) and not file.filename.endswith("-none-any.whl")
        if native and context.reader.linkage(file).torch_abi:
            adopt(context, name)
        return wish._replace(name=name)
    if location.kind == "git" and (companion := context.companions.find_by_repository(location.url)):
        return wish._replace(name=companion.name)
    info = context.source_info(location)
    stated = wish.name or (info.name and canonicalize_name(info.name))
    if info.compiles_against_torch:
        if not stated:
            raise InputError(
                f"{redact(location.url)} is compiled against torch, and does not state its name",
                hints=[f"write it as `NAME @ {redact(location.url)}`"],
            )
        adopt(context, stated)
    return wish._replace(name=stated or None)


def adopt(context: Context, name: str, *, sdist: bool = False, needs_torch: bool = True) -> None:
    """Treat a package that the data does not list, but that has compiled GPU code, as a companion."""
    if not context.stack_name(name):
        also = ("torch",) * needs_torch
        context.companions.add(Companion(name, name.replace("-", "_"), sdist=sdist, also_requires=also))
