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
        self.family = FrameworkFinder(context, target)
        self.companions = CompanionFinder(context, target, self.family)

    def search(self, query: Query, forbidden: Callable[[Compromise], bool] = lambda made: False) -> Provider:
        return Provider(self.companions, query, forbidden)

    def prefetch(self, query: Query) -> None:
        names = [constraint.name for constraint in query.constraints if constraint.required]
        if self.search(query).needs_torch():
            self.family.catalog.prefetch(["torch", *(name for name in names if name in TORCH.members)])
        for name in names:
            if companion := self.context.companions.find(name):
                self.companions.files.prefetch(companion)

    def can_meet(self, query: Query) -> bool:
        return (
            not any(constraint.required for constraint in query.constraints)
            or self.search(query).run() is not None
        )

    def choose(self, query: Query) -> Stack | None:
        """The best stack, without the dependencies of torch's family; `complete` adds those."""
        self.prefetch(query)
        catalog = self.family.catalog
        if self.context.repository.settings.channel != "stable" and self.search(query).needs_torch():
            catalog.releases("torch")
            if catalog.torch_index_error:  # the shipped data knows only the stable channel
                raise catalog.torch_index_error
        flawless = self.search(query, lambda made: True)
        stack = flawless.run()
        if stack is None and flawless.refused:
            stack = self._least_compromising(query)
        return stack and self._with_less_compiling(stack, query)

    def _least_compromising(self, query: Query) -> Stack | None:
        """Gives up the worst compromise that can be given up, then the next, keeping those that cannot."""
        stack = self.search(query).run()
        unavoidable: set[Compromise] = set()
        while stack and (open_ones := stack.compromises - unavoidable):
            worst = min(open_ones)
            if better := self._search_without(worst, query, unavoidable):
                stack = better
            else:
                unavoidable.add(worst)
        return stack

    def _search_without(self, worst: Compromise, query: Query, unavoidable: set[Compromise]) -> Stack | None:
        return self.search(query, lambda made: made <= worst and made not in unavoidable).run()

    def _with_less_compiling(self, stack: Stack, query: Query) -> Stack:
        """A prebuilt wheel of the same release is worth a torch that is up to a year older."""
        compiled = [selection for selection in stack.selections.values() if selection.source == "build"]
        released = compiled and stack.torch and self.family.catalog.released("torch", stack.torch.version)
        if not released:
            return stack
        same = [
            exactly(p.name, p.version)
            for p in stack.selections.values()
            if p.version and p.name not in TORCH.members
        ]
        query = replace(
            query, constraints=(*query.constraints, *same), torch_since=released - WORTH_NOT_COMPILING
        )
        allowed = stack.compromises
        family_constraints = [constraint for constraint in query.constraints if constraint.in_family]
        torches = list(self.search(query, lambda made: made not in allowed).torches(family_constraints))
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
            name: submit(with_requirements, selection, self.family)
            for name, selection in stack.selections.items()
        }
        return replace(stack, selections={name: future.result() for name, future in pending.items()})

    def misnamed(self, stack: Stack) -> bool:
        """Whether a file that is only named like PyPI's proves to be another variant. It is remembered."""
        catalog = self.family.catalog
        builds = [
            p.build
            for p in stack.selections.values()
            if p.build and p.build.variant and p.listed and not p.location
        ]
        found = [(build, submit(catalog.variant_of, build)) for build in builds]
        wrong = {
            build.file.url: variant.result()
            for build, variant in found
            if variant.result() not in (ANY, build.variant)
        }
        self.family.corrections.update(wrong)
        return bool(wrong)
