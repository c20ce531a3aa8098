"""NVIDIA's version numbers as values. Each `parse` raises `ValueError` on other text."""

from __future__ import annotations

import re
from typing import NamedTuple


class Capability(NamedTuple):
    """A GPU's compute capability."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> Capability:
        """Parse `8.6`, `86`, `sm_86` or `compute_86`."""
        match = re.fullmatch(r"(?:sm|compute)?[_ -]?([1-9]\d?)\.?(\d)", text.strip().lower(), re.ASCII)
        if not match:
            raise ValueError(f"not a compute capability: {text!r}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Arch(NamedTuple):
    """What code was compiled for. The suffix is `a` (that capability alone), `f` (its family) or empty."""

    capability: Capability
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> Arch:
        """Parse `9.0a`, `90a` or `sm_90a`."""
        suffix = text[-1] if text.endswith(("a", "f")) else ""
        return cls(Capability.parse(text.removesuffix(suffix)), suffix)

    def __str__(self) -> str:
        return f"{self.capability}{self.suffix}"


class CudaVersion(NamedTuple):
    """A CUDA toolkit's, or a PTX ISA's, major and minor version."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> CudaVersion:
        """Parse `12.6` or `12.6.85`."""
        match = re.fullmatch(r"(\d{1,2})\.(\d{1,2})(?:\.\d+)?", text.strip(), re.ASCII)
        if not match:
            raise ValueError(f"not a CUDA version: {text!r}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class DriverVersion(NamedTuple):
    """A driver's version, whole (`535.183.01`) or only its start (`535`)."""

    parts: tuple[int, ...]
    text: str

    @classmethod
    def parse(cls, text: str) -> DriverVersion:
        text = text.strip()
        if not re.fullmatch(r"[1-9]\d{2,3}(\.\d{1,3}){0,2}", text, re.ASCII):
            raise ValueError(f"not a driver version: {text!r}")
        return cls(tuple(map(int, text.split("."))), text)

    @property
    def branch(self) -> int:
        return self.parts[0]

    def at_least(self, other: DriverVersion) -> bool:
        """Compare the parts that both versions have, so `535` stands for a current release of that branch."""
        shared = min(len(self.parts), len(other.parts))
        return self.parts[:shared] >= other.parts[:shared]

    def __str__(self) -> str:
        return self.text
