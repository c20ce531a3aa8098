"""The choice policy for the GPU stack: the fewest compromises, the newest releases, the least compiling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

from gpuenv.base.tasks import submit
from gpuenv.compat.variants import ANY
from gpuenv.data.frameworks import TORCH
from gpuenv.model.target import Target
from gpuenv.resolver.candidates.companions import CompanionFinder
from gpuenv.resolver.candidates.followers import with_requirements
from gpuenv.resolver.candidates.framework import FrameworkFinder
from gpuenv.resolver.context import Context
from gpuenv.resolver.model import Compromise, Query, Stack
from gpuenv.resolver.provider import Provider, exactly

WORTH_NOT_COMPILING = timedelta(days=365)


class Policy:
    """Chooses stacks for one target on one platform, remembering what it has judged."""

    def __init__(self, context: Context, target: Target) -> None:
        self.context = context
        self.target = target
        self.framework = FrameworkFinder(context, target)
        self.catalog = self.framework.catalog
        self.target_python = self.framework.target_python
        self.companions = CompanionFinder(context, target, self.framework)

    def search(self, query: Query, forbidden: Callable[[Compromise], bool] = lambda made: False) -> Provider:
        return Provider(self.companions, query, forbidden)

    def prefetch(self, query: Query) -> None:
        names = [constraint.name for constraint in query.required]
        if self.search(query).needs_torch():
            self.catalog.prefetch(["torch", *(name for name in names if name in TORCH.members)])
        for name in names:
            if companion := self.context.companions.find(name):
                self.companions.files.prefetch(companion)

    def can_meet(self, query: Query) -> bool:
        return not query.required or self.search(query).run() is not None

    def choose(self, query: Query) -> Stack | None:
        """Return the best stack. `complete` adds the dependencies of torch and its followers."""
        self.prefetch(query)
        catalog = self.catalog
        if self.context.settings.channel != "stable" and self.search(query).needs_torch():
            catalog.releases("torch")
            if catalog.torch_index_error:  # the shipped data knows only the stable channel
                raise catalog.torch_index_error
        flawless = self.search(query, lambda made: True)
        stack = flawless.run()
        if stack is None and flawless.refused:
            stack = self._least_compromising(query)
        return stack and self._with_less_compiling(stack, query)

    def _least_compromising(self, query: Query) -> Stack | None:
        """Return the stack with the mildest compromises, by trying to forbid each in turn, worst first."""
        stack = self.search(query).run()
        unavoidable: set[Compromise] = set()
        while stack and (remaining := stack.compromises - unavoidable):
            worst = min(remaining)
            if better := self._search_without(worst, query, unavoidable):
                stack = better
            else:
                unavoidable.add(worst)
        return stack

    def _search_without(self, worst: Compromise, query: Query, unavoidable: set[Compromise]) -> Stack | None:
        return self.search(query, lambda made: made <= worst and made not in unavoidable).run()

    def _with_less_compiling(self, stack: Stack, query: Query) -> Stack:
        """Replace source builds with wheels of the same release, going back up to a year in torch."""
        compiled = [selection for selection in stack.selections.values() if selection.source == "build"]
        released = compiled and stack.torch and self.catalog.released("torch", stack.torch.version)
        if not released:
            return stack
        same = [
            exactly(s.name, s.version)
            for s in stack.selections.values()
            if s.version and s.name not in TORCH.members
        ]
        query = replace(
            query, constraints=(*query.constraints, *same), torch_since=released - WORTH_NOT_COMPILING
        )
        allowed = stack.compromises
        torches = list(self.search(query, lambda made: made not in allowed).torches(query.on_framework))
        given = {constraint.name for constraint in query.constraints if constraint.location}
        for selection in compiled:
            if (companion := self.context.companions.find(selection.name)) and selection.name not in given:
                self.companions.files.prefetch_offers(companion, selection.version, torches)
        for selection in compiled:
            attempt = replace(query, prebuilt=query.prebuilt | {selection.name})
            if better := self.search(attempt, lambda made: made not in allowed).run():
                stack, query = better, attempt
        return stack

    def complete(self, stack: Stack) -> Stack:
        pending = {
            name: submit(with_requirements, selection, self.framework)
            for name, selection in stack.selections.items()
        }
        return replace(stack, selections={name: future.result() for name, future in pending.items()})

    def misnamed(self, stack: Stack) -> bool:
        """Record the files that prove to be another variant than PyPI's, and return whether there are any."""
        builds = [
            s.build
            for s in stack.selections.values()
            if s.build and s.build.variant and s.listed and not s.location
        ]
        found = [(build, submit(self.catalog.variant_of, build)) for build in builds]
        wrong = {
            build.file.url: variant.result()
            for build, variant in found
            if variant.result() not in (ANY, build.variant)
        }
        self.framework.corrections.update(wrong)
        return bool(wrong)
