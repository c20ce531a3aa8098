"""What uv is given to complete, once a stack is chosen."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpuenv.data.frameworks import TORCH
from gpuenv.model.request import Request
from gpuenv.model.restrictions import ALL
from gpuenv.model.target_python import TargetPython
from gpuenv.model.tree import CompileInput, Stub, requirement_line
from gpuenv.resolver.candidates import runtime
from gpuenv.resolver.classify import Classified
from gpuenv.resolver.context import Context
from gpuenv.resolver.model import Query, Selection, Stack, is_pin
from gpuenv.resolver.required_hashes import trusted_sources


def compile_input(
    context: Context,
    target_python: TargetPython,
    request: Request,
    classified: Classified,
    query: Query,
    stack: Stack | None,
) -> CompileInput:
    """Return what uv must complete: the ordinary requirements, with a stub for each package of the stack."""
    names = [*TORCH.members, *(name for companion in context.companions for name in companion.names)]
    stubs = dict.fromkeys(names, Stub())
    selections = (
        [selection for selection in stack.selections.values() if selection.source != "bundled"]
        if stack
        else []
    )
    for selection in selections:
        stubs[selection.distribution] = Stub(selection.label or "0", tuple(map(str, selection.requires)))
    asked = [constraint for constraint in classified.query.constraints if constraint.required]
    wanted = {constraint.name for constraint in asked}
    # Followers need torch even where, as with torchaudio 2.11, their metadata forgets it.
    if any(constraint.in_family and constraint.required for constraint in query.constraints):
        wanted.add("torch")
    requirements = [
        *map(requirement_line, classified.ordinary),
        *(selection.distribution for selection in selections if selection.name in wanted),
        *runtime.still_wanted([req for req, required in classified.runtime.items() if required], stack),
    ]
    constraints = [requirement_line(req._replace(extras=())) for req in classified.ordinary_constraints]
    pinned = {
        str(req.name): part.version
        for req in classified.runtime
        for part in SpecifierSet(req.specifier)
        if is_pin([part])
    }
    preferred = {name: v for name, v in {**query.preferred, **pinned}.items() if name not in stubs and v}
    return CompileInput(
        tuple(requirements),
        stubs,
        # Nothing else compares ROCm's or a nightly's triton with what other packages ask of it.
        frozenset(name for name in stubs if not context.stack_name(name)),
        tuple(constraints),
        preferred,
        _options(context, request, classified, selections),
        buildable=trusted_sources(
            context, target_python, (*classified.ordinary, *classified.ordinary_constraints)
        ),
    )


def _options(
    context: Context, request: Request, classified: Classified, selections: Iterable[Selection]
) -> tuple[str, ...]:
    """Return the options of uv for pre-releases and for the cut-off date."""
    options = ["--prerelease=allow"] if request.pre else []
    if cutoff := request.exclude_newer:
        restrictions = context.repository.settings.restrictions

        def users(name: str) -> str | None:
            found = restrictions.cutoff(name)
            return found.moment if found else None

        # These options replace the user's own cut-off in uv, so they must not be later than it.
        if own := users(ALL):
            cutoff = min(cutoff, datetime.fromisoformat(own))
        options.append(f"--exclude-newer={cutoff.isoformat()}")
        pins = {name for name, specifier in classified.query.ordinary.items() if is_pin(specifier)}
        pins |= {
            canonicalize_name(r.name)
            for selection in selections
            for r in selection.requires
            if is_pin(r.specifier)
        }
        options += [f"--exclude-newer-package={name}={users(name) or 'false'}" for name in sorted(pins)]
    return tuple(options)
