"""Telling which variant (`cu126`, `cpu`, `rocm7.2`, `xpu`) a wheel is."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache

from packaging.version import InvalidVersion, Version

from gpuenv.compat import Variant
from gpuenv.compat.variants import CPU

_VARIANT = re.compile(r"cu\d{2,3}|rocm\d+(?:\.\d+)*|cpu|xpu", re.ASCII)
_CUDA_RUNTIME_PIN = re.compile(
    r"(?:nvidia[-_]cuda[-_]runtime(?:[-_]cu\d+)?|cuda[-_]toolkit(?:\[[^]]*\])?)[\s(]*==\s*(\d+)\.(\d)"
)
_FIRST_WITH_VARIANTS = {"torchvision": Version("0.3"), "torchaudio": Version("0.10")}


def is_variant(text: str) -> bool:
    return _VARIANT.fullmatch(text) is not None


def is_special_folder(folder: str) -> bool:
    """`cu128_full`, `cpu-cxx11-abi` and the like: repackaged builds that nothing else is matched to."""
    head, *rest = re.split("[-_]", folder, maxsplit=1)
    return bool(rest) and Variant.named(head) is not None


def folder_of(url: str) -> str:
    return url.partition("?")[0].rsplit("/", 2)[-2]


def variant_in_label(label: str) -> Variant | None:
    """`cu118` for `2.0.1+cu118`, `cpu` for `2.0.1+cpu.cxx11.abi`; None for `2.5.0a0+872d972e41.nv24.08`."""
    return Variant.in_label(label)


@cache
def public_version(label: str) -> Version | None:
    try:
        return Version(label.partition("+")[0])
    except InvalidVersion:
        return None


def fits_any_variant(name: str, version: Version) -> bool:
    """Whether a release of the torch family holds no GPU code, so that one wheel serves every torch."""
    if name in _FIRST_WITH_VARIANTS:
        return version < _FIRST_WITH_VARIANTS[name]
    return name in ("torchtext", "functorch")


def variant_in_requirements(requires_dist: Iterable[str]) -> Variant | None:
    pins = filter(None, map(_CUDA_RUNTIME_PIN.match, requires_dist))
    return next((Variant.named(f"cu{pin[1]}{pin[2]}") for pin in pins), None)


def variant_in_version_file(text: str) -> Variant | None:
    """From the `version.py` that the build of torch, torchvision or torchaudio writes."""

    def assigned(name: str) -> str | None:
        match = re.search(rf"^{name}\b[^=\n]*= *(?:None|['\"]([^'\"\n]*)['\"])", text, re.MULTILINE)
        return (match[1] or "") if match else None

    if tagged := Variant.in_label(assigned("__version__") or ""):
        return tagged
    for name, spelling in (("cuda", "cu{}{}"), ("hip", "rocm{}.{}")):
        if release := re.match(r"(\d+)\.(\d+)", assigned(name) or "", re.ASCII):
            return Variant.named(spelling.format(*release.groups()))
    if assigned("xpu"):
        return Variant("xpu")
    return CPU if assigned("cuda") == "" else None
