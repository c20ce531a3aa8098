"""The options that say which machines and which Python a command is for."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuenv.base.reporting import Reporter

if TYPE_CHECKING:
    from gpuenv.hardware.selection import Fleet, MachineQuery
    from gpuenv.model.target import PythonVersion, Target


def _option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, **more)


def _platforms() -> list[str]:
    from gpuenv.model.target import Platform

    return [platform.value for platform in Platform]


def spread_hosts(arguments: Sequence[str]) -> list[str]:
    """`--ssh a --ssh b` from `--ssh a b`: typer has no options with a varying number of values."""
    spread: list[str] = []
    for argument in arguments:
        follows_host = spread[-2:-1] == ["--ssh"] and not argument.startswith("-")
        spread += ["--ssh", argument] if follows_host else [argument]
    return spread


@dataclass
class TargetOptions:
    gpu: Annotated[
        list[str] | None, _option("--gpu", "NAME", "A GPU: 'RTX 3090', 8.6, sm_86, or none. Repeats.")
    ] = None
    driver: Annotated[str | None, _option("--driver", "VERSION", "The NVIDIA driver, such as 535.183.")] = (
        None
    )
    cuda: Annotated[str | None, _option("--cuda", "X.Y", "The CUDA version that nvidia-smi shows.")] = None
    machine: Annotated[
        list[Path] | None,
        _option(
            "--machine", "FILE", "Machines, as TOML, JSON, CSV, .xlsx or pasted text; - is stdin. Repeats."
        ),
    ] = None
    slurm: Annotated[bool, _option("--slurm", None, "The GPU nodes of the Slurm cluster.")] = False
    partition: Annotated[
        list[str] | None, _option("--partition", "NAME", "Only this Slurm partition. Repeats.")
    ] = None
    probe: Annotated[
        bool, _option("--probe", None, "Find Slurm's drivers with a tiny job on one node of each kind.")
    ] = False
    ssh: Annotated[
        list[str] | None, _option("--ssh", "HOST...", "Machines to ask over ssh, such as 'gpu[01-08]'.")
    ] = None
    kubernetes: Annotated[bool, _option("--kubernetes", None, "The GPU nodes that kubectl lists.")] = False
    skip: Annotated[list[str] | None, _option("--skip", "NAME", "Leave this machine out. Repeats.")] = None
    python_version: Annotated[str | None, _option("--python-version", "X.Y", "The Python to choose for.")] = (
        None
    )
    platform: Annotated[
        str | None,
        _option(
            "--platform",
            "NAME",
            "linux-x86_64, linux-aarch64, windows-x86_64 or macos-arm64.",
            autocompletion=_platforms,
        ),
    ] = None
    glibc: Annotated[str | None, _option("--glibc", "X.Y", "The glibc of Linux machines.")] = None

    @property
    def described(self) -> bool:
        """Whether the options or the settings say anything about a machine."""
        stated = (self.driver, self.cuda, self.platform, self.glibc)
        return any(value is not None for value in stated) or self._selection(use_config=True).names_machines

    def requested_python(self) -> "PythonVersion | None":
        from gpuenv.hardware.selection import parse_python

        return None if self.python_version is None else parse_python(self.python_version)

    def arguments(self) -> list[str]:
        """The options as they were given, for a command that people will run again."""
        words: list[str] = []
        for field in fields(self):
            flag, value = f"--{field.name.replace('_', '-')}", getattr(self, field.name)
            if value is True:
                words.append(flag)
            elif value:
                for item in map(str, value if isinstance(value, list) else [value]):
                    # With `=`, a word that follows is not taken for one more host.
                    joined = field.name == "ssh" or (item.startswith("-") and item != "-")
                    words += [f"{flag}={item}"] if joined else [flag, item]
        return words

    def _selection(self, *, use_config: bool) -> "MachineQuery":
        from gpuenv.hardware.selection import MachineQuery

        selection = MachineQuery(
            gpus=self.gpu or (),
            driver=self.driver,
            cuda=self.cuda,
            platform=self.platform,
            glibc=self.glibc,
            files=self.machine or (),
            slurm=self.slurm,
            partitions=self.partition or (),
            probe=self.probe,
            ssh=self.ssh or (),
            kubernetes=self.kubernetes,
            skip=self.skip or (),
        )
        if selection.names_machines or not use_config:
            return selection
        from gpuenv.settings.config import load_config

        return replace(selection, files=load_config().machines)

    def fleet(self, reporter: Reporter, *, use_config: bool = True) -> "Fleet":
        """The machines, remembered: standard input can be read once, and a cluster is slow to ask."""
        from gpuenv.hardware.selection import find_machines

        known: dict[str, Fleet] = self.__dict__.setdefault("_fleets", {})
        selection = self._selection(use_config=use_config)
        if repr(selection) not in known:
            if selection.files and not self.machine:
                reporter.status(f"using the machines in {', '.join(map(str, selection.files))}")
            known[repr(selection)] = find_machines(selection, reporter)
        return known[repr(selection)]

    def target(
        self, reporter: Reporter, python: "PythonVersion | None" = None, *, use_config: bool = True
    ) -> "Target":
        python = self.requested_python() or python
        fleet = self.fleet(reporter, use_config=use_config)
        if python is None:
            from gpuenv.environment.discovery import find_environment

            python = find_environment(None).python
        return fleet.target(python)
