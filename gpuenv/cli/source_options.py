"""The options that say where packages come from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from gpuenv.base.text import redact_argument

if TYPE_CHECKING:
    from gpuenv.settings.model import IndexSettings


@dataclass
class SourceOptions:
    index_url: Annotated[
        str | None,
        typer.Option(
            "--index-url",
            "-i",
            metavar="URL",
            help="The package index; else your uv or pip settings, or PyPI.",
        ),
    ] = None
    extra_index_url: Annotated[
        list[str] | None, typer.Option("--extra-index-url", metavar="URL", help="One more index. Repeats.")
    ] = None
    find_links: Annotated[
        list[str] | None,
        typer.Option("--find-links", "-f", metavar="URL|DIR", help="A page or folder of packages. Repeats."),
    ] = None
    no_index: Annotated[bool, typer.Option("--no-index", help="Use --find-links only.")] = False
    torch_index: Annotated[
        str | None,
        typer.Option(
            "--torch-index",
            metavar="URL|none",
            help="The root that holds cu126/, cpu/ and so on; none for PyPI's builds only.",
        ),
    ] = None
    channel: Annotated[
        str | None,
        typer.Option(
            "--channel",
            metavar="stable|test|nightly",
            help="PyTorch's release channel.",
            autocompletion=lambda: ["stable", "test", "nightly"],
        ),
    ] = None
    companion_indexes: Annotated[
        str | None,
        typer.Option("--companion-indexes", metavar="none", help="Skip companions' own wheel hosts."),
    ] = None
    third_party_index: Annotated[
        list[str] | None,
        typer.Option("--third-party-index", metavar="NAME", help="Trust this third party's wheels. Repeats."),
    ] = None
    offline: Annotated[
        bool, typer.Option("--offline", help="Use only the cache, local files and the shipped data.")
    ] = False

    def settings(self) -> "IndexSettings":
        from gpuenv.formats.read.restrictions import with_restrictions
        from gpuenv.settings.indexes import load_index_settings

        settings = load_index_settings(
            index_url=self.index_url,
            extra_index_urls=self.extra_index_url or (),
            find_links=self.find_links or (),
            no_index=self.no_index,
            torch_index=self.torch_index,
            channel=self.channel,
            companion_indexes=self.companion_indexes,
            third_party_indexes=self.third_party_index or (),
            offline=self.offline,
        )
        return with_restrictions(settings)

    def arguments(self) -> list[str]:
        """The options as they were given, without credentials."""
        words = []
        for name, given in vars(self).items():
            flag = f"--{name.replace('_', '-')}"
            if given is True:
                words.append(flag)
            elif given:
                for value in [given] if isinstance(given, str) else given:
                    words += [flag, redact_argument(value)]
        return words
