"""The options that say what to resolve."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from gpuenv.base.errors import InputError
from gpuenv.base.text import redact_argument

if TYPE_CHECKING:
    from gpuenv.formats.read.inputs import Inputs
    from gpuenv.settings.model import IndexSettings


@dataclass
class RequestOptions:
    requirements: Annotated[
        list[str] | None,
        typer.Argument(metavar="REQ...", help="Packages, folders or URLs, as for pip.", show_default=False),
    ] = None
    requirement_files: Annotated[
        list[str] | None,
        typer.Option(
            "--requirement",
            "-r",
            metavar="FILE",
            help="Read a requirements.txt, pyproject.toml, environment.yml or lock. Repeats.",
        ),
    ] = None
    constraint_files: Annotated[
        list[str] | None,
        typer.Option("--constraint", "-c", metavar="FILE", help="Limit versions without asking for them."),
    ] = None
    editables: Annotated[
        list[str] | None,
        typer.Option("--editable", "-e", metavar="DIR", help="A project folder, installed in place."),
    ] = None
    extras: Annotated[
        list[str] | None, typer.Option("--extra", metavar="NAME", help="Add an extra of the pyproject.toml.")
    ] = None
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="NAME", help="Add a dependency group of the pyproject.toml."),
    ] = None
    variant: Annotated[
        str | None,
        typer.Option(
            "--variant", metavar="NAME", help="Force a build, such as cu126 or cpu; it is still checked."
        ),
    ] = None
    pre: Annotated[bool, typer.Option("--pre", help="Allow pre-releases.")] = False
    strict: Annotated[
        bool, typer.Option("--strict", help="Accept only native code: no PTX JIT, partial or unknown.")
    ] = False
    relax: Annotated[
        bool, typer.Option("--relax", help="Move the pins that cannot run, as little as possible.")
    ] = False
    exclude_newer: Annotated[
        str | None,
        typer.Option("--exclude-newer", metavar="DATE", help="Resolve as of this date, such as 2023-06-30."),
    ] = None

    def load(self, settings: "IndexSettings") -> "Inputs":
        from gpuenv.formats.read.inputs import parse_cutoff, parse_variant, read_inputs

        variant = None if self.variant is None else parse_variant(self.variant)
        cutoff = None if self.exclude_newer is None else parse_cutoff(self.exclude_newer)
        inputs = read_inputs(
            self.requirements or (),
            self.requirement_files or (),
            self.constraint_files or (),
            editables=self.editables or (),
            extras=self.extras or (),
            groups=self.groups or (),
            settings=settings,
        )
        if not inputs.request.requirements:
            raise InputError(
                "there are no requirements in the files given" if inputs.paths else "no package was named",
                details=inputs.request.notes,
                hints=["name packages, such as `torch torchvision`, or pass `-r requirements.txt`"],
            )
        request = replace(
            inputs.request,
            variant=variant,
            pre=self.pre or inputs.request.pre,
            strict=self.strict,
            relax=self.relax,
            exclude_newer=cutoff,
        )
        return replace(inputs, request=request)

    def arguments(self) -> list[str]:
        """These options as a command line, without credentials."""
        valued = {
            "-r": self.requirement_files,
            "-c": self.constraint_files,
            "-e": self.editables,
            "--extra": self.extras,
            "--group": self.groups,
            "--variant": [self.variant],
            "--exclude-newer": [self.exclude_newer],
        }
        flags = {"--pre": self.pre, "--strict": self.strict, "--relax": self.relax}
        words = list(self.requirements or ())
        for option, values in valued.items():
            words += [word for value in values or () if value for word in (option, value)]
        return [*map(redact_argument, words), *(flag for flag, given in flags.items() if given)]
